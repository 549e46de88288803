"""Pooling, LRN, resampling, and the convolutions that are summed tap by tap."""

import numpy as np
import pytest

import onedpy as od
from tests.engines.test_huge import ROW, ROWS, WIDTH, check_last_row
from tests.support import (
    Binary,
    Convolution,
    Eltwise,
    Gaps,
    Param,
    Sum,
    Trial,
    check,
    check_parts,
    named,
)
from tests.support.windows import Lrn, Pooling, Resampling

MD, LAST, MEAN = od.MemoryDesc, "acdb:acdb", "avg_exclude_padding"
MAX = Pooling("bf16:bf16", LAST)
SCALED_MAX = Pooling("u8:s8", "any:any", scales={"src": Param(1), "dst": Param()}).but(
    zero_points={"src": Param()}
)
LINEAR = Resampling("f32:f32", LAST, alg="linear", factors=(1.7, 0.4))
CASES = {
    "max": (MAX, "2x24x7x8"),
    "max_of_s8_rows": (Pooling("s8:s8"), "2x6x5x32"),
    "max_of_u8_runs": (Pooling("u8:u8", LAST, strides=1, padding=((0, 1), 3)), "1x16x4x4"),
    "mean_of_u4_3d": (
        Pooling("u4:s4", ("acdeb", "aBcde8b"), alg=MEAN, kernel=(2, 1, 3), dilation=(2, 1, 1)).but(
            padding=((1, 0), 0, (2, -1)), scales={"src": Param((0, 1))}
        ),
        "2x5x4x3x9",
    ),
    "long_mean_of_f64": (
        Pooling("f64:f64", (Gaps("abc", 3, 2), "acb"), alg="avg_include_padding", kernel=19).but(
            post_ops=[Binary("mul", Param((1, 2))), Sum(0.5)]
        ),
        "1x3x40",
    ),
    "global_mean": (
        SCALED_MAX.but(alg=MEAN, kernel=7, padding=0, post_ops=[Eltwise("relu")]),
        "3x40x7x7",
    ),
    "long_global_max": (Pooling("f32:f32", kernel=(9, 11), padding=0), "2x3x9x11"),
    "lrn_across": (Lrn("f16:f16", LAST, scales={"src": Param(1)}), "2x16x3x5"),
    "lrn_within": (Lrn("f32:f32", alg="within_channel", size=4, beta=0.625), "1x3x5x12"),
    "linear": (LINEAR, "2x20x5x9"),
    "nearest_dynamic": (
        Resampling("f32:s8", factors=(2.5,), scales={"dst": Param(0, dynamic=True)}),
        "3x4x6",
    ),
}
DEPTHWISE = {
    "int8": (
        Convolution("u8:s8:s8", "acdb:any:acdb", groups=24, padding=1, bias="f32").but(
            scales={"weights": Param(0), "dst": Param()}, zero_points={"src": Param()}
        ),
        "2x24x5x12:24x1x3x3",
    ),
    "multiplier_transposed": (
        Convolution("bf16:bf16:f32", groups=3, transposed=True, strides=2, padding=((1, 0),)),
        "2x3x7:12x1x4",
    ),
}


@pytest.mark.sanitize
@pytest.mark.parametrize(("case", "shape"), CASES.values(), ids=list(CASES))
def test_against_the_reference(engine, case, shape):
    check(engine, case, shape)


@pytest.mark.sanitize
@pytest.mark.parametrize(("case", "shape"), DEPTHWISE.values(), ids=list(DEPTHWISE))
def test_depthwise(engine, case, shape):
    check(engine, case, shape, impl="depthwise")


def test_depthwise_goes_first_and_declines_the_rest(engine):
    case, shape = DEPTHWISE["int8"]
    assert "depthwise" in case.pd(engine, shape).impl
    with pytest.raises(od.Unimplemented, match="not depthwise"):
        case.but(groups=12).pd(engine, "2x24x5x12:24x2x3x3", "depthwise")


def test_padding_is_not_multiplied_by_an_infinite_weight(engine):
    case = Convolution("f32:f32:f32", groups=2, padding=1)
    data = {"src": 1, "weights": [np.inf, 2, 3]}
    check(engine, case, "1x2x3:2x1x3", data=data, expect=[5, np.inf, np.inf], impl="depthwise")


@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_max_keeps_nan_and_skips_the_padding(engine, odd):
    src, expected = np.full((2, 24, 7, 8), -np.inf), np.full((2, 24, 4, 4), -np.inf)
    src[1, 5, 3, 1], expected[1, 5, 1:3, :2] = odd, odd
    for output in check(engine, MAX, "2x24x7x8", data={"src": src}).values():
        np.testing.assert_array_equal(output["dst"], expected)


@pytest.mark.parametrize("types", ["u8:s8", "s8:bf16"])
def test_a_negative_scale_makes_the_least_integer_the_largest(engine, types):
    scales = np.resize([0.5, -0.25, -2], (1, 32, 1, 1))
    check(engine, SCALED_MAX.but(types=types), "1x32x5x4", data={"src_scales": scales})


@pytest.mark.parametrize("scale", [3.0, 1e-42, 3e38])
def test_dst_is_divided_by_a_scale_of_any_size(engine, scale):
    case, scale = Pooling("f32:f32", kernel=1, strides=1, padding=0), float(np.float32(scale))
    data = {"src": [scale, 0, -np.inf], "dst_scales": scale}
    check(engine, case.but(scales={"dst": Param()}), "1x1x3", data=data, expect=[1, 0, -np.inf])


