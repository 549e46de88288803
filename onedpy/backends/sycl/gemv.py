"""The matmul for a few rows, on an engine that has no vendor's library."""

from __future__ import annotations

from onedpy.backends.gpu.portable.gemv import GemvMatmul, rows_of_a_matrix
from onedpy.backends.sycl.device import SyclDevice
from onedpy.backends.sycl.panels import suits_panels
from onedpy.execution.implementation import Rank
from onedpy.primitives.problem import Matmul

MAX_CPU_ROWS = 4
"""It widens the weights again for each four rows, while `panels` does so once."""


class SyclGemvMatmul(GemvMatmul):
    widest_weights = 16
    device: SyclDevice

    def rank(self, problem: Matmul) -> Rank:
        """A CPU would fetch a cache line for each short vector of weights that run along N."""
        if not suits_panels(self.device):
            return Rank.FIRST
        is_along_k = problem.weights.desc.axes[-2].offset(1) == 1
        return Rank.FIRST if is_along_k and rows_of_a_matrix(problem) <= MAX_CPU_ROWS else Rank.LAST
