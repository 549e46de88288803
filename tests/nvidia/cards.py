"""Engines that plan for a card without having it, and a way to pick a tiling."""

import copy
import zlib
from typing import NamedTuple

import pytest

import onedpy as od
from onedpy.backends.gpu.device import KernelDevice
from onedpy.backends.gpu.gemm.planner import candidates
from onedpy.backends.nested.routed import Routed
from onedpy.backends.nvidia import nvrtc
from onedpy.backends.nvidia.cublaslt.matmul import CublasLtMatmul
from onedpy.backends.nvidia.cublaslt.transform import TransformReorder
from onedpy.backends.nvidia.device import CudaDevice
from onedpy.backends.nvidia.implementations import implementation_lists
from onedpy.execution.primitive import Primitive
from onedpy.execution.resolved import ResolvedOperation

FAMILIES = "sm90", "sm80"


class Limits(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes_per_sm: int
    dram_bytes_per_cycle: int


LIMITS = {
    "a100": Limits((8, 0), 108, 164 << 10, 1446),
    "rtx3090": Limits((8, 6), 82, 100 << 10, 552),
    "l4": Limits((8, 9), 58, 100 << 10, 147),
    "h100": Limits((9, 0), 132, 228 << 10, 1693),
    "b200": Limits((10, 0), 148, 228 << 10, 3900),
    "rtx5090": Limits((12, 0), 170, 100 << 10, 744),
}


class PlanningDevice(CudaDevice):
    """A card, as far as planning can tell. It has no cuBLASLt."""

    context, dlpack_device = 1, (2, 0)

    def __init__(self, limits):
        KernelDevice.__init__(self, 0)
        vars(self).update(limits._asdict(), arch=nvrtc.architecture(limits.capability))
        self.implementation_lists = {
            kind: tuple(each for each in listed if not is_cublaslt(each))
            for kind, listed in implementation_lists(limits.capability).items()
        }

    def compile(self, source):
        return source.text.encode()

    def load(self, binary, source):
        return zlib.crc32(binary)


def is_cublaslt(kind):
    return issubclass(getattr(kind, "matmul_class", kind), (CublasLtMatmul, TransformReorder))


def planning_engine(limits):
    engine = object.__new__(od.Engine)
    engine.device = PlanningDevice(limits)
    return engine


CARDS = {name: planning_engine(limits) for name, limits in LIMITS.items()}
PLANNER = CARDS["h100"]


def schedule(engine, case, shape, impl=None):
    """The steps and the scratch for one shape of a case, which may have runtime dims."""
    resolved = case.pd(engine, shape, impl).resolved
    actual = {name: tensor.desc() for name, tensor in case.tensors(shape).items()}
    given = {name: actual[name] for name in case.MAIN if not actual[name].is_any}
    return resolved.schedule(resolved.operation.actual_descs(resolved.descs, given))


def matmul_of(implementation):
    return getattr(implementation, "matmul", implementation)


def tilings_of(pd):
    return candidates(matmul_of(pd.resolved.implementation).mainloop)


def with_tiling(pd, tiling):
    """The primitive of `pd`, in a tiling of our choice, which may be given by its name."""
    resolved, by_name = pd.resolved, {str(t): t for t in tilings_of(pd)}
    if str(tiling) not in by_name:
        pytest.skip("the tiling does not fit this card")
    variant = matmul = matmul_of(resolved.implementation).with_tiling(by_name[str(tiling)])
    if isinstance(resolved.implementation, Routed):
        variant = copy.copy(resolved.implementation)
        variant.matmul = matmul
    return Primitive(pd.engine, ResolvedOperation(resolved.operation, variant, resolved.descs))


def convolution_variants(pd):
    """The primitive of a convolution in each of its matmul's tilings, by the tiling's name."""
    resolved, found = pd.resolved, {}
    matmul = resolved.implementation.matmul(resolved.nominal_problem)
    for tiling in candidates(matmul.mainloop):
        variant = resolved.implementation.with_matmul(matmul.with_tiling(tiling))
        found[str(tiling)] = ResolvedOperation(resolved.operation, variant, resolved.descs)
        found[str(tiling)].prepare(wait=False)
    return {name: Primitive(pd.engine, variant) for name, variant in found.items()}
