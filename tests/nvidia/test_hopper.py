"""The Hopper kernels against the float64 oracle, on a card of compute capability 9.0."""

import numpy as np
import pytest

import onedpy as od

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")

from cuda.bindings import driver as cu

from onedpy.backends.nvidia.driver import check as succeed
from onedpy.backends.nvidia.hopper.tiling import candidates
from tests.nvidia.hopper_cases import (
    EXPERTS,
    FP8,
    LAYERS,
    LOOPS,
    PLANNER,
    W4A16,
    W8A8,
    with_tiling,
)
from tests.support import Binary, Gaps, Matmul, Param, Sum, Trial, check

pytestmark = pytest.mark.engines("cuda")


@pytest.fixture(autouse=True)
def _hopper_only(engine):
    if engine.device.capability != (9, 0):
        pytest.skip(f"{engine.name} is not a Hopper card")


def method_of(case):
    return case.pd(PLANNER, "16x1024:1024x256", "sm90")._program.plan.method


TILINGS = [
    pytest.param(case, tiling, id=f"{name} {tiling}")
    for name, case in LOOPS.items()
    for tiling in candidates(method_of(case))
]


@pytest.fixture
def few_blocks(engine, monkeypatch):
    """So that each persistent block takes many tiles, even of a small problem."""
    monkeypatch.setattr(engine.device, "multiprocessors", 2)


@pytest.mark.parametrize(("case", "tiling"), TILINGS)
def test_every_tiling(engine, few_blocks, case, tiling):
    # Ragged edges; fewer rows than a box, and less K than a split; laps of the ring and the panel.
    for shape in ("500x400:400x264", "3x144:144x136", "19x4368:4368x136"):
        trial = Trial(engine, case, shape)
        pd = trial.pd("sm90")
        trial.run(pd, with_tiling(pd, tiling))


@pytest.mark.sanitize
@pytest.mark.parametrize("name", [*LOOPS, *LAYERS])
def test_layers(engine, name):
    check(engine, (LOOPS | LAYERS)[name], "70x320:320x144", "5x203:203x77", impl="sm90")


@pytest.mark.parametrize("n", [1, 12, 65])
def test_narrow_stores(engine, n):
    check(engine, W8A8, f"33x64:64x{n}", impl="sm90")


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
def test_long_tiles_one_after_another(engine, few_blocks, name):
    check(engine, (LOOPS | LAYERS)[name], "700x1808:1808x264", impl="sm90")


def test_tiles_in_several_bands(engine):
    check(engine, Matmul("s8:s8:s32", "ab:ba:ab"), "4500x32:32x300", impl="sm90")


@pytest.mark.sanitize
def test_rows_with_gaps(engine):
    case = W8A8.but(layouts=(Gaps("ab", 16), Gaps("ba", 32), Gaps("ab", 4)))
    check(engine, case, "37x48:48x40", impl="sm90")


@pytest.mark.sanitize
@pytest.mark.parametrize("case", [W8A8, W4A16], ids=["w8a8", "w4a16"])
def test_batches_broadcast(engine, few_blocks, case):
    layouts = "abcd:any:abcd" if case is W4A16 else "bacd:abdc:abcd"
    case = case.but(layouts=layouts, post_ops=[Binary("add", Param((0, -1)))])
    check(engine, case, "3x1x20x128:1x2x128x72", "2x3x20x128:2x3x128x72", impl="sm90")


@pytest.mark.sanitize
@pytest.mark.parametrize("ends", [[10, 90, 90, 91, 300], [-5, 200, 100, 250, 260], [0] * 5])
@pytest.mark.parametrize(
    "types", ["s8:s8:bf16", "bf16:bf16:f32", "f8_e4m3:f8_e4m3:s4", "f16:s4:f16"]
)
def test_experts(engine, types, ends):
    case = EXPERTS.but(types=types)
    check(engine, case, "300x160:5x160x136", data={"offsets": ends}, impl="sm90")


def test_experts_leave_the_scales_of_other_rows_alone(engine):
    scales = EXPERTS.scales | {"dst": Param((0, 1), "e8m0", groups=(1, 32), dynamic=True)}
    trial = Trial(engine, EXPERTS.but(types="s8:s8:f8_e4m3", scales=scales), "40x64:2x64x72")
    trial.data["offsets"] = np.array([10.0, 30.0])
    pd, stream = trial.pd("sm90"), od.Stream(engine)
    args, buffers = trial.bind(pd)
    pd.create().execute(stream, args)
    assert np.isnan(buffers["dst_scales"].read()).all(1).tolist() == [False] * 30 + [True] * 10
    assert not np.isnan(buffers["dst_scales"].read()[:30]).any()


def test_runtime_dims(engine):
    shapes = "1x64:64x8", "130x200:200x72", "17x1:1x1", "600x128:128x256"
    check(engine, W8A8.but(runtime="MNK"), *shapes, impl="sm90")


@pytest.mark.parametrize("case", [W8A8, FP8, W4A16], ids=["w8a8", "fp8", "w4a16"])
def test_batch_invariant_rows_have_the_same_bits_in_every_tiling(engine, case):
    trial = Trial(engine, case.but(options={"batch_invariant": True}), "40x2048:2048x136")
    pd = trial.pd("sm90")
    by_rows = {t.rows: t for t in candidates(method_of(case)) if t.split == 1 and not t.by_warp}
    first, *others = (trial.run(pd, with_tiling(pd, t))["dst"] for t in by_rows.values())
    for other in others:
        np.testing.assert_array_equal(other, first)


def test_each_launch_waits_for_the_one_before(engine, stream):
    """They are launched to overlap, and here each adds to what the last one stored."""
    data = {"src": 1, "weights": 2, "dst": 0}
    trial = Trial(
        engine, Matmul("s8:s8:f32", "ab:ba:ab", post_ops=[Sum()]), "16x1024:1024x512", data
    )
    pd = trial.pd("sm90")
    primitive, (args, buffers) = pd.create(), trial.bind(pd)
    launches = []

    def work():
        launches.extend(primitive.execute(stream, args) for _ in range(200))

    stream.queue.seconds(work)  # which holds the stream back until all are enqueued
    assert (buffers["dst"].read() == len(launches) * 2048).all()


def test_a_graph_orders_it_after_work_that_is_not_a_kernel(engine, stream):
    """A scale that is given as a number is stored by a memset, just before each launch."""
    scaled = {"scales": {"src": Param()}, "post_ops": [Sum()]}
    data = {"src": 1, "weights": 1, "dst": 0}
    trial = Trial(engine, Matmul("s8:s8:f32", "ab:ba:ab", **scaled), "16x64:64x64", data)
    pd = trial.pd("sm90")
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
