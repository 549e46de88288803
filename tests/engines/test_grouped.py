"""The grouped matmul of a mixture of experts."""

import pytest

from tests.support import Binary, Eltwise, Gaps, GroupedMatmul, Param, Sum, check, named

BF16 = GroupedMatmul("bf16:bf16:bf16", "ab:acb:ab", bias=Param(dtype="bf16"))
W8A8 = GroupedMatmul(
    "s8:s8:f32",
    "ab:any:ab",
    bias=Param(),
    scales={"src": Param(0), "weights": Param((0, 2))},
    post_ops=[Eltwise("swish"), Binary("mul", Param(0))],
)
CASES = {
    "bf16": BF16,
    "w8a8": W8A8,
    "f32": GroupedMatmul(
        "f32:f32:f32",
        (Gaps("ba", 1), None, Gaps("ab", 3)),
        post_ops=[Sum(0.5), Binary("add", Param((0, 1)))],
    ),
    "fp8-blocks": GroupedMatmul(
        "f8_e4m3:f8_e4m3:bf16",
        "ab:acb:ab",
        scales={
            "src": Param((0, 1), groups=(1, 128)),
            "weights": Param((0, 1, 2), groups=(128, 128)),
        },
    ),
    "w4a16": GroupedMatmul(
        "f16:u4:f16",
        "ab:any:ab",
        scales={"weights": Param((0, 1, 2), "f16", groups=(64, 1))},
        zero_points={"weights": Param((0, 1, 2), "u4", groups=(64, 1))},
    ),
    "asymmetric": GroupedMatmul(
        "u8:s8:s8",
        scales={"weights": Param(0), "dst": Param(1)},
        zero_points={"src": Param(0), "weights": Param(0), "dst": Param()},
    ),
}


@named(**CASES)
def test_uneven_experts(engine, case):
    check(engine, case, "300x256:5x256x144", data={"offsets": [1, 1, 140, 157, 300]})
    check(engine, case, "37x70:4x70x19", "9x32:1x32x16", "50x32:70x32x16")


@named(bf16=BF16, w8a8=W8A8)
@pytest.mark.parametrize(
    "offsets",
    [
        [0, 0, 0, 0],
        [0, 0, 0, 140],
        [10, 20, 30, 40],
        [100, 50, 130, 20],
        [-5, 30, -(2**31), 60],
        [20, 141, 150, 160],
        [2**31 - 1, 5, 2**31 - 1, -1],
    ],
    ids=["none", "last", "short", "decreasing", "negative", "past-the-end", "extreme"],
)
def test_offsets_are_clamped_and_unowned_rows_kept(engine, case, offsets):
    check(engine, case, "140x64:4x64x48", data={"offsets": offsets})


@named(bf16=BF16, w8a8=W8A8)
def test_runtime_rows(engine, case):
    check(engine, case.but(runtime="M"), *(f"{m}x64:4x64x48" for m in (140, 1, 0, 33)))


def test_k_of_zero_gives_each_experts_bias(engine):
    data = {"offsets": [1, 3], "bias": [[1], [2]]}
    check(engine, BF16, "3x0:2x0x8", data=data, expect=[[1], [2], [2]])


def test_dynamic_row_scales(engine):
    case = GroupedMatmul("bf16:bf16:s8", "ab:acb:ab", scales={"dst": Param(0, dynamic=True)})
    check(engine, case, "140x64:4x64x48", data={"offsets": [3, 3, 90, 140]})
