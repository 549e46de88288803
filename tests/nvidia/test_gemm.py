"""Both families of GEMM kernels against the float64 oracle, on a card that runs them."""

import numpy as np
import pytest

import onedpy as od

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")

from cuda.bindings import driver as cu

from onedpy.backends.nvidia.driver import check as succeed
from tests.nvidia.cards import FAMILIES, PLANNER, tilings_of, with_tiling
from tests.nvidia.cases import (
    ASYMMETRIC,
    DEFAULT_TYPES,
    EXPERTS,
    LARGE_WEIGHTS,
    LAYERS,
    MAINLOOPS,
    MXFP4,
    PLAIN,
    W4A8,
    W4A8_FP8,
    W4A16,
    W8A8,
    along_k,
)
from tests.support import Binary, Eltwise, Gaps, GroupedMatmul, Matmul, Param, Sum, Trial, check

pytestmark = pytest.mark.engines("cuda")


def every_tiling(cases, select=list):
    """The arguments `family`, `case` and `tiling`, for the tilings that fit the largest card."""
    parameters = [
        pytest.param(family, case, str(tiling), id=f"{family} {name} {tiling}")
        for family in FAMILIES
        for name, case in cases.items()
        for tiling in select(tilings_of(case.pd(PLANNER, "16x1024:1024x256", family)))
    ]
    return pytest.mark.parametrize(("family", "case", "tiling"), parameters, indirect=["family"])


@every_tiling(MAINLOOPS)
def test_every_tiling(engine, family, few_blocks, case, tiling):
    # Ragged edges; fewer rows than a box and fewer k-tiles than split_k; a K that wraps the
    # pipeline and restages the scales.
    for shape in ("500x400:400x264", "3x144:144x136", "19x4368:4368x136"):
        trial = Trial(engine, case, shape)
        pd = trial.pd(family)
        trial.run(pd, with_tiling(pd, tiling))


@pytest.mark.sanitize
@pytest.mark.parametrize("name", [*MAINLOOPS, *LAYERS])
def test_layers(engine, family, name):
    check(engine, (MAINLOOPS | LAYERS)[name], "70x320:320x144", "5x203:203x77", impl=family)


def by_geometry(tilings):
    """One tiling for each shape of stage, which is what the loads of plain weights depend on."""
    return {(t.block_k, t.block_n, t.k_slices, t.warpgroups): t for t in tilings}.values()


@every_tiling(PLAIN, by_geometry)
def test_plain_weights_are_read_in_place(engine, family, few_blocks, case, tiling):
    for shape in ("270x416:416x288", "3x2400:2400x96"):
        trial = Trial(engine, case, shape)
        pd = trial.pd(family)
        assert len(pd.resolved.nominal.steps) == 1
        trial.run(pd, with_tiling(pd, tiling))


@pytest.mark.sanitize
@pytest.mark.parametrize("types", ["s8:s8:bf16", "bf16:s4:f32", "f16:f8_e4m3:f32", "s8:u4:f32"])
@pytest.mark.parametrize("layout", ["abc", "acb"])
def test_plain_experts(engine, family, types, layout):
    case = EXPERTS.but(types=types, layouts=f"ab:{layout}:ab")
    check(engine, case, "300x160:5x160x96", "7x160:5x160x96", impl=family)


@pytest.mark.sanitize
@pytest.mark.parametrize("types", ["u8:u8:f32", "s8:s8:f32", "u8:u4:f32"])
def test_both_inputs_have_zero_points_in_groups(engine, family, types):
    """K ends within a k-tile, and some of the weights' zero points have an excess."""
    zero_points = {"src": Param((0, 1), groups=(1, 32)), "weights": along_k(64)}
    case = ASYMMETRIC.but(types=types, zero_points=zero_points)
    zeros = np.random.default_rng(0).integers(1, 16, (35, 80))
    zeros[34, :8] = -129, -128, -127, 0, 128, 129, 256, 257
    shapes = "3x2208:2208x80", "200x2208:2208x80"
    check(engine, case, *shapes, data={"weights_zero_points": zeros}, impl=family)


@pytest.mark.parametrize("n", [1, 12, 65])
def test_narrow_stores(engine, family, n):
    check(engine, W8A8, f"33x64:64x{n}", impl=family)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "name",
    [
        "w8a8",
        "zero_points",
        "requantised",
        "swiglu",
        "odd_operands",
        "dynamic_128",
        "mxfp4",
        "mxfp8",
    ],
)
def test_long_tiles_one_after_another(engine, family, few_blocks, name):
    check(engine, (MAINLOOPS | LAYERS)[name], "700x1808:1808x264", impl=family)


