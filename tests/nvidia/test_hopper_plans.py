"""What the planner decides for Hopper, and that its kernels compile. No GPU is needed."""

import re
from dataclasses import replace

import pytest

import onedpy as od

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")

from onedpy.backends.gpu.gemm.mainloop import select_mainloop
from onedpy.backends.gpu.gemm.planner import candidates, planner_for
from onedpy.backends.gpu.gemm.tiling import GemmShape, Tiling
from onedpy.backends.nvidia import nvrtc
from onedpy.backends.nvidia.sm90.architecture import H100
from onedpy.backends.nvidia.sm90.launch import HopperGemm
from onedpy.backends.nvidia.sm90.tensor_map import TmaTensor
from onedpy.execution.implementation import Rank
from onedpy.memory.scratchpad import Scratchpad
from tests.nvidia import cards
from tests.nvidia.cards import PLANNER
from tests.nvidia.cases import (
    ASYMMETRIC,
    BLOCKS,
    EXPERTS,
    FP8,
    LARGE_WEIGHTS,
    LAYERS,
    MAINLOOPS,
    PLAIN,
    ROW_AND_COLUMN,
    W4A16,
    W8A8,
    along_k,
)
from tests.support import Binary, Eltwise, Matmul, Param, Sum

ARCH, ELF = "sm_90a", b"\x7fELF"
SHARED_LIMIT = 227 << 10
RESIDUAL = Matmul("bf16:bf16:bf16", "ab:ba:ab", post_ops=[Binary("add", Param((0, 1), "bf16"))])


def schedule(case, shape):
    return cards.schedule(PLANNER, case, shape, "sm90")


def kernel(case, shape):
    (step,) = (step for step in schedule(case, shape).steps if isinstance(step, HopperGemm))
    return step


def text(step):
    return step.source.kernel(step.tiling).text


@pytest.mark.parametrize("m", [16, 2048])
@pytest.mark.parametrize("name", MAINLOOPS)
def test_mainloops_compile(name, m):
    assert nvrtc.cubin(text(kernel(MAINLOOPS[name], f"{m}x4096:4096x4096")), ARCH).startswith(ELF)


@pytest.mark.parametrize("name", LAYERS)
def test_layers_compile(name):
    assert nvrtc.cubin(text(kernel(LAYERS[name], "5x320:320x144")), ARCH).startswith(ELF)


@pytest.mark.parametrize("name", PLAIN)
def test_plain_weights_take_one_launch(name):
    (step,) = schedule(PLAIN[name], "5x320:320x160").steps
    assert nvrtc.cubin(text(step), ARCH).startswith(ELF)


@pytest.mark.parametrize(("strides", "k"), [((1, 63), 62), ((1, 64), 63)])
def test_4_bit_rows_that_share_a_byte_are_copied(strides, k):
    src, dst = od.MemoryDesc((4, k), "bf16", "any"), od.MemoryDesc((4, 8), "f32")
    pd = od.matmul_pd(PLANNER, src, od.MemoryDesc((k, 8), "u4", strides=strides), dst)
    assert len(pd.resolved.schedule(pd.resolved.descs).steps) > 1


@pytest.mark.parametrize("name", LARGE_WEIGHTS)
def test_weights_that_could_overflow_f16_are_checked(name):
    source = text(kernel(LARGE_WEIGHTS[name], "40x320:320x144"))
    assert "#define MAY_OVERFLOW 1" in source
    assert nvrtc.cubin(source, ARCH).startswith(ELF)


@pytest.mark.parametrize("name", ["s4_bf16", "f4_f16", "fp8_weights"])
def test_other_weights_pay_for_no_check(name):
    assert "#define MAY_OVERFLOW 0" in text(kernel(LAYERS[name], "40x320:320x144"))


@pytest.mark.parametrize(("alpha", "is_approximate"), [(1.0, True), (0.01, False)])
def test_swish_is_approximate_only_where_that_is_accurate(alpha, is_approximate):
    source = text(kernel(W8A8.but(post_ops=[Eltwise("swish", alpha)]), "5x320:320x144"))
    assert (source.count("approx_logistic(") > 1) == is_approximate


@pytest.mark.parametrize(("m", "rank"), [(1, Rank.FIRST), (512, Rank.SECOND)])
def test_a_float_head_is_ours_while_it_only_reads_its_weights(m, rank):
    pd = Matmul("bf16:bf16:f32", "ab:ba:ab").pd(PLANNER, f"{m}x4096:4096x128256", "sm90")
    assert pd.resolved.rank is rank


def test_experts_compile():
    assert nvrtc.cubin(text(kernel(EXPERTS, "300x160:5x160x77")), ARCH).startswith(ELF)


@pytest.mark.parametrize("name", [*MAINLOOPS, *LAYERS])
def test_every_tiling_fits_a_multiprocessor(name):
    tilings = candidates(kernel((MAINLOOPS | LAYERS)[name], "5x320:320x144").source.mainloop)
    assert {16, 128} <= {tiling.block_m for tiling in tilings}
    assert all(t.blocks_per_sm * t.shared_bytes <= SHARED_LIMIT for t in tilings)


