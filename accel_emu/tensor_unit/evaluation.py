"""Computes a flow, as one command."""

from functools import lru_cache
from typing import NamedTuple

from accel_emu.errors import Site, user_site
from accel_emu.ir import formulas
from accel_emu.ir.formulas import Fold, Formula, Source
from accel_emu.layout import placement as placements
from accel_emu.layout.dtypes import i32
from accel_emu.layout.mapping import read
from accel_emu.layout.nest import clip
from accel_emu.layout.plan import Plan
from accel_emu.machine import execute
from accel_emu.machine.execute import Work
from accel_emu.machine.shape import Memory, shape_of
from accel_emu.machine.storage import Ref, Storage
from accel_emu.tensor_unit.flow import Derived, Flow, Inputs


class Job(NamedTuple):
    """A flow with only the columns that its value uses, in the order that programs take them."""

    plan: Plan
    formula: Formula
    columns: tuple[int | Derived, ...]

    def sources(self, inputs: Inputs) -> list[Ref]:
        tensors = inputs.tensors
        return [tensors[c] if isinstance(c, int) else c.compute(inputs) for c in self.columns]


@lru_cache(maxsize=4096)
def job_of(flow: Flow) -> Job:
    parts = list(formulas.walk(flow.value))
    orders = {part.order for part in parts if isinstance(part, Fold)}
    columns = dict(zip(flow.sources, flow.columns, strict=True))
    used = [source for source in columns if source in parts and source not in orders]
    kept = [*(used or [formulas.FIRST]), *sorted(orders, key=lambda order: -order.index)]
    nests = list(flow.plan.nests)
    for source, column in columns.items():
        if column is None and source not in orders:
            nests = clip(nests, 1 + source.index, 1)[0]
    plan = Plan(tuple(n.select(0, *(1 + each.index for each in kept)).merged() for n in nests))
    formula = formulas.substitute(flow.value, {old: Source(new) for new, old in enumerate(kept)})
    return Job(plan, formula, tuple(c for each in kept if (c := columns[each]) is not None))


def compute(flow: Flow, inputs: Inputs, site: Site) -> Ref:
    job = job_of(flow)
    work = tuple.__new__(Work, (job.formula, inputs.scalars))  # twice as fast as Work(...)
    storage = execute.produce(
        job.sources(inputs),
        job.plan,
        flow.shape,
        flow.dtype,
        site,
        work,
        True,
        None,
        inputs.first_chip,
    )
    return tuple.__new__(Ref, (storage, flow.shape, 0, False, None))


class _Parity:
    """A source whose value is its position, 0 or 1."""

    def compute(self, inputs: Inputs) -> Ref:
        machine, shape = inputs.engine.machine, shape_of(Memory.HOST, {"element": read("2")})
        buffer = machine.backend.zero_and_one()
        return Ref(Storage(machine, i32, shape, user_site(), buffer, placements.dense(2)), shape)


PARITY = _Parity()