def test_tiles_in_several_raster_groups(engine, family):
    check(engine, Matmul("s8:s8:s32", "ab:ba:ab"), "4500x32:32x300", impl=family)


@pytest.mark.sanitize
def test_rows_with_gaps(engine, family):
    case = W8A8.but(layouts=(Gaps("ab", 16), Gaps("ba", 32), Gaps("ab", 4)))
    check(engine, case, "37x48:48x40", impl=family)


@pytest.mark.sanitize
@pytest.mark.parametrize("case", [W8A8, W4A16, W4A8], ids=["w8a8", "w4a16", "w4a8"])
def test_batches_broadcast(engine, family, few_blocks, case):
    layouts = "bacd:abdc:abcd" if case is W8A8 else "abcd:any:abcd"
    case = case.but(layouts=layouts, post_ops=[Binary("add", Param((0, -1)))])
    check(engine, case, "3x1x20x128:1x2x128x72", "2x3x20x128:2x3x128x72", impl=family)


@pytest.mark.sanitize
def test_n_major_weights_with_gaps_batches_and_short_dims(engine, family):
    case = Matmul("f16:f16:f32", (Gaps("ab", 8), Gaps("ab", 24), "ab"))
    check(engine, case, "37x48:48x40", "3x1:1x8", "9x200:200x328", impl=family)
    case = Matmul("bf16:bf16:f32", "abcd:acbd:abcd")
    check(engine, case, "3x1x20x72:1x2x72x136", "2x3x1x128:2x3x128x64", impl=family)
    experts = GroupedMatmul("bf16:bf16:f32", "ab:abc:ab")
    check(engine, experts, "300x160:5x160x136", impl=family)


@pytest.mark.sanitize
@pytest.mark.parametrize("ends", [[10, 90, 90, 91, 300], [-5, 200, 100, 250, 260], [0] * 5])
@pytest.mark.parametrize(
    "types", ["s8:s8:bf16", "bf16:bf16:f32", "f8_e4m3:f8_e4m3:s4", "f16:s4:f16", "s8:s4:f32"]
)
def test_experts(engine, family, types, ends):
    case = EXPERTS.but(types=types)
    check(engine, case, "300x160:5x160x136", data={"offsets": ends}, impl=family)


@pytest.mark.parametrize("exponent", [-100, 1, 2, 3, 100])
@pytest.mark.parametrize("m", [3, 16, 300])
def test_mx_scales_on_either_side_of_those_that_fold(engine, family, m, exponent):
    """One group in one column has the scale, so the other k-tiles and columns fold as usual."""
    scales = np.full((128, 136), 0.25)
    scales[70, 65] = 2.0**exponent
    check(engine, MXFP4, f"{m}x4096:4096x136", data={"weights_scales": scales}, impl=family)


@pytest.mark.parametrize("k", [96, 80, 71])
@pytest.mark.parametrize("m", [1, 40, 100])
def test_padding_of_k_cannot_overflow_f16(engine, family, m, k):
    """Every real weight is 0, but a code of 0 would be -15 × 8192."""
    data = {"weights": 15, "weights_zero_points": 15, "weights_scales": 8192}
    check(engine, LARGE_WEIGHTS["u4"], f"{m}x{k}:{k}x64", data=data, expect=0, impl=family)


def large_weights(engine, case, m):
    """A few groups are past f16's range, among usual ones in the same columns and k-tiles.

    src is 0 in one of those groups, so that column's result has only small terms, and must be as
    exact as they are. The last group is short.
    """
    k, n = 4176, 136
    shape, scales = f"{m}x{k}:{k}x{n}", np.full((131, n), 2.0**-6)
    scales[3, 5] = scales[3, 70] = scales[4, 78] = scales[130, 135] = 2.0**15
    src = Trial(engine, case, shape).data["src"].copy()
    src[:, 96:128] = 0
    return Trial(engine, case, shape, {"src": src, "weights_scales": scales})


@pytest.mark.sanitize
@pytest.mark.parametrize("m", [3, 40, 300])
@pytest.mark.parametrize("name", LARGE_WEIGHTS)
def test_weights_past_f16s_range(engine, family, name, m):
    trial = large_weights(engine, LARGE_WEIGHTS[name], m)
    assert np.isfinite(trial.run(trial.pd(family))["dst"]).all()


