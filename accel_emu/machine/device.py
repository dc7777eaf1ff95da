"""`device`, which holds a function to the geometry that it is written for, and may replay it."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast, overload

from accel_emu.errors import ArgumentError, HardwareRuleError
from accel_emu.machine import rules
from accel_emu.machine.machine import Machine, geometry_of, integer
from accel_emu.machine.replay.replayed import Replayed
from accel_emu.machine.tensor import OnDevice

Function = TypeVar("Function", bound=Callable[..., Any])
_PE_COUNTS = (1, 2, 4, 8)


def _context_in(values: list[Any]) -> Machine | None:
    for each in values:  # which grows
        if isinstance(each, Machine | OnDevice):
            return each if isinstance(each, Machine) else each._ref.storage.machine
        if isinstance(each, list | tuple | dict):
            values += each.values() if isinstance(each, dict) else each
    return None


@overload
def device(function: Function, /) -> Function: ...
@overload
def device(
    *, chip: int | None = None, pe: int | None = None, replay: bool = False
) -> Callable[[Function], Function]: ...
def device(
    function: Any = None, /, *, chip: int | None = None, pe: int | None = None, replay: bool = False
) -> Any:
    """Marks a function that takes a context. While it runs, every tensor has one geometry.

    1, 2 and 4 PEs are one cluster of 64, 128 and 256 slices; 8 are two clusters of 256. The default
    is one chip and 8 PEs, but `replay=True` alone sets no limit.

    With `replay`, its commands are recorded on the first call and run again on later ones.
    """
    chips, pes = (
        integer(1 if chip is None else chip, "chip"),
        integer(8 if pe is None else pe, "pe"),
    )
    if chips < 1 or pes not in _PE_COUNTS or not (function is None or callable(function)):
        raise ArgumentError(
            f"device takes chip= of at least 1, and pe= of {rules.choices(_PE_COUNTS)}"
        )

    def decorate(body: Function) -> Function:
        name = getattr(body, "__name__", "this function")

        def held(ctx: Machine, /, *arguments: Any, **keywords: Any) -> Any:
            if replay and chip is None and pe is None:
                return body(*arguments, **keywords)
            geometry, outer = geometry_of(ctx.spec, chips, pes), ctx.geometry
            if ctx.chips != chips or outer.owner not in (None, geometry.owner):
                place = outer.owner or f"a context of {ctx.chips}"
                raise HardwareRuleError(f"{name} is {geometry.owner}, and cannot run in {place}")
            for each in (*arguments, *keywords.values()):
                if isinstance(each, OnDevice):
                    rules.check_levels(geometry, each._ref.shape)
            ctx.geometry = geometry
            try:
                return body(*arguments, **keywords)
            finally:
                ctx.geometry = outer

        run = Replayed(name, body, held) if replay else held

        @wraps(body)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if not (ctx := _context_in([*arguments, *keywords.values()])):
                raise ArgumentError(f"{name} is a device function, so it needs a context")
            return run(ctx, *arguments, **keywords)

        return cast(Function, call)

    return decorate(function) if function else decorate
