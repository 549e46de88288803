"""Softmax, layer norm and reduction give oneDNN's results."""

import numpy as np
import pytest

import onedpy as od
from tests.onednn.constructors import REDUCTIONS
from tests.onednn.data import CLOSE, EXACT, QUARTERS, drawn
from tests.onednn.dnnl import Desc

DIMS = (3, 19, 70)


@pytest.mark.parametrize(
    ("axis", "log", "dtype", "tag"),
    [(2, False, "f32", None), (1, True, "bf16", "acb"), (1, False, "f32", "aBc16b")],
)
def test_softmax(agree, axis, log, dtype, tag):
    agree(
        primitive=("softmax", {"axis": axis, "log": log}),
        src=drawn(DIMS, dtype, QUARTERS, tag),
        dst=Desc(DIMS, "f32", tag),
        tolerance=CLOSE,
    )


def test_softmax_of_minus_infinity(agree):
    src = np.full((2, 70), -np.inf)
    src[0, -2:] = 0
    agree(
        primitive=("softmax", {"axis": 1, "log": False}),
        src=(Desc(src.shape, "f32"), src),
        dst=Desc(src.shape, "f32"),
        tolerance=EXACT,
    )


@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize("global_stats", [False, True])
def test_layer_norm(agree, rms, global_stats):
    names = ["variance"] if rms else ["mean", "variance"]
    agree(
        primitive=("layer_norm", {"eps": 0.25, "rms": rms, "global_stats": global_stats}),
        src=drawn(DIMS, "f32", QUARTERS),
        dst=Desc(DIMS, "f32"),
        gamma=drawn(DIMS[-1:], "bf16", (-2, 0.5, 3)),
        beta=drawn(DIMS[-1:], "bf16", QUARTERS),
        **{name: drawn(DIMS[:-1], "f32", (0, 1, len(name))) for name in names if global_stats},
        tolerance=CLOSE,
    )


@pytest.mark.parametrize(
    "primitive",
    [("softmax", {"axis": 2, "log": False}), ("layer_norm", {"eps": 0.25, "rms": False})],
    ids=lambda primitive: primitive[0],
)
def test_post_ops_come_before_the_dst_scale(agree, primitive):
    operand = drawn((1, 19, 1), "f32", QUARTERS)
    post_ops = [od.Eltwise("linear", 64, 1), od.Binary("add", operand[0].in_onedpy())]
    agree(
        od.Attr({"dst": od.Scales()}, post_ops=post_ops),
        primitive=primitive,
        src=drawn(DIMS, "s8", range(-4, 5)),
        dst=Desc(DIMS, "s8"),
        dst_scales=(Desc((1, 1, 1), "f32"), 0.5),
        post_op_1=operand,
        tolerance=EXACT,
    )


@pytest.mark.parametrize("alg", REDUCTIONS)
def test_reduction(agree, alg):
    # This eps is above about half of the rows' totals.
    numbers = {"p": 3, "eps": 28} if alg.startswith("norm") else {}
    agree(
        primitive=("reduction", {"alg": alg, **numbers}),
        src=drawn((2, 19, 5), "f32", (-2, -1, 0.5, 1, 1.5)),
        dst=Desc((1, 19, 1), "f32"),
        tolerance=CLOSE,
    )


@pytest.mark.parametrize("alg", ["sum", "mean"])
def test_a_reduction_of_integers_rounds_and_saturates(agree, alg):
    agree(
        od.Attr(post_ops=[od.Sum(2)]),
        primitive=("reduction", {"alg": alg}),
        src=drawn((4, 19, 70), "s8", range(-128, 128)),
        dst=drawn((1, 19, 70), "s8", range(-9, 9)),
    )
