"""The tilings that only Hopper has, against the float64 oracle."""

import numpy as np
import pytest

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")

from tests.nvidia.cards import tilings_of, with_tiling
from tests.nvidia.cases import BLOCKS, EXPERTS, LAYERS, LONG_CHAIN, along_k
from tests.support import GroupedMatmul, Param, Trial

pytestmark = [pytest.mark.engines("cuda"), pytest.mark.usefixtures("hopper_only")]


@pytest.mark.sanitize
@pytest.mark.parametrize("multiprocessors", [2, 10, 132])
@pytest.mark.parametrize(
    "types", ["s8:s8:bf16", "bf16:bf16:f32", "f8_e4m3:f8_e4m3:f32", "f16:s4:f16", "f8_e4m3:s4:f32"]
)
def test_variable_m_tiles_of_every_height(engine, monkeypatch, types, multiprocessors):
    """The more multiprocessors, the more of them divide each tile of the last wave."""
    monkeypatch.setattr(engine.device, "multiprocessors", multiprocessors)
    ends = np.cumsum([1, 64, 0, 65, 128, 150, 161, 224, 255, 600])
    shape = f"{ends[-1] + 9}x272:{len(ends)}x272x136"
    trial = Trial(engine, EXPERTS.but(types=types), shape, {"offsets": ends})
    pd = trial.pd("sm90")
    tilings = [t for t in tilings_of(pd) if t.variable_m]
    assert tilings
    for tiling in tilings:
        trial.run(pd, with_tiling(pd, tiling))


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["int8_blocks", "blocks_of_256", "long_chain", "mx_dst"])
def test_blockwise_epilogues(engine, few_blocks, name):
    case = {
        "int8_blocks": LAYERS["int8_blocks"],
        "blocks_of_256": BLOCKS.but(scales={"weights": along_k(256, "e8m0", columns=256)}),
        "long_chain": BLOCKS.but(post_ops=LONG_CHAIN),
        "mx_dst": BLOCKS.but(
            types="f8_e4m3:f8_e4m3:f8_e4m3",
            scales=BLOCKS.scales | {"dst": LAYERS["dynamic_dst"].scales["dst"]},
        ),
    }[name]
    trial = Trial(engine, case, "333x784:784x392")
    pd = trial.pd("sm90")
    tilings = [t for t in tilings_of(pd) if t.blockwise]
    assert tilings
    for tiling in tilings:
        trial.run(pd, with_tiling(pd, tiling))


@pytest.mark.sanitize
@pytest.mark.parametrize("dst", ["bf16", "f32"])
def test_blockwise_tiles_of_every_height(engine, monkeypatch, dst):
    monkeypatch.setattr(engine.device, "multiprocessors", 10)
    scales = {"src": Param((0, 1), groups=(1, 128)), "weights": Param((0, 1, 2), groups=(128, 128))}
    case = GroupedMatmul(f"f8_e4m3:f8_e4m3:{dst}", "ab:acb:ab", scales=scales)
    ends = np.cumsum([1, 64, 0, 65, 128, 150, 193, 255, 600])
    trial = Trial(engine, case, f"{ends[-1] + 9}x656:{len(ends)}x656x136", {"offsets": ends})
    pd = trial.pd("sm90")
    for tiling in tilings_of(pd):
        if tiling.blockwise:
            trial.run(pd, with_tiling(pd, tiling))
