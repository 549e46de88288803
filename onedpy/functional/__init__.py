"""One call for a whole job, on any library's arrays. docs/functions.md describes them."""

from onedpy.functional.channels import batch_norm, group_norm, prelu, shuffle
from onedpy.functional.conversions import dequantize, quantize, reorder
from onedpy.functional.elementwise import binary, eltwise
from onedpy.functional.filters import convolution, deconvolution
from onedpy.functional.heads import attention, rotary
from onedpy.functional.indexing import gather, scatter
from onedpy.functional.joins import add_n, concat, inner_product
from onedpy.functional.norms import layer_norm, rms_norm
from onedpy.functional.products import matmul
from onedpy.functional.ranking import argmax, top_k
from onedpy.functional.rows import log_softmax, reduce, softmax
from onedpy.functional.windows import avg_pool, lrn, max_pool, resample

__all__ = [
    "add_n",
    "argmax",
    "attention",
    "avg_pool",
    "batch_norm",
    "binary",
    "concat",
    "convolution",
    "deconvolution",
    "dequantize",
    "eltwise",
    "gather",
    "group_norm",
    "inner_product",
    "layer_norm",
    "log_softmax",
    "lrn",
    "matmul",
    "max_pool",
    "prelu",
    "quantize",
    "reduce",
    "reorder",
    "resample",
    "rms_norm",
    "rotary",
    "scatter",
    "shuffle",
    "softmax",
    "top_k",
]
