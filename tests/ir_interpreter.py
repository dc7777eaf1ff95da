"""A plain interpreter of a cube kernel's IR, which shares nothing with either back end.

Every register is an array over a cube's units, and they all take each statement together. So it
serves kernels that have no races and never wait for a barrier.
"""

import numpy as np

from accel_emu.ir import cube_nodes as cube
from accel_emu.ir import nodes
from accel_emu.ir.ops import OPERATIONS


def dtype_of(type):
    return np.dtype(bool if type.kind == "b" else f"{type.kind}{type.bits // 8}")


class Cube:
    def __init__(self, kernel, values, memories):
        self.units, self.values, self.memories = (
            np.arange(kernel.units),
            dict(values),
            dict(memories),
        )
        self.values["plane"], self.values["lane"] = np.divmod(self.units.astype("i4"), 32)
        self.memories[cube.SHARED] = np.zeros(kernel.shared_bytes + -kernel.shared_bytes % 8, "u1")
        self.locals = {
            p: np.zeros((kernel.units, n), dtype_of(t)) for p, (t, n) in kernel.locals.items()
        }
        self.left = {}
        self.run(kernel.body, np.ones(kernel.units, bool))

    def get(self, operand):
        dtype = dtype_of(operand.type)
        if isinstance(operand, nodes.Register):
            value = self.values[operand.name]
        elif dtype.kind == "f":
            value = dtype.type(operand.value)
        else:
            value = np.array(operand.value % (1 << operand.type.bits), np.uint64).astype(dtype)
        return np.broadcast_to(value, self.units.shape)

    def set(self, register, active, value):
        dtype = dtype_of(register.type)
        old = self.values.get(register.name, dtype.type(0))
        self.values[register.name] = np.where(active, np.asarray(value).astype(dtype), old)

    def cells(self, memory, type, unit):
        return (
            self.locals[memory][unit]
            if memory in self.locals
            else self.memories[memory].view(dtype_of(type))
        )

    def run(self, body, active):
        """Gives the units that come to the end."""
        for statement in body:
            if not active.any():
                break
            match statement:
                case nodes.If(condition, then, otherwise):
                    test = self.get(condition)
                    active = self.run(then, active & test) | self.run(otherwise, active & ~test)
                case nodes.Block(label, inner):
                    active = self.run(inner, active) | self.left.pop(label, False)
                case nodes.Leave(label):
                    self.left[label] = self.left.get(label, False) | active
                    active = active & False
                case nodes.Loop(inner):
                    while active.any():
                        active = self.run(inner, active)
                case cube.Ballot() | cube.Exchange() | cube.Reduce():
                    for plane in set(self.units[active] // 32):
                        self.across(statement, active & (self.units // 32 == plane))
                case _:
                    with np.errstate(all="ignore"):
                        self.step(statement, active)
        return active

    def across(self, statement, active):
        units = self.units[active]
        if isinstance(statement, cube.Ballot):
            result = sum(1 << int(u) % 32 for u in units if self.get(statement.condition)[u])
        elif isinstance(statement, cube.Exchange):
            sources = self.units // 32 * 32 + self.get(statement.source)
            result = self.get(statement.value)[
                np.where(np.isin(sources, units), sources, self.units)
            ]
        else:
            groups = {u % 32: self.get(statement.value)[u : u + 1] for u in units}
            for _ in range(5):
                joined = {}
                for lane, value in sorted(groups.items()):
                    pair = [joined[lane // 2], value] if lane // 2 in joined else None
                    with np.errstate(all="ignore"):
                        joined[lane // 2] = (
                            OPERATIONS[statement.operation].reference(*pair) if pair else value
                        )
                groups = joined
            (result,) = groups.values()
        self.set(statement.result, active, result)

    def step(self, statement, active):
        match statement:
            case nodes.Compute(result, name, arguments):
                self.set(result, active, OPERATIONS[name].reference(*map(self.get, arguments)))
            case (
                nodes.Convert(target, value)
                | nodes.Declare(target, value)
                | nodes.Assign(target, value)
            ):
                self.set(target, active, self.get(value))
            case nodes.Bitcast(result, value):
                self.set(result, active, self.get(value).copy().view(dtype_of(result.type)))
            case cube.Check(condition):
                assert self.get(condition)[active].all(), statement.site
            case cube.Read(results, memory, index):
                for n, result in enumerate(results):
                    found = np.zeros(len(self.units), dtype_of(result.type))
                    for unit in self.units[active]:
                        found[unit] = self.cells(memory, result.type, unit)[
                            self.get(index)[unit] + n
                        ]
                    self.set(result, active, found)
            case cube.Write(memory, index, values):
                for n, value in enumerate(values):
                    for unit in self.units[active]:
                        self.cells(memory, value.type, unit)[self.get(index)[unit] + n] = self.get(
                            value
                        )[unit]
            case cube.Update(result, name, memory, index, (value,)):
                # The kernels use no old value, which would depend on the order.
                cells, at = self.memories[memory].view(dtype_of(result.type)), self.get(index)
                for unit in self.units[active]:
                    cells[at[unit]] = OPERATIONS[name].reference(
                        cells[at[unit]], self.get(value)[unit]
                    )
            case _:
                assert isinstance(statement, cube.SyncCube | cube.SyncPlane | cube.Spin), statement


def interpret(kernel, counts, arrays):
    """The arguments are dense arrays of one dimension."""
    words = [*counts, 0]
    for array in arrays:
        words += array.view("u1"), 0, array.size, array.size, 1
    given = list(zip(kernel.parameters, words, strict=True))
    memories = {key: word for key, word in given if isinstance(key, nodes.Pointer)}
    values = {key.name: np.int32(word) for key, word in given if key not in memories}
    for position in np.ndindex(*counts):
        Cube(
            kernel, values | dict(zip(("cube_x", "cube_y", "cube_z"), np.int32(position))), memories
        )
