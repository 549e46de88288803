"""PReLU, shuffle, concat, sum and inner product."""

import numpy as np
import pytest

import onedpy as od
from tests.support import Binary, Eltwise, Gaps, Param, Sum, Trial, check, named
from tests.support.composite import Concat, InnerProduct, Shuffle, Slopes, WeightedSum

MD, RUNTIME = od.MemoryDesc, od.RUNTIME
QUANTISED = {"src": Param(), "weights": Param(0)}
DYNAMIC = {"dst": Param(0, dynamic=True)}


@pytest.mark.parametrize(
    ("case", "shapes"),
    [
        (
            Slopes("bf16:f32:bf16", "acdb::any", runtime="a", in_place={"dst": "src"}),
            ["2x24x3x5:1x24x1x1", "0x24x3x5:1x24x1x1"],
        ),
        (Slopes("s8:s8:f32", "aBc8b::abc", scales=QUANTISED), ["2x5x7:2x1x7"]),
    ],
)
def test_prelu(engine, case, shapes):
    check(engine, case, *shapes)


@pytest.mark.parametrize(
    ("case", "shapes"),
    [
        (Shuffle("f16:f16", groups=3, runtime="acd"), ["2x12x4x6", "2x12x0x6"]),
        (Shuffle("s8:s8", "acdb:any", groups=2), ["2x96x3x5"]),
        (Shuffle("f32:f32", "aBc8b:aBc8b", groups=4), ["2x20x3"]),
        (Shuffle("u4:u4", "any:ab", groups=5, axis=-1), ["3x15"]),
        (
            Shuffle(
                "s8:s8",
                groups=4,
                scales={"src": Param((0, 1), groups=(1, 8))} | DYNAMIC,
                post_ops=[Binary("add", Param(1))],
            ),
            ["3x24"],
        ),
    ],
    ids=["first", "last", "padded", "4_bits", "quantised"],
)
def test_shuffle(engine, case, shapes):
    check(engine, case, *shapes)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("case", "shapes"),
    [
        (
            Concat("bf16:bf16:bf16:bf16", runtime="ab"),
            ["3x16:3x0:3x24", "3x5:3x16:3x3", "0x1:0x1:0x1"],
        ),
        (Concat("f32:f32:f32", "aBc8b:aBc8b:any"), ["2x8x3:2x5x3", "2x5x3:2x8x3"]),
        (Concat("s4:s4:s4", axis=-1), ["3x5:3x4"]),
        (Concat("s32:s32:s32", (None, "ba", Gaps("ab", 3)), axis=0), ["2x7:3x7"]),
        (
            Concat(
                "f16:u8:s8:s8",
                "acb:acb:abc:acb",
                scales={"src_1": Param(), "src_2": Param(1), "dst": Param(1)},
                zero_points={"src_1": Param()},
                post_ops=[Sum(0.5), Binary("mul", Param((1, 2), "bf16"))],
            ),
            ["2x4x3:2x3x3:2x9x3"],
        ),
        (Concat("f32:f32:s8", scales=DYNAMIC), ["3x8:3x24"]),
    ],
    ids=["runtime", "blocked", "4_bits", "views", "quantised", "dynamic"],
)
def test_concat(engine, case, shapes):
    check(engine, case, *shapes)


@named(
    alone=WeightedSum("f32:f16", factors=(0.3,)),
    mixed=WeightedSum(
        "f32:u8:bf16:f32",
        "acdb:aBcd8b:any:acdb",
        factors=(1, -2.5, 0.3),
        scales={"src_1": Param(1)},
        zero_points={"src_1": Param()},
        post_ops=[Eltwise("relu")],
        in_place={"dst": "src"},
    ),
    long=WeightedSum(
        ":".join(["bf16"] * 20), factors=tuple(np.linspace(2.1, 4, 19)), in_place={"dst": "src_17"}
    ),
)
def test_sum(engine, case):
    check(engine, case, "2x12x3x4")


