"""Batch norm and group norm."""

import numpy as np
import pytest

import onedpy as od
from tests.support import (
    Binary,
    Eltwise,
    Gaps,
    Param,
    Sum,
    check,
    check_parts,
    check_repeats,
    named,
    window,
)
from tests.support.composite import ChannelNorm

MD, LAST, IN_PLACE = od.MemoryDesc, "acdb:acdb", {"dst": "src"}
ALL, SILU = (0, 1, 2, 3), [Eltwise("swish")]

# Most tests share these, so that their kernels are compiled once.
GROUPS_FIRST = ChannelNorm("f32:f32", groups=4, runtime="acd")
GROUPS_LAST = ChannelNorm("bf16:bf16", LAST, groups=4, post_ops=SILU, runtime="acd")
BATCH_LAST = ChannelNorm("f32:f32", LAST, runtime="acd")
OWN_STATISTICS = named(first=GROUPS_FIRST, last=GROUPS_LAST, batch=BATCH_LAST)
SMALL, LARGE = "2x40x4x6", "2x40x33x32"


@pytest.mark.sanitize
@OWN_STATISTICS
def test_small_large_and_empty_images(engine, case):
    check(engine, case, SMALL, LARGE, "0x40x4x6", "2x40x0x6")


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("case", "shape"),
    [
        (GROUPS_FIRST, "2x4x521x523"),
        (ChannelNorm("f16:f32", LAST, groups=3, beta=None), "2x21x45x37"),
        (ChannelNorm("f32:f32", gamma=None), "9001x12"),
    ],
    ids=["long_rows", "odd_channels", "no_pixels"],
)
def test_rows_that_several_blocks_share(engine, case, shape):
    check(engine, case, shape)


@pytest.mark.engines("cuda")
@pytest.mark.parametrize("layouts", [None, LAST], ids=["first", "last"])
@pytest.mark.parametrize("shape", ["5x320x64x64", "1x128x300x200", "3x32x131x127", "2x1280x7x7"])
def test_images_of_many_slabs(engine, layouts, shape):
    case = ChannelNorm("bf16:bf16", layouts, groups=32, post_ops=SILU, in_place=IN_PLACE)
    check(engine, case, shape)


@OWN_STATISTICS
def test_a_large_mean_cancels_nothing(engine, case):
    """Every group is half 1000 and half 1008, whose squares f32 could not add exactly."""
    signs = np.indices((2, 40, 33, 32)).sum(0) % 2 * 2 - 1
    data = {"src": 1004 + 4 * signs, "gamma": 1, "beta": 20}
    for outputs in check(engine, case, LARGE, data=data).values():
        np.testing.assert_allclose(outputs["dst"], 20 + signs, atol=1e-3)


@named(
    first=GROUPS_FIRST,
    last=BATCH_LAST.but(groups=4),
    batch=BATCH_LAST,
    batch_first=BATCH_LAST.but(layouts=None),
)
@pytest.mark.parametrize("shape", ["3x40x5x7", "3x40x33x31", "1x40x211x209"])
def test_a_constant_group_has_nothing_left_but_beta(engine, case, shape):
    """If the mean were one ulp off, 1 / sqrt(eps) would make that count."""
    src = np.repeat(np.float32([100.1, 1000.1, -7e7 / 3, 1e20]), 10)[:, None, None]
    for outputs in check(engine, case, shape, data={"src": src, "beta": 0.25}).values():
        assert (outputs["dst"] == 0.25).all()


@named(first=GROUPS_FIRST, last=GROUPS_LAST)
def test_nan_and_infinity_spoil_only_their_own_groups(engine, case):
    src = np.random.default_rng(0).integers(-9, 9, (2, 40, 33, 32)).astype(float)
    src[0, 19, 32, 31], src[1, 30, 0, 0] = np.nan, np.inf
    is_spoilt = np.repeat([[0, 1, 0, 0], [0, 0, 0, 1]], 10, 1)[..., None, None]
    for outputs in check(engine, case, LARGE, data={"src": src}).values():
        assert (np.isnan(outputs["dst"]) == is_spoilt).all()


@OWN_STATISTICS
def test_in_place_and_repeatable(engine, case):
    check(engine, case.but(in_place=IN_PLACE), LARGE)
    check_repeats(engine, case, LARGE)


@named(first=GROUPS_FIRST, last=BATCH_LAST.but(groups=4))
def test_a_sample_does_not_depend_on_its_batch(engine, case):
    case = case.but(options={"batch_invariant": True})
    check_parts(engine, case, LARGE, {"1x40x33x32": dict.fromkeys(("src", "dst"), np.s_[1:])})


