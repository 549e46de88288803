"""The matmul for CPU devices: the generic one's loads and epilogue, with cache blocking."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources

from onedpy.backends.gpu.portable.builder import KernelBuilder
from onedpy.backends.gpu.portable.matmul import (
    EXACT_IN_FLOAT,
    GenericMatmul,
    Tiling,
    sum_type,
    tiled,
)
from onedpy.backends.sycl.device import SyclDevice
from onedpy.execution.implementation import Decline, Rank, Step, require
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.problem import Matmul

TEMPLATE = resources.files("onedpy.backends.sycl").joinpath("panels.cl").read_text("utf-8")

ROWS_BY_LANES = {16: 12, 8: 6}
"""A register tile's rows. With two vectors a row, it fills three quarters of the registers."""
BLOCKINGS = ((192, 128, 256), (96, 64, 256), (96, 64, 128), (48, 64, 64), (48, 32, 32))
"""The tile sizes (M, N, K) to try, fastest first."""
BYTES = {"int": 4, "float": 4, "i64": 8, "double": 8}


def suits_panels(device: SyclDevice) -> bool:
    return bool(device.native.is_cpu) and device.lanes in ROWS_BY_LANES


class PanelMatmul(GenericMatmul):
    name = "panels"
    is_generic = False
    device: SyclDevice

    def __init__(self, device: SyclDevice, problem: Matmul) -> None:
        super().__init__(device, problem)
        require(suits_panels(device), "the device is not a CPU with AVX2 or AVX-512")

    def rank(self, problem: Matmul) -> Rank:
        return Rank.FIRST

    def kernels(self, problem: Matmul, scratch: Scratchpad) -> Sequence[Step]:
        builder = KernelBuilder(self.device, problem)
        builder.index32_limit = 0
        return [tiled(builder, problem, self._tiling(problem))]

    def _tiling(self, problem: Matmul) -> Tiling:
        lanes = self.device.lanes
        width, register_rows = BYTES[sum_type(problem)], ROWS_BY_LANES[lanes]
        for rows, columns, tile_k in BLOCKINGS:
            elements = register_rows * tile_k + tile_k * columns + rows * columns
            if elements * width > self.device.native.local_mem_size:
                continue
            input_type = _input_type(problem, tile_k)
            constants = {
                "ROWS": register_rows,
                "VECTORS": 8 // BYTES[input_type],
                "TILE_K": tile_k,
                "input_t": input_type,
                "ACCUMULATE": "fma" if input_type == "float" else "MULTIPLY_ADD",
            }
            return Tiling(self.name, TEMPLATE, rows, columns, lanes, constants, {})
        raise Decline("the device has too little local memory")


def _input_type(problem: Matmul, tile_k: int) -> str:
    """The C type that is multiplied.

    Small integers are multiplied as floats, which is faster, if a sum of `tile_k` products is
    exact.
    """
    if problem.is_integer and all(tensor.is_bare for tensor in problem.inputs):
        src, weights = (t.dtype.magnitude for t in problem.inputs)
        if tile_k * src * weights <= EXACT_IN_FLOAT:
            return "float"
    return sum_type(problem)
