"""A pass through the Tensor Unit, stage by stage."""

import enum
from typing import Any

import numpy as np

from accel_emu.errors import HardwareRuleError, user_site
from accel_emu.layout.dtypes import NAMES, DType, as_dtype, byte_size
from accel_emu.layout.mapping import Mapping, read, spell
from accel_emu.layout.plan import Plan
from accel_emu.machine import execute, readback, rules, transfers
from accel_emu.machine.capacity import Lease
from accel_emu.machine.dm import DmTensor, DmTensorViewMut
from accel_emu.machine.machine import Engine, check_engine
from accel_emu.machine.shape import Memory, Shape
from accel_emu.machine.storage import Ref
from accel_emu.machine.tensor import Text, destination, operand
from accel_emu.tensor_unit import cast, collect, commit, contraction, fetch, products, vector
from accel_emu.tensor_unit.contraction import Contraction, LaneMode
from accel_emu.tensor_unit.flow import Flow
from accel_emu.tensor_unit.registers import TrfTensor, VrfTensor

_NEXT_STAGES = {
    "begin": ("fetch",),
    "fetch": ("fetch_cast", "collect"),
    "fetch_cast": ("collect",),
    "collect": ("to_trf", "to_vrf", "contract_outer", "vector_init", "cast", "commit_trim"),
    "contract_outer": ("contract_packet",),
    "contract_packet": ("contract_time",),
    "contract_time": ("contract_lane",),
    "contract_lane": ("vector_init", "cast", "commit_trim"),
    "vector_init": ("vector_intra_slice_tag",),
    "vector_intra_slice_tag": ("vector_fxp", "vector_narrow_split", "vector_clip", "vector_final"),
    "vector_fxp": ("vector_narrow_split", "vector_clip", "vector_final"),
    "vector_narrow_split": ("vector_fp_binary", "vector_widen_concat"),
    "vector_fp_binary": ("vector_widen_concat",),
    "vector_widen_concat": ("vector_clip", "vector_final"),
    "vector_clip": ("vector_final",),
    "vector_final": ("to_vrf", "cast", "commit_trim"),
    "cast": ("commit_trim",),
    "commit_trim": ("commit", "commit_view"),
}


