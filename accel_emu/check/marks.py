"""Keeps what was written to freed shared memory from counting for its next owner.

Units pass a `free` at different times, so there is no moment at which to wipe the mirror. Instead
each life of such an allocation has a *mark*, a code that means "defined" to it alone.
"""

from typing import Any

from accel_emu.check.state import FIRST_MARK, NEVER_WRITTEN
from accel_emu.ir import cube_nodes
from accel_emu.ir.builder import Builder, Value
from accel_emu.ir.cube_nodes import CubeKernel
from accel_emu.ir.nodes import I64, U8, Operand
from accel_emu.ir.uniformity import Uniformity

_MARKS = NEVER_WRITTEN - FIRST_MARK


def marked(code: Value, mark: Value) -> Value:
    return code.equals(0).select(mark, code)


def unmarked(code: Value, mark: Value) -> Value:
    """Memory that is never freed has the mark 0."""
    is_a_mark = code.equals(0) | (code >= FIRST_MARK)
    return code.equals(mark).select(0, is_a_mark.select(NEVER_WRITTEN, code))


class Marks:
    def __init__(self, b: Builder, kernel: CubeKernel) -> None:
        self._b = b
        freed = [each for each in kernel.allocations if each.freed_at]
        self._marks = {x: b.variable(U8, FIRST_MARK + n % _MARKS) for n, x in enumerate(freed)}
        # Units could disagree on how often they have passed these.
        parted = Uniformity(kernel, across_planes=True).parted(kernel.body) if freed else ()
        self._uncounted = {id(each) for each in parted}

    def __bool__(self) -> bool:
        return bool(self._marks)

    def renew(self, free: cube_nodes.Free) -> None:
        """In a loop, the next pass makes the allocation anew."""
        for origin in free.subject & self._marks.keys() if id(free) not in self._uncounted else ():
            number = self._marks[origin].get() - FIRST_MARK + (len(self._marks) % _MARKS or 1)
            self._marks[origin].set(number % _MARKS + FIRST_MARK)

    def at(self, subject: Any, index: Operand, item_bytes: int = 1) -> Value:
        """The mark of whichever of some allocations holds a place in shared memory."""
        mark, offset = self._b.constant(U8, 0), Value(self._b, index).convert(I64) * item_bytes
        for origin, own in self._marks.items():
            if origin in subject:
                is_inside = (offset >= origin.span.start) & (offset < origin.span.stop)
                mark = is_inside.select(own.get(), mark) if len(subject) > 1 else own.get()
        return mark
