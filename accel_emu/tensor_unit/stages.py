"""How a stream moves on from one stage to the next."""

from collections.abc import Callable, Hashable
from typing import Any, NoReturn, Self

from accel_emu.errors import ArgumentError, HardwareRuleError
from accel_emu.machine import rules
from accel_emu.machine.shape import Memory
from accel_emu.machine.storage import Ref
from accel_emu.machine.tensor import operand
from accel_emu.tensor_unit.flow import Flow, Inputs

ORIGIN = (0, 0, 0)


class Stages:
    __slots__ = ("_consumed_by", "_flow", "_inputs")

    def __init__(self, flow: Flow, inputs: Inputs) -> None:
        self._flow, self._inputs, self._consumed_by = flow, inputs, ""

    def _then(self, stage: Callable[..., Flow], *arguments: Any) -> Self:
        try:
            flow = stage(self._flow, *arguments)
        except TypeError:
            for each in arguments:
                if not isinstance(each, Hashable):
                    raise ArgumentError(f"no stage of a pass takes {each!r}") from None
            raise
        if self._consumed_by:
            self._refuse_reuse(flow.stage)
        self._consumed_by = flow.stage
        return type(self)(flow, self._inputs)

    def _refuse_reuse(self, name: str) -> NoReturn:
        raise HardwareRuleError(
            f"{name} cannot use this stream, which {self._consumed_by} has consumed; "
            "begin another pass"
        )

    def _check_beside(self, name: str, role: str, corner: tuple[int, ...] = ORIGIN) -> None:
        if self._inputs.corner != corner:
            rules.check_same_corner(name, self._inputs.corner, corner, ("the pass", role))

    def _register(self, name: str, tensor: object, memory: Memory) -> Ref:
        """An operand that is in a register file."""
        ref, machine = (
            operand(tensor, memory, f"the operand of {name}"),
            self._inputs.engine.machine,
        )
        if ref.storage.machine is not machine or self._inputs.corner != ORIGIN:
            machine.check_owns(ref.storage.machine, f"the operand of {name}")
            self._check_beside(name, f"the {memory.label} tensor")
        return ref
