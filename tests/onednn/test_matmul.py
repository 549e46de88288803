"""Matmul gives what oneDNN gives. The data keeps sums exact, so most results agree exactly."""

import numpy as np
import pytest

import onedpy as od
from tests.onednn import dnnl
from tests.onednn.data import EXACT, drawn, scales
from tests.onednn.dnnl import Desc

M, K, N = 7, 128, 32
SMALL = range(-4, 5)
# Without VNNI, oneDNN's int8 kernels are exact only for weights within ±63.
RANGES = {"f32": SMALL, "s8": range(-63, 64), "u8": range(256), "s4": range(-8, 8), "u4": range(16)}


def factors(src="f32", weights="f32"):
    return {
        "src": drawn((M, K), src, RANGES[src]),
        "weights": drawn((K, N), weights, RANGES[weights], "ba"),
    }


@pytest.mark.parametrize(("src", "dst"), [("u8", "s32"), ("s8", "f32")])
def test_int8(agree, src, dst):
    agree(**factors(src, "s8"), dst=Desc((M, N), dst))


def test_batch_broadcast_and_bias(agree):
    agree(
        src=drawn((2, 1, 5, 9), "f32", SMALL, "abdc"),
        weights=drawn((1, 3, 9, 4), "f32", SMALL),
        bias=drawn((1, 3, 1, 4), "f32", SMALL),
        dst=Desc((2, 3, 5, 4), "f32"),
        tolerance=EXACT,
    )


@pytest.mark.parametrize("dst", ["s8", "u8", "f32"])
def test_order_of_scales_bias_post_ops_and_zero_points(agree, dst):
    zero_points = {"src": 100, "weights": -3} | ({} if dst == "f32" else {"dst": 9})
    attr = od.Attr(
        scales={"src": od.Scales(), "weights": od.Scales(axes=(1,)), "dst": od.Scales()},
        zero_points=dict.fromkeys(zero_points, od.ZeroPoints()),
        post_ops=[od.Eltwise("relu", 0.25)],
    )
    agree(
        attr,
        EXACT,
        **factors("u8", "s8"),
        bias=drawn((1, N), "f32", range(-90, 90)),
        dst=Desc((M, N), dst),
        src_scales=(Desc((1, 1), "f32"), 2**-6),
        weights_scales=scales((1, N)),
        dst_scales=(Desc((1, 1), "f32"), 2),
        **{f"{name}_zero_points": (Desc((1, 1), "s32"), z) for name, z in zero_points.items()},
    )


@pytest.mark.parametrize(
    ("src", "weights", "scale_type", "zero_point_type"),
    [
        ("f32", "u4", "f16", "u4"),
        ("f32", "s8", "bf16", "s8"),
        ("s8", "s4", "f32", "s4"),
        ("u8", "s8", "f16", "s32"),
    ],
)
def test_grouped_weights(agree, src, weights, scale_type, zero_point_type):
    attr = od.Attr(
        scales={"weights": od.Scales(3, groups=(32, 1), dtype=scale_type)},
        zero_points={"weights": od.ZeroPoints(3, groups=(64, 1), dtype=zero_point_type)},
    )
    agree(
        attr,
        EXACT,
        **factors(src, weights),
        dst=Desc((M, N), "f32"),
        weights_scales=scales((K // 32, N), scale_type),
        weights_zero_points=drawn((K // 64, N), zero_point_type, range(8)),
    )


def test_grouped_src_and_weights(agree):
    attr = od.Attr(
        scales={"src": od.Scales(3, groups=(1, 64)), "weights": od.Scales(3, groups=(32, 1))},
        zero_points={"src": od.ZeroPoints(3, groups=(1, 64), dtype="u8")},
    )
    agree(
        attr,
        EXACT,
        **factors("u8", "s4"),
        dst=Desc((M, N), "f32"),
        src_scales=scales((M, K // 64)),
        weights_scales=scales((K // 32, N)),
        src_zero_points=drawn((M, K // 64), "u8", range(120, 136)),
    )


@pytest.fixture
def after_identity(agree):
    """Applies post-ops to every quarter from -14 to 13.75, and to the old dst and operands."""

    def check(post_ops, tolerance=EXACT, positive=False, **arguments):
        x = np.arange(-56, 56).reshape(7, 16) / 4
        arguments.setdefault("dst", Desc((7, 16), "f32"))
        agree(
            od.Attr(post_ops=post_ops),
            tolerance,
            src=(Desc((7, 16), "f32"), x + 14.25 * positive),
            weights=(Desc((16, 16), "f32"), np.eye(16)),
            **arguments,
        )

    return check


@pytest.mark.parametrize("alg", dnnl.ELTWISE)
def test_eltwise(after_identity, alg):
    positive = alg in ("sqrt", "log", "pow")
    after_identity([od.Eltwise(alg, 0.375, 0.625)], 1e-5, positive)


@pytest.mark.parametrize("alg", dnnl.BINARY)
def test_binary(after_identity, alg):
    # A row of x, so that each column has values below, at and above its operand.
    y = Desc((1, 16), "f32"), np.arange(8, 24)[None] / 4
    tolerance = 1e-6 if alg == "div" else EXACT
    after_identity([od.Binary(alg, y[0].in_onedpy())], tolerance, post_op_0=y)


def test_select(after_identity):
    other, condition = drawn((1, 16), "f32", SMALL), drawn((7, 16), "s8", (0, 1))
    select = od.Select(other[0].in_onedpy(), condition[0].in_onedpy())
    after_identity([select], post_op_0=other, post_op_0_condition=condition)


@pytest.mark.parametrize(("mask", "dims"), [(0, (1, 1)), (2, (1, 16)), (3, (7, 16))])
def test_prelu(after_identity, mask, dims):
    after_identity([od.PRelu(mask)], post_op_0=drawn(dims, "f32", (-2, 0.5, 3)))


def test_chain(after_identity):
    rows, full = drawn((7, 1), "s8", SMALL), drawn((7, 16), "f32", SMALL, "ba")
    chain = [
        od.Binary("sub", rows[0].in_onedpy()),
        od.Sum(0.5),
        od.Eltwise("clip", -9, 11),
        od.Binary("mul", full[0].in_onedpy()),
    ]
    after_identity(chain, dst=drawn((7, 16), "f32", range(-20, 20)), post_op_0=rows, post_op_3=full)


@pytest.mark.parametrize("read_as", [None, "u8"])
def test_sum_with_zero_point_and_type(agree, read_as):
    agree(
        od.Attr(post_ops=[od.Sum(0.5, 3, read_as)]),
        src=drawn((M, 8), "u8", range(4)),
        weights=drawn((8, N), "s8", SMALL),
        dst=drawn((M, N), "s8", range(-128, 128)),
    )


@pytest.mark.parametrize(
    ("dst", "scale_type", "group"), [("f8_e4m3", "e8m0", 32), ("f4_e2m1", "f8_e4m3", 16)]
)
def test_dynamic_scales(agree, dst, scale_type, group):
    dynamic = od.Scales(3, groups=(1, group), dtype=scale_type, dynamic=True)
    agree(
        od.Attr(scales={"dst": dynamic}),
        EXACT,
        src=drawn((M, K), "f32", SMALL),
        weights=drawn((K, N), "f32", SMALL),
        dst=Desc((M, N), dst),
        dst_scales=Desc((M, N // group), scale_type),
    )
