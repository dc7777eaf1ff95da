"""The starts and ends of passes that the workloads share."""

import math
from typing import Any, NamedTuple

import accel_emu as ae

TIMES = ae.FpBinaryOp.MulF(ae.FpMulAlu.MUL0)
TIMES_AGAIN = ae.FpBinaryOp.MulF(ae.FpMulAlu.MUL1)
INTEGERS = ae.i4, ae.i8, ae.i16, ae.i32
_TURN = ae.axes(_turn=2)("_turn")
_LANES = 8


class Term(NamedTuple):
    """A term of a mapping."""

    text: str
    size: int

    def __str__(self) -> str:
        return self.text

    def first(self, length: int) -> "Term":
        return self if length == self.size else Term(f"{self} = {length}", length)

    def blocks(self, length: int) -> list[tuple[int, "Term"]]:
        """Each block's start, and the term that a tile of it has."""
        return [(at, self.first(min(length, self.size - at))) for at in range(0, self.size, length)]

    def split(self, inner: int) -> tuple["Term", "Term"]:
        outer = -(-self.size // inner)
        whole = self.text if outer * inner == self.size else f"{self} # {outer * inner}"
        return Term(f"{whole} / {inner}", outer), Term(f"{whole} % {inner}", inner)


ONE = Term("1", 1)


def block(view: Any, term: Term, start: int, part: Term) -> Any:
    return view if part == term else view.tile(start, index=term.text, length=part.size)


def _wide(dtype: Any) -> Any:
    return ae.i32 if dtype in INTEGERS else ae.f32


def _flits(element: ae.Mapping) -> tuple[str, str]:
    cells = math.gcd(element.size, _LANES)
    return f"[{element}] / {cells}", f"[{element}] % {cells}"


def values(engine: ae.TuContext, x: Any) -> ae.Stream:
    """All of a DM tensor in its own order, as flits of i32 or f32."""
    time, packet = _flits(x.element)
    return engine.begin(x).fetch(time=time, packet=packet).fetch_cast(_wide(x.dtype)).collect()


def chain(engine: ae.TuContext, x: Any) -> ae.Stream:
    return values(engine, x).vector_init().vector_intra_slice_tag(ae.TagMode.ZERO)


def pair(engine: ae.TuContext, first: Any, second: Any) -> ae.Stream:
    """Two DM tensors of one mapping, as the Vector engine's two groups."""
    time, packet = _flits(first.element)
    stream = engine.begin_interleaved(first, second, axis=_TURN)
    stream = stream.fetch(time=f"{time}, {_TURN}", packet=packet).fetch_cast(_wide(first.dtype))
    return stream.collect().vector_init().vector_intra_slice_unzip(axis=_TURN)


def committed(stream: ae.Stream, dtype: Any, element: Any) -> ae.DmTensor:
    """Ends a pass that is in the Vector engine, on 8 lanes."""
    return stream.vector_final().cast(dtype).commit_trim().commit(element=element)
