"""Tiny problems run in NumPy, which finishes a thousand of them in the time of one compilation."""

from __future__ import annotations

import math

from onedpy.backends.cpu.reference import Reference, ReferenceMatmul
from onedpy.execution.implementation import require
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
        require(not problem.attr.batch_invariant, "a larger M would be summed in another order")
        super().__init__(device, problem)
        products = math.prod(problem.dst.desc.dims) * problem.k
        require(products <= MAX_PRODUCTS, "it is large enough to be compiled")
