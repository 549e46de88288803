"""DeepGEMM's fp8 kernel with 1×128 and 128×128 scales, compiled for the layer's N and K."""

from functools import partial

import torch

from benchmarks.nvidia.timing import rotated_with


def calls(run):
    """src's scales are column-major, which spares DeepGEMM a launch to transpose them."""
    from deep_gemm import fp8_gemm_nt  # Here, so that the benchmark runs without DeepGEMM.

    src = run.stored["src"], run.values["src_scales"].mT.contiguous().mT
    dst = torch.zeros_like(run.dst)

    def call(*weights):
        fp8_gemm_nt(src, weights, dst, compiled_dims="nk")
        return dst

    copies = rotated_with(run.stored["weights"], run.values["weights_scales"].mT.contiguous())
    return [partial(call, *copy) for copy in copies]
