"""The convolutions whose kernel reads its windows from the image itself."""

import pytest

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")

from onedpy.backends.gpu.convolution.lowering import Loading
from onedpy.backends.nvidia import nvrtc
from onedpy.backends.nvidia.gemm.launch import Gemm
from tests.nvidia.cards import CARDS, PLANNER, convolution_variants, schedule
from tests.support import Binary, Convolution, Eltwise, Gaps, Param, Trial, check

LAST = "acdb:any:acdb"
HALVES = Convolution("bf16:bf16:bf16", LAST, bias="f32", padding=1, post_ops=[Eltwise("relu")])
INT8 = HALVES.but(
    types="u8:s8:u8",
    scales={"src": Param(), "weights": Param(0), "dst": Param()},
    post_ops=[Binary("add", Param((0, 1, 2, 3), "u8", layout="acdb")), Eltwise("relu")],
)
EXACT = Convolution("s8:s8:s32", LAST, strides=(2, 1), padding=((2, 1), (0, 3)), dilation=(1, 2))
SRC_ZERO, WEIGHTS_ZEROS = {"src": Param()}, {"weights": Param(0, "u8")}
IMPLICIT = {
    "halves": (HALVES, "3x64x11x13:72x64x3x3"),
    "residual": (INT8, "2x128x14x14:128x128x3x3"),
    "uneven": (EXACT, "3x176x9x10:40x176x4x3"),
    "crops": (EXACT.but(padding=((0, -2), (1, -1)), strides=(1, 8)), "2x64x9x33:8x64x2x2"),
    "strided_pointwise": (EXACT.but(strides=2, padding=0), "2x256x7x7:64x256x1x1"),
    "1d": (
        EXACT.but(layouts="acb:any:acb", strides=2, padding=300, dilation=150),
        "3x64x99:8x64x5",
    ),
    "3d": (HALVES.but(layouts="acdeb:any:acdeb", strides=(1, 2, 3)), "2x32x4x6x7:16x32x3x2x3"),
    "groups": (HALVES.but(groups=3), "2x192x5x6:48x64x3x3"),
    "fp8": (HALVES.but(types="f8_e4m3:f8_e4m3:bf16"), "2x128x9x9:64x128x3x3"),
    "narrow_weights": (HALVES.but(types="f16:s4:f32"), "2x64x9x9:64x64x3x3"),
    "zero_point": (EXACT.but(zero_points=SRC_ZERO), "3x128x9x10:40x128x3x3"),
    "unpadded_zero_point": (EXACT.but(zero_points=SRC_ZERO, padding=0), "3x48x9x10:40x48x3x3"),
    "both_zero_points": (
        EXACT.but(types="u8:u8:s32", zero_points=SRC_ZERO | WEIGHTS_ZEROS),
        "2x176x9x10:24x176x3x3",
    ),
    "view": (EXACT.but(layouts=(Gaps("acdb", 16), "any", Gaps("acdb", 8))), "2x64x6x5:8x64x3x3"),
    "odd_channels": (EXACT, "2x70x6x5:9x70x3x3"),
    "channels_first": (HALVES.but(layouts=None), "2x64x6x5:8x64x3x3"),
    "three_channels": (INT8.but(strides=2, padding=3), "2x3x21x23:64x3x7x7"),
    "rows_of_two_atoms": (HALVES.but(layouts=None, padding=(1, (4, -1))), "2x12x5x17:8x12x2x5"),
    "narrow_1d": (EXACT.but(layouts=None, strides=9, padding=0, dilation=1), "3x16x70:8x16x8"),
    "narrow_zero_points": (
        EXACT.but(types="u8:u8:s32", dilation=1, zero_points=SRC_ZERO | WEIGHTS_ZEROS),
        "2x5x9x10:24x5x3x3",
    ),
    "one_pixel": (HALVES, "1x64x1x1:8x64x3x3"),
}
implicit = pytest.mark.parametrize(("case", "shape"), IMPLICIT.values(), ids=list(IMPLICIT))


def steps(card, case, shape):
    return schedule(CARDS[card], case, shape).steps


@implicit
@pytest.mark.parametrize("card", ["h100", "a100"])
def test_the_gemm_reads_the_windows_itself(card, case, shape):
    gemms = [step for step in steps(card, case, shape) if isinstance(step, Gemm)]
    assert gemms and all(gemm.source.problem.unfolding for gemm in gemms)


@pytest.mark.parametrize("card", ["h100", "a100"])
@pytest.mark.parametrize("case", [HALVES, INT8], ids=["halves", "int8"])
def test_a_fused_layer_is_one_kernel_that_does_not_spill(no_spills, card, case):
    (gemm,) = steps(card, case, "64x256x14x14:256x256x3x3")
    cubin = nvrtc.cubin(gemm.source.kernel(gemm.tiling).text, CARDS[card].device.arch)
    assert cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        (HALVES, "1x1x32x32:64x1x7x7"),
        (HALVES.but(strides=9), "1x64x32x32:64x64x3x3"),
        (HALVES.but(padding=129), "1x64x8x8:64x64x3x3"),
        (HALVES.but(dilation=128, padding=100), "1x64x64x64:64x64x3x3"),
    ],
)
def test_what_tma_cannot_load_is_unfolded(case, shape):
    assert case.pd(PLANNER, shape).resolved.implementation.form.loading is Loading.UNFOLDED


def test_a_runtime_batch_of_large_images_gets_the_kernel_that_one_image_does():
    assert HALVES.but(runtime="N").pd(PLANNER, "1x64x3000x3000:64x64x3x3").impl == "cuda:sm90"


def test_scratch_never_shrinks_as_the_batch_grows():
    for case, shape in (INT8, "1x1x160x160:64x1x7x7"), IMPLICIT["zero_point"]:
        shape = "{}" + shape[shape.index("x") :]
        batches = 1, 2, 3, 50, 64, 65, 200
        sizes = [
            schedule(PLANNER, case.but(runtime="N"), shape.format(n)).scratch.size for n in batches
        ]
        assert sizes == sorted(sizes)


@implicit
@pytest.mark.sanitize
@pytest.mark.engines("cuda")
def test_against_the_reference(engine, family, case, shape):
    check(engine, case, shape, impl=family)


@pytest.mark.engines("cuda")
@pytest.mark.parametrize(("channels", "taps"), [(384, 3), (192, 3), (384, 1)])
def test_every_tiling(engine, family, few_blocks, channels, taps):
    shape = f"5x{channels}x13x11:272x{channels}x{taps}x{taps}"
    trial = Trial(engine, INT8.but(padding=taps // 2), shape)
    pd = trial.pd(family)
    for primitive in convolution_variants(pd).values():
        trial.run(pd, primitive)
