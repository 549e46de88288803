"""The primitives of images that have no filter give oneDNN's results."""

import pytest

import onedpy as od
from tests.onednn.data import CLOSE, EXACT, QUARTERS, drawn
from tests.onednn.dnnl import Desc

DIMS = (2, 12, 7, 6)
SIGNED = range(-128, 128)


@pytest.mark.parametrize(
    ("alg", "dtype"),
    [("max", "s8"), ("avg_include_padding", "f32"), ("avg_exclude_padding", "f32")],
)
def test_pooling(agree, alg, dtype):
    window = {"kernel": (3, 2), "strides": 2, "dilation": (1, 2), "padding": ((1, 1), (0, 1))}
    agree(
        primitive=("pooling", {"alg": alg, **window}),
        src=drawn(DIMS, dtype, SIGNED, "acdb"),
        dst=Desc((2, 12, 4, 3), dtype, "acdb"),
        tolerance=CLOSE,
    )


@pytest.mark.parametrize("alg", ["nearest", "linear"])
def test_resampling(agree, alg):
    """The height grows by an odd ratio. The width halves, so each coordinate is a tie."""
    agree(
        primitive=("resampling", {"alg": alg}),
        src=drawn(DIMS, "f32", QUARTERS),
        dst=Desc((2, 12, 10, 3), "f32"),
        tolerance=CLOSE,
    )


@pytest.mark.parametrize(("alg", "size"), [("across_channels", 4), ("within_channel", 3)])
def test_lrn(agree, alg, size):
    agree(
        primitive=("lrn", {"alg": alg, "size": size, "alpha": 0.5, "beta": 0.6, "k": 2}),
        src=drawn(DIMS, "f32", QUARTERS),
        dst=Desc(DIMS, "f32"),
        tolerance=CLOSE,
    )


@pytest.mark.parametrize("global_stats", [False, True])
@pytest.mark.parametrize(
    ("kind", "options", "stats"), [("batch_norm", {}, (12,)), ("group_norm", {"groups": 3}, (2, 3))]
)
def test_norm(agree, kind, options, stats, global_stats):
    names = ["mean", "variance"] if global_stats else []
    agree(
        primitive=(kind, {"eps": 0.25, "global_stats": global_stats, **options}),
        src=drawn(DIMS, "f32", QUARTERS, "acdb"),
        dst=Desc(DIMS, "f32", "acdb"),
        gamma=drawn((12,), "f32", (-2, 0.5, 3)),
        beta=drawn((12,), "f32", QUARTERS),
        **{name: drawn(stats, "f32", (0, 1, len(name))) for name in names},
        tolerance=CLOSE,
    )


def test_prelu(agree):
    agree(
        primitive=("prelu", {}),
        src=drawn(DIMS, "f32", SIGNED),
        weights=drawn((1, 12, 1, 6), "f32", QUARTERS),
        dst=Desc(DIMS, "f32"),
        tolerance=EXACT,
    )


def test_shuffle(agree):
    agree(
        primitive=("shuffle", {"groups": 3, "axis": 1}),
        src=drawn(DIMS, "s8", SIGNED, "aBcd8b"),
        dst=Desc(DIMS, "s8", "aBcd8b"),
    )


def test_concat_into_a_padded_layout(agree):
    agree(
        od.Attr({"src_1": od.Scales()}),
        primitive=("concat", {"axis": 1}),
        src=drawn((2, 8, 7, 6), "s8", SIGNED),
        src_1=drawn((2, 5, 7, 6), "s8", SIGNED, "acdb"),
        dst=Desc((2, 13, 7, 6), "u8", "aBcd8b"),
        src_1_scales=(Desc((1, 1, 1, 1), "f32"), 2.5),
    )


def test_sum_of_three_types_rounds_once(agree):
    agree(
        primitive=("sum", {"scales": (0.25, 1, -0.5)}),
        src=drawn(DIMS, "f32", QUARTERS),
        src_1=drawn(DIMS, "s8", SIGNED, "acdb"),
        src_2=drawn(DIMS, "u8", range(256)),
        dst=Desc(DIMS, "s8"),
    )
