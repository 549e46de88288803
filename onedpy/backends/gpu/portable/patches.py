"""Patches: the parts of a matmul's input that a thread reads in whole vectors."""

from __future__ import annotations

from typing import NamedTuple

from onedpy.backends.gpu.device import KernelDevice
from onedpy.backends.gpu.portable.builder import KernelBuilder, variables
from onedpy.backends.gpu.portable.generic import Generated
from onedpy.backends.gpu.printer import Expr
from onedpy.execution.implementation import require
from onedpy.memory.desc import MemoryDesc
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Arithmetic, Matmul


class Patch(NamedTuple):
    """So much of K, of so many columns."""

    depth: int
    columns: int
    is_along_k: bool
    """Whether its vectors run along K."""


class PatchMatmul(Generated[Matmul]):
    """A matmul that reads its weights in patches, which is fastest along K."""

    is_generic = False

    def __init__(self, device: KernelDevice, problem: Matmul) -> None:
        super().__init__(device, problem)
        require(problem.arithmetic is not Arithmetic.DOUBLE, "its sums are not f64")

    def layout(self, operand: Operand) -> MemoryDesc:
        if operand == self.declared.weights.data:
            return MemoryDesc(operand.mT.dims, operand.dtype).mT
        return super().layout(operand)

    def writes_dst(self, problem: Matmul) -> bool:
        return bool(problem.dst.desc.strides) and super().writes_dst(problem)


def fits(patch: Patch, tensor: Quantized) -> bool:
    """Whether a [K, N] tensor's patches are whole vectors, and each lies within one group of K."""
    parameters = filter(None, (tensor.scales, tensor.zero_points))
    lengths = [tensor.desc.dims[-2], *(o.group(-2) for o in parameters if o.varies(-2))]
    if any(length % patch.depth for length in lengths):
        return False
    axis, length = (-2, patch.depth) if patch.is_along_k else (-1, patch.columns)
    return _has_vectors(tensor.desc, axis, length)


def reading(builder: KernelBuilder, tensor: Quantized, axes: str, ctype: str) -> dict[str, object]:
    """The substitutions that read a tensor's patch at the variables that `axes` names."""
    index = [*variables("b", tensor.desc.rank - 2), *map(Expr, axes)]
    load = builder.loader(index, ctype)
    return {
        "data": builder.pointer(tensor.data),
        "offset": builder.broadcast_offset(tensor.data, index),
        "scale": load(tensor.scales) if tensor.scales else 1,
        "zero": load(tensor.zero_points) if tensor.zero_points else 0,
    }


def _has_vectors(desc: MemoryDesc, axis: int, length: int) -> bool:
    """Whether the tensor consists of aligned runs of so many neighbours along an axis."""
    factors = [list(a.factors(extent)) for a, extent in zip(desc.axes, desc.dims, strict=True)]
    if desc.dims[axis] % length:
        return False
    size, stride = factors[axis].pop(0)
    others = (factor.stride for each in factors for factor in each)
    return stride == 1 and all(step % length == 0 for step in (size, *others))
