"""`device`, which holds a function to the geometry that it is written for."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from accel_emu.errors import ArgumentError, HardwareRuleError
from accel_emu.machine import rules
from accel_emu.machine.machine import Machine, geometry_of, integer
from accel_emu.machine.tensor import OnDevice

Function = TypeVar("Function", bound=Callable[..., Any])
_PE_COUNTS = (1, 2, 4, 8)


def device(function: Function | None = None, /, *, chip: int = 1, pe: int = 8) -> Any:
    """Marks a function that takes a context. While it runs, every tensor has one geometry.

    1, 2 and 4 PEs are one cluster of 64, 128 and 256 slices; 8 are two clusters of 256.
    """
    chips, pes = integer(chip, "chip"), integer(pe, "pe")
    if chips < 1 or pes not in _PE_COUNTS or not (function is None or callable(function)):
        raise ArgumentError(
            f"device takes chip= of at least 1, and pe= of {rules.choices(_PE_COUNTS)}"
        )

    def decorate(body: Function) -> Function:
        @wraps(body)
        def held(*arguments: Any, **keywords: Any) -> Any:
            given = (*arguments, *keywords.values())
            if not (ctx := next((each for each in given if isinstance(each, Machine)), None)):
                raise ArgumentError(f"{body.__name__} is a device function, so it needs a context")
            geometry, outer = geometry_of(ctx.spec, chips, pes), ctx.geometry
            if ctx.chips != chips or (outer.owner and outer is not geometry):
                place = outer.owner or f"a context of {ctx.chips}"
                raise HardwareRuleError(
                    f"{body.__name__} is {geometry.owner}, and cannot run in {place}"
                )
            for each in given:
                if isinstance(each, OnDevice):
                    rules.check_levels(geometry, each._ref.shape)
            ctx.geometry = geometry
            try:
                return body(*arguments, **keywords)
            finally:
                ctx.geometry = outer

        return cast(Function, held)

    return decorate(function) if function else decorate