def test_batch_invariant_takes_a_dynamic_scale_for_each_image_but_not_one_for_all(cpu):
    case = ChannelNorm("f32:s8", groups=4, options={"batch_invariant": True})
    check(cpu, case.but(scales={"dst": Param(0, dynamic=True)}), SMALL)
    with pytest.raises(od.InvalidArgument, match="each row or image"):
        case.but(scales={"dst": Param(1, dynamic=True)}).pd(cpu, SMALL)


@named(
    first=GROUPS_FIRST, last=GROUPS_LAST, batch=BATCH_LAST, batch_first=BATCH_LAST.but(layouts=None)
)
def test_scratch_does_not_shrink_as_the_images_grow(engine, case):
    pd = case.pd(engine, SMALL)
    shapes = ("1x40x1x1", "1x40x2x2", SMALL, LARGE, "2x40x300x300", "9x40x300x301")
    sizes = [pd.desc("scratchpad", src=case.tensors(s)["src"].desc()).size for s in shapes]
    assert sizes == sorted(sizes)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "case",
    [
        ChannelNorm("bf16:bf16", stats="f32", post_ops=[Eltwise("relu")], in_place=IN_PLACE),
        ChannelNorm("f32:f16", "any:any", stats="bf16", post_ops=[Binary("add", Param(ALL))]),
        ChannelNorm("f32:f32", LAST, stats="f32", groups=4, gamma=None, runtime="a"),
        ChannelNorm(
            "u8:s8",
            "aBcd16b:acdb",
            stats="f32",
            scales={"src": Param(1), "dst": Param()},
            zero_points={"src": Param()},
        ),
    ],
    ids=["relu", "residual", "groups", "int8"],
)
def test_given_statistics(engine, case):
    check(engine, case, "4x40x4x6")


@named(
    blocked=ChannelNorm("f32:bf16", "aBcd16b:aBcd16b", groups=4),
    gaps=ChannelNorm("f64:f64", (Gaps("abcd", 1), "any"), groups=1, post_ops=[Sum(0.5)]),
    quantised=ChannelNorm(
        "s8:s4", LAST, groups=40, scales={"src": Param(1), "dst": Param(0, dynamic=True)}
    ),
)
def test_layouts_and_types(engine, case):
    check(engine, case, SMALL)


def test_any_has_the_channels_last(engine):
    desc = MD((2, 8, 3, 3), "f32", "any")
    pd = od.group_norm_pd(engine, desc, desc, groups=2, gamma_md=MD((8,), "f32", "any"))
    assert pd.desc("src") == pd.desc("dst") == MD(desc.dims, "f32", "nhwc")
    assert pd.desc("gamma") == MD((8,), "f32")


@pytest.mark.huge
@pytest.mark.engines("cuda")
@pytest.mark.parametrize("layout", ["abc", "acb"])
def test_the_last_sample_of_more_than_2_to_the_31_elements(engine, stream, layout):
    sample, count = MD((1, 64, 4096), "f16", layout), 2**13 + 1
    x = od.Memory(MD((count, 64, 4096), "f16", layout), engine)
    last = window(x, sample, (count - 1) * sample.size)
    signs = np.indices(sample.dims).sum(0) % 2 * 2.0 - 1
    last.write(5 + 3 * signs)
    od.group_norm_pd(engine, x.desc, x.desc, groups=8).create().execute(
        stream, {"src": x, "dst": x}
    )
    np.testing.assert_array_equal(last.numpy(), signs)


@pytest.mark.parametrize(
    ("make", "dims", "options", "message"),
    [
        (od.group_norm_pd, (2, 6, 3), {"groups": 4}, "must divide a fixed C"),
        (od.group_norm_pd, (2, od.RUNTIME, 3), {"groups": 2}, "must divide a fixed C"),
        (od.group_norm_pd, (2, 6), {"groups": 2, "beta_md": MD((2,), "f32")}, r"needs \(6,\)"),
        (od.group_norm_pd, (2, 6), {"groups": 2, "stats_md": MD((2, 2), "f32")}, "global_stats"),
        (od.batch_norm_pd, (6,), {}, r"expected \[N, C"),
        (od.batch_norm_pd, (2, 6), {"gamma_md": MD((6,), "s8")}, "gamma is s8"),
        (
            od.batch_norm_pd,
            (2, 6),
            {"global_stats": False, "attr": od.Attr(batch_invariant=True)},
            "batch_invariant needs global_stats",
        ),
    ],
)
def test_bad_declarations(cpu, make, dims, options, message):
    with pytest.raises(od.InvalidArgument, match=message):
        make(cpu, MD(dims, "f32"), MD(dims, "f32"), **options)
