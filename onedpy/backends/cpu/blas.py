"""Plain matmuls with nothing to fuse, where NumPy's BLAS is fastest: large f32 ones, and f64."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onedpy.backends.cpu.matmul import MatmulBuilder
from onedpy.execution.implementation import Addresses, Implementation, Step, require
from onedpy.execution.linker import link
from onedpy.jit import isa
from onedpy.memory import host
from onedpy.memory.dtypes import Array, DataType
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.operand import Operand
from onedpy.primitives.problem import Matmul
from onedpy.runtime import threads
from onedpy.runtime.device import Device
from onedpy.runtime.launch import Address, Launch, PythonLaunch

SMALLEST_DIM = 512


class NumpyMatmul(Implementation[Device, Matmul]):
    name = "blas"
    runs_in_python = True

    def __init__(self, device: Device, problem: Matmul) -> None:
        super().__init__(device, problem)
        src, weights, dst = (t.data for t in (problem.src, problem.weights, problem.dst))
        is_bare = problem.operands == (src, weights, dst) and not problem.stages
        require(is_bare, "it has attributes, a bias or experts")
        types = {operand.dtype for operand in problem.operands}
        require(types in ({DataType.f32}, {DataType.f64}), "it is not all f32, or all f64")
        require(all(o.desc.is_concrete for o in problem.operands), "it has 'any' or runtime dims")
        is_large = min(problem.m, problem.n, problem.k) >= SMALLEST_DIM
        require(is_large or dst.dtype is DataType.f64, "it is not large")
        is_plain = all(operand.has_blas_layout for operand in problem.operands)
        if dst.dtype is DataType.f32:  # The compiled kernel must be able to stand in.
            is_plain &= src.has_plain_rows and dst.has_plain_rows
        require(is_plain, "its layouts are not plain")
        is_ordered = problem.attr.deterministic or problem.attr.batch_invariant
        require(not is_ordered, "a BLAS orders its sums as it likes")

    def schedule(self, problem: Matmul, scratch: Scratchpad) -> Sequence[Step]:
        if problem.dst.dtype is DataType.f64:
            return [NumpyGemm(self.device, problem, None)]
        compiled = MatmulBuilder(isa.available()[0], problem).step(scratch)
        return [NumpyGemm(self.device, problem, compiled)]


@dataclass(frozen=True)
class NumpyGemm(Step):
    """A call of `np.matmul`.

    `compiled` runs in its place if an operand is misaligned, which would make NumPy copy it, or if
    onedpy's thread count is not the number of processors, since the BLAS would ignore that count.
    There is no compiled kernel for f64.
    """

    device: Device
    problem: Matmul
    compiled: Step | None

    def prepare(self, *, wait: bool = True) -> None:
        if self.compiled:
            self.compiled.prepare()

    def launches(self, addresses: Addresses) -> Sequence[Launch]:
        slots = {name: Address(name) for name in addresses}
        compiled = self.compiled and link(self.device, self.compiled.launches(slots), (*slots,), 0)

        def multiply(native: int, *values: int) -> None:
            at = dict(zip(slots, values, strict=True))
            src, weights, dst = (_view(o, at[o.name]) for o in self.problem.operands)
            is_aligned = all(array.flags.aligned for array in (src, weights, dst))
            if compiled and not (is_aligned and threads.get_num_threads() == threads.processors()):
                compiled.run(native, 0, *values)
                return
            with np.errstate(all="ignore"):
                np.matmul(src, weights, out=dst)

        return [PythonLaunch(multiply, tuple(addresses.values()))]


def _view(operand: Operand, address: int) -> Array:
    size = operand.dtype.bits // 8
    strides = [size * axis.stride for axis in operand.desc.axes]
    return host.array_at(address, operand.dims, strides, itemsize=size).view(operand.dtype.numpy)
