"""The checker's run-time support, by name. It serves every kernel, so it is compiled once."""

from accel_emu.check import divergence, orders, phases, transfers
from accel_emu.check.clocks import Routine
from accel_emu.check.quick import QuickAccess
from accel_emu.check.shadow import UnitAccess
from accel_emu.ir.nodes import Kernel


def build(name: str) -> Kernel:
    if name.startswith("quick_"):
        return QuickAccess(writes=name == "quick_write").b.kernel
    if name in ("access", "fragment"):
        return UnitAccess(is_fragment=name == "fragment").b.kernel
    if name == "transfer":
        return transfers.Transfer().b.kernel
    routine = Routine()
    if name.startswith("box"):
        transfers.box(routine, int(name[-1]))
    else:
        modules = divergence, orders, phases, transfers
        next(getattr(x, name) for x in modules if hasattr(x, name))(routine)
    return routine.b.kernel
