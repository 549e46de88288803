"""A whole token of examples/generate.py, on random weights of Llama-3-8B's shape.

    python -m benchmarks.decoder
    python -m benchmarks.decoder --engine cpu --smollm

The layers are in w4a16 and the head in bf16. A token's time is set beside the time to read those
weights once, at the rate at which PyTorch sums 1 GB on the same device. With --smollm, the model
is SmolLM2-135M, and the peer is transformers' `generate()` in f32.
"""

import argparse
import statistics
import sys
import time
import timeit
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

import onedpy as od
from benchmarks.nvidia.timing import device_us
from benchmarks.result import Result, print_table

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

from checkpoint import GROUP_SIZE, SCHEMES, Checkpoint, Config, Weights
from generate import MODEL, Decoder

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
    """The mean time of some tokens that follow one another. The first sees `keys` keys."""
    decoder.step.replay(decoder.stream)  # It wakes the threads, or uploads the graph.
    decoder.position.write(keys - 1)
    decoder.length.write(keys)
    start = time.perf_counter()
    for _ in range(TOKENS):
        decoder.step.replay(decoder.stream)
    decoder.stream.wait()
    seconds = time.perf_counter() - start
    if not np.isfinite(decoder.logits.numpy()).all():
        raise AssertionError("the logits are not finite")
    return seconds / TOKENS * 1e6


def reading_us(device, size):
    data = torch.ones(1 << 28, device=device)
    if device == "cuda":
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # The default stream cannot be captured.
            return device_us([data.sum]) / data.nbytes * size
    return min(timeit.repeat(data.sum, number=1, repeat=ROUNDS)) * 1e6 / data.nbytes * size


def llama(engine, dtype, layers, keys):
    fields = {"model_type": "llama", "hidden_size": HIDDEN, "num_hidden_layers": layers}
    fields |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "rope_theta": 5e5}
    decoder = Decoder(
        engine, Config.of(fields), random_weights(engine, dtype), keys + TOKENS, dtype
    )
    us = statistics.median(token_us(decoder, keys) for _ in range(ROUNDS))
    size = weight_bytes(decoder)
    work = f"a token of {layers} layers, {keys} keys: {1e6 / us:.1f} a second"
    yield Result(work, f"reading {size / 1e9:.2f} GB of weights", us, reading_us(engine.kind, size))


def smollm(engine, dtype):
    """The two take turns, and each one's best round counts."""
    from transformers import AutoModelForCausalLM

    from benchmarks.generate import PROMPT, token_times_us

    checkpoint = Checkpoint(MODEL)
    peer = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(engine.kind)
    for scheme in (None, *SCHEMES):
        load = partial(checkpoint.load, engine=engine, dtype=dtype, scheme=scheme)
        decoder = Decoder(engine, checkpoint.config, load, PROMPT + TOKENS, dtype)
        rounds = [
            (token_us(decoder, PROMPT + 1), statistics.median(token_times_us(peer, TOKENS)[1:]))
            for _ in range(ROUNDS)
        ]
        us, peer_us = np.min(rounds, axis=0)
        work = f"a token of SmolLM2-135M, {scheme or 'unquantised'}: {1e6 / us:.1f} a second"
        yield Result(work, "transformers in f32", us, peer_us)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--keys", type=int, default=256)
    parser.add_argument("--smollm", action="store_true")
    parser.add_argument("--threads", type=int, default=od.get_num_threads())
    options = parser.parse_args()
    if min(options.layers, options.keys, options.threads) < 1:
        parser.error("--layers, --keys and --threads must be at least 1")
    od.set_num_threads(options.threads)
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    engine, dtype = od.Engine(options.engine), "f32" if options.engine == "cpu" else "bf16"
    print(f"{engine.name}, PyTorch {torch.__version__}")
    if options.smollm:
        print_table(smollm(engine, dtype))
    else:
        print_table(llama(engine, dtype, options.layers, options.keys))


if __name__ == "__main__":
    main()
