"""Views of part of a tensor, and of the same bytes under another mapping. None moves data."""

import math
from functools import lru_cache
from typing import NamedTuple

from accel_emu.errors import MappingError, OutOfBoundsError, user_site
from accel_emu.layout import regions
from accel_emu.layout.digits import (
    Digit,
    Digits,
    Group,
    find_run,
    is_solid,
    merge,
    normalize,
    size_of,
)
from accel_emu.layout.expression import Padding, pair, terms_of
from accel_emu.layout.mapping import Mapping, Spelling
from accel_emu.layout.plan import live_reach
from accel_emu.layout.symbols import Symbol
from accel_emu.machine.machine import integer
from accel_emu.machine.shape import Shape, derive, read_beside, shape_of
from accel_emu.machine.storage import Ref


class Window(NamedTuple):
    shape: Shape
    along: Mapping
    stride: int  # positions from one start to the next
    live: int  # the values of the index, without and with the padding that it names
    padded: int
    is_ragged: bool  # whether a window of live values can still hold padding


def _by_terms(
    mapping: Mapping, index: Mapping, length: int, kind: Padding
) -> tuple[Mapping, Digits, int] | None:
    """The tiled mapping, the index's digits and their stride, if the index is whole terms."""
    terms, run = terms_of(mapping.expression), terms_of(index.expression)
    for at in range(len(terms)):
        if terms[at : at + len(run)] == run:
            cut, inner = index.apply("=", length), terms[at + len(run) :]
            padded = cut.apply(kind.value, index.size).expression
            result = Mapping(pair(*terms[:at], padded, *inner), mapping.scope)
            return result, index.digits, math.prod(term.size for term in inner)
    return None


def _by_digits(
    mapping: Mapping, index: Mapping, length: int, kind: Padding
) -> tuple[Mapping, Digits, int] | None:
    """The same for an index that is part of a term, or is spelled in another way."""
    if not index.digits:
        return mapping, (), 1
    is_whole = index.digits == mapping.digits
    if not (
        found := ((), index.digits, ()) if is_whole else find_run(mapping.digits, index.digits)
    ):
        return None
    outer, run, inner = found
    whole = run[0] if len(run) == 1 else Digit(Group(run), 1, size_of(run))
    cut = whole.truncate(length).pad(whole.size, kind)
    return mapping.with_digits(merge((*outer, cut, *inner))), run, size_of(inner)


def _is_ragged(*mappings: Mapping) -> bool:
    """Whether one term's live values depend on another's, as in `W # 128 / 32, W # 128 % 32`."""
    terms = (term for mapping in mappings for term in terms_of(mapping.expression))
    digits = (digit for term in terms for digit in normalize(term))
    return any(digit.limit or isinstance(digit.base, Group) for digit in digits)


@lru_cache(maxsize=4096)
def window(
    shape: Shape,
    level: str,
    index_text: Spelling | None,
    length: int,
    stated_text: Spelling | None,
    kind: Padding,
) -> Window:
    mapping = shape[level]
    index, stated = read_beside(shape, index_text, stated_text)
    index = index or mapping
    if not 1 <= length <= index.size:
        raise OutOfBoundsError(f"a tile of `{index}` has length 1 to {index.size}, not {length}")
    found = _by_terms(mapping, index, length, kind) or _by_digits(mapping, index, length, kind)
    if not found:
        raise MappingError(
            f"index `{index}` is not a run of consecutive terms in {level} `{mapping}`; "
            "name one term of it, or a part of one"
        )
    result, run, stride = found
    if stated and not stated.equivalent(result):
        raise MappingError(
            f"a tile of {length} along `{index}` turns {level} `{mapping}` into `{result}`, "
            f"not `{stated}`; state that, or leave `{level}=` out",
            expected=result,
        )
    tiled = shape_of(shape.memory, shape.levels | {level: stated or result}, shape.pitch)
    live = run[0].live * size_of(run[1:]) if run else 1
    is_ragged = not is_solid(run[1:]) or _is_ragged(*shape.levels.values(), index, result)
    return Window(tiled, index, shape.stride(level) * stride, live, index.size, is_ragged)


