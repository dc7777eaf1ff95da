"""Records the hardware's outcomes, and compares the emulator's with them."""

import hashlib
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

from box_cases import Case, emulate

import accel_emu as ae
from accel_emu.backend.cuda.cupy_device import open_device
from tma_probe import hardware

PATH = Path(__file__).with_name("hopper.jsonl")
_device = cache(open_device)


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def on_hardware(case):
    try:
        return digest(hardware.run(_device(), case))
    except hardware.Unusual as outcome:
        return str(outcome)
    except ae.BackendError as error:
        if "CUDA_ERROR_" not in error.message and "cudaError" not in error.message:
            raise
        return "fault"


def record(cases, path, gpu, measure=on_hardware):
    """A fault spoils its process's CUDA context, so the cases after it get a new process."""
    waiting = list(cases.items())
    with open(path, "w") as file:
        print(json.dumps({"gpu": gpu}), file=file)
        while waiting:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                outcome = None
                while waiting and outcome != "fault":
                    name, case = waiting.pop(0)
                    outcome = pool.submit(measure, case).result()
                    print(json.dumps([name, outcome, case], separators=",:"), file=file, flush=True)


def _is_refused_for_safety(case):
    """The hardware does these, but they write outside the tensor or break PTX's own rules."""
    if case.operation != "load" and not case.interleave and case.shape[-1] * case.item % 16:
        return True
    if case.elem_stride[-1] > 1 and not case.interleave:
        return True
    first = 1 + bool(case.interleave)
    bounds = zip(case.coords[0][first:], case.shape[first:], case.lower, case.upper)
    return any(not lower <= at < size + upper for at, size, lower, upper in bounds)


def disagreements(path):
    """A line for each recorded case on which the emulator differs."""
    found = []
    for line in Path(path).read_text().splitlines()[1:]:
        name, theirs, fields = json.loads(line)
        case = Case(*fields)
        try:
            ours = digest(emulate(case))
        except ae.HardwareRuleError:
            ours = theirs if theirs == "fault" or _is_refused_for_safety(case) else "refused"
        if ours != theirs:
            found.append(f"{name}: the GPU gives {theirs}, the emulator {ours}: {case}")
    return found
