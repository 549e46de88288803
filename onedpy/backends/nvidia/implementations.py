"""The CUDA engine's implementations, in the order that they are tried."""

from __future__ import annotations

from functools import partial
from typing import Any

from onedpy.backends.gpu.portable.gemv import GemvMatmul
from onedpy.backends.gpu.portable.implementations import PORTABLE
from onedpy.backends.gpu.portable.matmul import GenericMatmul
from onedpy.backends.gpu.portable.reorder import GenericReorder
from onedpy.backends.nvidia.cublaslt.library import describe_version
from onedpy.backends.nvidia.cublaslt.matmul import CublasLtMatmul, ImmaMatmul
from onedpy.backends.nvidia.cublaslt.transform import TransformReorder
from onedpy.backends.nvidia.device import HOPPER, CudaDevice
from onedpy.backends.nvidia.sm90.attention.implementation import HopperAttention
from onedpy.backends.nvidia.sm90.matmul import HopperMatmul
from onedpy.backends.routed import Routed


def open_device(index: int) -> CudaDevice:
    device = CudaDevice(index)
    own = [HopperMatmul] if device.capability == HOPPER else []
    matmuls: tuple[type[Any], ...] = *own, GemvMatmul, ImmaMatmul, CublasLtMatmul, GenericMatmul
    device.implementation_lists = {
        **PORTABLE,
        "matmul": matmuls,
        "routed_matmul": Routed.of(matmuls),
        "elementwise": (GenericReorder, TransformReorder),
    }
    if device.capability == HOPPER:
        device.implementation_lists["attention"] = HopperAttention, *PORTABLE["attention"]
    device.library_versions["cuBLASLt"] = partial(describe_version, device)
    return device
