"""A whole token of examples/generate.py, on random weights of Llama-3-8B's shape.

    python -m benchmarks.decoder

The layers are in w4a16 and the head in bf16. A token's time is set beside the time to read those
weights once, at the rate at which PyTorch sums 1 GB on the same device.
"""

import argparse
import statistics
import sys
import time
import timeit
from functools import cache
from pathlib import Path

import numpy as np
import torch

import onedpy as od
from benchmarks.nvidia.timing import device_us
from benchmarks.result import Result, print_table

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

from checkpoint import GROUP_SIZE, Config, Weights
from generate import Decoder

HIDDEN, INTERMEDIATE, VOCABULARY, HEADS, KV_HEADS = 4096, 14336, 128256, 32, 8
SHAPES = {
    "q_proj": (HIDDEN + 2 * HIDDEN // HEADS * KV_HEADS, HIDDEN),  # It comes with k and v.
    "o_proj": (HIDDEN, HIDDEN),
    "gate_proj": (INTERMEDIATE, HIDDEN),
    "up_proj": (INTERMEDIATE, HIDDEN),
    "down_proj": (HIDDEN, INTERMEDIATE),
}
TOKENS, ROUNDS = 16, 7


def random_weights(engine, dtype):
    """A `load` that makes each shape once. Every layer packs a copy of its own on the device."""

    def wrapped(tensor, dims, dtype):
        if tensor.is_cuda:  # A function on a Memory does not wait for PyTorch's stream.
            torch.cuda.synchronize()
        return od.Memory(od.MemoryDesc(dims, dtype), engine, tensor)

    def normal(dims, mean, deviation, dtype=dtype):
        tensor = torch.empty(dims, device=engine.kind).normal_(mean, deviation)
        return od.reorder(wrapped(tensor, dims, "f32"), dtype=dtype)

    @cache
    def of_kind(kind):
        if kind.endswith("norm"):
            return Weights(normal((HIDDEN,), 1, 0.01))
        if kind == "table":
            return Weights(normal((VOCABULARY, HIDDEN), 0, 0.02, "bf16"))
        n, k = SHAPES[kind]
        grid = n, k // GROUP_SIZE
        codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=engine.kind)
        scales, zero_points = normal(grid, 0.003, 0.0003), normal(grid, 7.5, 0.5, "u4")
        return Weights(wrapped(codes, (n, k), "u4"), scales, zero_points, GROUP_SIZE)

    def load(name, *_):
        kind = name.rpartition(".")[2]
        return of_kind("table" if kind in ("embed_tokens", "lm_head") else kind)

    return load


def weight_bytes(decoder):
    names = "qkv", "o", "gate", "up", "down"
    linears = [decoder.head, *(getattr(layer, n) for layer in decoder.layers for n in names)]
    return sum(memory.desc.size for linear in linears for memory in linear.args.values())


def token_us(decoder, keys):
    """The median over rounds of tokens, each of which sees `keys` keys or a few more."""
    times = []
    for _ in range(ROUNDS + 1):
        decoder.position.write(keys - 1)
        decoder.length.write(keys)
        start = time.perf_counter()
        for _ in range(TOKENS):
            decoder.step.replay(decoder.stream)
        decoder.stream.wait()
        times.append((time.perf_counter() - start) / TOKENS * 1e6)
    if not np.isfinite(decoder.logits.numpy()).all():
        raise AssertionError("the logits are not finite")
    return statistics.median(times[1:])


def reading_us(device, size):
    data = torch.ones(1 << 28, device=device)
    if device == "cuda":
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # The default stream cannot be captured.
            return device_us([data.sum]) / data.nbytes * size
    return min(timeit.repeat(data.sum, number=1, repeat=ROUNDS)) * 1e6 / data.nbytes * size


def build(engine, layers, keys):
    fields = {"model_type": "llama", "hidden_size": HIDDEN, "num_hidden_layers": layers}
    fields |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "rope_theta": 5e5}
    dtype = "f32" if engine.kind == "cpu" else "bf16"
    return Decoder(engine, Config.of(fields), random_weights(engine, dtype), keys + TOKENS, dtype)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--keys", type=int, default=256)
    options = parser.parse_args()
    if min(options.layers, options.keys) < 1:
        parser.error("--layers and --keys must be at least 1")
    torch.manual_seed(0)
    engine = od.Engine(options.engine)
    decoder = build(engine, options.layers, options.keys)
    us, size = token_us(decoder, options.keys), weight_bytes(decoder)
    print(f"{engine.name}: {1e6 / us:.1f} tokens a second, in {len(decoder.step)} executions each")
    work = f"a token of {options.layers} layers, {options.keys} keys"
    peer = f"reading {size / 1e9:.2f} GB of weights"
    print_table([Result(work, peer, us, reading_us(engine.kind, size))])


if __name__ == "__main__":
    main()
