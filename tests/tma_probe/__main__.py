"""`python -m tma_probe FIXTURE`, with tests/ on the path."""

import sys

from accel_emu.backend.cuda.cupy_device import open_device
from tma_probe import cases, fixture

if __name__ == "__main__":
    device, chosen = open_device(), cases.all_cases()
    if device.architecture != 90:
        print(f"skipped: the probe needs sm_90, not {device.description}")
        sys.exit()
    fixture.record(chosen, sys.argv[1], device.description)
    differing = fixture.disagreements(sys.argv[1])
    print(*differing, f"{len(differing)} of {len(chosen)} copies differ", sep="\n")
    sys.exit(bool(differing))
