"""NVRTC compiles both forms of cube kernels: the hardware's for sm_90, and the software's."""

import sys

import numpy as np
import pytest
import test_cube_copies as copies
import test_cube_memory as memory
import test_cube_numbers as numbers
import test_cube_planes as planes
import test_cube_waits as waits
import test_examples as examples

import accel_emu as ae
from accel_emu import cube
from accel_emu.backend.cuda import nvrtc
from accel_emu.backend.cuda.backend import CudaBackend

from helpers import mostly_slow
from twin import Twin

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the dev extra has NVRTC on Linux")
ROWS = (ae.MatrixLayout.ROW_MAJOR,) * 3


@cube.kernel
def prints(x):
    print(x[0], cube.sin(x[0]) ** x[1])


# Each runs some kernels, and names the instructions that their sm_90 forms must have.
USES = {
    "matmul": (
        lambda ctx: examples.test_the_tma_matmul(ctx, 1, 1, 1, ae.bf16, 2),
        ['cp.async.bulk.tensor.2d." LOAD_SPACE ".global.mbarrier'],
    ),
    "transpose": (
        lambda ctx: examples.test_the_transpose(ctx, (4, 4)),
        ["cp.async.bulk.tensor.2d.global.shared::cta.bulk_group"],
    ),
    "loads": (
        lambda ctx: [
            copies.test_the_tma_matches_the_oracle(ctx, kind, "load", seed)
            for kind, seed in [("tiled", 0), ("tiled", 4), ("im2col", 0), ("im2col", 2)]
        ],
        [
            'tensor.1d." LOAD',
            'tensor.5d." LOAD',
            '3d." LOAD_SPACE ".global.im2col',
            '5d." LOAD_SPACE ".global.im2col',
        ],
    ),
    "copies": (
        lambda ctx: [
            copies.test_the_forms_of_copy(ctx, form, ae.f32)
            for form in ("cooperative", "tx", "copy_async")
        ],
        [],
    ),
    "products": (
        lambda ctx: [
            planes.test_matrix_products(ctx, *types, (32, 8, 16), ROWS)
            for types in [(ae.f16, ae.f16), (ae.i8, ae.i32)]
        ],
        [],
    ),
    "planes": (lambda ctx: planes.test_plane_operations_take_the_active_units(ctx, ae.u8, 75), []),
    "atomics": (
        lambda ctx: [
            memory.test_the_eleven_atomics(ctx, each) for each in memory.ATOMIC_TYPES[1:7]
        ],
        [],
    ),
    "spins": (
        lambda ctx: waits.test_cubes_that_are_resident_together_may_wait_for_each_other(ctx, False),
        [],
    ),
    "numbers": (
        lambda ctx: [
            numbers.test_casts(ctx, ae.f64),
            numbers.test_counting_bits(ctx),
            prints.launch(ctx, 1, 1, np.ones(2)),
        ],
        [],
    ),
    "spilled": (memory.test_shared_memory_has_addresses_and_can_be_freed, []),
}


@pytest.mark.parametrize("architecture", mostly_slow([90, 120, 80, 75], 4))
@pytest.mark.parametrize("name", USES)
def test_nvrtc_compiles(name, architecture):
    (use, instructions), twin = USES[name], Twin()
    use(ae.Context(4, backend=CudaBackend(twin, ""), check=False))
    sources = [each for each in twin.sources if "#define HARDWARE 0" in each]
    assert sources and all(each in "".join(sources) for each in instructions)
    for source in sources:
        if architecture >= 90:
            source = source.replace(
                "HARDWARE 0\n#define SPILLED 0", "HARDWARE 1\n#define SPILLED 0"
            )
        assert nvrtc.compile(source, architecture).startswith(b"\x7fELF")
