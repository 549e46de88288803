"""The GEMM kernels' search for an expert, and their gather of rows."""

import numpy as np
import pytest

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")

from tests.nvidia.cards import FAMILIES, PLANNER, tilings_of, with_tiling
from tests.nvidia.cases import EXPERTS
from tests.support import Trial
from tests.support.routing import check_execution, routed_pd

pytestmark = [pytest.mark.engines("cuda"), pytest.mark.sanitize]


@pytest.mark.parametrize(
    ("family", "types", "tiling"),
    [
        pytest.param(family, types, str(tiling), id=f"{family} {types} {tiling}")
        for family in FAMILIES
        for types in ("bf16:s4:f32", "f16:f16:f32", "f8_e4m3:f8_e4m3:f32")
        for tiling in tilings_of(routed_pd(PLANNER, types, 5, 64, 64, impl=family))
        if tiling.can_gather
    ],
    indirect=["family"],
)
def test_every_tiling_that_gathers(engine, family, few_blocks, types, tiling):
    """K wraps the pipeline and ends within a k-tile, and a persistent block takes many tiles."""
    pd = routed_pd(engine, types, 5, 3344, 136, impl=family)
    primitive = with_tiling(pd, tiling)
    for tokens in (1, 41):
        check_execution(pd, primitive, tokens)


@pytest.mark.parametrize("experts", [127, 128, 129, 600])
@pytest.mark.parametrize("is_tall", [False, True])
def test_experts_in_several_windows(engine, family, experts, is_tall):
    """Whole windows are empty, and some offsets fall back below those of an earlier lane."""
    rng = np.random.default_rng(experts)
    sizes = rng.choice([0, 0, 1, 3, 40], experts)
    sizes[130:400], sizes[-1] = 0, 300
    ends = np.cumsum(sizes)
    ends[rng.integers(0, experts - 1, 20)] -= 50
    trial = Trial(engine, EXPERTS, f"{ends[-1] + 9}x32:{experts}x32x72", {"offsets": ends})
    pd = trial.pd(family)
    tiling = (max if is_tall else min)(tilings_of(pd), key=lambda t: (t.block_m, t.variable_m))
    trial.run(pd, with_tiling(pd, tiling))
