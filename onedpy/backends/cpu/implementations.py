"""The CPU's implementations, in the order that they are tried."""

from typing import Any

from onedpy.backends.cpu.matmul import CompiledMatmul
from onedpy.backends.cpu.reference import ReferenceMatmul, ReferenceReorder
from onedpy.backends.cpu.reorder import CompiledReorder
from onedpy.backends.cpu.small import SmallMatmul, SmallReorder

IMPLEMENTATIONS: dict[str, tuple[type[Any], ...]] = {
    "matmul": (SmallMatmul, *CompiledMatmul.for_each_isa(), ReferenceMatmul),
    "reorder": (SmallReorder, *CompiledReorder.for_each_isa(), ReferenceReorder),
}
