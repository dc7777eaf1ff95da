"""`Context`, which puts the engines together."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from accel_emu.backend.base import Backend
from accel_emu.machine.machine import Machine
from accel_emu.machine.spec import RNGD, ChipSpec
from accel_emu.machine.trace import Trace
from accel_emu.tensor_unit.engine import TuContext
from accel_emu.tiles.dma import DmaContext
from accel_emu.timing.profile import Profile

_watchers: list[Callable[["Context"], None]] = []  # of each new context


class Context(Machine):
    """A system of virtual chips.

    `backend` is "cpu", "cuda", "auto", or "timing" for none of the data. `check=False` turns off
    the tracking of races and undefined values; the hardware's rules always hold. `exact=True`
    sums a contraction's floats in the chip's order, instead of the matrix library's. With an
    mpi4py communicator as `comm`, each rank holds some of the chips: its `local_chips`.
    """

    pdma: DmaContext
    tdma: DmaContext
    main: TuContext
    sub: TuContext
    chips: int
    local_chips: range
    spec: ChipSpec
    backend: Backend
    trace: Trace

    def __init__(
        self,
        chips: int = 1,
        *,
        backend: str | Backend = "auto",
        spec: ChipSpec = RNGD,
        check: bool = True,
        exact: bool = False,
        comm: Any = None,
    ) -> None:
        super().__init__(chips, backend, spec, check, exact, comm)
        self.pdma, self.tdma = DmaContext(self, "pdma"), DmaContext(self, "tdma")
        self.main, self.sub = TuContext(self, "main"), TuContext(self, "sub")
        for watch in _watchers:
            watch(self)

    def profile(self, *, host: bool = True) -> Profile:
        """Estimates the time of a `with` block. `host=False` makes PCIe transfers take none."""
        return Profile(self, host)

    def __repr__(self) -> str:
        return f"Context(chips={self.chips}, backend={self.backend.name!r}, spec={self.spec.name})"


@contextmanager
def profiling_all(host: bool) -> Iterator[list[Profile]]:
    """Profiles every context that the block makes."""
    profiles: list[Profile] = []
    with ExitStack() as stack:
        _watchers.append(lambda ctx: profiles.append(stack.enter_context(ctx.profile(host=host))))
        stack.callback(_watchers.pop)
        yield profiles
