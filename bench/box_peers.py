"""Other ways to make a box load's bytes. Their index tables are built before the timing starts."""

import numpy as np
import torch

from peers import NAME, as_torch, compiled, permuted, xp


def take_along(array, index, axis):
    if isinstance(array, torch.Tensor):
        return torch.take_along_dim(array, torch.as_tensor(index, device=array.device), axis)
    return array.__array_namespace__().take_along_axis(array, index, axis=axis)


def swizzles(values, shape, order, span):
    """Views 16-byte chunks as `shape`, permutes them, and swizzles the last axis.

    In `shape`, the box's rows are the axis named -1.
    """
    rows, chunks = shape.index(-1), span // 16
    words = values.reshape(-1).view("u4").reshape(*shape, chunks, 4)
    order, count = (*order, len(shape)), words.shape[rows]
    index = np.arange(chunks) ^ (np.arange(count) * span // 128 % chunks)[:, None]
    index = index.reshape([count if axis == rows else 1 for axis in order[:-1]] + [chunks])

    # complex128 is the one 16-byte type that PyTorch has.
    source = as_torch(words).view(torch.complex128)[..., 0].permute(order)
    target = torch.empty(source.shape, dtype=source.dtype, device=source.device)
    spread = torch.as_tensor(index, device=source.device).expand(source.shape)
    numbers = np.arange(words.size // 4).reshape(words.shape[:-1]).transpose(order)
    table = xp.asarray(np.take_along_axis(numbers, index, -1).ravel())
    flat = xp.asarray(words.reshape(-1).view("c16"))
    out, options = xp.empty_like(flat), {"mode": "clip"} if xp is np else {}
    return {
        NAME: lambda: xp.take(flat, table, out=out, **options),
        "PyTorch": lambda: torch.gather(source, -1, spread, out=target),
        **compiled(
            lambda x: take_along(permuted(x, (*order, len(order))), index[..., None], -2), words
        ),
    }


def reordered(values, order):
    """Takes the same columns of every row."""
    source, tensor, index = xp.asarray(values), as_torch(values), xp.asarray(order)
    out, target = xp.empty_like(source), torch.empty_like(tensor)
    spread = torch.as_tensor(order, device=tensor.device).expand(tensor.shape)
    options = {"mode": "clip"} if xp is np else {}
    return {
        NAME: lambda: xp.take(source, index, axis=1, out=out, **options),
        "PyTorch": lambda: torch.gather(tensor, 1, spread, out=target),
        **compiled(lambda x: x[:, order], values),
    }


def shifted(images, step):
    """The first tap of a 3 x 3 filter with a padding of 1."""
    _, height, width, _ = images.shape
    window = np.s_[:, step - 1 : height - 1 : step, step - 1 : width - 1 : step]

    def tap(array, out):
        out[:, 0], out[:, :, 0], out[:, 1:, 1:] = 0, 0, array[window]
        return out

    def padded(x):
        if isinstance(x, torch.Tensor):
            return torch.nn.functional.pad(x[window], (0, 0, 1, 0, 1, 0))
        return x.__array_namespace__().pad(x[window], ((0, 0), (1, 0), (1, 0), (0, 0)))

    source, tensor = xp.asarray(images), as_torch(images)
    out, target = xp.empty_like(source[:, ::step, ::step]), tensor[:, ::step, ::step].clone()
    return {
        NAME: lambda: tap(source, out),
        "PyTorch": lambda: tap(tensor, target),
        **compiled(padded, images),
    }


def as_bytes(result):
    if isinstance(result, torch.Tensor):
        result = result.cpu().numpy()
    return (result.get() if hasattr(result, "get") else np.asarray(result)).tobytes()
