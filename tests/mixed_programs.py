"""Random programs that mix every kind of operation, beside NumPy arrays of what they should give.

Every tensor has the axes P, R and E in some layout. Its model is a masked array of that shape.
"""

import random

import numpy as np

import accel_emu as ae
from accel_emu import cube

from helpers import tagged

CHIPS, ROWS, CELLS = 3, 10, 24
M = ae.axes(P=CHIPS, R=ROWS, E=CELLS, K=4)
IN_HBM = ["R, E", "E, R", "R # 12 / 4, E, R # 12 % 4", "E / 8, R # 11, E % 8", "R, E # 32"]
IN_DM = [
    ("1", "R # 64", "E"),
    ("R % 2", "1 # 64", "R / 2, E # 32"),
    ("1 # 2", "E / 8 # 128", "R, E % 8"),
]


@cube.kernel
def mirror(x, out, amount):
    stage = cube.Shared.new_slice(ae.i32, CELLS)
    stage[cube.UNIT_POS] = x[cube.ABSOLUTE_POS]
    cube.sync_cube()
    out[cube.ABSOLUTE_POS] = stage[CELLS - 1 - cube.UNIT_POS] ^ amount + cube.CHIP_POS


class Program:
    def __init__(self, ctx, seed):
        self.ctx, self.rng = ctx, random.Random(seed)
        values = np.random.default_rng(seed).integers(-99, 99, (CHIPS, ROWS, CELLS), "i4")
        self.held = [(self.uploaded(values, "R, E"), np.ma.array(values, mask=False))]

    def uploaded(self, values, element):
        host = ae.HostTensor(values, M(f"P, {element}"))
        return host.to_hbm(self.ctx.pdma, chip="P", element=element)

    def plain(self, x):
        return x.to_hbm(self.ctx.tdma, element="R, E")

    def loaded(self, x, layout=IN_DM[0]):
        levels = dict(zip(("cluster", "slice", "element"), layout))
        return self.plain(x).to_dm(self.ctx.tdma, **levels)

    def move(self, x, model):
        if self.rng.random() < 0.5:
            return self.loaded(x, self.rng.choice(IN_DM)), model
        return x.to_hbm(self.ctx.tdma, element=self.rng.choice(IN_HBM)), model

    def shuffle(self, x, model):
        tdma, pattern = self.ctx.tdma, self.rng.choices(range(CHIPS), k=CHIPS)
        method = tdma.dm_chip_shuffle if isinstance(x, ae.DmTensor) else tdma.hbm_chip_shuffle
        return method(x, pattern), model[pattern]

    def view(self, x, model):
        length = self.rng.randint(1, ROWS)
        first, to = (self.rng.randint(0, ROWS - length) for _ in range(2))
        out, result = self.plain(x), model.copy()
        source = out.view().tile(first, index="R", length=length)
        if self.rng.random() < 0.2:
            out = ae.HbmTensor.new(self.ctx, ae.i32, chip="P", element=M("R, E"))
            result[...] = np.ma.masked
        source.to_hbm_view(self.ctx.tdma, out.view_mut().tile(to, index="R", length=length))
        result[:, to : to + length] = model[:, first : first + length]
        return out, result

    def box(self, x, model):
        top, left = self.rng.randint(-4, 4), 4 * self.rng.randint(-2, 2)
        out = ae.DmTensor.new(
            self.ctx, ae.i32, chip="P", cluster="1", slice="1 # 64", element=M("[R, E] # 256")
        )
        tmap = ae.TensorMap.tiled(self.plain(x), (ROWS, CELLS))
        self.ctx.tdma.tma_load(tmap, out.view_mut(), [[[[top, left]]]])
        wide = np.ma.zeros((CHIPS, ROWS + 8, CELLS + 16), "i4")
        wide[:, 4:-4, 8:-8] = model
        return out, wide[:, 4 + top :, 8 + left :][:, :ROWS, :CELLS]

    def scatter(self, x, model):
        picks = np.reshape(self.rng.choices(range(ROWS), k=2 * CHIPS * 4), (2, CHIPS, 4))
        sources, targets = (self.uploaded(each.astype("i4") * 4 * CELLS, "K") for each in picks)
        out, result = self.plain(x), model.copy()
        rows = out.dma_gather_scaled(sources, cluster="1", slice="K # 64", element="E")
        rows.dma_scatter(targets, out.view_mut())
        for chip, at in np.ndindex(CHIPS, 4):
            result[chip, picks[1, chip, at]] = model[chip, picks[0, chip, at]]
        return out, result

    def vector_pass(self, x, model):
        other, theirs = self.rng.choice(self.held)
        registers = self.flits(self.ctx.sub, other).to_vrf()
        stream = tagged(self.flits(self.ctx.main, x)).vector_fxp(ae.FxpBinaryOp.SUB_FXP, registers)
        stream = stream.vector_clip(ae.ClipBinaryOpI32.MIN, 500).vector_final()
        return stream.commit_trim().commit(element="E"), np.ma.minimum(model - theirs, 500)

    def flits(self, engine, x):
        return engine.begin(self.loaded(x)).fetch(time="E / 8", packet="E % 8").collect()

    def kernel(self, x, model):
        if np.ma.is_masked(model):  # which a GPU does not follow through a kernel
            return x, model
        out, amount = self.plain(x), self.rng.randrange(9)
        mirror.launch(self.ctx, ROWS, CELLS, self.plain(x), out, amount)
        return out, model[..., ::-1] ^ amount + np.arange(CHIPS, dtype="i4")[:, None, None]

    def run(self, steps):
        actions = self.move, self.shuffle, self.view, self.box, self.scatter
        for _ in range(steps):
            action = self.rng.choice([*actions, self.vector_pass, self.kernel])
            self.held = [*self.held[-4:], action(*self.rng.choice(self.held))]
            for x, model in (self.held[-1], self.rng.choice(self.held)):
                assert x.peek("P", "R", "E").tolist() == model.tolist(), action