@every_tiling({"s4_wide": LARGE_WEIGHTS["s4_wide"]})
def test_weights_past_f16s_range_in_every_tiling(engine, family, few_blocks, case, tiling):
    trial = large_weights(engine, case, 270)
    pd = trial.pd(family)
    trial.run(pd, with_tiling(pd, tiling))


def test_weights_past_f16s_range_are_batch_invariant(engine, family):
    """Tilings differ in how many of the usual groups are staged together with a large one."""
    case = LARGE_WEIGHTS["u4"].but(options={"batch_invariant": True})
    assert_same_bits_in_every_tiling(family, large_weights(engine, case, 40))


FAR_ZERO_POINTS = {
    "bf16": DEFAULT_TYPES,
    "f16": DEFAULT_TYPES.but(types="f16:s4:f32"),
    "s8": W4A8_FP8.but(types="s8:s4:f32"),
    "e4m3": W4A8_FP8,
}


def far_zero_points(engine, case, m):
    """A few zero points lie outside the weights' range, on both sides of each kernel's limits."""
    zeros = np.random.default_rng(0).integers(0, 8, (33, 136))
    for i, zero in enumerate([-1, 16, -9, 112, 113, -113, 255, 2049, -70001]):
        zeros[i * 4, i * 15] = zero
    return Trial(engine, case, f"{m}x4176:4176x136", {"weights_zero_points": zeros})


@pytest.mark.sanitize
@pytest.mark.parametrize("m", [3, 16, 40, 300])
@pytest.mark.parametrize("name", FAR_ZERO_POINTS)
def test_zero_points_outside_the_weights_range(engine, family, name, m):
    trial = far_zero_points(engine, FAR_ZERO_POINTS[name], m)
    trial.run(trial.pd(family))


@pytest.mark.parametrize("name", ["bf16", "s8"])
def test_zero_points_outside_the_weights_range_are_batch_invariant(engine, family, name):
    case = FAR_ZERO_POINTS[name].but(options={"batch_invariant": True})
    scales = case.scales | {"weights": along_k(128, "bf16")}
    assert_same_bits_in_every_tiling(family, far_zero_points(engine, case.but(scales=scales), 40))


@pytest.mark.parametrize("src", ["s8", "u8", "f8_e4m3", "f8_e5m2"])
@pytest.mark.parametrize("weights", ["s4", "u4"])
def test_every_weight_less_every_zero_point_is_widened_exactly(engine, family, src, weights):
    codes = np.arange(16) - 8 * (weights == "s4")
    values, zeros = codes[(np.arange(128)[:, None] + np.arange(80)) % 16], np.repeat(codes, 5)
    case = Matmul(
        f"{src}:{weights}:f32",
        "ab:any:ab",
        scales={"weights": along_k(64)},
        zero_points={"weights": Param(-1, weights)},
    )
    data = {"src": np.eye(128), "weights": values, "weights_zero_points": zeros}
    data["weights_scales"] = 1
    check(engine, case, "128x128:128x80", data=data, expect=values - zeros, impl=family)


@pytest.mark.parametrize("exponent", [-30, -20, -12, 5, 6])
def test_f32_scales_at_the_edges_of_f16(engine, family, exponent):
    scales = np.random.default_rng(0).uniform(0.9, 1.1, (4, 72)).astype("f4") * 2.0**exponent
    data = {"weights_scales": scales}
    check(engine, FAR_ZERO_POINTS["f16"], "3x512:512x72", "70x512:512x72", data=data, impl=family)


def test_swish_with_a_small_alpha_is_accurate_near_0(engine, family):
    case = Matmul("s8:s8:f16", "ab:ba:ab", bias=Param(-1), post_ops=[Eltwise("swish", 2.0**-10)])
    data = {"src": 0, "bias": np.linspace(-16000, -8000, 64)}
    check(engine, case, "1x64:64x64", data=data, impl=family)


