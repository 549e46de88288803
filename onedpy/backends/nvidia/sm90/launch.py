"""Launches a Hopper GEMM, after encoding its tensor maps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from onedpy.backends.gpu.gemm.tiling import GemmShape, Tiling
from onedpy.backends.nvidia.gemm.architecture import WeightsBox
from onedpy.backends.nvidia.gemm.launch import Gemm
from onedpy.backends.nvidia.sm90 import tensor_map
from onedpy.backends.nvidia.sm90.source import HopperSource
from onedpy.backends.nvidia.sm90.tensor_map import MAP_ALIGNMENT, MAP_WORDS
from onedpy.execution.implementation import Addresses
from onedpy.runtime.launch import Block, Launch


class HopperGemm(Gemm[HopperSource]):
    source_class = HopperSource

    def launch_all(
        self, gemms: Sequence[tuple[Self, Addresses]], tiling: Tiling, whole: GemmShape
    ) -> Sequence[Launch]:
        arguments, blocks = self.arguments(gemms, tiling, whole)
        maps, padding = [0] * (MAP_WORDS * len(gemms)), [0] * (-len(arguments) % MAP_WORDS)
        siblings = Block([*maps, *arguments, *padding], MAP_ALIGNMENT)

        src, launches = Block([0] * MAP_WORDS, MAP_ALIGNMENT).at(), []
        problem, box_rows = self.source.problem, tiling.rows_per_load(whole)
        address = gemms[0][1][problem.src.data.name]
        if problem.unfolding:
            launches.append(tensor_map.encode_im2col(src, address, problem.unfolding, box_rows))
        elif not self.source.gathers(tiling):
            launches.append(tensor_map.encode(src, address, self.source.src, box_rows))
        box = WeightsBox.of(tiling)
        for i, (gemm, addresses) in enumerate(gemms):
            weights, address = gemm.source.weights, addresses[gemm.source.problem.weights.data.name]
            place = siblings.at(i * MAP_WORDS)
            launches.append(tensor_map.encode(place, address, weights, box.rows, box.width))
        return [*launches, self.kernel_launch(tiling, len(gemms), blocks, [src, siblings.at()])]
