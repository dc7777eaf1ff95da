"""The probe's parts that need no GPU, and the replay of what it recorded on one."""

import sys

import box_oracle
import pytest
from tma_probe import cases, fixture, hardware

from accel_emu.backend.cuda import nvrtc, tensor_maps


@pytest.mark.skipif(not fixture.PATH.exists(), reason="no Hopper GPU has recorded a fixture")
def test_the_emulator_agrees_with_the_recorded_hardware():
    assert fixture.disagreements(fixture.PATH) == []


@pytest.mark.skipif(sys.platform != "linux", reason="the dev extra has NVRTC on Linux only")
def test_every_instruction_assembles():
    for source in {hardware.kernel_source(case) for case in cases.all_cases().values()}:
        assert nvrtc.compile(source, 90).startswith(b"\x7fELF")


def test_the_driver_gets_the_innermost_dimension_first():
    case = cases.QUESTIONS["an element stride for N"]._replace(lower=[-1, -2], swizzle=64)
    name, (dtype, rank, _, *rest) = tensor_maps.driver_call(hardware.driver_map(case), 0)
    assert (name, dtype, rank) == ("cuTensorMapEncodeIm2col", 6, 4)
    assert [each if isinstance(each, int) else list(each) for each in rest] == [
        [16, 7, 5, 4], [32, 224, 1120], [-2, -1], [-1, -1], 16, 60, [1, 1, 1, 2], 0, 2, 0, 0
    ]  # fmt: skip


def a_tma_that_ignores_nan_fill(case):
    is_unaligned = not case.interleave and case.coords[0][-1] * case.item % 16
    if is_unaligned or (case.operation != "load" and min(case.coords[0]) < 0):
        return "fault"
    return fixture.digest(box_oracle.run(case._replace(nan_fill=False)))


def test_a_replay_names_the_cases_that_differ(tmp_path):
    path = tmp_path / "stand-in.jsonl"
    fixture.record(cases.QUESTIONS, path, "a stand-in", a_tma_that_ignores_nan_fill)
    differing = [line.partition(":")[0] for line in fixture.disagreements(path)]
    assert differing == ["a box larger than the tensor"]
