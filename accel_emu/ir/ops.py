"""The lane-wise operations. One row defines an operation for both emitters and for the tests."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Operation(NamedTuple):
    """Templates are keyed by the kinds of operand that they serve.

    `{0}`, `{1}` and `{2}` are the arguments. In LLVM `{t}` is the last one's type and `{b}` the
    matching boolean type, and lines before the last may define names that start with `{x}`. In
    CUDA `{u}` is its unsigned type, at least 32 bits wide.
    """

    reference: Callable[..., Any]
    llvm: dict[str, str]
    cuda: dict[str, str]
    gives_boolean: bool = False
    arity: int = 2


def _binary(**instructions: str) -> dict[str, str]:
    return {kinds: f"{name} {{t}} {{0}}, {{1}}" for kinds, name in instructions.items()}


def _wrapping(symbol: str) -> dict[str, str]:
    # Signed overflow is undefined in C++. Floats are compiled with fusing turned off.
    return {"iu": f"({{u}}){{0}} {symbol} ({{u}}){{1}}", "f": f"{{0}} {symbol} {{1}}"}


def _comparison(reference: Callable[..., Any], symbol: str, **predicates: str) -> Operation:
    return Operation(reference, _binary(**predicates), {"iuf": f"{{0}} {symbol} {{1}}"}, True)


def _intrinsic(name: str, arity: int, flags: str = "") -> str:
    arguments = ", ".join(f"{{t}} {{{index}}}" for index in range(arity))
    return f"call {{t}} @llvm.{name}({arguments}{flags})"


def _float(reference: Callable[..., Any], llvm: str, cuda: str, arity: int = 1) -> Operation:
    arguments = ", ".join(f"{{{index}}}" for index in range(arity))
    return Operation(
        reference, {"f": _intrinsic(llvm, arity)}, {"f": f"{cuda}({arguments})"}, arity=arity
    )


def _extreme(name: str, wins: str, symbol: str, test: Callable[..., Any]) -> Operation:
    """A NaN loses to a number, and of two equal values the first is kept."""
    floats = (
        f"{{x}}.a = fcmp o{wins} {{t}} {{1}}, {{0}}\n{{x}}.b = fcmp uno {{t}} {{0}}, {{0}}\n"
        "{x}.c = or {b} {x}.a, {x}.b\nselect {b} {x}.c, {t} {1}, {t} {0}"
    )
    return Operation(
        lambda x, y: np.where(test(y, x) | (x != x), y, x),
        {"i": _intrinsic(f"s{name}", 2), "u": _intrinsic(f"u{name}", 2), "f": floats},
        {"iuf": f"{{1}} {symbol} {{0}} || {{0}} != {{0}} ? {{1}} : {{0}}"},
    )


def _fused(x: Any, y: Any, z: Any) -> Any:
    exact = x.astype(np.longdouble) * y + z
    return exact.astype(x.dtype)


def _leading_zeros(x: Any) -> Any:
    return sum(x >> shift == 0 for shift in range(8 * x.itemsize))


# LLVM 22 takes 0 / 0 for 0 in lanes that it knows to be zero, so it must not see the dividend.
_DIVISION = f"{{x}}.a = {_intrinsic('arithmetic.fence', 1)}\nfdiv {{t}} {{x}}.a, {{1}}"

OPERATIONS = {
    "copy": Operation(np.copy, {"iufb": "bitcast {t} {0} to {t}"}, {"iufb": "{0}"}, arity=1),
    "add": Operation(np.add, _binary(iu="add", f="fadd"), _wrapping("+")),
    "sub": Operation(np.subtract, _binary(iu="sub", f="fsub"), _wrapping("-")),
    "mul": Operation(np.multiply, _binary(iu="mul", f="fmul"), _wrapping("*")),
    # The divisor must not be zero, and a shift must be narrower than the type.
    "div": Operation(np.floor_divide, _binary(u="udiv"), {"u": "{0} / {1}"}),
    "rem": Operation(np.remainder, _binary(u="urem"), {"u": "{0} % {1}"}),
    "shl": Operation(np.left_shift, _binary(iu="shl"), {"iu": "({u}){0} << {1}"}),
    "shr": Operation(np.right_shift, _binary(i="ashr", u="lshr"), {"iu": "{0} >> {1}"}),
    "and": Operation(np.bitwise_and, _binary(iub="and"), {"iub": "{0} & {1}"}),
    "or": Operation(np.bitwise_or, _binary(iub="or"), {"iub": "{0} | {1}"}),
    "xor": Operation(np.bitwise_xor, _binary(iub="xor"), {"iub": "{0} ^ {1}"}),
    "fdiv": Operation(np.divide, {"f": _DIVISION}, {"f": "{0} / {1}"}),
    "fma": _float(_fused, "fma", "fused", 3),
    "sqrt": _float(np.sqrt, "sqrt", "root"),
    "floor": _float(np.floor, "floor", "rounded_down"),
    "rint": _float(np.rint, "rint", "rounded"),
    "min": _extreme("min", "lt", "<", np.less),
    "max": _extreme("max", "gt", ">", np.greater),
    "count_ones": Operation(
        np.bitwise_count, {"u": _intrinsic("ctpop", 1)}, {"u": "__popcll({0})"}, arity=1
    ),
    "leading_zeros": Operation(
        _leading_zeros,
        {"u": _intrinsic("ctlz", 1, ", i1 false")},
        {"u": "__clzll({0}) - 64 + 8 * sizeof({0})"},
        arity=1,
    ),
    "trailing_zeros": Operation(
        lambda x: np.bitwise_count((x - 1) & ~x),
        {"u": _intrinsic("cttz", 1, ", i1 false")},
        {"u": "{0} ? __ffsll({0}) - 1 : 8 * sizeof({0})"},
        arity=1,
    ),
    "lt": _comparison(np.less, "<", i="icmp slt", u="icmp ult", f="fcmp olt"),
    "le": _comparison(np.less_equal, "<=", i="icmp sle", u="icmp ule", f="fcmp ole"),
    "eq": _comparison(np.equal, "==", iu="icmp eq", f="fcmp oeq"),
    "select": Operation(
        np.where, {"iufb": "select {b} {0}, {t} {1}, {t} {2}"}, {"iufb": "{0} ? {1} : {2}"}
    ),
}


def template(templates: dict[str, str], kind: str) -> str:
    (text,) = (text for kinds, text in templates.items() if kind in kinds)
    return text
