"""The filter drops the flits whose tags fail a guard."""

from dataclasses import dataclass

import numpy as np

from accel_emu.errors import HardwareRuleError, MappingError, user_site
from accel_emu.ir import formulas
from accel_emu.ir.formulas import ONE
from accel_emu.layout import placement as placements
from accel_emu.layout.dtypes import Array, u32
from accel_emu.layout.mapping import Spelling
from accel_emu.machine import execute, holes, readback
from accel_emu.machine.ranks import shares
from accel_emu.machine.shape import Shape, read_beside
from accel_emu.machine.storage import Ref, Storage
from accel_emu.tensor_unit import evaluation, groups
from accel_emu.tensor_unit.flow import Flow, Inputs
from accel_emu.tensor_unit.rules import stage
from accel_emu.tensor_unit.vector.chain import chain_of, enter
from accel_emu.tensor_unit.vector.tags import TagGuard, check_guard


def _on_host(flow: Flow, inputs: Inputs) -> tuple[Array, Array]:
    """The values and whether each is defined, by slice, step and lane."""
    ref, shape = evaluation.compute(flow, inputs, user_site()), flow.shape
    undefined = ref.holes(shape.identity)
    own = shares.within(shape.identity, 0, ref.held)
    values = readback.download(ref, own, shape.size, undefined).view(u32)
    sizes = -1, shape["time"].size, shape["packet"].size
    return values.reshape(sizes), readback.defined_mask(shape.size, shape.live, undefined).reshape(
        sizes
    )


@dataclass(frozen=True, eq=False)
class _Compaction:
    """The flits that pass, where only the data tells which those are. The host picks them."""

    values: Flow
    passes: Flow
    shape: Shape

    def compute(self, inputs: Inputs) -> Ref:
        machine, shape, site = inputs.engine.machine, self.shape, user_site()
        if not machine.backend.has_values:
            return Ref(execute.undefined(machine, shape, self.values.dtype, site), shape)
        (values, defined), (passes, known) = (
            _on_host(x, inputs) for x in (self.values, self.passes)
        )
        old = self.values.shape
        live = readback.defined_mask(old.size, old.live, ()).reshape(known.shape)
        # After a flit with an undefined tag, no later flit's place is known.
        live &= np.logical_and.accumulate((known == live).all(axis=2), axis=1)[..., None]
        kept, dropped = ((live & (passes == bit)).any(axis=2) for bit in (1, 0))
        if (kept & dropped).any():
            raise HardwareRuleError(
                "vector_filter drops whole flits, but only some cells of one pass its guard: "
                + old.describe(int(np.argmax(kept & dropped)) * old.pitch)
            )
        steps = shape["time"].size
        if (most := kept.sum(axis=1).max()) > steps:
            raise HardwareRuleError(
                f"vector_filter passes {most} flits in a slice, but `{shape['time']}` has {steps}"
            )
        slices, at = np.nonzero(kept)
        places = slices, kept.cumsum(axis=1)[slices, at] - 1
        result = np.zeros((len(kept), steps, old.pitch), u32)
        codes = np.ones(result.shape, np.uint8)
        result[places], codes[places] = values[slices, at], ~defined[slices, at]
        buffer, dense = machine.backend.upload(result), placements.dense(shape.size)
        storage = Storage(machine, self.values.dtype, shape, site, buffer, dense)
        storage.first_chip = inputs.first_chip
        if machine.check:
            cause = f"the vector_filter of the pass that ends at {site}, which gave it no value"
            mask = holes.Mask.of_codes(codes.ravel(), [holes.Origin(cause, site)])
            storage.holes = holes.read(mask, shape.identity, 1, 0)
        return Ref(storage, shape)


@stage
def vector_filter(flow: Flow, guard: TagGuard, time: Spelling | None) -> Flow:
    flow, (stated,) = enter(flow, "filter"), read_beside(flow.shape, time)
    check_guard(guard, flow.stage)
    chain = chain_of(flow)
    if chain.pair_axis:
        raise HardwareRuleError("vector_filter cannot be used after vector_intra_slice_unzip")
    passes = guard.holds(chain.tag)
    known = [(flow, passes)]
    for group in (0, 1) if chain.toggle_axis else ():
        if chain.toggle_axis and (half := groups.one_group(flow, chain.toggle_axis, group)):
            known.append((half, formulas.substitute(passes, half.fixed_columns(evaluation.PARITY))))
    kept = next((part for part, condition in known if condition == ONE), None)
    if kept and (not stated or stated.equivalent(kept.shape["time"])):
        return kept.but(shape=kept.shaped(time=stated or kept.shape["time"]))
    if not stated:
        raise MappingError(
            "vector_filter needs a `time=` mapping with room for the flits that pass"
        )
    shape = flow.shaped(time=stated)
    source = _Compaction(flow, flow.but(value=passes), shape)
    return flow.reading(source, shape, flow.dtype).but(chain=chain)
