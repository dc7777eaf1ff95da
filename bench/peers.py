"""The other ways to do the same work. Each writes into memory that it already has, if it can."""

import jax
import numpy as np
import torch

from measure import ON_GPU

if ON_GPU:
    import cupy

xp = cupy if ON_GPU else np
NAME = "CuPy" if ON_GPU else "NumPy"


def as_torch(values):
    """PyTorch copies signed integers at least as fast as any other type."""
    return torch.from_numpy(values.view(f"i{values.itemsize}")).to("cuda" if ON_GPU else "cpu")


def compiled(function, *arrays):
    """A jitted JAX call on the CPU, or a torch.compile call on a GPU. `function` serves both."""
    if ON_GPU:
        torch.compiler.reset()
        tensors, call = (
            [as_torch(x) for x in arrays],
            torch.compile(lambda *x: function(*x).contiguous()),
        )
        return {"torch.compile": lambda: call(*tensors)}
    inputs, call = [jax.numpy.asarray(x) for x in arrays], jax.jit(function)
    return {"jitted JAX": lambda: call(*inputs).block_until_ready()}


def permuted(array, order):
    return array.permute(order) if isinstance(array, torch.Tensor) else array.transpose(order)


def permutations(values, order):
    source, tensor = xp.asarray(values), as_torch(values)
    out = xp.empty(source.transpose(order).shape, source.dtype)
    target = tensor.new_empty(out.shape)
    return {
        NAME: lambda: xp.copyto(out, source.transpose(order)),
        "PyTorch": lambda: target.copy_(tensor.permute(order)),
        **compiled(lambda x: permuted(x, order), values),
    }


def shuffles(values, pattern):
    """`values` is [outer, part, inner]."""
    source, tensor = xp.asarray(values), as_torch(values)
    out, target = xp.empty_like(source), torch.empty_like(tensor)

    def by_parts(copy, into, array):
        for destination, origin in enumerate(pattern):
            copy(into[:, destination], array[:, origin])

    return {
        NAME: lambda: by_parts(xp.copyto, out, source),
        "PyTorch": lambda: by_parts(torch.Tensor.copy_, target, tensor),
        **compiled(lambda x: x[:, np.array(pattern)], values),
    }


def plain_copy(values):
    tensor = as_torch(values.reshape(-1))
    target = torch.empty_like(tensor)
    return lambda: target.copy_(tensor)
