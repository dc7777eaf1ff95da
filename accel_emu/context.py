"""`Context`, which puts the engines together."""

from accel_emu.backend.base import Backend
from accel_emu.machine.machine import Machine
from accel_emu.machine.spec import RNGD, ChipSpec
from accel_emu.tensor_unit.engine import TuContext
from accel_emu.tiles.dma import DmaContext


class Context(Machine):
    """A system of virtual chips.

    `backend` is "cpu", "cuda" or "auto". `check=False` turns off the tracking of races and
    undefined values; the hardware's rules always hold. `exact=True` sums a contraction's floats in
    the chip's order, instead of the matrix library's.
    """

    def __init__(
        self,
        chips: int = 1,
        *,
        backend: str | Backend = "auto",
        spec: ChipSpec = RNGD,
        check: bool = True,
        exact: bool = False,
    ) -> None:
        super().__init__(chips, backend, spec, check, exact)
        self.pdma, self.tdma = DmaContext(self, "pdma"), DmaContext(self, "tdma")
        self.main, self.sub = TuContext(self, "main"), TuContext(self, "sub")

    def __repr__(self) -> str:
        return f"Context(chips={self.chips}, backend={self.backend.name!r}, spec={self.spec.name})"
