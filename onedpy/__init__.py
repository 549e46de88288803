"""oneDNN's programming model in Python: quantised, fused primitives on the CPU and on GPUs.

`matmul`, `quantize`, `rms_norm`, `attention` and their like do a whole job in one call, on arrays:

>>> import numpy as np, onedpy as od
>>> od.matmul(np.ones((1, 4), "i1"), np.ones((4, 2), "i1"), scales={"src": 0.5})
array([[2., 2.]], dtype=float32)

For more control, describe a problem with `matmul_pd`, `reorder_pd` or another `*_pd` function,
create its `Primitive` once, and execute that on a `Stream`. `onedpy.torch` quantises whole models.
"""

from onedpy.errors import BackendError, Error, InvalidArgument, Unimplemented
from onedpy.execution.descriptor import PrimitiveDesc
from onedpy.execution.primitive import Primitive
from onedpy.execution.recording import Recording
from onedpy.execution.stream import Event, InteropHandle, Stream
from onedpy.functional import (
    argmax,
    attention,
    binary,
    dequantize,
    eltwise,
    gather,
    layer_norm,
    log_softmax,
    matmul,
    quantize,
    reduce,
    reorder,
    rms_norm,
    rotary,
    scatter,
    softmax,
    top_k,
)
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import RUNTIME
from onedpy.memory.memory import Memory
from onedpy.primitives.attention import attention_pd
from onedpy.primitives.attr import Attr, Scales, ZeroPoints
from onedpy.primitives.binary import binary_pd
from onedpy.primitives.eltwise import eltwise_pd
from onedpy.primitives.gather import gather_pd
from onedpy.primitives.grouped_matmul import grouped_matmul_pd
from onedpy.primitives.layer_norm import layer_norm_pd
from onedpy.primitives.matmul import matmul_pd
from onedpy.primitives.post_ops import Binary, Eltwise, PRelu, Select, Sum
from onedpy.primitives.reduction import reduction_pd
from onedpy.primitives.reorder import reorder_pd
from onedpy.primitives.rotary import rotary_pd
from onedpy.primitives.route import route_pd
from onedpy.primitives.scatter import scatter_pd
from onedpy.primitives.softmax import softmax_pd
from onedpy.primitives.top_k import top_k_pd
from onedpy.runtime.engine import Engine, engines
from onedpy.runtime.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "RUNTIME",
    "Attr",
    "BackendError",
    "Binary",
    "DataType",
    "Eltwise",
    "Engine",
    "Error",
    "Event",
    "InteropHandle",
    "InvalidArgument",
    "Memory",
    "MemoryDesc",
    "PRelu",
    "Primitive",
    "PrimitiveDesc",
    "Recording",
    "Scales",
    "Select",
    "Stream",
    "Sum",
    "Unimplemented",
    "ZeroPoints",
    "argmax",
    "attention",
    "attention_pd",
    "binary",
    "binary_pd",
    "dequantize",
    "eltwise",
    "eltwise_pd",
    "engines",
    "gather",
    "gather_pd",
    "get_num_threads",
    "grouped_matmul_pd",
    "layer_norm",
    "layer_norm_pd",
    "log_softmax",
    "matmul",
    "matmul_pd",
    "quantize",
    "reduce",
    "reduction_pd",
    "reorder",
    "reorder_pd",
    "rms_norm",
    "rotary",
    "rotary_pd",
    "route_pd",
    "scatter",
    "scatter_pd",
    "set_num_threads",
    "softmax",
    "softmax_pd",
    "top_k",
    "top_k_pd",
]
