"""The HIP engine's implementation lists."""

from __future__ import annotations

from onedpy.backends.amd.device import HipDevice
from onedpy.backends.amd.hipblaslt.library import Hipblaslt
from onedpy.backends.amd.hipblaslt.matmul import HipblasltMatmul
from onedpy.backends.amd.installation import Unusable
from onedpy.backends.amd.rocblas.gemm import Rocblas
from onedpy.backends.amd.rocblas.matmul import RocblasMatmul
from onedpy.backends.amd.rocblas.miopen import Miopen
from onedpy.backends.amd.vendor import VendorLibrary
from onedpy.backends.gpu.convolution.implementation import convolutions
from onedpy.backends.gpu.portable.gemv import GemvMatmul
from onedpy.backends.gpu.portable.implementations import PORTABLE
from onedpy.backends.gpu.portable.matmul import GenericMatmul
from onedpy.backends.gpu.portable.tiled import TiledMatmul
from onedpy.backends.nested.routed import Routed


def open_device(index: int) -> HipDevice:
    device = HipDevice(index)
    # Every library is opened now, since opening one later could end a graph capture.
    device.libraries = {kind: _open(kind, device) for kind in (Hipblaslt, Rocblas, Miopen)}
    matmuls = GemvMatmul, HipblasltMatmul, RocblasMatmul, TiledMatmul, GenericMatmul
    device.implementation_lists = {
        **PORTABLE,
        "matmul": matmuls,
        "routed_matmul": Routed.of(matmuls),
        "convolution": convolutions([HipblasltMatmul, RocblasMatmul, GenericMatmul]),
    }
    return device


def _open(kind: type[VendorLibrary], device: HipDevice) -> VendorLibrary | str:
    try:
        return kind(device)
    except Unusable as reason:
        return str(reason)
