"""Arrays as users have them, coming in and going out."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import accel_emu as ae

from helpers import assert_same_bits, download, filled, host, refused, upload
from oracle import bits, random_bits

m = ae.axes(A=40, B=24)


def memory_mapped(values, folder):
    np.save(folder / "x.npy", values)
    return np.load(folder / "x.npy", mmap_mode="r")


def field(values, _):
    records = np.zeros(values.shape, [("flag", "u1"), ("value", values.dtype)])
    records["value"] = values
    return records["value"]


FORMS = {
    "flat": lambda x, _: x.reshape(-1),
    "fortran": lambda x, _: np.asfortranarray(x),
    "reversed": lambda x, _: x[::-1, ::-1].copy()[::-1, ::-1],
    "strided": lambda x, _: x.repeat(3, axis=1)[:, ::3],
    "flat and reversed": lambda x, _: x.reshape(-1)[::-1].copy()[::-1],
    "read-only": lambda x, _: np.frombuffer(x.tobytes(), x.dtype),
    "unaligned": lambda x, _: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1),
    "big-endian": lambda x, _: x.astype(x.dtype.newbyteorder(">")),
    "memory-mapped": memory_mapped,
    "field": field,
}


@pytest.mark.parametrize("form", FORMS)
def test_numpy_forms(ctx, tmp_path, form):
    values = random_bits((40, 24), ae.i32)
    for element in ("A, B", "B, A"):
        hbm = upload(ctx, FORMS[form](values, tmp_path), m("A, B"), element=element)
        assert_same_bits(download(ctx, hbm, "A, B"), values)


def test_a_broadcast_array_becomes_a_writable_tensor(ctx):
    row = random_bits(24, ae.i32)
    hbm = upload(ctx, np.broadcast_to(row, (40, 24)), m("A, B"))
    upload(ctx, row + 1, m("B")).to_hbm_view(ctx.tdma, hbm.view_mut().tile(3, index="A"))
    assert_same_bits(download(ctx, hbm, "A, B"), row + (np.arange(40) == 3)[:, None])


def test_host_arrays_and_the_device_are_independent(ctx):
    values, hbm = filled(ctx, m("A, B"))
    expected = values.copy()
    values[...] = 0
    download(ctx, hbm, "A, B")[...] = 0
    assert_same_bits(download(ctx, hbm, "A, B"), expected)


@pytest.mark.parametrize("dtype", [ae.f32, ae.bf16, ae.f8e4m3, ae.f8e5m2], ids=str)
def test_pytorch_both_ways(ctx, dtype):
    torch = pytest.importorskip("torch")
    values = np.arange(960).reshape(40, 24) % 7
    tensor = torch.tensor(values.T.copy()).to(getattr(torch, dtype.name)).T
    hbm = upload(ctx, tensor.requires_grad_(dtype == ae.f32), m("A, B"))
    assert_same_bits(download(ctx, hbm, "A, B"), values.astype(dtype))
    shared = torch.from_dlpack(hbm)
    assert (shared.dtype, shared.float().tolist()) == (tensor.dtype, [values.reshape(-1).tolist()])
    shared.zero_()
    assert not bits(download(ctx, hbm, "A, B")).any()
    assert torch.from_dlpack(ae.HostTensor(tensor, m("A, B"))).float().tolist() == values.tolist()


@pytest.mark.parametrize("dtype", [ae.f32, ae.bf16, ae.f8e4m3, ae.i4], ids=str)
def test_jax_arrays(ctx, dtype):
    jnp = pytest.importorskip("jax.numpy")
    values = (np.arange(960).reshape(40, 24) % 7).astype(dtype)
    assert_same_bits(download(ctx, upload(ctx, jnp.asarray(values), m("A, B")), "A, B"), values)


def test_dlpack_shares_the_storage(ctx):
    values, hbm = filled(ctx, m("A, B"), chip="A / 10", element="A % 10, B")
    library = np if isinstance(hbm.array, np.ndarray) else pytest.importorskip("cupy")
    shared = library.from_dlpack(hbm)
    assert_same_bits(host(shared), values.reshape(4, 240))
    shared[...] = 1
    assert (download(ctx, hbm, "A, B") == 1).all()


def test_constructors(tmp_path):
    assert ae.HostTensor.zero(ae.bf16, m("A, B")).numpy().tolist() == [[0] * 24] * 40
    assert set(ae.HostTensor.rand(0, ae.i4, m("A, B")).into_vec().tolist()) == set(range(-8, 8))
    assert ae.HostTensor.from_vec(range(24), ae.i8, element=m("B")).numpy().tolist() == [*range(24)]
    values = random_bits((40, 24), ae.bf16)
    save_file({"first": values[:3], "w": values}, tmp_path / "x.safetensors")
    loaded = ae.HostTensor.from_safetensors(tmp_path / "x.safetensors", "w", m("A, B"))
    assert_same_bits(np.asarray(loaded), values)


def test_bad_arrays():
    with refused(ae.MappingError, r"shape \(40, 24\) or \(960,\), not \(24, 40\)"):
        ae.HostTensor(np.zeros((24, 40)), m("A, B"))
    with refused(ae.ArgumentError, "bool is not a supported dtype"):
        ae.HostTensor(np.zeros(24, bool), m("B"))
    with refused(ae.ArgumentError, "masked cells"):
        ae.HostTensor(np.ma.masked_equal(np.arange(24), 3), m("B"))
    with refused(ae.ArgumentError, "cannot read this list"):
        ae.HostTensor([[1], [1, 2]], m("B"))
    with refused(ae.ArgumentError, "fit i8"):
        ae.HostTensor.from_vec(range(120, 144), ae.i8, element=m("B"))
    with refused(ae.MappingError, "takes 48 bytes, not 24"):
        ae.HostTensor.from_buf(bytes(24), ae.bf16, m("B"))
    with refused(ae.OutOfMemoryError, "cannot allocate"):
        ae.HostTensor.zero(ae.f32, ae.axes(A=2**50)("A"))


@pytest.mark.parametrize(("value", "source", "dtype"), [(200, "u1", ae.i8), (-1, "i1", ae.u64)])
def test_from_vec_does_not_wrap(value, source, dtype):
    with refused(ae.ArgumentError, "fit"):
        ae.HostTensor.from_vec(np.array([value], source), dtype, element=m("1"))


def test_dtype_names_are_the_chips():
    assert [ae.HostTensor.zero(name, m("B")).dtype for name in ("i8", "bf16")] == [ae.i8, ae.bf16]


def test_looking_at_a_device_tensor_defines_nothing(ctx):
    new = ae.HbmTensor.new(ctx, ae.f32, element=m("B"))
    new.__dlpack_device__()
    with refused(ae.ArgumentError, "use to_host"):
        ae.HostTensor(new, m("B"))
    assert new.peek().count() == 0
