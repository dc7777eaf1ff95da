"""Host copies of small uploaded i32 tensors.

They let a gather or scatter check its index at once, without waiting for the GPU.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from accel_emu.backend.base import Buffer, Operand
from accel_emu.layout import dtypes, regions
from accel_emu.layout.dtypes import Array
from accel_emu.layout.plan import Plan

_MOST_BYTES = 1 << 20


class Mirrors:
    def __init__(self) -> None:
        self._staged: WeakKeyDictionary[Buffer, Array] = WeakKeyDictionary()
        self._values: WeakKeyDictionary[Buffer, Array] = WeakKeyDictionary()

    def get(self, buffer: Buffer) -> Array | None:
        return self._values.get(buffer)

    def forget(self, buffer: Buffer) -> None:
        self._values.pop(buffer, None)

    def staged(self, buffer: Buffer, array: Array) -> None:
        """The next command will copy this host array's buffer into a new tensor."""
        if array.dtype == dtypes.i32 and array.nbytes <= _MOST_BYTES:
            self._staged[buffer] = array.reshape(-1)

    def written(self, plan: Plan, operands: Sequence[Operand]) -> None:
        """Repeats an upload's copy on the host. Any other write ends the mirror."""
        (target, _), (source, origin) = operands[0], operands[-1]
        self.forget(target)
        if (values := self._staged.pop(source, None)) is not None and target.nbytes <= _MOST_BYTES:
            mirror = self._values[target] = np.zeros(target.nbytes // 4, np.int32)
            for nest in plan.nests:
                placed = nest.without_repeats(0).shift(1, origin)
                regions.view(mirror, placed, 0)[...] = regions.view(values, placed, 1)
