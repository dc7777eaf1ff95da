PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test test-network lint format bench clean

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev $(VENV)/.peers: $(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

run: $(VENV)/.base
	$(BIN)/accel-emu matmul --chips 4

test: $(VENV)/.dev
	$(BIN)/pytest -n auto -m "not network"

# Downloads SmolLM2 (270 MB), and installs the wheel into a clean environment.
test-network: $(VENV)/.dev
	$(BIN)/pytest -m network

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/.dev $(VENV)/.peers
	$(BIN)/pytest bench -q --benchmark-columns=min,median --benchmark-name=short

clean:
	rm -rf $(VENV) build dist
