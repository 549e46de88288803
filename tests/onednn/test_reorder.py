"""Reorder gives oneDNN's results, away from the edges where onedpy differs on purpose."""

import numpy as np
import pytest

import onedpy as od
from tests.onednn.data import EXACT, drawn, scales
from tests.onednn.dnnl import Desc

DIMS = (6, 64)


@pytest.mark.parametrize("dst", ["f16", "bf16", "f8_e4m3", "f8_e5m2", "f4_e2m1", "s8", "u8", "s4"])
def test_rounding_and_saturation(agree, dst):
    # Every f16 up to 448, so ties of each narrower type, and oneDNN's detour through f16 is exact.
    values = np.arange(0x5F00, dtype=np.uint16).view(np.float16).astype(np.float32)
    values = np.stack([values, -values]) * (1 + 2**-11 if dst == "f16" else 1)
    agree(src=(Desc(values.shape, "f32"), values), dst=Desc(values.shape, dst), tolerance=EXACT)


@pytest.mark.parametrize("src", ["f8_e4m3", "f8_e5m2", "f4_e2m1", "s4", "u4"])
def test_widening(agree, src):
    values = np.ldexp(np.arange(-16, 16) / 16, np.arange(-16, 16)[:, None])
    agree(src=(Desc(values.shape, src), values), dst=Desc(values.shape, "f32"), tolerance=EXACT)


@pytest.mark.parametrize(("src", "dst"), [("s8", "u8"), ("u8", "s32")])
def test_scales_and_zero_points(agree, src, dst):
    attr = od.Attr(
        scales={"src": od.Scales(axes=(1,)), "dst": od.Scales(axes=(1,))},
        zero_points={"src": od.ZeroPoints(), "dst": od.ZeroPoints()},
    )
    agree(
        attr,
        src=drawn(DIMS, src, range(-128, 256)),
        dst=Desc(DIMS, dst, "ba"),
        src_scales=scales((1, 64)),
        dst_scales=drawn((1, 64), "f32", (0.5, 1, 4)),
        src_zero_points=(Desc((1, 1), "s32"), -7),
        dst_zero_points=(Desc((1, 1), "s32"), 11),
    )


@pytest.mark.parametrize("src", ["s8", "u4"])
def test_groups(agree, src):
    attr = od.Attr(
        scales={"src": od.Scales(3, groups=(1, 32), dtype="f16")},
        zero_points={"src": od.ZeroPoints(3, groups=(1, 16), dtype="s8")},
    )
    agree(
        attr,
        src=drawn(DIMS, src, range(16)),
        dst=Desc(DIMS, "f32"),
        src_scales=scales((6, 2), "f16"),
        src_zero_points=drawn((6, 4), "s8", range(-4, 5)),
    )


def test_sum_comes_between_the_scales(agree):
    agree(
        od.Attr(scales={"src": od.Scales(), "dst": od.Scales()}, post_ops=[od.Sum(0.25)]),
        src=drawn(DIMS, "f32", range(-50, 50)),
        dst=drawn(DIMS, "s8", range(-128, 128), "ba"),
        src_scales=(Desc((1, 1), "f32"), 4),
        dst_scales=(Desc((1, 1), "f32"), 2),
    )