def test_experts_leave_the_scales_of_other_rows_alone(engine, family):
    scales = EXPERTS.scales | {"dst": Param((0, 1), "e8m0", groups=(1, 32), dynamic=True)}
    trial = Trial(engine, EXPERTS.but(types="s8:s8:f8_e4m3", scales=scales), "40x64:2x64x72")
    trial.data["offsets"] = np.array([10.0, 30.0])
    pd, stream = trial.pd(family), od.Stream(engine)
    args, buffers = trial.bind(pd)
    pd.create().execute(stream, args)
    assert np.isnan(buffers["dst_scales"].read()).all(1).tolist() == [False] * 30 + [True] * 10
    assert not np.isnan(buffers["dst_scales"].read()[:30]).any()


def test_runtime_dims(engine, family):
    shapes = "1x64:64x8", "130x200:200x72", "17x1:1x1", "600x128:128x256"
    check(engine, W8A8.but(runtime="MNK"), *shapes, impl=family)


@pytest.mark.parametrize("name", ["dynamic_64", "odd_operands", "blocked"])
def test_a_runtime_m_of_one_in_any_layout(engine, family, name):
    check(engine, LAYERS[name].but(runtime="M"), "1x64:64x128", "3x64:64x128", impl=family)


@pytest.mark.parametrize("name", ["w8a8", "fp8", "blocks", "w4a16", "mxfp4", "w4a8_fp8"])
def test_batch_invariant_rows_have_the_same_bits_in_every_tiling(engine, family, name):
    case = MAINLOOPS[name].but(options={"batch_invariant": True})
    assert_same_bits_in_every_tiling(family, Trial(engine, case, "40x2048:2048x136"))


def assert_same_bits_in_every_tiling(family, trial):
    pd = trial.pd(family)
    tilings = (t for t in tilings_of(pd) if t.is_batch_invariant)
    first, *others = (trial.run(pd, with_tiling(pd, t))["dst"] for t in tilings)
    for other in others:
        np.testing.assert_array_equal(other, first)


def test_each_launch_waits_for_the_one_before(engine, family, stream):
    """They are launched to overlap, and here each adds to what the last one stored."""
    data = {"src": 1, "weights": 2, "dst": 0}
    trial = Trial(
        engine, Matmul("s8:s8:f32", "ab:ba:ab", post_ops=[Sum()]), "16x1024:1024x512", data
    )
    pd = trial.pd(family)
    primitive, (args, buffers) = pd.create(), trial.bind(pd)
    launches = []

    def work():
        launches.extend(primitive.execute(stream, args) for _ in range(200))

    stream.queue.seconds(work)  # which holds the stream back until all are enqueued
    assert (buffers["dst"].read() == len(launches) * 2048).all()


def test_reorders_and_matmuls_wait_for_each_other(engine, family, stream):
    """Each round doubles dst, through a copy that the next launch reads."""
    wide, square = od.MemoryDesc((64, 8192), "bf16"), od.MemoryDesc((64, 64), "bf16")
    src = od.Memory(square, engine).write(2 * np.eye(64))
    weights, copy = od.Memory(wide, engine).write(np.ones(wide.dims)), od.Memory(wide, engine)
    multiply = od.matmul_pd(engine, square, wide, wide, impl=family).create()
    move = od.reorder_pd(engine, wide, wide, od.Attr(post_ops=[od.Eltwise("relu")])).create()
    rounds = []

    def work():
        for _ in range(50):
            multiply.execute(stream, {"src": src, "weights": weights, "dst": copy})
            rounds.append(move.execute(stream, {"src": copy, "dst": weights}))

    stream.queue.seconds(work)
    assert (weights.numpy().astype(np.float64) == 2.0 ** len(rounds)).all()


def test_a_graph_orders_it_after_work_that_is_not_a_kernel(engine, family, stream):
    """A scale that is given as a number is stored by a memset, just before each launch."""
    scaled = {"scales": {"src": Param()}, "post_ops": [Sum()]}
    data = {"src": 1, "weights": 1, "dst": 0}
    trial = Trial(engine, Matmul("s8:s8:f32", "ab:ba:ab", **scaled), "16x64:64x64", data)
    pd = trial.pd(family)
    primitive, (args, buffers), native = pd.create(), trial.bind(pd), stream.queue.native
    with engine.device.current():
        succeed(
            cu.cuStreamBeginCapture(native, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        )
        for scale in range(1, 21):
            primitive.execute(stream, args | {"src_scales": float(scale)})
        graph = succeed(cu.cuGraphInstantiate(succeed(cu.cuStreamEndCapture(native)), 0))
        succeed(cu.cuGraphLaunch(graph, native))
    assert (buffers["dst"].read() == 64 * sum(range(1, 21))).all()
