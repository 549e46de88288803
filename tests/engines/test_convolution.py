"""Convolution and deconvolution, on every implementation of every engine."""

import numpy as np
import pytest

import onedpy as od
from onedpy.backends.gpu.convolution import lowering
from tests.support import Binary, Convolution, Eltwise, Param, Sum, Trial, check, check_parts, named

MD = od.MemoryDesc
LAST = "acdb:any:acdb"
REQUANTIZED = Convolution(
    "u8:s8:s8",
    LAST,
    bias="f32",
    padding=1,
    scales={"src": Param(), "weights": Param(0), "dst": Param()},
    post_ops=[Sum(0.5), Eltwise("relu")],
)
ZERO_POINT = Convolution("u8:s8:s32", LAST, padding=((2, 0), 1), zero_points={"src": Param()})
CASES = {
    "plain": (
        Convolution(
            "f32:f32:f32", bias="f32", strides=(2, 1), padding=((0, 2), 1), dilation=(1, 2)
        ),
        "2x3x9x8:5x3x3x2",
    ),
    "requantized": (REQUANTIZED, "2x32x7x6:24x32x3x3"),
    "pointwise": (
        Convolution("bf16:bf16:bf16", "abcd:abcd:acdb", post_ops=[Binary("mul", Param((0, 1)))]),
        "3x24x5x4:16x24x1x1",
    ),
    "groups_3d": (
        Convolution("f16:f16:f32", "acdeb:any:any", groups=2, padding=(1, 0, (1, -1))),
        "2x16x4x3x6:6x8x3x2x2",
    ),
    "fp8_1d": (
        Convolution("f8_e4m3:f8_e4m3:bf16", "acb:any:aBc8b", strides=3, scales={"src": Param(0)}),
        "2x48x20:12x48x4",
    ),
    "dynamic": (
        Convolution("s8:s8:s8", LAST, strides=2, scales={"dst": Param(0, dynamic=True)}),
        "2x64x6x5:8x64x1x1",
    ),
    "scales_within_a_sum": (
        Convolution("u8:s4:f32", padding=1, scales={"weights": Param((0, 1))}).but(
            zero_points={"src": Param(1)}
        ),
        "1x6x5:4x6x3",
    ),
    "one_group_of_zero_points": (
        ZERO_POINT.but(zero_points={"src": Param((2, 3), groups=(8, 8))}),
        "2x32x5x4:8x32x3x3",
    ),
    "transposed": (
        ZERO_POINT.but(transposed=True, strides=(3, 2), dilation=(1, 2), groups=2),
        "2x8x3x4:6x4x4x3",
    ),
}


@pytest.mark.sanitize
@pytest.mark.parametrize(("case", "shape"), CASES.values(), ids=list(CASES))
def test_against_the_reference(engine, case, shape):
    check(engine, case, shape)


@pytest.mark.parametrize("zero_point", [131, -7, 1000])
def test_padding_holds_real_zeros_whatever_the_zero_point(engine, zero_point):
    check(engine, ZERO_POINT, "2x32x5x4:8x32x3x3", data={"src_zero_points": zero_point})


def test_sums_beyond_the_digits_of_f32_are_exact(engine):
    data = {"src": 255, "weights": 127, "src_zero_points": 254}
    outputs = check(engine, ZERO_POINT, "1x96x3x3:8x96x3x3", data=data)
    assert {int(output["dst"].max()) for output in outputs.values()} == {127 * 96 * 9}


def test_one_primitive_serves_every_batch_and_image(engine):
    shapes = "1x32x1x1", "3x32x9x5", "0x32x4x4", "2x32x12x17"
    check(engine, REQUANTIZED.but(runtime="NI"), *(f"{src}:24x32x3x3" for src in shapes))


@pytest.mark.engines("cuda", "hip", "sycl")
def test_pieces_cover_the_image_and_bound_the_scratch(engine, monkeypatch):
    monkeypatch.setattr(lowering, "PIECE_BYTES", 1)
    case = REQUANTIZED.but(runtime="N")
    check(engine, case, "3x3x15x13:24x3x3x3")
    pd = case.pd(engine, "3x3x15x13:24x3x3x3", "unfolding")
    sizes = {pd.desc("scratchpad", src=MD((n, 3, 15, 13), "u8", "acdb")).size for n in (3, 300)}
    assert len(sizes) == 1


