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
    add_n,
    argmax,
    attention,
    avg_pool,
    batch_norm,
    binary,
    concat,
    convolution,
    deconvolution,
    dequantize,
    eltwise,
    gather,
    group_norm,
    inner_product,
    layer_norm,
    log_softmax,
    lrn,
    matmul,
    max_pool,
    prelu,
    quantize,
    reduce,
    reorder,
    resample,
    rms_norm,
    rotary,
    scatter,
    shuffle,
    softmax,
    top_k,
)
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import RUNTIME
from onedpy.memory.memory import Memory
from onedpy.primitives.attention import attention_pd
from onedpy.primitives.attr import Attr, Scales, ZeroPoints
from onedpy.primitives.batch_norm import batch_norm_pd
from onedpy.primitives.binary import binary_pd
from onedpy.primitives.concat import concat_pd
from onedpy.primitives.convolution import convolution_pd, deconvolution_pd
from onedpy.primitives.eltwise import eltwise_pd
from onedpy.primitives.gather import gather_pd
from onedpy.primitives.group_norm import group_norm_pd
from onedpy.primitives.grouped_matmul import grouped_matmul_pd
from onedpy.primitives.inner_product import inner_product_pd
from onedpy.primitives.layer_norm import layer_norm_pd
from onedpy.primitives.lrn import lrn_pd
from onedpy.primitives.matmul import matmul_pd
from onedpy.primitives.pooling import pooling_pd
from onedpy.primitives.post_ops import Binary, Eltwise, PRelu, Select, Sum
from onedpy.primitives.prelu import prelu_pd
from onedpy.primitives.reduction import reduction_pd
from onedpy.primitives.reorder import reorder_pd
from onedpy.primitives.resampling import resampling_pd
from onedpy.primitives.rotary import rotary_pd
from onedpy.primitives.route import route_pd
from onedpy.primitives.scatter import scatter_pd
from onedpy.primitives.shuffle import shuffle_pd
from onedpy.primitives.softmax import softmax_pd
from onedpy.primitives.sum import sum_pd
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
    "add_n",
    "argmax",
    "attention",
    "attention_pd",
    "avg_pool",
    "batch_norm",
    "batch_norm_pd",
    "binary",
    "binary_pd",
    "concat",
    "concat_pd",
    "convolution",
    "convolution_pd",
    "deconvolution",
    "deconvolution_pd",
    "dequantize",
    "eltwise",
    "eltwise_pd",
    "engines",
    "gather",
    "gather_pd",
    "get_num_threads",
    "group_norm",
    "group_norm_pd",
    "grouped_matmul_pd",
    "inner_product",
    "inner_product_pd",
    "layer_norm",
    "layer_norm_pd",
    "log_softmax",
    "lrn",
    "lrn_pd",
    "matmul",
    "matmul_pd",
    "max_pool",
    "pooling_pd",
    "prelu",
    "prelu_pd",
    "quantize",
    "reduce",
    "reduction_pd",
    "reorder",
    "reorder_pd",
    "resample",
    "resampling_pd",
    "rms_norm",
    "rotary",
    "rotary_pd",
    "route_pd",
    "scatter",
    "scatter_pd",
    "set_num_threads",
    "shuffle",
    "shuffle_pd",
    "softmax",
    "softmax_pd",
    "sum_pd",
    "top_k",
    "top_k_pd",
]
