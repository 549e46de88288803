"""The portable implementations, to which an engine adds its matmuls and convolutions."""

from typing import Any

from onedpy.backends.gpu.portable.attention import GenericAttention
from onedpy.backends.gpu.portable.indexing import GenericGather, GenericRoute, GenericScatter
from onedpy.backends.gpu.portable.reorder import GenericReorder
from onedpy.backends.gpu.portable.rotary import GenericRotary
from onedpy.backends.gpu.portable.rows import GenericRows
from onedpy.backends.gpu.portable.top_k import GenericTopK
from onedpy.backends.gpu.portable.windows import GenericWindows
from onedpy.backends.nested.implementations import NESTED
from onedpy.backends.nested.scattered import QuantizingScatter

PORTABLE: dict[str, tuple[type[Any], ...]] = {
    "elementwise": (GenericReorder,),
    **dict.fromkeys(("softmax", "norm", "reduction"), (GenericRows,)),
    "attention": (GenericAttention,),
    "rotary": (GenericRotary,),
    "gather": (GenericGather,),
    "scatter": (QuantizingScatter, GenericScatter),
    "top_k": (GenericTopK,),
    "route": (GenericRoute,),
    "windows": (GenericWindows,),
    **NESTED,
}
