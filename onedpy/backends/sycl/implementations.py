"""The SYCL engine's implementation lists."""

from __future__ import annotations

from onedpy.backends.gpu.convolution.implementation import convolutions
from onedpy.backends.gpu.portable.implementations import PORTABLE
from onedpy.backends.gpu.portable.matmul import GenericMatmul
from onedpy.backends.gpu.portable.tiled import TiledMatmul
from onedpy.backends.nested.routed import Routed
from onedpy.backends.sycl.device import SyclDevice
from onedpy.backends.sycl.gemv import SyclGemvMatmul
from onedpy.backends.sycl.panels import PanelMatmul


def open_device(index: int) -> SyclDevice:
    device = SyclDevice(index)
    matmuls = SyclGemvMatmul, PanelMatmul, TiledMatmul, GenericMatmul
    device.implementation_lists = {
        **PORTABLE,
        "matmul": matmuls,
        "routed_matmul": Routed.of(matmuls),
        "convolution": convolutions([PanelMatmul, GenericMatmul]),
    }
    return device
