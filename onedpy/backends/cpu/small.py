"""Tiny problems run in NumPy, which finishes a thousand of them in the time of one compilation."""

from __future__ import annotations

import math

from onedpy.backends.cpu.reference import Reference, ReferenceMatmul
from onedpy.backends.cpu.reference_convolution import ReferenceConvolution
from onedpy.execution.implementation import require
from onedpy.primitives.filters import Convolution
from onedpy.primitives.problem import Matmul, Problem
from onedpy.primitives.rows import Rows
from onedpy.runtime.device import Device

MAX_ELEMENTS = 1 << 14  # The limit applies to each tensor.
MAX_PRODUCTS = 1 << 18


class Small(Reference):
    name = "small"
    is_generic = False

    def __init__(self, device: Device, problem: Problem) -> None:
        super().__init__(device, problem)
        is_invariant = isinstance(problem, Rows) and problem.batch_invariant
        require(not is_invariant, "more rows would be summed in another order")
        for operand in problem.operands:
            require(not operand.desc.is_runtime, f"the size of {operand.name} is not known yet")
            require(math.prod(operand.dims) <= MAX_ELEMENTS, "it is large enough to be compiled")


class SmallMatmul(Small, ReferenceMatmul):
    def __init__(self, device: Device, problem: Matmul) -> None:
        super().__init__(device, problem)
        _require_few_products(problem)


class SmallConvolution(Small, ReferenceConvolution):
    def __init__(self, device: Device, problem: Convolution) -> None:
        super().__init__(device, problem)
        _require_few_products(problem)


def _require_few_products(problem: Matmul | Convolution) -> None:
    require(not problem.attr.batch_invariant, "a larger M would be summed in another order")
    products = math.prod(problem.dst.desc.dims) * problem.k
    require(products <= MAX_PRODUCTS, "it is large enough to be compiled")
