"""The CUDA engine's implementations, in the order that they are tried."""

from __future__ import annotations

from functools import partial
from typing import Any

from onedpy.backends.gpu.convolution.implementation import convolutions
from onedpy.backends.gpu.portable.gemv import GemvMatmul
from onedpy.backends.gpu.portable.implementations import PORTABLE
from onedpy.backends.gpu.portable.matmul import GenericMatmul
from onedpy.backends.gpu.portable.reorder import GenericReorder
from onedpy.backends.gpu.portable.tiled import TiledMatmul
from onedpy.backends.nested.routed import Routed
from onedpy.backends.nvidia.capabilities import AMPERE, HOPPER
from onedpy.backends.nvidia.cublaslt.library import describe_version
from onedpy.backends.nvidia.cublaslt.matmul import CublasLtMatmul, ImmaMatmul
from onedpy.backends.nvidia.cublaslt.transform import TransformReorder
from onedpy.backends.nvidia.device import CudaDevice
from onedpy.backends.nvidia.sm80.attention import AmpereAttention
from onedpy.backends.nvidia.sm80.matmul import AmpereMatmul
from onedpy.backends.nvidia.sm90.attention import HopperAttention
from onedpy.backends.nvidia.sm90.matmul import HopperMatmul


def implementation_lists(capability: tuple[int, int]) -> dict[str, tuple[type[Any], ...]]:
    """On Hopper, the family for the other cards is there to be asked for by name."""
    libraries = GemvMatmul, ImmaMatmul, CublasLtMatmul
    matmuls: tuple[type[Any], ...] = libraries
    attentions: tuple[type[Any], ...] = ()
    if capability == HOPPER:
        matmuls = HopperMatmul, *libraries, AmpereMatmul
        attentions = HopperAttention, AmpereAttention
    elif capability >= AMPERE:
        matmuls, attentions = (AmpereMatmul, *libraries), (AmpereAttention,)
    matmuls += TiledMatmul, GenericMatmul
    for_other_shapes = GemvMatmul, ImmaMatmul, TiledMatmul
    return {
        **PORTABLE,
        "matmul": matmuls,
        "routed_matmul": Routed.of(matmuls),
        "convolution": convolutions(m for m in matmuls if m not in for_other_shapes),
        "elementwise": (GenericReorder, TransformReorder),
        "attention": (*attentions, *PORTABLE["attention"]),
    }


def open_device(index: int) -> CudaDevice:
    device = CudaDevice(index)
    device.implementation_lists = implementation_lists(device.capability)
    device.library_versions["cuBLASLt"] = partial(describe_version, device)
    return device
