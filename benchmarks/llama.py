"""Llama-3-8B's decoder layers on random weights, in CUDA graphs: onedpy, bf16 PyTorch and torchao.

    python -m benchmarks.llama

"linears" is one layer's five matmuls with their activations' quantisation, and nothing else.
"layer" adds the norms, attention, the gate and the residuals. No side fuses anything into its
linears, unless it is marked as compiled. torchao is optional.
"""

import argparse
import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.nvidia.timing import device_us
from onedpy.torch import SCHEMES, quantize_

HIDDEN, INTERMEDIATE, HEADS, KV_HEADS, HEAD = 4096, 14336, 32, 8, 128
PREFILL, DECODE = 4096, 1
LAYERS = {PREFILL: 2, DECODE: 16}  # so many that even the scales miss L2 when decoding
CONTEXT = 4096  # the tokens that a decoded one attends to
TORCHAO_TOKENS = {"w8a8": PREFILL, "fp8_rowwise": PREFILL, "w4a16": DECODE}  # what each is for
COPIES_AT_ONCE = 3  # each scheme starts from a float copy of 7 GB
MAX_ERROR = 0.3  # of the MLP against bf16: 4-bit weights in three matmuls give about 0.2

linear = partial(nn.Linear, bias=False, device="cuda", dtype=torch.bfloat16)
random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = linear(HIDDEN, INTERMEDIATE), linear(HIDDEN, INTERMEDIATE)
        self.down_proj = linear(INTERMEDIATE, HIDDEN)

    def forward(self, x):
        # Called in a loop, the two projections are not joined, so each scheme's own cost shows.
        gate, up = (layer(x) for layer in (self.gate_proj, self.up_proj))
        return self.down_proj(F.silu(gate) * up)


class Layer(nn.Module):
    """As a server runs it, with one matmul for q, k and v. It has no rotary embedding."""

    def __init__(self):
        super().__init__()
        self.qkv_proj = linear(HIDDEN, (HEADS + 2 * KV_HEADS) * HEAD)
        self.o_proj, self.mlp = linear(HIDDEN, HIDDEN), MLP()
        self.register_buffer("cache", random(2, 1, KV_HEADS, CONTEXT, HEAD))

    def forward(self, x):
        heads = self.qkv_proj(F.rms_norm(x, [HIDDEN])).view(1, len(x), -1, HEAD).transpose(1, 2)
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], 1)
        if len(x) == DECODE:
            k, v = self.cache
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=len(x) > 1, enable_gqa=True)
        x = x + self.o_proj(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.mlp(F.rms_norm(x, [HIDDEN]))

    def linears(self, x, inner):
        """Every layer gets an input of its own width, so none waits on other work."""
        narrow = self.qkv_proj, self.o_proj, self.mlp.gate_proj, self.mlp.up_proj
        return *(layer(x) for layer in narrow), self.mlp.down_proj(inner)


def with_onedpy(stack, scheme):
    """The first calls compile the kernels, so the schemes are prepared side by side."""
    with torch.no_grad():
        stack = quantize_(copy.deepcopy(stack), scheme, progress=False)
        stack[0](random(DECODE, HIDDEN))
        stack[0].linears(random(DECODE, HIDDEN), random(DECODE, INTERMEDIATE))
    return stack


def with_torchao(stack, scheme):
    from torchao import quantization as ao

    config = {
        "w8a8": ao.Int8DynamicActivationInt8WeightConfig,
        "fp8_rowwise": partial(
            ao.Float8DynamicActivationFloat8WeightConfig, granularity=ao.PerRow()
        ),
        "w4a16": partial(ao.Int4WeightOnlyConfig, 128, int4_packing_format="tile_packed_to_4d"),
    }[scheme]
    stack = copy.deepcopy(stack)
    ao.quantize_(stack, config(set_inductor_config=False))  # which would turn on slow autotuning
    return stack


def measure(stack, tokens, *, compiled=False):
    """Microseconds for one layer's linears, and for all of it unless the linears are compiled."""
    x, inner, stack = random(tokens, HIDDEN), random(tokens, INTERMEDIATE), stack[: LAYERS[tokens]]
    linears = torch.compile(Layer.linears, dynamic=False) if compiled else Layer.linears
    linears_us = device_us([partial(linears, layer, x, inner) for layer in stack])
    return linears_us, None if compiled else device_us([partial(layer, x) for layer in stack])


def report(name, tokens, times, baseline, note=""):
    cells = "".join(
        f"{us:>10.1f}{base / us:>7.2f}x" if us else " " * 18
        for us, base in zip(times, baseline, strict=True)
    )
    print(f"{name:<30}{tokens:>6}{cells}  {note}", flush=True)


def run_onedpy(stack, schemes, baselines):
    with ThreadPoolExecutor(COPIES_AT_ONCE) as pool:
        stacks = list(pool.map(partial(with_onedpy, stack), schemes))
    torch.cuda.synchronize()
    for scheme, quantised in zip(schemes, stacks, strict=True):
        for tokens, baseline in baselines.items():
            x = random(tokens, HIDDEN)
            got, expected = quantised[0].mlp(x).float(), stack[0].mlp(x).float()
            error = ((got - expected).norm() / expected.norm()).item()
            if not error < MAX_ERROR:
                raise AssertionError(f"{scheme} at {tokens} tokens is off by {error:.2g}")
            times = measure(quantised, tokens)
            report(f"onedpy {scheme}", tokens, times, baseline, f"error {error:.3f}")


def run_torchao(stack, baselines, schemes, *, compiled):
    for scheme in schemes:
        tokens = TORCHAO_TOKENS[scheme]
        name = f"torchao {scheme}, {'compiled' if compiled else 'eager'}"
        try:
            times = measure(with_torchao(stack, scheme), tokens, compiled=compiled)
        except Exception as error:
            print(f"{name} did not run: {error!r:.200}", flush=True)
        else:
            report(name, tokens, times, baselines[tokens])


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", nargs="*", choices=SCHEMES, default=SCHEMES)
    parser.add_argument(
        "--compile",
        action="store_true",
        help="also compile torchao's linears, which fuses its activations' quantisation",
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU, and a PyTorch with CUDA")

    torch.manual_seed(0)
    stack = nn.ModuleList(Layer() for _ in range(LAYERS[DECODE])).requires_grad_(False)
    for weight in stack.parameters():
        weight.normal_(std=0.02)
    torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"{'':<30}{'tokens':>6}{'linears us':>18}{'layer us':>18}")
    baselines = {tokens: measure(stack, tokens) for tokens in (PREFILL, DECODE)}
    for tokens, times in baselines.items():
        report("PyTorch bf16", tokens, times, times)
    run_onedpy(stack, options.schemes, baselines)
    # Eagerly its w8a8 reads the device, so no graph can capture it; its w4a16 is one kernel anyway.
    run_torchao(stack, baselines, ("fp8_rowwise", "w4a16"), compiled=False)
    if options.compile:
        run_torchao(stack, baselines, ("w8a8", "fp8_rowwise"), compiled=True)


if __name__ == "__main__":
    main()
