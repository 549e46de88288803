"""A sparse block of Qwen3-30B-A3B's shape on random weights, in CUDA graphs.

    python -m benchmarks.experts

The block is transformers' own module: the router, 128 experts of which a token takes 8, and the
weighted sum. Its peer is the same block in bf16, in the faster of transformers' two
implementations that a graph can capture.
"""

import argparse
import copy
from functools import partial

import torch
from torch import nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from benchmarks.nvidia.timing import device_us
from benchmarks.result import Result, print_table
from onedpy.torch import SCHEMES, quantize_

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 2048, 768, 128, 8
CASES = {"w4a16": (1, 64), "fp8_blockwise": (4096,)}
BLOCKS, INPUTS = 2, 8  # Calls rotate through these, so that even one token's experts miss L2.
MAX_BATCHED_TOKENS = 64  # transformers' `batched_mm` copies an expert's weights for each row.
MAX_ERROR = 0.3  # Against bf16, 4-bit weights in three matmuls give about 0.2.


def float_blocks():
    config = Qwen3MoeConfig(
        hidden_size=HIDDEN,
        moe_intermediate_size=INTERMEDIATE,
        num_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        norm_topk_prob=True,
    )
    with torch.device("cuda"):
        blocks = nn.ModuleList(Qwen3MoeSparseMoeBlock(config) for _ in range(BLOCKS))
    for weight in blocks.bfloat16().requires_grad_(False).parameters():
        weight.normal_(std=0.02)
    return blocks.eval()


def calls(blocks, inputs):
    return [partial(block, x) for x in inputs for block in blocks]


def transformers_us(blocks, inputs):
    """The time of each of transformers' implementations, by its name."""
    names = ["grouped_mm", *["batched_mm"] * (inputs.shape[-2] <= MAX_BATCHED_TOKENS)]
    times = {}
    for name in reversed(names):
        blocks[0].experts.config._experts_implementation = name
        times[name] = device_us(calls(blocks, inputs))
    return times


def reading_us(blocks, inputs):
    """The time to read the experts that a call uses, at the rate at which the card reads 1 GB."""
    used = [block.gate(x)[-1].unique().numel() for x in inputs for block in blocks]
    size = sum(buffer.nbytes for buffer in blocks[0].experts.buffers())
    data = torch.randn(1 << 28, device="cuda")
    return device_us([data.sum]) / data.nbytes * size * sum(used) / len(used) / EXPERTS


def compare(blocks, scheme, token_counts):
    ours = quantize_(copy.deepcopy(blocks), scheme, progress=False)
    for tokens in token_counts:
        inputs = torch.randn(INPUTS, 1, tokens, HIDDEN, device="cuda", dtype=torch.bfloat16)
        peers = transformers_us(blocks, inputs)
        got, expected = ours[0](inputs[0]).float(), blocks[0](inputs[0]).float()
        error = ((got - expected).norm() / expected.norm()).item()
        if not error < MAX_ERROR:
            raise AssertionError(f"{scheme} at {tokens} tokens is off by {error:.2g}")
        name, ours_us = f"{scheme}, tokens: {tokens}", device_us(calls(ours, inputs))
        best = min(peers, key=peers.get)
        yield Result(name, "transformers' block", ours_us, peers[best], winner=best)
        yield Result(name, "reading the active experts", ours_us, reading_us(ours, inputs))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", nargs="*", choices=SCHEMES, default=list(CASES))
    parser.add_argument("--tokens", nargs="*", type=int)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU, and a PyTorch with CUDA")
    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    blocks = float_blocks()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    cases = ((s, options.tokens or CASES.get(s, (1, 64, 4096))) for s in options.schemes)
    print_table(result for case in cases for result in compare(blocks, *case))


if __name__ == "__main__":
    main()
