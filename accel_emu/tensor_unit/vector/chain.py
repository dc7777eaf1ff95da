"""The state of a stream inside the Vector engine, and the order of that engine's stages."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from accel_emu.errors import HardwareRuleError
from accel_emu.ir import alu, formulas
from accel_emu.ir.formulas import ZERO, Apply, Fold, Formula
from accel_emu.ir.numerics import CASTS, flush, one_nan, widen_bf16
from accel_emu.layout.dtypes import NAMES, DType, bf16, f32
from accel_emu.layout.mapping import Mapping
from accel_emu.machine.shape import Shape
from accel_emu.tensor_unit.flow import Flow
from accel_emu.tensor_unit.rules import flit_cells
from accel_emu.tensor_unit.vector.operations import FAMILIES, Named
from accel_emu.tensor_unit.vector.tags import BITS_IN_A_TAG

_ORDER = (
    "tag", "logic", "fxp", "fxp_to_fp", "narrow", "fp", "intra_slice_reduce", "fp_div", "widen",
    "fp_to_fxp", "clip", "filter",
)  # fmt: skip
_REPEATED = ("logic", "fxp", "fp", "clip")
_HALF_WIDE = ("fp", "intra_slice_reduce", "fp_div", "widen")
_BEFORE_REDUCER = ("init", "logic", "fxp", "fxp_to_fp", "widen", "fp_to_fxp", "clip")
NO_TAG = (ZERO,) * BITS_IN_A_TAG


class Stashed(NamedTuple):
    value: Formula
    dtype: DType
    lanes: int


class Chain(NamedTuple):
    counted: Shape  # as the chain began, which is where valid cells are counted
    step: str = "init"
    tag: tuple[Formula, ...] = NO_TAG
    units: tuple[tuple[str, Named], ...] = ()  # the ALUs in use, each with its operation
    stash: Stashed | str | None = None  # text says why it is gone
    second: Formula | None = None  # group 1's value, until a zip
    pair_axis: Mapping | None = None
    toggle_axis: Mapping | None = None
    has_tag: bool = False
    has_reduced_slices: bool = False


def chain_of(flow: Flow) -> Chain:
    assert flow.chain
    return flow.chain


def changed(flow: Flow, **changes: Any) -> Flow:
    return flow.but(chain=chain_of(flow)._replace(**changes))


def each_group(flow: Flow, change: Callable[[Formula], Formula]) -> Flow:
    second = chain_of(flow).second
    return changed(flow.but(value=change(flow.value)), second=second and change(second))


def _misplaced(chain: Chain, step: str) -> str | None:
    """Why a step cannot come next."""
    if step == "inter_slice_reduce":
        if chain.has_reduced_slices:
            return "a pass has one inter-slice reduction"
        allowed = chain.step in _BEFORE_REDUCER
        return None if allowed else f"it follows one of {', '.join(_BEFORE_REDUCER)}"
    if chain.step == "init" and step != "tag":
        return "start with vector_intra_slice_tag, _unzip or vector_inter_slice_reduce"
    if chain.step == "filter" and step != "final":
        return "the next stage is vector_final"
    if step == "tag":
        return "a pass has one intra-slice chain" if chain.has_tag else None
    if step in ("filter", "final"):
        return None
    if chain.step == "inter_slice_reduce":
        return f"the next stage is vector_{'final' if chain.has_tag else 'intra_slice_tag'}"
    if _ORDER.index(step) < _ORDER.index(chain.step) + (step not in _REPEATED):
        return f"the order is {', '.join(_ORDER)}; do this in another pass"
    return None


def enter(flow: Flow, step: str, on_pairs: bool = False) -> Flow:
    """Moves on to a step, if the stream is in turn and has that step's width."""
    chain, packet = chain_of(flow), flow.shape["packet"]

    def refuse(problem: str) -> NoReturn:
        raise HardwareRuleError(f"{flow.stage} {problem}")

    if reason := _misplaced(chain, step):
        refuse(f"cannot follow the Vector engine's {chain.step} stage: {reason}")
    if chain.second and not on_pairs:
        refuse("cannot take a pair of groups; merge them first, with a _zip method")
    lanes = flit_cells(flow.geometry, f32) // (2 if step in _HALF_WIDE else 1)
    if packet.size != lanes:
        verbs = "narrow_split or _narrow_trim" if packet.size > lanes else "widen_concat or _pad"
        refuse(f"takes {lanes} lanes, but `{packet}` has {packet.size}; use vector_{verbs} first")
    return changed(flow, step=step)


def check_type(flow: Flow, *dtypes: DType) -> None:
    if flow.dtype not in dtypes:
        raise HardwareRuleError(
            f"{flow.stage} takes {' or '.join(NAMES[each] for each in dtypes)}, not "
            f"{NAMES[flow.dtype]}; convert it first, or use vector_reinterpret"
        )


def check_operation(flow: Flow, family: str, op: object) -> None:
    check_type(flow, *FAMILIES[family])
    if not isinstance(op, kind := FAMILIES[family][flow.dtype]):
        raise HardwareRuleError(
            f"{flow.stage} on {NAMES[flow.dtype]} takes an ae.{kind.__name__}, not {op!r}"
        )


def flushed(value: Formula) -> Formula:
    """A float as the ALUs see it. They treat all NaNs alike, so only the last result needs one."""
    if isinstance(value, Apply) and value.function is one_nan:
        (value,) = value.arguments
    if isinstance(value, Apply) and value.function is CASTS[bf16, f32]:
        return formulas.apply(widen_bf16, *value.arguments)
    is_clean = isinstance(value, Apply | Fold) and value.function in alu.FLUSHING
    return value if is_clean else formulas.apply(flush, value)