def test_max_of_s32_is_exact_and_gives_an_empty_window_the_lowest(engine):
    case = Pooling("s32:s32", kernel=2, padding=((2, 0),))
    data = {"src": [2**30 + 1, 2**30, -7, -(2**31)]}
    check(engine, case, "1x1x4", data=data, expect=[-(2**31), 2**30 + 1, -7])


def test_an_image_of_padding_alone_has_a_mean_of_zero(engine, stream):
    pd = od.pooling_pd(
        engine, MD((1, 2, 0), "f32"), MD((1, 2, 1), "f32"), alg=MEAN, kernel=2, padding=1
    )
    args = {name: od.Memory(pd.desc(name), engine) for name in pd.args}
    args["dst"].write(np.ones((1, 2, 1)))
    pd.create().execute(stream, args)
    stream.wait()
    assert not args["dst"].numpy().any()


def test_a_blend_leaves_out_a_pixel_that_has_no_weight(engine, stream):
    src = np.ones((2, 20, 5, 9), "f4")
    src[0, 0, 2, 3] = np.inf
    x, y = (od.Memory(MD(src.shape, "f32", "acdb"), engine) for _ in range(2))
    same_size = od.resampling_pd(engine, x.desc, y.desc, alg="linear").create()
    same_size.execute(stream, {"src": x.write(src), "dst": y})
    stream.wait()
    np.testing.assert_array_equal(y.numpy(), src)


def test_coordinates_whose_products_pass_32_bits(engine, stream):
    pixels, outputs = 100_003, 70_001
    x, y = (od.Memory(MD((1, 1, n), "s32"), engine) for n in (pixels, outputs))
    args = {"src": x.write(np.arange(pixels).reshape(1, 1, -1)), "dst": y}
    od.resampling_pd(engine, x.desc, y.desc).create().execute(stream, args)
    stream.wait()
    assert (y.numpy() == ((np.arange(outputs) + 0.5) * pixels / outputs).astype(int)).all()


@named(max=(MAX, 24), linear=(LINEAR, 20))
def test_one_primitive_serves_every_batch_and_image(engine, case):
    case, channels = case
    shapes = "2x{}x3x7", "0x{}x4x4", "3x{}x41x23"
    check(engine, case.but(runtime="acd"), *(shape.format(channels) for shape in shapes))


GLOBAL_MEAN = Pooling("f32:f32", LAST, alg=MEAN, kernel=70, padding=0, runtime="a")


def test_an_image_does_not_depend_on_its_batch(engine):
    case, second = GLOBAL_MEAN.but(options={"batch_invariant": True}), np.s_[1:2]
    check_parts(engine, case, "9x40x70x70", {"1x40x70x70": {"src": second, "dst": second}})


def test_scratch_does_not_shrink_as_the_batch_grows(engine):
    pd, batches = GLOBAL_MEAN.pd(engine, "1x256x70x70"), (1, 2, 64, 256, 1024, 4096)
    sizes = [pd.desc("scratchpad", src=MD((n, 256, 70, 70), "f32", "acdb")).size for n in batches]
    assert sizes == sorted(sizes)


def test_any_is_channels_last_or_follows_src(engine):
    for given, expected in ("any", "acdb"), ("abcd", "abcd"):
        pd = MAX.but(layouts=(given, "any")).pd(engine, "2x24x7x8")
        assert pd.desc("dst") == MD((2, 24, 4, 4), "bf16", expected)


def test_a_recording_replays_on_unaligned_arguments(engine, stream):
    Trial(engine, *CASES["max"], shift=1).replay(stream)


@pytest.mark.huge
@pytest.mark.engines("cuda")
def test_the_last_row_of_more_than_2_to_the_31_elements(engine, stream):
    image = MD((ROWS // 4096, 4096, WIDTH), "f16")
    pd = od.pooling_pd(engine, image, image, alg="max", kernel=2, strides=1, padding=[(0, 1)])
    check_last_row(pd, stream, np.maximum(ROW, [*ROW[1:], -np.inf]), src=ROW)


@named(
    alg=(od.pooling_pd, (1, 2, 2), {"alg": "avg", "kernel": 2}, "is not one of max"),
    size=(od.pooling_pd, (1, 2, 3), {"alg": "max", "kernel": 2}, r"spatial dims of \(2,\)"),
    channels=(od.pooling_pd, (1, 3, 2), {"alg": "max", "kernel": 2}, "the same channels"),
    lrn_dims=(od.lrn_pd, (1, 2, 3), {}, "must have equal dims"),
    lrn_size=(od.lrn_pd, (1, 2, 4), {"size": 0}, "size must be an integer"),
    lrn_alpha=(od.lrn_pd, (1, 2, 4), {"alpha": np.nan}, "alpha must be a finite"),
    cubic=(od.resampling_pd, (1, 2, 8), {"alg": "cubic"}, "is not one of nearest"),
    batch=(od.resampling_pd, (2, 2, 8), {}, "one batch"),
)
def test_what_does_not_fit_is_refused(cpu, case):
    describe, dst, options, message = case
    with pytest.raises(od.InvalidArgument, match=message):
        describe(cpu, MD((1, 2, 4), "f32"), MD(dst, "f32"), **options)


def test_nothing_is_resampled_from_no_pixels(cpu):
    with pytest.raises(od.InvalidArgument, match="no pixels"):
        od.resampling_pd(cpu, MD((1, 2, 0), "f32"), MD((1, 2, 3), "f32"))
