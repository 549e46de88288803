"""Llama-3-8B's shape under torch.compile, on random weights, beside the same model in bf16.

    python -m benchmarks.compiled

Decoding is transformers' `generate()` with a static cache, which compiles itself. Prefill is one
forward pass over a prompt. All the times are the wall clock's, with the host's work in them.
"""

import argparse
import copy
import statistics
import time
from functools import partial

import torch
from transformers import AutoModelForCausalLM

import onedpy.transformers  # noqa: F401  It registers its attention.
from benchmarks.generate import LLAMA_3_8B, PROMPT
from benchmarks.result import Result, print_table
from onedpy.torch import quantize_

NEW_TOKENS, PREFILL = 128, 4096
WARM_UPS, ROUNDS = 2, 5


def median_us(calls):
    """The calls take turns, so that drift hits all alike."""

    def seconds(call):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    rounds = [[seconds(call) for call in calls] for _ in range(WARM_UPS + ROUNDS)]
    return [statistics.median(times) * 1e6 for times in zip(*rounds[WARM_UPS:], strict=True)]


def decode(peer):
    models = quantize_(copy.deepcopy(peer), "w4a16", progress=False), peer
    prompt = torch.arange(100, 100 + PROMPT, device="cuda")[None]
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    options |= {"attention_mask": torch.ones_like(prompt), "pad_token_id": 0}
    calls = [partial(m.generate, prompt, cache_implementation="static", **options) for m in models]
    times = (us / NEW_TOKENS for us in median_us(calls))
    yield Result("w4a16, a token of compiled `generate()`", "bf16", *times)


def prefill(peer):
    models = quantize_(copy.deepcopy(peer), "w8a8", progress=False), peer
    prompt = torch.randint(peer.config.vocab_size, (1, PREFILL), device="cuda")

    def result(how, forwards, **options):
        calls = [partial(forward, prompt, logits_to_keep=1, **options) for forward in forwards]
        return Result(f"w8a8, prefill of {PREFILL} tokens, {how}", "bf16", *median_us(calls))

    yield result("the model compiled", [torch.compile(model) for model in models])
    yield result("eager", models)
    models[0].set_attn_implementation("onedpy")
    yield result("eager, with onedpy's attention", models)
    models[0].set_attn_implementation("sdpa")
    # Compiled as a whole, transformers gives attention an explicit mask, which is far slower.
    for model in models:
        for layer in model.model.layers:
            layer.compile()
    yield result("each layer compiled, no cache", models, use_cache=False)


@torch.no_grad()
def main():
    works = {work.__name__: work for work in (decode, prefill)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=works, default=list(works))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU, and a PyTorch with CUDA")
    with torch.device("cuda"):
        peer = AutoModelForCausalLM.from_config(LLAMA_3_8B, dtype=torch.bfloat16).eval()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print_table(result for name in options.only for result in works[name](peer))


if __name__ == "__main__":
    main()
