"""Dims and strides that are known only at execution, and the scratchpad that serves them."""

import pytest

import onedpy as od
from tests.support import (
    W8A8,
    Binary,
    Eltwise,
    Gaps,
    GroupedMatmul,
    Matmul,
    Param,
    PRelu,
    Reorder,
    Sum,
    Trial,
    check,
    implementations,
    named,
)
from tests.support.harness import Buffer

BOTH = (0, 1)
LAYERS = {
    "w8a8": W8A8,
    "bf16": Matmul("bf16:bf16:bf16", "ab:ba:ab", bias=Param(1, "bf16")),
    "w4a16": Matmul("bf16:s4:bf16", "ab:any:ab", scales={"weights": Param(BOTH, groups=(128, 1))}),
    "blocked": Matmul("s8:s8:s32", "col32_2r_4r4:Ab32a:Ab32a"),
    "dynamic": Matmul("bf16:bf16:f8_e4m3", "ab:ba:ab", scales={"dst": Param((), dynamic=True)}),
}


@named(**LAYERS)
def test_one_primitive_serves_every_m(engine, case):
    shapes = (f"{m}x256:256x136" for m in (17, 1, 300, 0, 64, 17))
    check(engine, case.but(runtime="M"), *shapes)


@pytest.mark.parametrize(
    "case",
    [
        Matmul("f32:f32:f32", bias=Param(1), post_ops=[Sum(0.5), Eltwise("relu")]),
        Matmul("f16:f16:f32", "ba:ba:ba", post_ops=[Binary("add", Param(BOTH)), PRelu(1)]),
        Matmul(
            "u8:s8:f32",
            "ab:BA16a64b4a:aB8b",
            scales={"src": Param(BOTH, groups=(1, 32)), "weights": Param(1)},
            zero_points={"src": Param(0)},
        ),
        W8A8.but(layouts="ab:ba:ab"),
    ],
    ids=["f32", "operands", "blocked", "w8a8"],
)
def test_every_dim_at_runtime(engine, case):
    shapes = "48x64:64x80", "33x21:21x19", "1x1:1x1", "8x0:0x8", "8x8:8x0"
    check(engine, case.but(runtime="MNK"), *shapes)


def test_runtime_batch(engine):
    case = Matmul("bf16:bf16:f32", bias=Param((0, 2)), runtime="BM")
    check(engine, case, "3x20x48:3x48x32", "5x7x48:5x48x32", "3x20x48:1x48x32", "2x9x48:1x48x32")


def test_a_runtime_dim_with_fixed_strides(engine):
    case = Matmul("f32:f32:f32", ((80, 1), None, (50, 1)), runtime="M")
    check(engine, case, "3x64:64x48", "70x64:64x48")


def test_runtime_strides_may_change_between_executions(engine):
    declared = Matmul("f16:f16:f32", (Gaps("ab"),) * 3, runtime="MNKS")
    for pd in implementations(declared.pd(engine, "24x32:32x40")):
        primitive = pd.create()
        for layouts in [
            (Gaps("ab"), Gaps("ba", 8), Gaps("ab", 4)),
            (Gaps("ba", 1), Gaps("ab", step=2), Gaps("ba", 3)),
        ]:
            Trial(engine, declared.but(layouts=layouts), "24x32:32x40").run(pd, primitive)


@pytest.mark.parametrize(
    "case",
    [
        Reorder("f32:s8", scales={"dst": Param(0, dynamic=True)}, runtime="a"),
        Reorder("s8:s8", "ab:col32_2r_4r4", runtime="ab"),
        Reorder("f16:f32", (Gaps("ba", 3), Gaps("ab", 1)), runtime="abS"),
    ],
    ids=["quantise", "blocked", "strides"],
)
def test_reorder(engine, case):
    check(engine, case, "33x70", "1x70", "0x70", "64x64")


@pytest.mark.parametrize(
    ("case", "weights"),
    [
        *((case, "4096x256") for case in LAYERS.values()),
        (W8A8.but(layouts="ab:ab:ab"), "4096x77"),
        (Matmul("f8_e4m3:f8_e4m3:f32", "ab:ba:ab"), "4096x4096"),
        (Matmul("f32:f32:f32", post_ops=[Eltwise("tanh")]), "4096x64"),
        (GroupedMatmul("bf16:bf16:bf16", "ab:acb:ab"), "8x4096x256"),
    ],
    ids=[*LAYERS, "odd", "fp8", "f32", "experts"],
)
def test_a_scratchpad_never_shrinks_as_m_grows(engine, case, weights):
    case = case.but(runtime="M")
    rows = sorted(
        {*range(67), *(2**i + d for i in range(7, 14) for d in (-1, 0, 1)), 192, 384, 700}
    )
    for pd in implementations(case.pd(engine, f"1x4096:{weights}")):
        sources = (case.tensors(f"{m}x4096:{weights}")["src"].desc() for m in rows)
        descs = [pd.desc("scratchpad", src=src) for src in sources]
        assert all(desc == od.MemoryDesc((desc.size,), "u8") for desc in descs)
        sizes = [desc.size for desc in descs]
        shrinks = [m for m, a, b in zip(rows[1:], sizes, sizes[1:], strict=False) if b < a]
        assert not shrinks, f"{pd.impl} books less at M = {shrinks}"


@named(**LAYERS)
def test_a_used_scratchpad_serves_every_smaller_m(engine, stream, case):
    case = case.but(runtime="M")
    trials = [Trial(engine, case, f"{m}x1024:1024x72") for m in (130, 1, 65, 16)]
    for pd in implementations(trials[0].pd()):
        primitive = pd.create()
        scratchpad = Buffer(engine, trials[0].desc(pd, "scratchpad"), output=True)
        for trial in trials:
            args, buffers = trial.bind(pd)
            primitive.execute(stream, args | {"scratchpad": scratchpad.memory})
            trial.verify(buffers | {"scratchpad": scratchpad})


@named(**LAYERS)
def test_library_scratch_grows_under_queued_work(engine, stream, case):
    case = case.but(runtime="M", options={"scratchpad": "library"})
    trials = [Trial(engine, case, f"{m}x256:256x136") for m in (1, 17, 300, 17)]
    for pd in implementations(trials[0].pd()):
        primitive, bound = pd.create(), [trial.bind(pd) for trial in trials]
        for args, _ in bound:
            primitive.execute(stream, args)
        for trial, (_, buffers) in zip(trials, bound, strict=True):
            trial.verify(buffers)


def test_scratch_for_dynamic_scales_grows_past_the_end_of_a_group(engine):
    src, dst = (od.MemoryDesc((od.RUNTIME, 64), dtype) for dtype in ("f32", "s8"))
    attr = od.Attr(scales={"dst": od.Scales(3, groups=(512, 1), dynamic=True)})
    for pd in implementations(od.reorder_pd(engine, src, dst, attr)):
        actual = (od.MemoryDesc((m, 64), "f32") for m in (1, 256, 257, 512, 513, 1025))
        sizes = [pd.desc("scratchpad", src=desc).size for desc in actual]
        assert sizes == sorted(sizes), pd.impl
