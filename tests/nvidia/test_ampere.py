"""What only the mma.sync kernels do, against the float64 oracle."""

import numpy as np
import pytest

import onedpy as od

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")

from onedpy.backends.nvidia.cublaslt.call import CublasLtGemm
from onedpy.backends.nvidia.sm80 import matmul
from tests.nvidia.cards import schedule, tilings_of, with_tiling
from tests.nvidia.cases import BLOCKED, EXPERTS, MAINLOOPS, W8A8
from tests.support import Matmul, Trial, check
from tests.support.harness import window

pytestmark = [
    pytest.mark.engines("cuda"),
    pytest.mark.parametrize("family", ["sm80"], indirect=True),
    pytest.mark.sanitize,
]


@pytest.mark.parametrize("name", BLOCKED)
def test_blocked_operands_take_one_launch(engine, family, name):
    """The harness also checks that dst's padding is zero."""
    for shape in ("1x64:64x1", "3x203:203x77", "150x416:416x300"):
        trial = Trial(engine, BLOCKED[name], shape)
        pd = trial.pd(family)
        assert len(pd.resolved.nominal.steps) == 1
        trial.run(pd)


def test_blocked_operands_in_every_shape_of_tile(engine, family):
    trial = Trial(engine, BLOCKED["onednn"], "141x1100:1100x270")
    pd = trial.pd(family)
    for tiling in {(t.block_m, t.block_n, t.k_slices): t for t in tilings_of(pd)}.values():
        trial.run(pd, with_tiling(pd, tiling))


def test_blocked_operands_with_batches_and_runtime_dims(engine, family):
    case = W8A8.but(layouts="col32_2r_4r4:aBc32b:aBc32b", runtime="MNK")
    shapes = "2x1x40:1x40x1", "2x33x64:1x64x70", "2x70x1:1x1x33"
    check(engine, case, *shapes, impl=family)


@pytest.mark.parametrize("layout", ["col32", "Ab32a", "col32_2r_4r4"])
def test_a_view_within_a_block_leaves_the_rest_of_it_alone(engine, family, stream, layout):
    def full(dims, value, *kind):
        return od.Memory(od.MemoryDesc(dims, *kind), engine).write(np.full(dims, value))

    parent = full((64, 64), 7, "s32", layout)
    src, weights = full((8, 32), 1, "s8"), full((32, 16), 1, "s8")
    dst = window(parent, parent.desc.submemory((8, 16), (0, 0)))
    pd = od.matmul_pd(engine, src.desc, weights.desc, dst.desc, impl=family)
    pd.create().execute(stream, {"src": src, "weights": weights, "dst": dst})
    expected = np.full((64, 64), 7)
    expected[:8, :16] = 32
    np.testing.assert_array_equal(parent.numpy(), expected)


@pytest.mark.parametrize("name", ["w4a16", "fp8", "w8a8"])
def test_cublaslt_takes_many_rows_of_a_runtime_m_in_our_layout(engine, family, monkeypatch, name):
    """This is what a B200 does."""
    case, shape = MAINLOOPS[name].but(runtime="M"), "{}x256:256x208"
    pytest.importorskip("nvmath", reason="needs cuBLASLt")
    monkeypatch.setattr(matmul, "suits_cublaslt", lambda _, problem: problem.m >= 256)
    check(engine, case, shape.format(3), shape.format(300), impl=family)
    steps = schedule(engine, case, shape.format(300), family).steps
    assert any(isinstance(getattr(step, "step", step), CublasLtGemm) for step in steps)


def test_experts_start_anywhere_in_a_block_of_rows(engine, family):
    case, ends = EXPERTS.but(layouts="col32_2r_4r4:acb:col32"), [10, 90, 90, 91, 300]
    check(engine, case, "300x160:5x160x136", data={"offsets": ends}, impl=family)


@pytest.mark.parametrize("other", ["f8_e4m3", "f8_e5m2", "bf16", "f16"])
@pytest.mark.parametrize("fp8", ["f8_e4m3", "f8_e5m2"])
def test_every_fp8_code_is_multiplied_exactly(engine, family, fp8, other):
    """Cards before 8.9 widen them by hand, NaN, infinities and subnormals included."""
    codes = np.arange(256, dtype=np.uint8).view(od.DataType.of(fp8).numpy).astype(float)
    values = np.zeros((32, 256))
    values[np.arange(256) % 32, np.arange(256)] = codes
    case, data = Matmul(f"{other}:{fp8}:f32", "ab:ba:ab"), {"src": 1, "weights": values}
    check(engine, case, "1x32:32x256", data=data, expect=codes[None], impl=family)
    if other.startswith("f8"):
        case, data = case.but(types=f"{fp8}:{other}:f32"), {"src": values.T, "weights": 1}
        check(engine, case, "256x32:32x1", data=data, expect=codes[:, None], impl=family)
