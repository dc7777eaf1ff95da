"""The limits and the speeds of one chip."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from accel_emu.errors import ArgumentError


@dataclass(frozen=True)
class ChipSpec:
    """The defaults describe FuriosaAI's RNGD, as furiosa-opt v0.6.0 documents it."""

    name: str = "RNGD"
    hbm_bytes: int = 48 * 2**30
    clusters: int = 2
    slice_counts: tuple[int, ...] = (64, 128, 256)  # slices that a tensor may span in a cluster
    dm_bytes: int = 512 * 2**10  # in each slice, as are the register files
    trf_bytes: int = 64 * 2**10
    vrf_bytes: int = 8 * 2**10
    write_bytes: int = 8  # DM is written in aligned words of this size
    flit_bytes: int = 32
    lanes: int = 8
    accumulator_columns: int = 32
    accumulator_cells: int = 1024
    reducer_slots: int = 8  # running results in the Vector engine's intra-slice reducer
    transpose_columns: int = 32
    sequencer_loops: int = 8
    sequencer_steps: int = 65_536

    # The cycle model. "Fitted" is to ten published schedules, as docs/cycles.md describes.
    clock_hz: float = 1e9  # the book
    launch_cycles: float = 1003  # before the first DMA of every published schedule
    finish_cycles: float = 600  # after the last of each
    request_bytes: int = 256  # the book: a DMA request, and a block of HBM
    dmn_slices: int = 32  # the book: these share a DMA port
    dma_cycles: float = 478  # fitted: to start a DMA (the book has 500)
    dma_slice_cycles: float = 0.63  # fitted: and more for each slice
    port_cycles: float = 2.27  # fitted: a request at one port (the book has 2)
    hbm_bytes_per_cycle: float = 1358  # the utilisation that those schedules state
    cold_bytes: int = 512 * 2**10  # assumed: a DMA reaches that rate after so many
    cold_cycles: float = 471  # fitted: and loses so much until then
    partial_write_cycles: float = 8.8  # fitted: to part of a block (the book has 50 whole ones)
    merge_cycles: float = 569  # fitted: each further write to one block
    subword_merge_cycles: float = 733  # fitted: likewise, if they are not whole words
    dm_copy_cycles: float = 6.7  # one published broadcast in DM, taken to reach 256 slices
    pcie_bytes_per_cycle: float = 30  # the book
    link_bytes_per_cycle: float = 30  # assumed, as PCIe's: between chips, which is unpublished
    pass_cycles: float = 263  # fitted: to start a pass
    vector_cycles: float = 15  # fitted: and more to commit from the Vector engine
    hop_cycles: float = 9  # fitted: each slice of an inter-slice reduction (the book has 1)

    def __post_init__(self) -> None:
        if not isinstance(self.slice_counts, Iterable):
            raise ArgumentError(f"ChipSpec.slice_counts is a list, not {self.slice_counts!r}")
        object.__setattr__(self, "slice_counts", tuple(self.slice_counts))
        for field in fields(self)[1:]:
            value = getattr(self, field.name)
            numbers = value if isinstance(value, tuple) else (value,)
            kind: Any = Real if field.type is float else Integral
            if not numbers or not all(isinstance(n, kind) and 0 < n < math.inf for n in numbers):
                raise ArgumentError(f"ChipSpec.{field.name} must be positive, not {value!r}")
            if field.type in (int, float):  # NumPy's own would overflow
                object.__setattr__(self, field.name, (int if kind is Integral else float)(value))


RNGD = ChipSpec()
SPEEDS = tuple(field.name for field in fields(ChipSpec) if field.type is float)
