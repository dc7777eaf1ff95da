"""Carries the undefined cells of HBM tensors through a launch."""

from collections.abc import Sequence

import numpy as np

from accel_emu.check.state import FIRST_READ_CODE
from accel_emu.check.watch import reserve
from accel_emu.cube.arguments import Argument
from accel_emu.errors import Site
from accel_emu.layout.dtypes import Array
from accel_emu.machine import holes
from accel_emu.machine.holes import Mask, Origin
from accel_emu.machine.storage import Ref, Storage
from accel_emu.tiles.strided import Stored

_RUN = 1 << 20
_MARGIN = 64  # a kernel's pointer may start before its tensor, and its gathers read whole words


def _tracked(arguments: Sequence[Argument]) -> list[tuple[Argument, Ref]]:
    refs = ((each, each.memory and each.memory.ref) for each in arguments)
    return [(each, ref) for each, ref in refs if ref and not ref.storage.exported]


def _parts(storage: Storage) -> list[slice]:
    """This rank's positions, in runs that keep NumPy's temporaries small."""
    held = storage.machine.held(storage.shape)
    starts = (range(storage.shape.size) if held is None else held)[::_RUN]
    return [slice(start, min(start + _RUN, starts.stop)) for start in starts]


class Mirrors:
    """For each storage that needs one, a byte beside each of its bytes: 0, or an origin's code."""

    def __init__(self, arguments: Sequence[Argument]) -> None:
        self.origins: list[Origin] = []
        self._mirrors: dict[Storage, Array] = {}
        tensors = [(each, ref.storage) for each, ref in _tracked(arguments) if not each.is_packed]
        for each, storage in tensors:
            if "read" in each.origin.uses and storage.shape.identity.cells < storage.shape.size:
                storage.store_padding()
        spreads = any(storage.holes and "read" in each.origin.uses for each, storage in tensors)
        for each, storage in tensors:
            if storage not in self._mirrors and (storage.holes or (spreads and each.is_written)):
                self._mirrors[storage] = self._mirror(storage)
        self._written = {storage for each, storage in tensors if each.is_written}

    def _mirror(self, storage: Storage) -> Array:
        size, word = storage.shape.size, np.dtype(f"u{storage.dtype.itemsize}")
        mirror: Array = reserve(size * word.itemsize + 2 * _MARGIN)[_MARGIN:-_MARGIN].view(word)
        if storage.holes:
            mask = holes.as_mask(storage.holes, size)
            self.origins += [each for each in mask.origins if each not in self.origins]
            codes = [min(self.origins.index(x) + 1, FIRST_READ_CODE - 1) for x in mask.origins]
            spread = np.array([0, *codes], word) * word.type(int.from_bytes(b"\1" * word.itemsize))
            for part in _parts(storage):
                np.take(spread, mask.codes[part], out=mirror[part], mode="clip")
        return mirror

    def address(self, argument: Argument, place: int) -> int:
        """Of the code of an argument's first element on a chip, or 0 if it has none."""
        memory = argument.memory
        if not (isinstance(memory, Stored) and memory.ref and memory.ref.storage in self._mirrors):
            return 0
        mirror = self._mirrors[memory.ref.storage]
        return mirror.ctypes.data + memory.ref.start * mirror.itemsize + place * memory.pitch

    def settle(self) -> set[Storage]:
        """Gives the written storages their holes, and says which they are."""
        for storage in (written := self._written & self._mirrors.keys()):
            mirror, codes = self._mirrors[storage], np.zeros(storage.shape.size, np.uint8)
            for part in (each for each in _parts(storage) if mirror[each].any()):
                codes[part] = mirror[part]
            storage.holes = Mask.of_codes(codes, self.origins) or ()
        return written


def define_outputs(
    arguments: Sequence[Argument], but: set[Storage], failed_at: Site | None = None
) -> None:
    """All that a launch may have written becomes defined, or if it failed undefined."""
    for each, (storage, shape, start, *_) in _tracked(arguments):
        if each.is_written and storage not in but:
            cause = failed_at and Origin(f"the launch that failed at {failed_at}", failed_at)
            spoiled = holes.holes_in(shape.live, cause) if cause else ()
            storage.holes = holes.write(
                storage.holes, storage.shape.size, tuple(shape.live), spoiled, start
            )
