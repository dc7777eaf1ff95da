# Copy this to .github/workflows/. It tests your kernels on the CPU, with no GPU and no compiler.
name: Test kernels
on: [push, pull_request]
permissions:
  contents: read

env:
  # Where pip finds accel-emu: a folder in your repository, or git+URL@COMMIT.
  ACCEL_EMU: ./third_party/accel-emu

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "$ACCEL_EMU" pytest
      - run: pytest tests --emu-backend=cpu
