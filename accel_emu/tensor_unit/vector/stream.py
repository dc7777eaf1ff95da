"""The Vector engine's methods of a stream."""

from typing import Any, Self

from accel_emu.errors import ArgumentError
from accel_emu.layout.dtypes import as_dtype, word_of
from accel_emu.layout.mapping import spell
from accel_emu.machine.machine import integer
from accel_emu.machine.shape import Memory
from accel_emu.machine.storage import Ref
from accel_emu.machine.tensor import OnDevice, Text
from accel_emu.tensor_unit.flow import Inputs
from accel_emu.tensor_unit.stages import Stages
from accel_emu.tensor_unit.vector import elementwise, filter, reducers, widths
from accel_emu.tensor_unit.vector import operations as ops
from accel_emu.tensor_unit.vector.elementwise import Slots
from accel_emu.tensor_unit.vector.operations import BinaryArgMode, TernaryArgMode
from accel_emu.tensor_unit.vector.tags import (
    ALWAYS,
    Branched,
    Stash,
    TagGuard,
    TagMode,
    check_guard,
)

Logic = ops.LogicBinaryOpI32 | ops.LogicBinaryOpF32
Clip = ops.ClipBinaryOpI32 | ops.ClipBinaryOpF32
_PLAIN, _IN_ORDER = BinaryArgMode.MODE01, TernaryArgMode.MODE012
_DIVIDE, _UNGUARDED = ops.FpDivBinaryOp.DIV_F, ((ALWAYS, ()),)
_NO_TESTS = (("False", None),) * len(ALWAYS.pattern)


