"""The Hopper kernels' search for an expert, and their gather of rows."""

import numpy as np
import pytest

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")

from onedpy.backends.gpu.gemm.planner import candidates
from onedpy.execution.primitive import Primitive
from onedpy.execution.resolved import ResolvedOperation
from tests.nvidia.hopper_cases import EXPERTS, PLANNER, with_tiling
from tests.support import GroupedMatmul, Param, Trial
from tests.support.routing import check_execution, routed_pd

pytestmark = [
    pytest.mark.engines("cuda"),
    pytest.mark.usefixtures("hopper_only"),
    pytest.mark.sanitize,
]


def tilings(types):
    pd = routed_pd(PLANNER, types, 5, 64, 64)
    return [t for t in candidates(pd.resolved.implementation.matmul.mainloop) if t.can_gather]


@pytest.mark.parametrize(
    ("types", "tiling"),
    [
        pytest.param(types, tiling, id=f"{types} {tiling}")
        for types in ("bf16:s4:f32", "f16:f16:f32", "f8_e4m3:f8_e4m3:f32")
        for tiling in tilings(types)
    ],
)
def test_every_tiling_that_gathers(engine, monkeypatch, types, tiling):
    """K wraps the pipeline and ends within a k-tile, and each block takes many tiles."""
    monkeypatch.setattr(engine.device, "multiprocessors", 2)
    pd = routed_pd(engine, types, 5, 3344, 136, impl="sm90")
    variant = type(pd.resolved.implementation)(engine.device, pd.resolved.implementation.declared)
    variant.matmul = variant.matmul.with_tiling(tiling)
    primitive = Primitive(
        engine, ResolvedOperation(pd.resolved.operation, variant, pd.resolved.descs)
    )
    for tokens in (1, 41):
        check_execution(pd, primitive, tokens)


@pytest.mark.parametrize("experts", [127, 128, 129, 600])
@pytest.mark.parametrize("is_tall", [False, True])
def test_experts_in_several_windows(engine, experts, is_tall):
    """Whole windows are empty, and some offsets fall back below those of an earlier lane."""
    rng = np.random.default_rng(experts)
    sizes = rng.choice([0, 0, 1, 3, 40], experts)
    sizes[130:400], sizes[-1] = 0, 300
    ends = np.cumsum(sizes)
    ends[rng.integers(0, experts - 1, 20)] -= 50
    trial = Trial(engine, EXPERTS, f"{ends[-1] + 9}x32:{experts}x32x72", {"offsets": ends})
    pd = trial.pd("sm90")
    every = candidates(pd.resolved.implementation.mainloop)
    trial.run(pd, with_tiling(pd, next(t for t in every if t.variable_m == is_tall)))


@pytest.mark.parametrize("dst", ["bf16", "f32"])
def test_blockwise_tiles_of_every_height(engine, monkeypatch, dst):
    monkeypatch.setattr(engine.device, "multiprocessors", 10)
    scales = {"src": Param((0, 1), groups=(1, 128)), "weights": Param((0, 1, 2), groups=(128, 128))}
    case = GroupedMatmul(f"f8_e4m3:f8_e4m3:{dst}", "ab:acb:ab", scales=scales)
    ends = np.cumsum([1, 64, 0, 65, 128, 150, 193, 255, 600])
    trial = Trial(engine, case, f"{ends[-1] + 9}x656:{len(ends)}x656x136", {"offsets": ends})
    pd = trial.pd("sm90")
    for tiling in candidates(pd.resolved.implementation.mainloop):
        if tiling.blockwise:
            trial.run(pd, with_tiling(pd, tiling))
