"""Quantised layers for PyTorch models. docs/pytorch.md describes them.

`quantize_` swaps a model's layers, `load_` loads a quantised state dict, and the `from_*` functions
import other projects' checkpoints. `SCHEMES` is the tuple of the schemes' names:

    w8a8            s8 weights, and s8 activations with a scale for each token
    fp8_rowwise     the same in e4m3
    fp8_blockwise   e4m3 with a scale for each 128 × 128 weights, and for each 128 activations
    w8a16           s8 weights, and activations as given
    w4a16           u4 weights with a scale and a zero point for each group; activations as given
    mxfp4           e2m1 weights with an e8m0 scale for each 32; activations as given
    nvfp4           e2m1 weights with an e4m3 scale for each 16, and one f32 scale; likewise
    w4a8            s4 weights with a scale for each group, and s8 activations
    w4a8_fp8        the same weights, and activations as in fp8_rowwise
    fp8a16          e4m3 weights, and activations as given
    mxfp8           e4m3 weights with an e8m0 scale for each 32; activations as given
"""

from onedpy.torch.checkpoints import (
    from_awq,
    from_block_fp8,
    from_compressed_tensors,
    from_gpt_oss,
    from_gptq,
)
from onedpy.torch.embedding import QuantizedEmbedding
from onedpy.torch.experts import QuantizedExperts
from onedpy.torch.layer import set_accumulation
from onedpy.torch.linear import GatedMLP, QuantizedLinear
from onedpy.torch.loading import load_
from onedpy.torch.parallel import (
    ColumnParallelLinear,
    ParallelExperts,
    RowParallelLinear,
    shard_experts,
)
from onedpy.torch.report import Summary, summary
from onedpy.torch.schemes import SCHEMES
from onedpy.torch.swap import dequantize_, quantize_

__all__ = [
    "SCHEMES",
    "ColumnParallelLinear",
    "GatedMLP",
    "ParallelExperts",
    "QuantizedEmbedding",
    "QuantizedExperts",
    "QuantizedLinear",
    "RowParallelLinear",
    "Summary",
    "dequantize_",
    "from_awq",
    "from_block_fp8",
    "from_compressed_tensors",
    "from_gpt_oss",
    "from_gptq",
    "load_",
    "quantize_",
    "set_accumulation",
    "shard_experts",
    "summary",
]