class VectorStages(Stages):
    """An operand is a constant, a VRF tensor, `ae.Stash` or an `ae.Branched`.

    On a pair, a method takes one for each group, and `()` or None skips a group.
    """

    __slots__ = ()

    def _numbered(self, name: str, given: Any, tensors: list[Ref], scalars: list[int]) -> object:
        """Adds an operand to the pass's inputs, and gives what the flow knows it by."""
        if isinstance(given, OnDevice):
            tensors.append(ref := self._register(name, given, Memory.VRF))
            return len(tensors) - 1, ref.shape, ref.storage.dtype
        if given is Stash:
            return given
        scalars.append(word_of(given, self._flow.dtype) if self._flow.chain else 0)
        return len(scalars) - 1

    def _slots(self, name: str, given: Any, tensors: list[Ref], scalars: list[int]) -> Slots:
        if given is None or (isinstance(given, tuple) and not given):
            return ()
        slots = []
        for guard, value, is_port in (
            given.slots if isinstance(given, Branched) else [(ALWAYS, given, None)]
        ):
            is_pair = isinstance(value, tuple | list) and len(value) == 2
            if is_pair != name.startswith("vector_fp_ternary"):
                wanted = "one operand" if is_pair else "a pair of operands"
                raise ArgumentError(f"{name} takes {wanted}, not {value!r}")
            found = [
                self._numbered(name, x, tensors, scalars) for x in (value if is_pair else [value])
            ]
            if is_pair and not isinstance(found[1], int):
                raise ArgumentError(f"the second operand of {name} must be a constant")
            if is_port is isinstance(found[0], int):
                raise ArgumentError(
                    "Branched.imm takes a constant, and Branched.rf a VRF tensor or ae.Stash"
                )
            slots.append((guard, tuple(found)))
        return tuple(slots)

    def _operate(self, name: str, family: str, op: Any, mode: Any, *given: Any) -> Self:
        engine, corner, old_tensors, old_scalars = self._inputs
        tensors, scalars = [*old_tensors], [*old_scalars]
        sides = [self._slots(name, each, tensors, scalars) for each in given]
        stream = self._then(elementwise.operate, name, family, op, mode, *sides)
        stream._inputs = tuple.__new__(Inputs, (engine, corner, (*tensors,), (*scalars,)))
        return stream

    def vector_init(self) -> Self:
        """Enters the Vector engine, with i32 or f32."""
        return self._then(elementwise.vector_init)

    def vector_final(self) -> Self:
        """Leaves the Vector engine, on 8 lanes."""
        return self._then(elementwise.vector_final)

    def vector_intra_slice_tag(self, mode: TagMode) -> Self:
        """Starts the chain of ALUs, and gives each cell the tag that guards test."""
        if mode is TagMode.ZERO:
            return self._then(elementwise.vector_intra_slice_tag, _NO_TESTS, None)
        if not isinstance(mode, TagMode):
            raise ArgumentError(f"vector_intra_slice_tag takes an ae.TagMode, not {mode!r}")
        scalars, tests = [*self._inputs.scalars], list[tuple[str, int | None]]()
        for each in mode.comparisons:
            is_fixed = each.test in ("True", "False")
            tests.append((each.test, None if is_fixed else len(scalars)))
            scalars += (
                []
                if is_fixed or not self._flow.chain
                else [word_of(each.boundary, self._flow.dtype)]
            )
        stream = self._then(elementwise.vector_intra_slice_tag, tuple(tests), spell(mode.axis))
        stream._inputs = self._inputs._replace(scalars=tuple(scalars))
        return stream

    def vector_intra_slice_unzip(
        self, *, axis: Text = None, tile_time: Text = None, split_time: Text = None
    ) -> Self:
        """Starts the chain on a pair of groups, which are the two values of an axis in time."""
        times = spell(tile_time), spell(split_time)
        return self._then(elementwise.vector_intra_slice_unzip, spell(axis), *times)

    def vector_stash(self) -> Self:
        """Keeps the present values, for one later operation to take as `ae.Stash`."""
        return self._then(elementwise.vector_stash)

    def vector_reinterpret(self, dtype: Any) -> Self:
        """The same bits, as i32 or f32."""
        return self._then(elementwise.vector_reinterpret, as_dtype(dtype))

    def vector_logic(self, op: Logic, operand: Any, *group1: Any) -> Self:
        """Bitwise logic and shifts. An operand is a constant, a VRF tensor or `ae.Stash`."""
        return self._operate("vector_logic", "logic", op, _PLAIN, operand, *group1)

    def vector_logic_with_mode(
        self, op: Logic, mode: BinaryArgMode, operand: Any, *group1: Any
    ) -> Self:
        return self._operate("vector_logic_with_mode", "logic", op, mode, operand, *group1)

    def vector_fxp(self, op: ops.FxpBinaryOp, operand: Any, *group1: Any) -> Self:
        """Integer and fixed-point arithmetic, on 8 lanes."""
        return self._operate("vector_fxp", "fxp", op, _PLAIN, operand, *group1)

    def vector_fxp_with_mode(
        self, op: ops.FxpBinaryOp, mode: BinaryArgMode, operand: Any, *group1: Any
    ) -> Self:
        return self._operate("vector_fxp_with_mode", "fxp", op, mode, operand, *group1)

    def vector_fxp_to_fp(self, int_width: int) -> Self:
        """From fixed point with so many bits before the point. 31 means integers."""
        return self._then(elementwise.vector_fxp_to_fp, integer(int_width, "int_width"))

    def vector_narrow_split(self, *, time: Text = None, packet: Text = None) -> Self:
        """From 8 lanes to 4, with a step for each half of a flit."""
        return self._then(widths.vector_narrow_split, spell(time), spell(packet))

    def vector_narrow_trim(self, *, packet: Text = None) -> Self:
        """From 8 lanes to the first 4. The others must be padding."""
        return self._then(widths.vector_narrow_trim, spell(packet))

    def vector_fp_unary(self, op: Any, *groups: bool) -> Self:
        """`op` may be `(guard, op)`. On a pair, two flags say which groups it applies to."""
        name, slots = "vector_fp_unary", _UNGUARDED
        if isinstance(op, tuple) and len(op) == 2:
            guard, op = op
            check_guard(guard, name)
            slots = ((guard, ()),)
        sides = [slots if applies else () for applies in groups or [True]]
        return self._then(elementwise.operate, name, "fp_unary", op, None, *sides)

    def vector_fp_binary(self, op: ops.FpBinaryOp, operand: Any, *group1: Any) -> Self:
        """Float arithmetic, on 4 lanes. On a pair, `group1` is the second group's operand."""
        return self._operate("vector_fp_binary", "fp_binary", op, _PLAIN, operand, *group1)

    def vector_fp_binary_with_mode(
        self, op: ops.FpBinaryOp, mode: BinaryArgMode, operand: Any, *group1: Any
    ) -> Self:
        return self._operate("vector_fp_binary_with_mode", "fp_binary", op, mode, operand, *group1)

    def vector_fp_ternary(self, op: ops.FpTernaryOp, operands: Any, *group1: Any) -> Self:
        """`operands` is a tuple of two, whose second is a constant."""
        return self._operate("vector_fp_ternary", "fp_ternary", op, _IN_ORDER, operands, *group1)

    def vector_fp_ternary_with_mode(
        self, op: ops.FpTernaryOp, mode: TernaryArgMode, operands: Any, *group1: Any
    ) -> Self:
        return self._operate(
            "vector_fp_ternary_with_mode", "fp_ternary", op, mode, operands, *group1
        )

    def vector_intra_slice_reduce(
        self,
        op: ops.IntraSliceReduceOpI32 | ops.IntraSliceReduceOpF32,
        *,
        axis: Text = None,
        time: Text = None,
        packet: Text = None,
    ) -> Self:
        """Reduces all the parts of an axis that lie in time and in the packet."""
        mappings = spell(axis), spell(time), spell(packet)
        return self._then(reducers.vector_intra_slice_reduce, op, *mappings)

    def vector_fp_div(self, operand: Any, *group1: Any) -> Self:
        """Divides, on 4 lanes, after any reduction."""
        return self._operate("vector_fp_div", "fp_div", _DIVIDE, _PLAIN, operand, *group1)

    def vector_fp_div_with_mode(self, mode: BinaryArgMode, operand: Any, *group1: Any) -> Self:
        return self._operate("vector_fp_div_with_mode", "fp_div", _DIVIDE, mode, operand, *group1)

    def vector_widen_concat(self, *, time: Text = None, packet: Text = None) -> Self:
        """From 4 lanes to 8, by joining two steps."""
        return self._then(widths.vector_widen_concat, spell(time), spell(packet))

    def vector_widen_pad(self, *, packet: Text = None) -> Self:
        """From 4 lanes to 8, by adding padding."""
        return self._then(widths.vector_widen_pad, spell(packet))

    def vector_fp_to_fxp(self, int_width: int) -> Self:
        """To fixed point with so many bits before the point. 31 means integers."""
        return self._then(elementwise.vector_fp_to_fxp, integer(int_width, "int_width"))

    def vector_clip(self, op: Clip, operand: Any, *group1: Any) -> Self:
        """The least, the greatest or the sum, on 8 lanes."""
        return self._operate("vector_clip", "clip", op, _PLAIN, operand, *group1)

    def vector_clip_with_mode(
        self, op: Clip, mode: BinaryArgMode, operand: Any, *group1: Any
    ) -> Self:
        return self._operate("vector_clip_with_mode", "clip", op, mode, operand, *group1)

    def vector_inter_slice_reduce(
        self,
        op: ops.InterSliceReduceOpI32 | ops.InterSliceReduceOpF32,
        *,
        slice: Text = None,
        time: Text = None,
    ) -> Self:
        """Reduces the innermost terms of Slice, which `slice` replaces."""
        return self._then(reducers.vector_inter_slice_reduce, op, spell(slice), spell(time))

    def vector_filter(self, guard: TagGuard, *, time: Text = None) -> Self:
        """Keeps the flits whose cells pass the guard, in their order."""
        return self._then(filter.vector_filter, guard, spell(time))

    def vector_logic_zip(self, op: Logic) -> Self:
        """Merges a pair, with group 0 as the stream and group 1 as the operand."""
        return self._then(elementwise.zip_groups, "vector_logic_zip", "logic", op, _PLAIN)

    def vector_logic_zip_with_mode(self, op: Logic, mode: BinaryArgMode) -> Self:
        return self._then(elementwise.zip_groups, "vector_logic_zip_with_mode", "logic", op, mode)

    def vector_fxp_zip(self, op: ops.FxpBinaryOp) -> Self:
        return self._then(elementwise.zip_groups, "vector_fxp_zip", "fxp", op, _PLAIN)

    def vector_fxp_zip_with_mode(self, op: ops.FxpBinaryOp, mode: BinaryArgMode) -> Self:
        return self._then(elementwise.zip_groups, "vector_fxp_zip_with_mode", "fxp", op, mode)

    def vector_fp_zip(self, op: ops.FpBinaryOp) -> Self:
        return self._then(elementwise.zip_groups, "vector_fp_zip", "fp_binary", op, _PLAIN)

    def vector_fp_zip_with_mode(self, op: ops.FpBinaryOp, mode: BinaryArgMode) -> Self:
        return self._then(elementwise.zip_groups, "vector_fp_zip_with_mode", "fp_binary", op, mode)

    def vector_clip_zip(self, op: Clip) -> Self:
        return self._then(elementwise.zip_groups, "vector_clip_zip", "clip", op, _PLAIN)

    def vector_clip_zip_with_mode(self, op: Clip, mode: BinaryArgMode) -> Self:
        return self._then(elementwise.zip_groups, "vector_clip_zip_with_mode", "clip", op, mode)
