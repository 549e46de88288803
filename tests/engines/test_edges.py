"""Every kind of kernel on ragged edges, with each input in an allocation of its exact size.

These are what to run under a memory checker:

    compute-sanitizer python -m pytest -m sanitize --engine=cuda
"""

import pytest

from tests.support import (
    W8A8,
    Binary,
    Eltwise,
    Gaps,
    GroupedMatmul,
    Matmul,
    Param,
    Reorder,
    Sum,
    check,
    named,
)

pytestmark = pytest.mark.sanitize

BOTH = (0, 1)
LIBRARY = {"scratchpad": "library"}  # which is an exact allocation too
PLAIN_W8A8 = W8A8.but(layouts="ab:ba:ab")


@named(
    w8a8=PLAIN_W8A8,
    zero_points=Matmul(
        "u8:u8:s32", "ab:ba:ab", zero_points={"src": Param(0, "u8"), "weights": Param(1, "u8")}
    ),
    bf16=Matmul(
        "bf16:bf16:bf16",
        "ab:any:ab",
        post_ops=[Eltwise("swish"), Binary("mul", Param(BOTH, "bf16"))],
    ),
    fp8_blocks=Matmul(
        "f8_e4m3:f8_e4m3:bf16",
        "ab:ba:ab",
        scales={"src": Param(BOTH, groups=(1, 128)), "weights": Param(BOTH, groups=(128, 128))},
    ),
    w4a16=Matmul(
        "f16:u4:f16",
        "ab:Ab8a:ab",
        bias=Param(1, "f16"),
        scales={"weights": Param(BOTH, "f16", groups=(128, 1))},
        zero_points={"weights": Param(BOTH, "u4", groups=(128, 1))},
    ),
    blocked=Matmul("s8:s8:s32", "col32_2r_4r4:Ab32a:Ab32a", post_ops=[Sum()]),
)
def test_matmul(engine, case):
    check(engine, case.but(options=LIBRARY), "3x1040:1040x72", "131x77:77x67")


@pytest.mark.engines("cuda")
def test_large_tiles(engine):
    check(engine, PLAIN_W8A8.but(options=LIBRARY), "1100x144:144x2056", impl="cuda:")


def test_experts_with_wild_offsets(engine):
    case = GroupedMatmul("bf16:bf16:bf16", "ab:acb:ab", bias=Param(dtype="bf16"), options=LIBRARY)
    for offsets in ([-7, 70, 3, 2**31 - 1], [1, 1, 66, 130]):
        check(engine, case, "131x64:4x64x48", data={"offsets": offsets})


@named(
    transpose=Reorder("s8:s8", "ab:ba"),
    into_an_order=Reorder("s8:s8", "ab:col32_2r_4r4"),
    out_of_an_order=Reorder("s8:s8", "col4_4r2_8c:ab"),
    nibbles=Reorder("s8:s4", (None, Gaps("ba", 1, step=3))),
    per_token=Reorder("f32:s8", scales={"dst": Param(0, dynamic=True)}),
    per_tensor=Reorder("bf16:f8_e5m2", scales={"dst": Param((), dynamic=True)}),
    mx=Reorder("bf16:f4_e2m1", scales={"dst": Param(BOTH, "e8m0", (1, 32), dynamic=True)}),
)
def test_reorder(engine, case):
    check(engine, case.but(options=LIBRARY), "37x70", "130x272")


def test_misaligned_pointers(engine):
    check(engine, PLAIN_W8A8.but(options=LIBRARY), "131x77:77x67", shift=1)
