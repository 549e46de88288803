"""The kernel for a few rows, on every engine that runs portable kernels."""

import numpy as np
import pytest

import onedpy as od
from tests.support import Eltwise, Gaps, GroupedMatmul, Matmul, Param, Trial, check

pytestmark = pytest.mark.engines("cuda", "hip", "sycl")

FULL = (-2, -1)


def layer(types, group=None, scales=None, zero_points=None, **options):
    def weights(dtype):
        return {"weights": Param(FULL, dtype, groups=(group, 1)) if group else Param(-1, dtype)}

    zeros = weights(zero_points) if zero_points else {}
    return Matmul(types, scales=weights(scales), zero_points=zeros, **options)


def is_on_a_cpu(engine):
    return engine.kind == "sycl" and engine.device.native.is_cpu


W4A16 = layer("bf16:u4:f32", 128, "bf16", "u4", bias=Param(-1), post_ops=[Eltwise("relu")])
LAYERS = {
    "w4a16": W4A16,
    "f32_src": layer("f32:s4:f32", 24, "f64", "s32"),
    "w8a16": layer("f16:s8:f16"),
    "nvfp4": layer("bf16:f4_e2m1:f32", 16, "f8_e4m3"),
    "f4_zero_points": layer("f32:f4_e2m1:f32", 32, "f32", "s8"),
    "fp8_zero_points": layer("f16:f8_e5m2:f32", zero_points="s32"),
    "fp8": layer("f8_e4m3:f8_e4m3:bf16", 128),
    "exact": Matmul("u8:u8:s32", zero_points={"src": Param(-2, "u8"), "weights": Param(-1, "s8")}),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", ["ab", "ba"])
@pytest.mark.parametrize("name", LAYERS)
def test_layers(engine, name, layout):
    """K ends within a step and a group, and N within a tile."""
    shape = "1x2336:2336x40" if layout == "ba" else "7x1064:1064x40"
    check(engine, LAYERS[name].but(layouts=f"ab:{layout}:ab"), shape, impl="gemv")


@pytest.mark.sanitize
def test_batches_gaps_and_blocks(engine):
    check(engine, W4A16.but(layouts="abc:acb:bac"), "3x2x256:1x256x19", impl="gemv")
    check(engine, W4A16.but(layouts=("ba", Gaps("ba", 8), "ab")), "3x64:64x5", impl="gemv")
    check(engine, Matmul("s8:s8:s32", "Ab32a:Ab32a:ab"), "2x96:96x64", impl="gemv")


@pytest.mark.sanitize
@pytest.mark.parametrize("types", ["bf16:s4:f32", "f16:f16:f32"])
def test_experts(engine, types):
    case = GroupedMatmul(types, "ab:acb:ab", scales={"weights": Param((0, 2))})
    check(engine, case, "11x96:5x96x24", data={"offsets": [0, 7, 7, 8, 10]}, impl="gemv")


@pytest.mark.parametrize("weights", ["s4", "u4", "s8", "u8", "f4_e2m1"])
def test_every_weight_is_widened_exactly_at_every_place(engine, weights):
    dtype = od.DataType(weights)
    e2m1 = [sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
    codes = np.arange(dtype.min, dtype.max + 1) if dtype.is_integer else np.array(e2m1)
    values = codes[(np.arange(16)[:, None] + np.arange(len(codes))) % len(codes)]
    case, shape = Matmul(f"f32:{weights}:f32", "ab:ba:ab"), f"16x16:16x{len(codes)}"
    data = {"src": np.eye(16), "weights": values}
    check(engine, case, shape, data=data, expect=values, impl="gemv")


def test_an_infinite_src_stays_infinite_where_k_ends_early(engine):
    data = {"src": [[1] * 31 + [np.inf]], "weights": 2}
    check(engine, Matmul("f32:s8:f32"), "1x32:32x8", data=data, expect=np.inf, impl="gemv")


@pytest.mark.parametrize(("m", "is_gemv"), [(1, True), (4, True), (16, True), (17, False)])
def test_a_runtime_m_takes_it_for_a_few_rows_only(engine, m, is_gemv):
    if is_on_a_cpu(engine):
        is_gemv = m <= 4
    case, shape = LAYERS["f32_src"].but(layouts="ab:ba:ab", runtime="M"), f"{m}x96:96x32"
    trial = Trial(engine, case, shape)
    pd, src = trial.pd(), od.MemoryDesc((m, 96), "f32")
    trial.run(pd)

    def runs_gemv(resolved):
        steps = resolved.schedule(resolved.operation.actual_descs(resolved.descs, {"src": src}))[0]
        return any(hasattr(step, "source") and step.source.name == "gemv" for step in steps)

    assert runs_gemv(pd.resolved) == is_gemv
    assert not runs_gemv(trial.pd("generic").resolved)


@pytest.mark.engines("hip", "sycl")
@pytest.mark.parametrize(
    ("case", "shape", "on_a_gpu", "on_a_cpu"),
    [
        (W4A16.but(layouts="ab:any:ab"), "4x256:256x64", "gemv", "gemv"),
        (W4A16.but(layouts="ab:any:ab"), "8x256:256x64", "gemv", "panels"),
        (W4A16, "1x256:256x64", "gemv", "panels"),
        (Matmul("s8:s8:s32", "ab:ba:ab"), "2x256:256x64", "gemv", "gemv"),
        (GroupedMatmul("bf16:bf16:bf16", "ab:any:ab"), "8x256:4x256x64", "gemv", "gemv"),
        (GroupedMatmul("bf16:s4:bf16", "ab:any:ab"), "64x256:4x256x64", "gemv", "panels"),
        (GroupedMatmul("bf16:s4:bf16", "ab:any:ab"), "65x256:4x256x64", "tiled", "panels"),
    ],
)
def test_it_goes_first_where_it_is_faster(engine, case, shape, on_a_gpu, on_a_cpu):
    expected = on_a_cpu if is_on_a_cpu(engine) else on_a_gpu
    assert case.pd(engine, shape).impl == f"{engine.kind}:{expected}"


def test_creation_compiles_it_for_every_few_rows_of_experts(engine, monkeypatch):
    case = GroupedMatmul("f16:s8:f32", "ab:acb:ab", runtime="M")
    pd = case.pd(engine, "1x32:20x32x8")
    assert "gemv" not in pd.impl
    primitive = pd.create()
    monkeypatch.setattr(engine.device, "compile", lambda source: pytest.fail(source.name))
    for m in (1, 8, 30, 70):
        Trial(engine, case, f"{m}x32:20x32x8").run(pd, primitive)


@pytest.mark.parametrize(
    ("case", "k", "reason"),
    [
        (W4A16, 100, "whole vectors"),
        (W4A16.but(options={"batch_invariant": True}), 128, "batch_invariant"),
        (Matmul("u8:s8:s32", zero_points={"src": Param()}), 128, "exact"),
        (W4A16.but(runtime="K"), 128, "runtime dim"),
        (Matmul("f32:f32:f32"), 128, "wider"),
    ],
)
def test_declines_say_why(engine, case, k, reason):
    with pytest.raises(od.Unimplemented, match=reason):
        case.pd(engine, f"1x{k}:{k}x8", "gemv")
