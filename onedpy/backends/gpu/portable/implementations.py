"""The portable implementations, as an engine lists them. Its own matmuls go beside these."""

from typing import Any

from onedpy.backends import concatenated
from onedpy.backends.gpu.portable import windows
from onedpy.backends.gpu.portable.attention import GenericAttention
from onedpy.backends.gpu.portable.indexing import GenericGather, GenericRoute, GenericScatter
from onedpy.backends.gpu.portable.reorder import GenericReorder
from onedpy.backends.gpu.portable.rotary import GenericRotary
from onedpy.backends.gpu.portable.rows import GenericRows
from onedpy.backends.gpu.portable.top_k import GenericTopK
from onedpy.backends.scattered import QuantizingScatter

PORTABLE: dict[str, tuple[type[Any], ...]] = {
    "elementwise": (GenericReorder,),
    **dict.fromkeys(("softmax", "norm", "reduction"), (GenericRows,)),
    "attention": (GenericAttention,),
    "rotary": (GenericRotary,),
    "gather": (GenericGather,),
    "scatter": (QuantizingScatter, GenericScatter),
    "top_k": (GenericTopK,),
    "route": (GenericRoute,),
    **windows.IMPLEMENTATIONS,
    **concatenated.IMPLEMENTATIONS,
    "convolution": windows.CONVOLUTIONS,
}
