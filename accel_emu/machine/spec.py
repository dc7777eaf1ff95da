"""The limits of one chip."""

from collections.abc import Iterable
from dataclasses import dataclass, fields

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

    def __post_init__(self) -> None:
        if not isinstance(self.slice_counts, Iterable):
            raise ArgumentError(f"ChipSpec.slice_counts is a list, not {self.slice_counts!r}")
        object.__setattr__(self, "slice_counts", tuple(self.slice_counts))
        for field in fields(self)[1:]:
            value = getattr(self, field.name)
            numbers = value if isinstance(value, tuple) else (value,)
            if not numbers or not all(isinstance(n, int) and n > 0 for n in numbers):
                raise ArgumentError(f"ChipSpec.{field.name} must be positive, not {value!r}")


RNGD = ChipSpec()
