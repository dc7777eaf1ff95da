"""A pass through the Tensor Unit, stage by stage."""

from typing import Any

import numpy as np

from accel_emu.errors import Site, user_site
from accel_emu.layout import dtypes
from accel_emu.layout.dtypes import NAMES, DType, as_dtype, scalar_bits
from accel_emu.layout.mapping import Mapping, read, scope_of, spell
from accel_emu.machine import execute, readback, transfers
from accel_emu.machine.dm import DmTensor, DmTensorViewMut
from accel_emu.machine.execute import Work
from accel_emu.machine.machine import integer
from accel_emu.machine.shape import Memory
from accel_emu.machine.storage import Ref
from accel_emu.machine.tensor import Text, destination
from accel_emu.tensor_unit import (
    adapter,
    cast,
    collect,
    commit,
    contraction,
    endings,
    evaluation,
    fetch,
    switch,
    transpose,
)
from accel_emu.tensor_unit.adapter import Offset
from accel_emu.tensor_unit.contraction import LaneMode
from accel_emu.tensor_unit.endings import Ending
from accel_emu.tensor_unit.registers import TrfTensor, VrfTensor
from accel_emu.tensor_unit.vector.stream import VectorStages


class Stream(VectorStages):
    """A tensor in flight. Each stage consumes it; a mapping that follows from it may be omitted."""

    __slots__ = ()

    @property
    def dtype(self) -> DType | Offset:
        return Offset(self._flow.dtype) if self._flow.is_offset else self._flow.dtype

    @property
    def slice(self) -> Mapping:
        return self._flow.shape["slice"]

    @property
    def time(self) -> Mapping:
        return self._flow.shape.levels.get("time") or read("1")

    @property
    def packet(self) -> Mapping:
        return self._flow.shape.levels.get("packet") or self._flow.shape["element"]

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of `peek()`'s dimensions."""
        shape, chain = self._flow.shape, self._flow.chain
        pair = [chain.pair_axis] if chain and chain.second and chain.pair_axis else []
        used = {*shape.axes, *(each.expression for each in pair)}
        return tuple(axis.name for axis in scope_of(shape.mapping, *pair) if axis in used)

    def peek(self, *axes: str) -> "np.ma.MaskedArray[Any, Any]":
        """The values after this stage, as a tensor's `peek` gives them. The stream stays usable."""
        flow, chain = self._flow, self._flow.chain
        flow = flow.but(dtype=dtypes.i32) if flow.is_offset else flow
        if not chain or not chain.second:
            return readback.peek(evaluation.compute(flow, self._inputs, user_site()), axes)
        order, pair = readback.ordered(self.axes, axes), str(chain.pair_axis)
        others = tuple(name for name in order if name != pair)
        groups = (
            evaluation.compute(each, self._inputs, user_site())
            for each in (flow, flow.but(value=chain.second))
        )
        return np.ma.stack([readback.peek(each, others) for each in groups], order.index(pair))

    def __repr__(self) -> str:
        name = self.dtype if isinstance(self.dtype, Offset) else NAMES[self.dtype]
        return f"Stream(after {self._flow.stage}, {name}, {self._flow.shape})"

    def fetch(self, *, time: Text = None, packet: Text = None) -> "Stream":
        """Reads every live cell. Parts of axes that the tensor lacks repeat it."""
        return self._then(fetch.fetch, spell(time), spell(packet))

    def fetch_mask(self, *, time: Text = None, packet: Text = None) -> "Stream":
        """Zeroes the padding, so that `#` becomes `#{0}`."""
        return self._then(adapter.fetch_mask, spell(time), spell(packet))

    def fetch_table_lookup(self, dtype: Any) -> "Stream":
        """Decodes f4e2m1 to either f8, or either f8 to bf16."""
        return self._then(adapter.fetch_table_lookup, as_dtype(dtype))

    def fetch_cast(self, dtype: Any) -> "Stream":
        """Widens to i32 or f32, or narrows f32 to bf16."""
        return self._then(cast.fetch_cast, as_dtype(dtype))

    def fetch_zero_point_sub(self, zero_point: int, *, dtype: Offset | None = None) -> "Stream":
        """Turns i4 into i5 or i8 into i9, which only a contraction takes."""
        scalars, narrow = self._inputs.scalars, self._flow.dtype
        if narrow in (dtypes.i4, dtypes.i8):
            scalar_bits(integer(zero_point, "the zero point"), narrow)
        stream = self._then(adapter.fetch_zero_point_sub, len(scalars), dtype)
        stream._inputs = self._inputs._replace(scalars=(*scalars, int(zero_point)))
        return stream

    def switch(self, config: Any, *, slice: Text = None, time: Text = None) -> "Stream":
        """Moves packets between slices, as an `ae.SwitchConfig` says."""
        return self._then(switch.switch, config, spell(slice), spell(time))

    def collect(self, *, time: Text = None, packet: Text = None) -> "Stream":
        """Pads packets to whole flits, and makes each flit a time step."""
        return self._then(collect.collect, spell(time), spell(packet))

    def contract_outer(self, trf: TrfTensor, *, time: Text = None, packet: Text = None) -> "Stream":
        """Multiplies packets of one or two flits by the TRF tensor, in every lane."""
        ref, tensors = self._register("contract_outer", trf, Memory.TRF), self._inputs.tensors
        weights = len(tensors), ref.shape, ref.storage.dtype, ref.storage.is_masked
        stream = self._then(contraction.contract_outer, weights, spell(time), spell(packet))
        stream._inputs = self._inputs._replace(tensors=(*tensors, ref))
        return stream

    def contract_packet(self, *, packet: Text = None) -> "Stream":
        """Sums the innermost part of each packet, leaving `packet`."""
        return self._then(contraction.contract_packet, spell(packet))

    def contract_time(self, *, time: Text = None) -> "Stream":
        """Sums over the terms of time that `time` leaves out."""
        return self._then(contraction.contract_time, spell(time))

    def contract_lane(self, mode: LaneMode, *, time: Text = None, packet: Text = None) -> "Stream":
        """Puts the lanes into the packet (`INTERLEAVED`) or into time (`SEQUENTIAL`)."""
        return self._then(contraction.contract_lane, mode, spell(time), spell(packet))

    def cast(self, dtype: Any, *, packet: Text = None) -> "Stream":
        """Narrows i32 or f32, and pads the packet back to a flit."""
        return self._then(cast.cast, as_dtype(dtype), spell(packet))

    def transpose(self, *, time: Text = None, packet: Text = None) -> "Stream":
        """Makes a few steps of time the packet, and the packet's cells steps of time."""
        return self._then(transpose.transpose, spell(time), spell(packet))

    def commit_trim(self, *, packet: Text = None) -> "Stream":
        """Keeps the first 8, 16, 24 or 32 bytes of each flit."""
        return self._then(commit.commit_trim, spell(packet))

    def commit_cast(self, dtype: Any = dtypes.bf16) -> "Stream":
        """Narrows f32 to bf16, on `ctx.main`."""
        return self._then(commit.commit_cast, as_dtype(dtype))

    def commit_cast_relu(self, dtype: Any = dtypes.bf16) -> "Stream":
        """As `commit_cast`, with zero for every negative value."""
        return self._then(commit.commit_cast_relu, as_dtype(dtype))

    def commit_valid_count_pack(self, count: int) -> "Stream":
        """Commits only the first `count` cells of each packet, on `ctx.sub`."""
        return self._then(commit.commit_valid_count_pack, integer(count, "the valid count"))

    def to_trf(self, *, lane: Text = None, element: Text = None) -> TrfTensor:
        """Ends the pass in the TRF. `lane` is the outermost part of time, by default `1`."""
        result = self._store(endings.to_trf(self._flow, spell(lane), spell(element)), user_site())
        result.storage.is_masked = self._flow.is_masked
        return TrfTensor(result)

    def to_vrf(self, *, element: Text = None) -> VrfTensor:
        """Ends the pass in the VRF. `element` defaults to time, then packet."""
        return VrfTensor(self._store(endings.to_vrf(self._flow, spell(element)), user_site()))

    def commit(self, *, element: Text = None) -> DmTensor:
        """Ends the pass in a new DM tensor. `element` defaults to time, then packet."""
        return DmTensor(self._store(endings.commit(self._flow, spell(element)), user_site()))

    def commit_view(self, dst: DmTensorViewMut) -> None:
        """Ends the pass in a view, which may be of the tensor that the pass reads."""
        name, tensors = "commit_view", self._inputs.tensors
        target = destination(dst, Memory.DM, name)
        ending = endings.commit_view(self._flow, target.shape)
        if self._consumed_by:
            self._refuse_reuse(name)
        self._check_beside(name, "the destination", target.corner)
        transfers.check_destination(target, tensors[0], self._flow.dtype, name)
        target.storage.machine.use(target.storage.lease, *(each.storage.lease for each in tensors))
        self._write(target, ending)
        self._record(ending, user_site(), target)

    def _write(self, target: Ref, ending: Ending) -> None:
        job = evaluation.job_of(ending.flow)
        work = Work(job.formula, self._inputs.scalars)
        execute.write(target, job.sources(self._inputs), job.plan, work, ending.only)
        if ending.zeros:
            target.storage.store_padding()
            execute.write(target, [], ending.zeros, Work(scalars=(0,)), ending.zeros.nests)

    def _store(self, ending: Ending, site: Site) -> Ref:
        flow, inputs = ending.flow, self._inputs
        machine, shape = inputs.engine.machine, flow.shape
        if self._consumed_by:
            self._refuse_reuse(flow.stage)
        self._check_beside(flow.stage, "a new tensor")
        if ending.only or ending.zeros:
            result = Ref(execute.undefined(machine, shape, flow.dtype, site), shape)
            self._write(result, ending)
        else:
            result = evaluation.compute(flow, inputs, site)
        lease = execute.lease_for(result.storage, ending.room)
        others = [each.storage.lease for each in inputs.tensors]
        # The scheduler can put off a plain load of the VRF until its first use.
        is_put_off = shape.memory is Memory.VRF and self._flow.stage == "collect"
        machine.use(None if is_put_off else lease, *others)
        self._record(ending, site, result)
        return result

    def _record(self, ending: Ending, site: Site, target: Ref) -> None:
        engine, self._consumed_by = self._inputs.engine, ending.flow.stage
        engine.machine.trace.record(
            self._consumed_by, engine.name, ending.route, ending.nbytes, site, ending, target,
            *self._inputs.tensors,
        )  # fmt: skip
