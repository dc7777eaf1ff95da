"""Views of part of a tensor, and of the same bytes under another mapping. None moves data."""

from functools import lru_cache
from typing import NamedTuple

from accel_emu.errors import MappingError, OutOfBoundsError, user_site
from accel_emu.layout import regions
from accel_emu.layout.digits import (
    Digit,
    Digits,
    Group,
    all_digits,
    find_run,
    is_solid,
    merge,
    size_of,
)
from accel_emu.layout.expression import Padding
from accel_emu.layout.mapping import Mapping, Spelling
from accel_emu.layout.plan import live_boxes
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


def _locate(mapping: Mapping, index: Mapping, level: str) -> tuple[Digits, Digits, Digits]:
    if index.digits == mapping.digits:
        return (), mapping.digits, ()
    if not index.digits:
        return mapping.digits, (), ()
    if found := find_run(mapping.digits, index.digits):
        return found
    raise MappingError(
        f"index `{index}` is not a run of consecutive terms in {level} `{mapping}`; "
        "name one term of it, or a part of one"
    )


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
    outer, run, inner = _locate(mapping, index, level)
    live, result = 1, mapping
    if run:
        live = run[0].live * size_of(run[1:])
        whole = run[0] if len(run) == 1 else Digit(Group(run), 1, size_of(run))
        cut = whole.truncate(length).pad(whole.size, kind)
        result = mapping.with_digits(merge((*outer, cut, *inner)))
    if stated and not stated.equivalent(result):
        raise MappingError(
            f"a tile of {length} along `{index}` turns {level} `{mapping}` into `{result}`, "
            f"not `{stated}`; state that, or leave `{level}=` out",
            expected=result,
        )
    tiled = shape_of(shape.memory, shape.levels | {level: stated or result}, shape.pitch)
    pieces = all_digits((*shape.digits, *outer, *run, *inner))
    is_ragged = not is_solid(run[1:]) or any(digit.limit for digit in pieces)
    is_ragged |= any(isinstance(digit.base, Group) for digit in run)
    stride = shape.stride(level) * size_of(inner)
    return Window(tiled, index, stride, live, index.size, is_ragged)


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
    start, length = integer(start, "a tile's start"), integer(length, "a tile's length")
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
        if ref.windowed and ref.start // stride % size + _last_live(mapping) >= size:
            raise OutOfBoundsError(
                f"this view is a window of a tensor, and {level} `{mapping}` would make cells "
                "past that tensor's end live; keep the window's padding"
            )
    ref.storage.is_reshaped = True
    return _reveal(ref, ref._replace(shape=shape_of(old.memory, new.levels, old.pitch)), "reshape")


def _last_live(mapping: Mapping) -> int:
    return max(box.last(0) for box in live_boxes(mapping.digits))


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
