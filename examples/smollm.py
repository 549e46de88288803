"""SmolLM2 in every scheme of onedpy.torch, beside the float model.

Prints each one's answer, perplexity, weight bytes and tokens a second. It fails if a perplexity
is more than 3% from that of the same scheme, simulated in plain PyTorch.
Needs PyTorch and transformers: pip install ".[examples]"
"""

import argparse
import copy
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onedpy.torch import SCHEMES, quantize_, summary

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 0.03
QUESTION = "Why is the sky blue?"
TEXT = """\
A river begins as rain. Some of the water sinks into the ground, and the rest runs downhill in \
small streams, which join one another until they are large enough to have a name. In the mountains \
the river is fast and cold, and it cuts a narrow valley into the rock. Lower down it slows, and \
drops the sand and mud that it has carried. Over thousands of years this builds a wide, flat plain \
with some of the best soil in the world, which is why so many of the first cities were built \
beside rivers.

Bread needs only four ingredients: flour, water, salt and yeast. Mix them in a large bowl, and \
knead the dough for about ten minutes, until it is smooth. Cover it with a cloth and leave it in a \
warm place for an hour or two. As the yeast feeds on the sugars in the flour it gives off carbon \
dioxide, and the dough doubles in size. Shape it into a loaf, let it rise once more, and bake it \
in a hot oven until the crust is brown and the bottom sounds hollow when you tap it.

A computer stores every number as a pattern of bits. With more bits a number can be more precise, \
but it also takes more memory, and more time to move from the memory to the processor. For many \
tasks that precision is not needed. A photograph looks much the same when its colours are rounded \
a little, and a piece of music sounds much the same when its quietest details are left out.

The old woman opened the door and looked out at the snow. It had been falling all night, and the \
road to the village had disappeared. "Nobody will come today," she said to the cat, and she put \
another log on the fire. But just before noon there was a knock, and on the step stood a boy of \
about ten, with a letter in his hand and no coat. She pulled him inside, gave him a blanket and a \
bowl of soup, and only then sat down by the window to read what her brother had written.
"""