def test_scales_that_stop_varying_at_one_pixel_keep_their_zero_points(engine):
    each = {"src": Param((0, 2))}
    case = Convolution("u8:s8:f32", scales=each, zero_points=each, runtime="I")
    data = {"src": 10, "weights": 1, "src_scales": 1, "src_zero_points": [[[1]], [[7]]]}
    check(engine, case, "2x1x1:1x1x1", data=data, expect=[[[9]], [[3]]])


@pytest.mark.parametrize("taps", [1, 3])
def test_the_scratch_for_a_whole_buffer_serves_a_crop_of_it(engine, taps):
    def crop(width):
        return MD((1, 64, 32, width), "bf16", strides=(65536, 1, 2048, 64))

    weights, image = MD((64, 64, taps, taps), "bf16", "any"), crop(od.RUNTIME)
    pd = od.convolution_pd(engine, image, weights, image, padding=taps // 2)
    sizes = [pd.desc("scratchpad", src=crop(width)).size for width in (1, 31, 32)]
    assert sizes == sorted(sizes)


def test_a_group_never_reads_its_neighbours_nan(engine):
    src = np.ones((1, 48, 4, 4))
    src[:, 24:] = np.nan
    case, data = Convolution("bf16:bf16:f32", LAST, groups=2), {"src": src, "weights": 1}
    for output in check(engine, case, "1x48x4x4:2x24x3x3", data=data).values():
        assert (output["dst"][:, 0] == 24 * 9).all() and np.isnan(output["dst"][:, 1]).all()


def test_without_channels_the_bias_remains(engine):
    case = Convolution("f32:f32:f32", bias="f32")
    check(engine, case, "1x0x4:2x0x3", data={"bias": [5, 6]}, expect=[[[5, 5], [6, 6]]])


def test_batch_invariant_gives_an_image_the_same_bits_alone(engine):
    case = Convolution(
        "bf16:bf16:f32", LAST, padding=1, runtime="N", options={"batch_invariant": True}
    )
    case = case.but(scales={"src": Param(0)}, post_ops=[Eltwise("swish")])
    second = dict.fromkeys(("src", "src_scales", "dst"), slice(1, 2))
    check_parts(engine, case, "9x64x6x6:16x64x3x3", {"1x64x6x6:16x64x3x3": second})


def test_a_recording_replays(engine, stream):
    Trial(engine, *CASES["requantized"]).replay(stream)


@named(
    dst_size=({"dst": (1, 4, 8, 8)}, r"gives spatial dims of \(6, 6\)"),
    channels=({"weights": (4, 5, 3, 3)}, "IC / groups"),
    groups=({"groups": 3, "weights": (4, 2, 3, 3)}, "divides both"),
    rank=({"weights": (4, 6, 3)}, "of the rank of src"),
    no_image=({"src": (1, 6)}, "1 to 3 spatial dims"),
    window=({"dilation": 5}, "window's span of 11"),
    dilation_from_0=({"dilation": 0}, "dilation must be an integer from 1"),
    strides=({"strides": (1, 1, 1)}, "each of the 2 spatial dims"),
    padding=({"padding": "same"}, "padding must be one number"),
    runtime_channels=({"src": (1, od.RUNTIME, 8, 8)}, "only the batch"),
    bias=({"bias_md": MD((3,), "f32")}, "bias"),
)
def test_what_does_not_fit_is_refused(cpu, case):
    options, message = dict(case[0]), case[1]
    usual = {"src": (1, 6, 8, 8), "weights": (4, 6, 3, 3), "dst": (1, 4, 6, 6)}
    descs = [MD(options.pop(name, dims), "f32") for name, dims in usual.items()]
    with pytest.raises(od.InvalidArgument, match=message):
        od.convolution_pd(cpu, *descs, **options)


def test_the_size_of_dst_follows_from_a_runtime_src(cpu):
    image, weights = MD((od.RUNTIME, 2, od.RUNTIME), "f32"), MD((2, 2, 3), "f32")
    for describe, size in (od.convolution_pd, 5), (od.deconvolution_pd, 19):
        pd = describe(cpu, image, weights, image, strides=2, padding=1)
        assert pd.desc("dst", src=MD((4, 2, 10), "f32")).dims == (4, 2, size)
