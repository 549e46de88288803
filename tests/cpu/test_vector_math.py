"""The vector maths against NumPy in f64, over all of f32's range, and tighter than the oracle."""

import numpy as np
import pytest

import onedpy as od
from onedpy.backends.cpu.reference import NumpyMath
from onedpy.primitives.formulas import ELTWISE

SIZES = np.concatenate(
    [np.geomspace(1e-44, 3e38, 3000), np.linspace(0, 110, 5000), [0.5, 1.5, 2.5, np.inf, np.nan]]
)
X = np.concatenate([SIZES, -SIZES]).astype(np.float32)
RELATIVE, SMALLEST_NORMAL = 6e-7, 2.0**-126


@pytest.mark.parametrize(
    "op",
    [
        *map(od.Eltwise, ("exp", "log", "tanh", "logistic", "elu", "soft_relu", "round")),
        *(od.Eltwise("pow", 1.0, exponent) for exponent in (0, 3, -1, 0.5, -2.75, 4, -5)),
    ],
    ids=lambda op: f"{op.alg}{op.beta or ''}",
)
def test_accuracy(cpu, stream, impl, op):
    desc, y = od.MemoryDesc(X.shape, "f32"), np.empty_like(X)
    primitive = od.reorder_pd(cpu, desc, desc, od.Attr(post_ops=[op]), impl=impl).create()
    primitive.execute(stream, {"src": X, "dst": y})
    with np.errstate(all="ignore"):
        exact = ELTWISE[op.alg](NumpyMath("float64"), X.astype(np.float64), op.alpha, op.beta)
        expected = exact.astype(np.float32)
    defined = ~(np.isneginf(X) & (op.beta == 0.5))  # NumPy takes a square root, C gives infinity
    np.testing.assert_allclose(y[defined], expected[defined], RELATIVE, SMALLEST_NORMAL)