def in_blocks(rounding: Callable[[Tensor], Tensor], x: Tensor, rows: int, columns: int) -> Tensor:
    """Round each block of a matrix, given as the last dim. Zeros pad the last blocks."""
    padded = F.pad(x, (0, -x.shape[1] % columns, 0, -x.shape[0] % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).transpose(1, 2)
    rounded = rounding(blocks.flatten(2)).view(blocks.shape).transpose(1, 2)
    return rounded.reshape(padded.shape)[: x.shape[0], : x.shape[1]]


def as_int8(x: Tensor) -> Tensor:
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (x / scale).round() * scale


def as_fp8(x: Tensor) -> Tensor:
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def as_uint4(x: Tensor) -> Tensor:
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    scale = ((high - low) / 15).clamp(min=1e-30).bfloat16().float()
    zero = (-low / scale).round()
    return ((x / scale + zero).round().clamp(0, 15) - zero) * scale


def as_int4(x: Tensor) -> Tensor:
    step = torch.maximum(-x.amin(-1, keepdim=True) / 8.5, x.amax(-1, keepdim=True) / 7.5)
    scale = step.clamp(min=1e-30).bfloat16().float()
    return (x / scale).round().clamp(-8, 7) * scale


def as_e2m1(x: Tensor, scale: Tensor) -> Tensor:
    step = torch.exp2((x / scale).abs().clamp(1, 4).log2().floor() - 1)
    return ((x / scale / step).round() * step).clamp(-6, 6) * scale


def mx_scale(x: Tensor, largest_exponent: int) -> Tensor:
    exponent = x.abs().amax(-1, keepdim=True).clamp(min=1e-30).log2().floor()
    return torch.exp2(exponent - largest_exponent)


def as_mxfp8(x: Tensor) -> Tensor:
    scale = mx_scale(x, 8)
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def as_nvfp4(x: Tensor) -> Tensor:
    common = torch.exp2((x.abs().max() / (6 * 448)).log2().ceil())
    scale = (x.abs().amax(-1, keepdim=True) / common / 6).clamp(min=2**-9)
    return as_e2m1(x, scale.to(torch.float8_e4m3fn).float() * common)


# How each scheme rounds a layer's weights, and its input.
SIMULATIONS = {
    "w8a8": (as_int8, as_int8),
    "fp8_rowwise": (as_fp8, as_fp8),
    "fp8_blockwise": (
        lambda w: in_blocks(as_fp8, w, 128, 128),
        lambda x: in_blocks(as_fp8, x, 1, 128),
    ),
    "w8a16": (as_int8, lambda x: x),
    "w4a16": (lambda w: in_blocks(as_uint4, w, 1, 128), lambda x: x),
    "mxfp4": (lambda w: in_blocks(lambda b: as_e2m1(b, mx_scale(b, 2)), w, 1, 32), lambda x: x),
    "nvfp4": (lambda w: in_blocks(as_nvfp4, w, 1, 16), lambda x: x),
    "w4a8": (lambda w: in_blocks(as_int4, w, 1, 128), lambda x: in_blocks(as_int8, x, 1, 128)),
    "w4a8_fp8": (lambda w: in_blocks(as_int4, w, 1, 128), as_fp8),
    "fp8a16": (as_fp8, lambda x: x),
    "mxfp8": (lambda w: in_blocks(as_mxfp8, w, 1, 32), lambda x: x),
}


def simulated(module: nn.Module, scheme: str, device: str | torch.device = "cpu") -> nn.Module:
    """An f32 copy whose linear layers round weights and inputs as the scheme does on a device."""
    round_weights, round_input = SIMULATIONS[scheme]
    if scheme == "w4a8" and torch.device(device).type != "cpu":
        round_input = as_int8
    module = copy.deepcopy(module).float()
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data = round_weights(layer.weight.data)
            layer.register_forward_pre_hook(
                lambda _, xs: round_input(xs[0].reshape(-1, xs[0].shape[-1])).view(xs[0].shape)
            )
    return module


def perplexity(model: nn.Module, tokens: Tensor) -> float:
    return model(tokens, labels=tokens).loss.exp().item()


def answer(model: Any, tokenizer: Any, length: int) -> tuple[str, float]:
    """The greedy answer, and the tokens a second once the prompt has been read."""
    times = []

    def clock(_: Tensor, scores: Tensor) -> Tensor:
        scores.max().item()  # waits for a GPU
        times.append(time.perf_counter())
        return scores

    chat = [{"role": "user", "content": QUESTION}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text, return_tensors="pt").to(model.device)
    tokens = model.generate(
        **prompt, min_new_tokens=length, max_new_tokens=length, logits_processor=[clock]
    )
    seconds = statistics.median(end - start for start, end in itertools.pairwise(times))
    return tokenizer.decode(tokens[0, -length:]), 1 / seconds


@torch.no_grad()
def main() -> int:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default=MODEL, help="a name on Hugging Face, or a folder"
    )
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=SCHEMES)
    parser.add_argument("--tokens", type=int, default=24, help="to generate, at least 2")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if options.tokens < 2:
        parser.error("--tokens must be at least 2")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model).to(options.device, torch.float32)
    text = tokenizer(TEXT, return_tensors="pt").input_ids.to(model.device)
    layers = model.model.layers

    print(f"{'scheme':<14}{'perplexity':>10}{'simulated':>11}{'layers MB':>11}{'tokens/s':>10}")
    passed = True
    for scheme in ("f32", *options.schemes):
        if scheme == "f32":
            variant = model
            measured = expected = perplexity(model, text)
        else:
            variant = copy.deepcopy(model)
            variant.model.layers = simulated(layers, scheme, model.device)
            expected = perplexity(variant, text)
            variant.model.layers = copy.deepcopy(layers)
            quantize_(
                variant,
                scheme,
                fuse=type(layers[0].mlp),
                progress=sys.stderr.isatty(),
            )
            measured = perplexity(variant, text)
        rows = summary(variant).rows
        megabytes = sum(row.bytes for row in rows if row.name.startswith("model.layers.")) / 1e6
        said, speed = answer(variant, tokenizer, options.tokens)
        print(f"{scheme:<14}{measured:>10.3f}{expected:>11.3f}{megabytes:>11.1f}{speed:>10.1f}")
        print(f"    {said!r}", flush=True)
        passed &= abs(measured / expected - 1) <= TOLERANCE
    verdict = "every" if passed else "not every"
    print(f"{verdict} perplexity is within {TOLERANCE:.0%} of its simulation")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