def best_tiling(arch, shape):
    problem = kernel(W8A8, "5x320:320x144").source.problem
    return planner_for(select_mainloop(arch, problem), 132, True).best(shape)


def test_the_planner_keeps_to_the_architectures_shared_memory():
    shape, limit = GemmShape(4096, 4096, 4096), 100 << 10
    assert best_tiling(H100, shape).shared_bytes > limit
    assert best_tiling(replace(H100, shared_bytes_per_sm=limit), shape).shared_bytes <= limit


def test_the_planner_weighs_tilings_by_the_architectures_costs():
    shape, costs = GemmShape(1, 512, 16384), replace(H100.costs, split_k=1e6)
    assert best_tiling(H100, shape).split_k > 1
    assert best_tiling(replace(H100, costs=costs), shape).split_k == 1


def test_arguments_have_their_slots_before_the_source_is_printed():
    post_ops = [Eltwise("linear", 0.3, 0.7), Sum(0.4), Binary("add", Param((0, 1)))]
    step = kernel(W4A16.but(post_ops=post_ops), "5x256:256x144")
    slots = step.source.arguments.slots
    before = {"pointers": slots.operands, "sizes": slots.sizes, "scalars": slots.scalars}
    counts = {kind: len(table) for kind, table in before.items()}
    source = text(step)
    for kind, count in counts.items():
        assert set(re.findall(rf"args\.{kind}\[(\d+)\]", source)) == set(map(str, range(count)))
    assert counts["scalars"] == 3


@pytest.mark.parametrize("case", [W8A8, FP8, W4A16], ids=["w8a8", "fp8", "w4a16"])
def test_aligned_operands_take_one_launch_and_no_scratch(case):
    planned = schedule(case, "4099x4096:4096x4099")
    assert len(planned.steps) == 1
    assert planned.scratch.size == 0


@pytest.mark.parametrize("name", ["dynamic_dst", "dynamic_64", "dynamic_128"])
def test_scales_of_groups_within_a_row_come_out_of_the_same_launch(name):
    assert len(schedule(LAYERS[name].but(runtime="M"), "33x64:64x72").steps) == 1


@pytest.mark.parametrize("dst", ["f16", "bf16"])
def test_a_dynamic_16_bit_dst_is_left_to_the_reorder_that_saturates_it(dst):
    case = LAYERS["dynamic_dst"].but(types=f"s8:s8:{dst}")
    assert not kernel(case, "33x64:64x64").source.problem.dynamic


def test_a_residual_is_not_taken_for_a_bias_when_there_is_one_row():
    assert RESIDUAL.pd(PLANNER, "1x64:64x64").impl == "cuda:sm90"


@pytest.mark.parametrize(("m", "k"), [(1, 64), (5, 13)])
def test_no_runtime_shape_is_handed_to_cublaslt(m, k):
    """Its scratch could be more than a larger shape has."""
    resolved = RESIDUAL.but(runtime="MK").pd(PLANNER, f"{m}x{k}:{k}x64").resolved
    descs = resolved.operation.actual_descs(resolved.descs, {"src": od.MemoryDesc((m, k), "bf16")})
    steps = resolved.implementation.schedule(resolved.operation.lower(descs), Scratchpad())
    assert isinstance(steps[-1], HopperGemm)


@pytest.mark.parametrize("dst", ["ab", "any"])
def test_any_weights_need_no_copy_when_k_is_odd(dst):
    planned = schedule(W8A8.but(layouts=f"any:any:{dst}"), "33x1003:1003x1001")
    assert len(planned.steps) == 1


@pytest.mark.parametrize("name", [*MAINLOOPS, "dynamic_64", "odd_operands", "blocked"])
def test_a_runtime_m_needs_only_the_kernels_that_creation_compiles(name):
    case = (MAINLOOPS | LAYERS)[name].but(runtime="M")
    first = kernel(case, "256x4096:4096x4096")
    compiled = {first.source.kernel(tiling).text for tiling in first.precompiled_tilings}
    used = {text(kernel(case, f"{m}x4096:4096x4096")) for m in (*range(1, 600, 47), 8192, 100_000)}
    assert used <= compiled
    assert 2 < len(compiled) <= 12


@pytest.mark.parametrize(
    ("letter", "shape"), [("M", "{0}x40:40x24"), ("N", "24x40:40x{0}"), ("K", "24x{0}:{0}x40")]
)
@pytest.mark.parametrize("layouts", ["ab:ba:ab", "ba:ab:ba"])
def test_scratch_never_shrinks_as_a_dim_grows(layouts, letter, shape):
    case = W8A8.but(layouts=layouts, runtime=letter)
    sizes = [schedule(case, shape.format(extent)).scratch.size for extent in range(1, 70)]
    assert sizes == sorted(sizes)


def test_batch_invariant_floats_never_split_k():
    shape = "1x16384:16384x512"
    assert kernel(FP8, shape).tiling.split_k > 1
    assert kernel(FP8.but(options={"batch_invariant": True}), shape).tiling.split_k == 1


