"""NumPy's default type in a mask, γ or the like keeps the compiled kernels, which round it."""

import numpy as np
import pytest

import onedpy as od
from tests.support import Attention, Binary, LayerNorm, Param, Reduction, Side, Softmax, check

MD = od.MemoryDesc


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        (LayerNorm("f32:f32", gamma="f64", beta="f64"), "70x300"),
        (Softmax("s8:f32", scales={"src": Param(0, "f64")}), "70x300"),
        (Reduction("f32:f32", post_ops=[Binary("mul", Param(0, "f64"))]), "70x300:70x1"),
        (Attention("f32:f32:f32:f32", mask=Side("QK", "f64"), sinks="f64"), "1x4x70x64:2x150"),
    ],
    ids=["norm", "softmax", "reduction", "attention"],
)
def test_they_run_compiled(cpu, best, case, shape):
    assert case.pd(cpu, shape).impl == best
    check(cpu, case, shape, impl=best)


@pytest.mark.parametrize("keys", [8, 800], ids=["in NumPy", "compiled"])
def test_the_lowest_f64_hides_a_key_as_minus_infinity_does(keys):
    rng = np.random.default_rng(0)
    query, key, value = (rng.standard_normal((1, 2, n, 32), np.float32) for n in (3, keys, keys))
    is_seen = rng.random((3, keys)) < 0.5
    is_seen[0] = False
    lowest, infinite = (
        od.attention(query, key, value, mask=np.where(is_seen, 0, hidden))
        for hidden in (np.finfo(np.float64).min, -np.inf)
    )
    np.testing.assert_array_equal(lowest, infinite)


def test_f64_factors_make_a_gather_compute_in_f64(cpu, stream):
    table, picks = np.ones((300, 300), np.float32), np.zeros((300, 2), np.int32)
    factors, dst = np.tile([1 + 2.0**-40, -1], (300, 1)), np.empty_like(table)
    descs = MD(table.shape, "f32"), MD(picks.shape, "s32"), MD(dst.shape, "f32")
    primitive = od.gather_pd(cpu, *descs, factors_md=MD(factors.shape, "f64")).create()
    primitive.execute(stream, {"src": table, "indices": picks, "factors": factors, "dst": dst})
    assert (dst == 2.0**-40).all()