class Stream:
    """A tensor in flight. Each stage consumes it; a mapping that follows from it may be omitted."""

    __slots__ = ("_consumed_by", "_corner", "_engine", "_stage", "_state")

    def __init__(
        self, engine: Engine, corner: tuple[int, ...], stage: str, state: Flow | Contraction
    ) -> None:
        self._corner = corner
        self._engine, self._stage, self._state = engine, stage, state
        self._consumed_by: str | None = None

    def _enter(self, stage: str) -> Any:
        """The state that a stage starts from, if the stage may come next."""
        if self._consumed_by:
            raise HardwareRuleError(
                f"{stage} cannot use this stream, which {self._consumed_by} has consumed; "
                "begin another pass"
            )
        if stage not in _NEXT_STAGES[self._stage]:
            raise HardwareRuleError(
                f"{stage} cannot follow {self._stage}; "
                f"the next stage is {' or '.join(_NEXT_STAGES[self._stage])}"
            )
        return self._state

    def _after(self, stage: str, state: Flow | Contraction) -> "Stream":
        self._consumed_by = stage
        return Stream(self._engine, self._corner, stage, state)

    def _check_beside(self, stage: str, role: str, corner: tuple[int, ...] = (0, 0, 0)) -> None:
        rules.check_same_corner(stage, self._corner, corner, ("the pass", role))

    @property
    def _shape(self) -> Shape:
        state = self._state
        return state.shape if isinstance(state, Flow) else state.sums.result

    @property
    def dtype(self) -> DType:
        state = self._state
        return state.dtype if isinstance(state, Flow) else products.ACCUMULATORS[state.left.dtype]

    @property
    def time(self) -> Mapping:
        return self._shape.levels.get("time") or read("1")

    @property
    def packet(self) -> Mapping:
        return self._shape.levels.get("packet") or self._shape["element"]

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of `peek()`'s dimensions."""
        return tuple(axis.name for axis in self._shape.axes)

    def peek(self, *axes: str) -> "np.ma.MaskedArray[Any, Any]":
        """The values after this stage, as a tensor's `peek` gives them. The stream stays usable."""
        flow = self._state if isinstance(self._state, Flow) else self._state.computed()
        return readback.peek(flow.computed(flow.shape.identity, flow.shape), axes)

    def __repr__(self) -> str:
        return f"Stream(after {self._stage}, {NAMES[self.dtype]}, {self._shape})"

    def fetch(self, *, time: Text = None, packet: Text = None) -> "Stream":
        """Reads every live cell. Parts of axes that the tensor lacks repeat it."""
        return self._after("fetch", fetch.fetch(self._enter("fetch"), spell(time), spell(packet)))

    def fetch_cast(self, dtype: Any) -> "Stream":
        """Widens to i32 or f32, or narrows f32 to bf16."""
        stage = "fetch_cast"
        return self._after(stage, cast.convert(self._enter(stage), as_dtype(dtype), stage))

    def collect(self, *, time: Text = None, packet: Text = None) -> "Stream":
        """Pads packets to whole flits, and makes each flit a time step."""
        flow: Flow = self._enter("collect")
        geometry = flow.machine.geometry
        shape = collect.collected(geometry, flow.shape, flow.dtype, spell(time), spell(packet))
        return self._after("collect", flow.restated(shape, "collect"))

    def contract_outer(self, trf: TrfTensor, *, time: Text = None, packet: Text = None) -> "Stream":
        """Multiplies packets of one or two flits by the TRF tensor, in every lane."""
        stage = "contract_outer"
        flow = self._enter(stage)
        check_engine(self._engine, None, stage, ("main",))
        self._check_beside(stage, "the TRF tensor")
        weights = operand(trf, Memory.TRF, f"the operand of {stage}")
        return self._after(stage, contraction.outer(flow, weights, spell(time), spell(packet)))

    def contract_packet(self, *, packet: Text = None) -> "Stream":
        """Sums the innermost part of each packet, leaving `packet`."""
        state: Contraction = self._enter("contract_packet")
        sums = contraction.sum_packet(self._engine.machine.geometry, state.sums, spell(packet))
        return self._after("contract_packet", state._replace(sums=sums))

    def contract_time(self, *, time: Text = None) -> "Stream":
        """Sums over the terms of time that `time` leaves out."""
        state: Contraction = self._enter("contract_time")
        sums = contraction.sum_time(state.sums, spell(time))
        return self._after("contract_time", state._replace(sums=sums))

    def contract_lane(self, mode: LaneMode, *, time: Text = None, packet: Text = None) -> "Stream":
        """Puts the lanes into the packet (`INTERLEAVED`) or into time (`SEQUENTIAL`)."""
        state = self._enter("contract_lane")
        flow = contraction.fold_lanes(state, mode, spell(time), spell(packet))
        return self._after("contract_lane", flow)

    def vector_init(self) -> "Stream":
        return self._after("vector_init", vector.init(self._enter("vector_init")))

    def vector_intra_slice_tag(self, mode: vector.TagMode) -> "Stream":
        stage = "vector_intra_slice_tag"
        return self._after(stage, vector.tag(self._enter(stage), mode))

    def _binary(self, stage: str, op: enum.Enum, other: VrfTensor | float) -> "Stream":
        if isinstance(other, VrfTensor):
            self._check_beside(stage, "the VRF tensor")
        return self._after(stage, vector.binary(self._enter(stage), stage, op, other))

    def vector_fxp(self, op: vector.FxpBinaryOp, operand: VrfTensor | int) -> "Stream":
        return self._binary("vector_fxp", op, operand)

    def vector_narrow_split(self, *, time: Text = None, packet: Text = None) -> "Stream":
        stage = "vector_narrow_split"
        return self._after(
            stage, vector.narrow_split(self._enter(stage), spell(time), spell(packet))
        )

    def vector_fp_binary(self, op: vector.FpBinaryOp, operand: VrfTensor | float) -> "Stream":
        return self._binary("vector_fp_binary", op, operand)

    def vector_widen_concat(self, *, time: Text = None, packet: Text = None) -> "Stream":
        stage = "vector_widen_concat"
        return self._after(
            stage, vector.widen_concat(self._enter(stage), spell(time), spell(packet))
        )

    def vector_clip(
        self, op: vector.ClipBinaryOpI32 | vector.ClipBinaryOpF32, operand: VrfTensor | float
    ) -> "Stream":
        return self._binary("vector_clip", op, operand)

    def vector_final(self) -> "Stream":
        return self._after("vector_final", self._enter("vector_final"))

    def cast(self, dtype: Any, *, packet: Text = None) -> "Stream":
        """Narrows i32 or f32, and pads the packet back to a flit."""
        return self._after("cast", cast.cast(self._enter("cast"), as_dtype(dtype), spell(packet)))

    def commit_trim(self, *, packet: Text = None) -> "Stream":
        """Keeps the first 8, 16, 24 or 32 bytes of each flit."""
        flow: Flow = self._enter("commit_trim")
        shape = commit.trimmed(flow.machine.geometry, flow.shape, flow.dtype, spell(packet))
        return self._after("commit_trim", flow.relabelled(shape))

    def to_trf(self, *, lane: Text = None, element: Text = None) -> TrfTensor:
        """Ends the pass in the TRF. `lane` is the outermost part of time, by default `1`."""
        flow: Flow = self._enter("to_trf")
        shape, plan = collect.in_trf(flow.machine.geometry, flow.shape, spell(lane), spell(element))
        return TrfTensor(self._store("to_trf", flow, shape, plan))

    def to_vrf(self, *, element: Text = None) -> VrfTensor:
        """Ends the pass in the VRF. `element` defaults to time, then packet."""
        flow: Flow = self._enter("to_vrf")
        shape, plan = collect.in_vrf(flow.shape, flow.dtype, spell(element))
        return VrfTensor(self._store("to_vrf", flow, shape, plan))

    def commit(self, *, element: Text = None) -> DmTensor:
        """Ends the pass in a new DM tensor. `element` defaults to time, then packet."""
        flow: Flow = self._enter("commit")
        shape = commit.committed(flow.shape, spell(element))
        plan = commit.plan_commit(flow.machine.geometry, flow.shape, shape, flow.dtype)
        return DmTensor(self._store("commit", flow, shape, plan))

    def commit_view(self, dst: DmTensorViewMut) -> None:
        """Ends the pass in a view, which may be of the tensor that the pass reads."""
        stage = "commit_view"
        flow: Flow = self._enter(stage)
        target = destination(dst, Memory.DM, stage)
        self._check_beside(stage, "the destination", target.corner)
        transfers.check_destination(target, flow.sources[0], flow.dtype, stage)
        plan = commit.plan_commit(flow.machine.geometry, flow.shape, target.shape, flow.dtype)
        flow.machine.use(target.storage.lease, *flow.leases)
        execute.write(target, flow.sources, flow.widened(plan), flow.work)
        self._record(stage, Memory.DM, plan)

    def _store(self, stage: str, flow: Flow, shape: Shape, plan: Plan) -> Ref:
        machine, site = flow.machine, user_site()
        self._check_beside(stage, "a new tensor")
        nbytes = rules.footprint(machine.geometry, shape, flow.dtype)
        result = flow.computed(plan, shape)
        result.storage.lease = Lease(machine.memories[shape.memory], (nbytes, site, shape))
        machine.use(result.storage.lease, *flow.leases)
        self._record(stage, shape.memory, plan)
        return result

    def _record(self, stage: str, memory: Memory, plan: Plan) -> None:
        route, nbytes = transfers.route(Memory.DM, memory), byte_size(self.dtype, plan.cells)
        self._engine.machine.trace.record(stage, self._engine.name, route, nbytes, user_site())
        self._consumed_by = stage