def test_few_rows_use_mma_sync_unless_batch_invariant():
    shape = "1x4096:4096x4096"
    assert kernel(W4A16, shape).tiling.uses_mma_sync
    assert not kernel(W4A16.but(options={"batch_invariant": True}), shape).tiling.uses_mma_sync


def test_batch_invariant_floats_never_slice_k():
    def may_slice(case):
        return any(tiling.sliced_k for tiling in kernel(case, "64x512:512x512").planner.tilings)

    assert may_slice(W4A16)
    assert not may_slice(W4A16.but(options={"batch_invariant": True}))


@pytest.mark.parametrize(
    ("block_m", "multicast", "m", "box_rows"),
    [(128, 1, 3, 3), (128, 1, 200, 100), (128, 1, 256, 128), (256, 2, 300, 80), (256, 2, 1, 8)],
)
def test_tiles_divide_the_rows_evenly(block_m, multicast, m, box_rows):
    tiling = Tiling(kernel(W8A8, "5x320:320x144").source.mainloop, 2, block_m, multicast)
    assert tiling.rows_per_load(GemmShape(m, 256, 256)) == box_rows


@pytest.mark.parametrize(("n", "triggers"), [(1024, False), (8192, True), (14336, False)])
def test_only_a_grid_of_one_full_wave_triggers_the_next_launch_early(n, triggers):
    tiling = Tiling(kernel(W8A8, "5x320:320x144").source.mainloop, 1, 16, blocks_per_sm=2)
    assert tiling.early_pdl_trigger(GemmShape(1, n, 4096), 132) == triggers


@pytest.mark.parametrize(
    ("layout", "m", "is_ours"),
    [("ba", 256, True), ("ba", 512, False), ("ab", 512, True), ("ab", 2048, False)],
)
def test_block_scales_are_left_to_cublaslt_sooner_in_its_own_layout(layout, m, is_ours):
    scales = {tensor: replace(param, layout=layout) for tensor, param in BLOCKS.scales.items()}
    pd = BLOCKS.but(scales=scales).pd(PLANNER, f"{m}x1024:1024x1024")
    assert (pd.impl == "cuda:sm90") == is_ours


@pytest.mark.parametrize(
    ("layouts", "runtime", "shape", "is_ours"),
    [
        ("ab:ba:ab", "", "16x1024:1024x1024", True),
        ("ab:ab:ab", "", "16x1024:1024x1024", True),
        ("ab:ab:ab", "", "16x1024:1024x1023", False),
        ("ab:ba:ab", "M", "16x64:64x64", False),
        ("ab:ba:ab", "", "2048x2048:2048x2048", False),
    ],
)
def test_plain_halves_stay_ours_while_a_launch_is_the_cost(layouts, runtime, shape, is_ours):
    pd = Matmul("bf16:bf16:bf16", layouts, runtime=runtime).pd(PLANNER, shape)
    assert (pd.impl == "cuda:sm90") == is_ours


@pytest.mark.parametrize(
    ("types", "runtime", "launches"),
    [
        ("f16:f16:f16", "", 1),
        ("bf16:bf16:f32", "MK", 1),
        ("f16:f16:f16", "N", 2),
        ("s8:s8:s32", "", 1),
        ("bf16:u4:f32", "M", 1),
    ],
)
def test_row_major_weights_need_no_copy_if_their_rows_are_aligned(types, runtime, launches):
    planned = schedule(Matmul(types, "ab:ab:ab", runtime=runtime), "33x256:256x128")
    assert len(planned.steps) == launches


@pytest.mark.parametrize("shape", ["0x64:64x64", "4x64:64x0", "0x4x64:0x64x64"])
def test_an_empty_result_needs_no_launch(shape):
    assert not schedule(Matmul("bf16:bf16:bf16"), shape).steps


def test_batch_dims_fold_into_planes():
    desc = od.MemoryDesc((3, 1, 2, 5, 32), "s8", strides=(480, 7, 192, 32, 1))
    tensor = TmaTensor.of_src(desc)
    assert (tensor.plane_stride, tensor.batch_strides, tensor.planes) == (96, (5, 0, 2), 13)


@pytest.mark.parametrize(
    ("case", "k", "reason"),
    [
        (Matmul("u8:u8:s32"), 33026, "overflow"),
        (Matmul("f32:f32:f32"), 64, "wider than 16 bits"),
        (Matmul("bf16:bf16:bf16", "ab:ba:ab", bias=Param(-1, "bf16")), 1 << 17, "as fast"),
        (W4A16.but(scales={"weights": Param((0, 1), groups=(8, 1))}), 64, "multiples of 16"),
        (Matmul("s8:u4:s32", zero_points={"weights": along_k(32, "u4")}), 64, "must be exact"),
        (ASYMMETRIC.but(zero_points=ROW_AND_COLUMN), 192, "a short last group"),
        (ASYMMETRIC.but(zero_points=ROW_AND_COLUMN, runtime="K"), 256, "a short last group"),
        (Matmul("f8_e5m2:u4:f32", zero_points={"weights": along_k(32)}), 64, "wide zero points"),
    ],
)
def test_declines_say_why(case, k, reason):
    assert reason in case.pd(PLANNER, f"8x{k}:{k}x8").declined["cuda:sm90"]
