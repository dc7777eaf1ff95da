"""The lane-wise operations. One row defines an operation for both emitters and for the tests."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Operation(NamedTuple):
    """Templates are keyed by the kinds of operand that they serve.

    `{0}`, `{1}` and `{2}` are the arguments. In LLVM `{t}` is the last one's type and `{b}` the
    matching boolean type; in CUDA `{u}` is its unsigned type, at least 32 bits wide.
    """

    reference: Callable[..., Any]
    llvm: dict[str, str]
    cuda: dict[str, str]
    gives_boolean: bool = False


def _binary(**instructions: str) -> dict[str, str]:
    return {kinds: f"{name} {{t}} {{0}}, {{1}}" for kinds, name in instructions.items()}


def _wrapping(symbol: str, intrinsic: str) -> dict[str, str]:
    # Signed overflow is undefined in C++, and plain float operators may be fused.
    return {"iu": f"({{u}}){{0}} {symbol} ({{u}}){{1}}", "f": f"{intrinsic}({{0}}, {{1}})"}


def _comparison(reference: Callable[..., Any], symbol: str, **predicates: str) -> Operation:
    return Operation(reference, _binary(**predicates), {"iuf": f"{{0}} {symbol} {{1}}"}, True)


OPERATIONS = {
    "add": Operation(np.add, _binary(iu="add", f="fadd"), _wrapping("+", "__fadd_rn")),
    "sub": Operation(np.subtract, _binary(iu="sub", f="fsub"), _wrapping("-", "__fsub_rn")),
    "mul": Operation(np.multiply, _binary(iu="mul", f="fmul"), _wrapping("*", "__fmul_rn")),
    # The divisor must not be zero, and a shift must be narrower than the type.
    "div": Operation(np.floor_divide, _binary(u="udiv"), {"u": "{0} / {1}"}),
    "rem": Operation(np.remainder, _binary(u="urem"), {"u": "{0} % {1}"}),
    "shl": Operation(np.left_shift, _binary(iu="shl"), {"iu": "({u}){0} << {1}"}),
    "shr": Operation(np.right_shift, _binary(i="ashr", u="lshr"), {"iu": "{0} >> {1}"}),
    "and": Operation(np.bitwise_and, _binary(iub="and"), {"iub": "{0} & {1}"}),
    "or": Operation(np.bitwise_or, _binary(iub="or"), {"iub": "{0} | {1}"}),
    "xor": Operation(np.bitwise_xor, _binary(iub="xor"), {"iub": "{0} ^ {1}"}),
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