def check_range(found: Window, ref: Ref, start: int, length: int) -> None:
    # The padding of a window stands for cells outside it, which a nested tile must not reach.
    count = found.live if ref.windowed else max(found.live, found.padded)
    if not 0 <= start <= count - length:
        raise OutOfBoundsError(
            f"a tile from {start} to {start + length} leaves `{found.along}`, which runs from 0 "
            f"to {count}",
            start=start,
            length=length,
            count=count,
        )


def tile(
    ref: Ref,
    level: str,
    start: int,
    index: Spelling | None,
    length: int,
    stated: Spelling | None,
    kind: Padding,
) -> Ref:
    start = start if isinstance(start, Symbol) else integer(start, "a tile's start")
    length = integer(length, "a tile's length")
    found = window(ref.shape, level, index, length, stated, kind)
    check_range(found, ref, start, length)
    tiled = Ref(ref.storage, found.shape, ref.start + start * found.stride, True, ref.revealed_by)
    may_hold_padding = found.is_ragged or start + length > found.live
    return _reveal(ref, tiled, "tile") if may_hold_padding else tiled


@lru_cache(maxsize=1024)
def _holds_padding(shape: Shape, start: int, stored: Shape) -> bool:
    return bool(regions.subtract((box.shift(0, start) for box in shape.live), stored.live))


def _reveal(old: Ref, new: Ref, operation: str) -> Ref:
    """Prepares for a view that may have live cells where the one it is made from has padding."""
    if not _holds_padding(new.shape, new.start - old.start, old.shape):
        return new
    if _holds_padding(new.shape, new.start, new.storage.shape):
        new.storage.store_padding()
    return new._replace(revealed_by=(operation, user_site()))


def reshape(ref: Ref, *levels: Spelling | None) -> Ref:
    old = ref.shape
    new = derive(old, old.memory, *levels)
    for level, mapping in new.levels.items():
        if mapping.size != old[level].size:
            raise MappingError(
                f"reshape keeps the size of each level, but {level} goes from `{old[level]}` "
                f"({old[level].size}) to `{mapping}` ({mapping.size})"
            )
        stride, size = old.stride(level), old.stored[level].size
        if ref.windowed and ref.start // stride % size + live_reach(mapping.digits) > size:
            raise OutOfBoundsError(
                f"this view is a window of a tensor, and {level} `{mapping}` would make cells "
                "past that tensor's end live; keep the window's padding"
            )
    ref.storage.is_reshaped = True
    return _reveal(ref, ref._replace(shape=shape_of(old.memory, new.levels, old.pitch)), "reshape")


def repad(ref: Ref, operation: str, element: Spelling | None) -> Ref:
    """`pad` and `unpad`, which change the outermost padding of the element mapping."""
    old = ref.shape
    new = derive(old, old.memory, *[None] * (len(old.levels) - 1), element)["element"]
    narrow, wide = (old["element"], new) if operation == "pad" else (new, old["element"])
    if wide.size < narrow.size or not wide.equivalent(narrow.apply("#", wide.size)):
        raise MappingError(
            f"{operation} changes only the outermost `#` padding, but `{wide}` is not "
            f"`{narrow}` padded to a greater size"
        )
    shape = shape_of(old.memory, old.levels | {"element": new}, old.pitch)
    return ref._replace(shape=shape, windowed=True)


def read_only(ref: Ref) -> Ref:
    """A mutable tile's `#{!}` padding is plain `#` to a reader."""
    return ref._replace(shape=_readable(ref.shape)) if ref.windowed else ref


@lru_cache(maxsize=1024)
def _readable(shape: Shape) -> Shape:
    levels = {name: mapping.with_plain_padding() for name, mapping in shape.levels.items()}
    return shape_of(shape.memory, levels, shape.pitch)
