"""Random programs against a model that keeps every position in a plain array.

They mix loads that borrow, replicas, tiles, reshapes and undefined cells.
"""

import math
import random
from dataclasses import dataclass

import numpy as np
import pytest

import accel_emu as ae

import oracle
from helpers import mostly_slow

m = ae.axes(A=6, B=4, C=8)
TERMS = [
    ["A", "B", "C"],
    ["A / 3", "A % 3", "B # 5", "C"],
    ["A # 9 / 3", "A # 9 % 3", "B / 2", "B % 2", "C / 4", "C % 4"],
    ["A", "B", "C # 12 / 4", "C % 4", "2"],
    ["A", "B", "C / 2", "C % 2", "1 # 2"],
]


@dataclass
class Model:
    tensor: object
    values: np.ndarray  # by position; -1 is undefined


def layout(rng, size=None):
    while True:
        terms = rng.choice(TERMS)
        mapping = m(", ".join(rng.sample(terms, len(terms))))
        if size in (None, mapping.size):
            return mapping


def copied(values, source, destination):
    result = np.full(destination.size, -1)
    for position, origins in oracle.pairs(source, destination).items():
        result[position] = values[origins[0]]
    return result


def has_number(mapping):
    return "2" in str(mapping).split(", ")


def step(ctx, rng, models):
    source, target = rng.choice(models), rng.choice(models)
    old, new = source.tensor.element, layout(rng)
    in_dm = isinstance(source.tensor, ae.DmTensor)
    action = rng.choice(["move", "move", "new", "reshape", "tile", "tile", "array"])
    if action == "new":
        models.append(Model(ae.HbmTensor.new(ctx, ae.i64, element=new), np.full(new.size, -1)))
    elif action == "reshape":
        new = layout(rng, old.size)
        models.append(Model(source.tensor.reshape(element=new), source.values))
    elif action == "array" and (source.values >= 0).all():
        source.tensor.array.reshape(-1)[: old.size] += 1000
        source.values += 1000
    elif action == "move" and not (has_number(old) and has_number(new)):
        if in_dm:
            tensor = source.tensor.to_hbm(ctx.tdma, element=new)
        else:
            tensor = source.tensor.to_dm(ctx.tdma, cluster="1", slice="1 # 64", element=new)
        models.append(Model(tensor, copied(source.values, old, new)))
    elif action == "tile" and not has_number(old):
        copy_tile(ctx, rng, source, target)


def copy_tile(ctx, rng, source, target):
    mappings = [model.tensor.element for model in (source, target)]
    index = rng.choice(["A", "B", "C", "C % 4", "A % 3"])
    terms = [str(mapping).split(", ") for mapping in mappings]
    if not all(index in each for each in terms):
        return
    size = m(index).size
    length = rng.randint(1, size)
    starts = [rng.randint(0, size - length) for _ in mappings]
    reader = source.tensor.view().tile(starts[0], index=index, length=length)
    writer = target.tensor.view_mut().tile(starts[1], index=index, length=length)
    into_dm = isinstance(target.tensor, ae.DmTensor)
    (reader.to_dm_view if into_dm else reader.to_hbm_view)(ctx.tdma, writer)

    shifts, windows = [], []
    for mapping, each, start, pad in zip(mappings, terms, starts, ("#", "#{!}")):
        at = each.index(index)
        shifts.append(start * math.prod(mapping.shape[at + 1 :]))
        windows.append(
            m(", ".join([*each[:at], f"{index} = {length} {pad} {size}", *each[at + 1 :]]))
        )
    before = source.values.copy()
    for position in range(windows[1].size):
        digit = position // math.prod(mappings[1].shape[terms[1].index(index) + 1 :]) % size
        if digit < length:  # padding inside the window may be overwritten
            target.values[position + shifts[1]] = -1
    for position, origins in oracle.pairs(*windows).items():
        target.values[position + shifts[1]] = before[origins[0] + shifts[0]]


@pytest.mark.parametrize("seed", mostly_slow(range(25), 2))
def test_random_program(backend, seed):
    ctx, rng, plain = ae.Context(backend=backend), random.Random(seed), m("A, B, C")
    values = np.arange(plain.size)
    models = [Model(ae.HostTensor(values, plain).to_hbm(ctx.pdma, element=plain), values.copy())]
    for _ in range(60):
        step(ctx, rng, models)
        del models[:-6]
        model = rng.choice(models)
        expected = copied(model.values, model.tensor.element, plain)
        assert model.tensor.peek().filled(-1).reshape(-1).tolist() == expected.tolist()
