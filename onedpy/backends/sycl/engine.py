"""The SYCL engine's implementation lists."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onedpy.backends.codegen.matmul import GenericMatmul
from onedpy.backends.codegen.reorder import GenericReorder
from onedpy.backends.sycl.device import SyclDevice
from onedpy.backends.sycl.panels import PanelMatmul


class SyclEngine(SyclDevice):
    def implementations(self, kind: str) -> Sequence[type[Any]]:
        if kind == "reorder":
            return (GenericReorder,)
        return PanelMatmul, GenericMatmul


open_device = SyclEngine
