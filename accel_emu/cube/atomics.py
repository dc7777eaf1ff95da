"""Atomic operations on an element of global or shared memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from accel_emu.cube import arithmetic, types
from accel_emu.cube.casts import bits_of, from_bits
from accel_emu.cube.slices import Slice
from accel_emu.cube.values import Scalar, Traced, Vector, elementwise, scalar_as
from accel_emu.errors import HardwareRuleError, KernelError
from accel_emu.ir import cube_nodes
from accel_emu.ir.builder import Value
from accel_emu.ir.nodes import Type
from accel_emu.layout.dtypes import bf16, f16, f32, f64, i32, i64, u32, u64

_TYPES = i32, u32, i64, u64, f32, f64, f16, bf16


@dataclass(eq=False)
class Atomic(Traced):
    """All but `store` give the old value. A vector's elements are atomic one by one."""

    place: Slice  # of one element
    run_time_fields = ("place",)

    def _update(
        self, operation: str, at: Scalar, type: Type, *values: Value, is_visible: bool = True
    ) -> Value:
        operands = self.place.memory, at.value.operand, tuple(each.operand for each in values)
        return self.builder.define(
            type,
            lambda result: cube_nodes.Update(
                result, operation, *operands, is_visible, subject=self.place.origins
            ),
        )

    def _each(self, function: Callable[..., Scalar], *values: Any) -> Any:
        place = self.place
        for use in ("atomic", "read", *["write"] * bool(values)):
            place.note(use)
        if any(isinstance(each, Vector) and len(each) not in (1, place.lanes) for each in values):
            raise KernelError(f"the value does not fit one element of {place}")
        places = Vector(place.start + n for n in range(place.lanes)) if place.lanes else place.start
        return elementwise(
            lambda at, *xs: function(at, *(scalar_as(x, place.dtype) for x in xs)), places, *values
        )

    def _on_bits(self, operation: str, *values: Any) -> Any:
        dtype, word = self.place.dtype, Type("u", types.width(self.place.dtype))
        return self._each(
            lambda at, *xs: from_bits(self._update(operation, at, word, *map(bits_of, xs)), dtype),
            *values,
        )

    def _by_retrying(self, function: Callable[[Scalar, Scalar], Scalar], value: Any) -> Any:
        """For what a GPU has no instruction for."""
        b, dtype, word = self.builder, self.place.dtype, Type("u", types.width(self.place.dtype))

        def retry(at: Scalar, operand: Scalar) -> Scalar:
            guess = b.variable(word)
            with b.forever() as done:
                old = guess.get()
                guess.set(
                    self._update(
                        "cas",
                        at,
                        word,
                        old,
                        bits_of(function(from_bits(old, dtype), operand)),
                        is_visible=False,
                    )
                )
                b.leave(done, guess.get().equals(old))
            return from_bits(guess.get(), dtype)

        return self._each(retry, value)

    def _fetch(self, operation: str, value: Any) -> Any:
        dtype = self.place.dtype
        if types.is_float(dtype) and operation in ("and", "or", "xor"):
            raise HardwareRuleError(f"fetch_{operation} takes integers, not {types.name(dtype)}")
        if types.is_float(dtype) and (operation != "add" or dtype.itemsize == 2):
            return self._by_retrying(lambda old, new: arithmetic.binary(operation, old, new), value)
        return self._each(
            lambda at, x: Scalar(self._update(operation, at, x.value.type, x.value), dtype), value
        )

    def load(self) -> Any:
        return self._on_bits("load")

    def store(self, value: Any) -> None:
        self.swap(value)

    def swap(self, value: Any) -> Any:
        return self._on_bits("swap", value)

    def compare_exchange_weak(self, cmp: Any, value: Any) -> Any:
        """Stores `value` if the bits there are `cmp`'s. It never fails without cause."""
        return self._on_bits("cas", cmp, value)

    def fetch_add(self, value: Any) -> Any:
        return self._fetch("add", value)

    def fetch_sub(self, value: Any) -> Any:
        return self._fetch("add", elementwise(lambda x: -scalar_as(x, self.place.dtype), value))

    def fetch_max(self, value: Any) -> Any:
        return self._fetch("max", value)

    def fetch_min(self, value: Any) -> Any:
        return self._fetch("min", value)

    def fetch_and(self, value: Any) -> Any:
        return self._fetch("and", value)

    def fetch_or(self, value: Any) -> Any:
        return self._fetch("or", value)

    def fetch_xor(self, value: Any) -> Any:
        return self._fetch("xor", value)


def atomic(memory: Slice, index: Any) -> Atomic:
    """One element of global or shared memory, for atomic operations."""
    if not isinstance(memory, Slice) or memory.space == "local":
        raise KernelError(f"atomics work on tensors and shared memory, not on {memory!r}")
    if memory.dtype not in _TYPES:
        known = ", ".join(map(types.name, _TYPES))
        raise HardwareRuleError(
            f"a GPU has atomics for {known}, not for {types.name(memory.dtype)}"
        )
    return Atomic(replace(memory.lanes_at(index), lanes=memory.lanes))
