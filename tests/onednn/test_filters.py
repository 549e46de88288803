"""Convolution, deconvolution and inner product give oneDNN's results. The data keeps sums exact."""

import pytest

import onedpy as od
from tests.onednn.data import EXACT, drawn, scales
from tests.onednn.dnnl import Desc

SMALL = range(-4, 5)
# Without VNNI, oneDNN's int8 kernels are exact only for weights within ±63.
WEIGHTS = range(-63, 64)


def test_convolution_with_every_parameter_of_its_window(agree):
    window = {"strides": (2, 1), "dilation": (1, 3), "padding": ((1, 0), (2, 3)), "groups": 2}
    agree(
        od.Attr(post_ops=[od.Sum(0.5), od.Eltwise("relu", 0.25)]),
        EXACT,
        ("convolution", window),
        src=drawn((2, 6, 8, 7), "f32", SMALL),
        weights=drawn((10, 3, 3, 2), "f32", SMALL),
        bias=drawn((10,), "f32", SMALL),
        dst=drawn((2, 10, 4, 9), "f32", SMALL),
    )


@pytest.mark.parametrize(("groups", "channels"), [(1, 1), (1, 32), (32, 1)])
def test_int8_convolution_pads_with_zero_and_not_the_zero_point(agree, groups, channels):
    """`channels` is the number of src's zero points."""
    attr = od.Attr(
        scales={"src": od.Scales(), "weights": od.Scales(axes=(0,)), "dst": od.Scales()},
        zero_points={"src": od.ZeroPoints(2 if channels > 1 else 0), "dst": od.ZeroPoints()},
    )
    agree(
        attr,
        primitive=("convolution", {"padding": 1, "strides": 2, "groups": groups}),
        src=drawn((2, 32, 7, 7), "u8", range(256), "acdb"),
        weights=drawn((32, 32 // groups, 3, 3), "s8", WEIGHTS, "any"),
        bias=drawn((32,), "f32", range(-20, 20)),
        dst=Desc((2, 32, 4, 4), "s8", "acdb"),
        src_scales=(Desc((1, 1, 1, 1), "f32"), 2**-8),
        weights_scales=scales((32, 1, 1, 1)),
        dst_scales=(Desc((1, 1, 1, 1), "f32"), 2),
        src_zero_points=drawn((1, channels, 1, 1), "s32", range(100, 140)),
        dst_zero_points=(Desc((1, 1, 1, 1), "s32"), 9),
    )


def test_deconvolution_whose_dst_picks_the_larger_size(agree):
    agree(
        primitive=("deconvolution", {"strides": 2, "padding": 1, "dilation": (1, 2), "groups": 2}),
        src=drawn((2, 4, 3, 4), "f32", SMALL),
        weights=drawn((6, 2, 3, 2), "f32", SMALL),
        bias=drawn((6,), "f32", SMALL),
        dst=Desc((2, 6, 6, 7), "f32"),
        tolerance=EXACT,
    )


def test_int8_deconvolution_with_a_zero_point(agree):
    agree(
        od.Attr(zero_points={"src": od.ZeroPoints()}),
        primitive=("deconvolution", {"strides": 2, "padding": 1}),
        src=drawn((2, 16, 5), "u8", range(256), "acb"),
        weights=drawn((16, 16, 3), "s8", WEIGHTS, "any"),
        dst=Desc((2, 16, 9), "s32", "acb"),
        src_zero_points=(Desc((1, 1, 1), "s32"), 100),
    )


def test_inner_product_of_images(agree):
    agree(
        od.Attr({"weights": od.Scales(axes=(0,))}),
        EXACT,
        ("inner_product", {}),
        src=drawn((3, 8, 2, 3), "u8", range(256), "acdb"),
        weights=drawn((20, 8, 2, 3), "s8", WEIGHTS, "any"),
        bias=drawn((20,), "f32", SMALL),
        dst=Desc((3, 20), "f32"),
        weights_scales=scales((20, 1, 1, 1)),
    )