@pytest.mark.parametrize(
    ("case", "shape", "is_a_matmul"),
    [
        (InnerProduct("f32:f32:f32", bias=Param(1), runtime="a"), "5x40:24", True),
        (
            InnerProduct("s8:s8:bf16", "acdb:any:ab", scales=QUANTISED, runtime="a"),
            "3x64x2x3:48",
            True,
        ),
        (InnerProduct("u8:s8:s32", "any:abc:ba", zero_points={"src": Param()}), "3x5x7:9", True),
        (
            InnerProduct("s8:s8:f32", "aBcd8b:acdb:ab", scales=QUANTISED, bias=Param(1)),
            "3x5x2x3:9",
            False,
        ),
        (InnerProduct("f32:s8:f32", scales={"weights": Param((0, 1))}), "3x5x4:9", False),
    ],
    ids=["matrices", "any_weights", "any_src", "other_order", "scales_by_channel"],
)
def test_inner_product(engine, case, shape, is_a_matmul):
    """The first implementation is enough, since the matmuls have tests of their own."""
    pd = case.pd(engine, shape)
    Trial(engine, case, shape).run(pd)
    assert pd.impl.endswith("nested") != is_a_matmul


@pytest.mark.parametrize("image", [(256,), (64, 2, 2)], ids=str)
def test_an_inner_product_gets_the_matmuls_kernel_and_packed_weights(engine, image):
    x, y = MD((RUNTIME, 256), "s8"), MD((RUNTIME, 96), "f32")
    matmul = od.matmul_pd(engine, x, MD((256, 96), "s8", "any"), y)
    src, weights = MD((RUNTIME, *image), "s8", "any"), MD((96, *image), "s8", "any")
    pd = od.inner_product_pd(engine, src, weights, y)
    assert pd.impl == matmul.impl
    pairs = zip(pd.desc("weights").axes, matmul.desc("weights").mT.axes, strict=False)
    assert all(own == matmuls for own, matmuls in pairs)


def test_weights_of_any_layout_suit_a_src_with_the_channels_first(cpu):
    case = InnerProduct("s8:s8:s32", "abcd:any:ab", runtime="a")
    Trial(cpu, case, "3x64x2x3:48").run(case.pd(cpu, "3x64x2x3:48"))


def test_scratch_does_not_shrink_when_larger_sources_fill_whole_blocks(cpu):
    desc = MD((2, RUNTIME), "f32", "aB8b")
    pd = od.concat_pd(cpu, [desc, desc], desc, axis=1)
    sources = (dict.fromkeys(("src", "src_1"), MD((2, n), "f32", "aB8b")) for n in (5, 8))
    ragged, whole = (pd.desc("scratchpad", **actual).size for actual in sources)
    assert 0 < ragged <= whole


def test_a_recording_of_nested_problems_replays(engine, stream):
    Trial(engine, Concat("bf16:bf16:bf16:bf16", runtime="ab"), "3x5:3x16:3x3").replay(stream)


def f32(*dims):
    return MD(dims, "f32")


@pytest.mark.parametrize(
    ("make", "descs", "options", "message"),
    [
        (od.prelu_pd, (f32(2, 3), f32(3), f32(2, 3)), {}, "each must be 1 or as in src"),
        (od.shuffle_pd, (f32(2, 6), f32(2, 6)), {"groups": 4}, "must divide a fixed axis 1"),
        (od.shuffle_pd, (f32(6), f32(6)), {"groups": 2}, "axis must be an integer from -1 to 0"),
        (od.concat_pd, ([], f32(2)), {"axis": 0}, "one MemoryDesc or more"),
        (od.concat_pd, ([f32(1), 1], f32(2)), {"axis": 0}, r"src_mds\[1\] must be a MemoryDesc"),
        (od.concat_pd, ([f32(1), f32(2)], f32(4)), {"axis": 0}, "must have 3 along axis 0"),
        (od.concat_pd, ([f32(1, 2), f32(1, 3)], f32(2, 2)), {"axis": 0}, "except along axis 0"),
        (od.sum_pd, ([f32(2), f32(1)], f32(2)), {}, "must have equal dims"),
        (od.sum_pd, ([f32(2), f32(2)], f32(2)), {"scales": [1]}, "each of 2 sources"),
        (
            od.sum_pd,
            ([f32(2), f32(2)], f32(2)),
            {"attr": od.Attr(scales={"src_2": od.Scales()})},
            "scales for src_2",
        ),
        (od.inner_product_pd, (f32(2, 3), f32(3, 4), f32(2, 4)), {}, r"\[OC, IC, \*spatial\]"),
        (
            od.inner_product_pd,
            (f32(2, 3, RUNTIME), f32(4, 3, RUNTIME), f32(2, 4)),
            {},
            "only N may be RUNTIME",
        ),
    ],
)
def test_bad_declarations(cpu, make, descs, options, message):
    with pytest.raises(od.InvalidArgument, match=message):
        make(cpu, *descs, **options)
