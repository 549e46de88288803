"""One call for a whole job, on any library's arrays. docs/functions.md describes them."""

from onedpy.functional.conversions import dequantize, quantize, reorder
from onedpy.functional.elementwise import binary, eltwise
from onedpy.functional.heads import attention, rotary
from onedpy.functional.indexing import gather, scatter
from onedpy.functional.norms import layer_norm, rms_norm
from onedpy.functional.products import matmul
from onedpy.functional.ranking import argmax, top_k
from onedpy.functional.rows import log_softmax, reduce, softmax

__all__ = [
    "argmax",
    "attention",
    "binary",
    "dequantize",
    "eltwise",
    "gather",
    "layer_norm",
    "log_softmax",
    "matmul",
    "quantize",
    "reduce",
    "reorder",
    "rms_norm",
    "rotary",
    "scatter",
    "softmax",
    "top_k",
]
