"""Sentence embeddings from all-MiniLM-L6-v2, with every linear layer in int8 through onedpy.

Prints each embedding's cosine with the float model's, and fails if one is below 0.98.
Needs PyTorch and transformers: pip install ".[examples]"
"""

import argparse
import copy
import sys
from collections import Counter

import torch
from transformers import AutoModel, AutoTokenizer

import onedpy as od

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MIN_COSINE = 0.98
SENTENCES = [
    "A cat is asleep on the windowsill.",
    "Quantisation trades a little accuracy for a lot of speed.",
    "The central bank left interest rates unchanged on Thursday, citing slower inflation.",
    "How do I reset my password?",
    "Whisk the eggs with the sugar until pale, then fold in the flour a spoonful at a time.",
    "Tides are caused mostly by the Moon.",
    "She missed the last train and walked home along the river in the rain.",
    "Hello!",
]


def dynamic_scales(axis: int) -> od.Attr:
    return od.Attr(scales={"dst": od.Scales(axes=(axis,), dynamic=True)})


class QuantizedLinear(torch.nn.Module):
    """W8A8: weights have a scale for each channel, and activations get one for each token."""

    def __init__(self, linear: torch.nn.Linear, stream: od.Stream) -> None:
        super().__init__()
        engine, k, n = stream.engine, linear.in_features, linear.out_features
        self.stream, self.out_features = stream, n

        # The number of tokens is a runtime dim, so these two primitives serve every batch.
        tokens, quantised = (od.MemoryDesc((od.RUNTIME, k), dtype) for dtype in ("f32", "s8"))
        self.quantise = od.reorder_pd(engine, tokens, quantised, dynamic_scales(0)).create()
        pd = od.matmul_pd(
            engine,
            quantised,
            od.MemoryDesc((k, n), "s8", "any"),
            od.MemoryDesc((od.RUNTIME, n), "f32"),
            od.Attr(scales={"src": od.Scales(axes=(0,)), "weights": od.Scales(axes=(1,))}),
            bias_md=od.MemoryDesc((1, n), "f32"),
        )
        self.matmul = pd.create()

        # One reorder quantises the weights and packs them into the layout that the matmul chose.
        plain = od.Memory.from_array(linear.weight.detach().T, engine)
        packed, scales = (od.Memory(pd.desc(arg), engine) for arg in ("weights", "weights_scales"))
        pack = od.reorder_pd(engine, plain.desc, packed.desc, dynamic_scales(1)).create()
        pack.execute(stream, {"src": plain, "dst": packed, "dst_scales": scales})
        self.constants = {"weights": packed, "weights_scales": scales, "bias": linear.bias.detach()}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.reshape(-1, x.shape[-1]).contiguous()
        quantised = torch.empty_like(tokens, dtype=torch.int8)
        scales = tokens.new_empty(len(tokens), 1)
        y = tokens.new_empty(len(tokens), self.out_features)
        self.quantise.execute(self.stream, {"src": tokens, "dst": quantised, "dst_scales": scales})
        self.matmul.execute(
            self.stream, {"src": quantised, "src_scales": scales, "dst": y, **self.constants}
        )
        return y.reshape(*x.shape[:-1], self.out_features)


def quantised_copy(model: torch.nn.Module, stream: od.Stream) -> torch.nn.Module:
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.Linear):
                setattr(parent, name, QuantizedLinear(child, stream))
    return model


@torch.no_grad()
def embed(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """The mean of each sentence's token vectors."""
    mask = batch["attention_mask"].unsqueeze(-1)
    return (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default=MODEL, help="a name on Hugging Face, or a folder"
    )
    parser.add_argument("--engine", choices=["cpu", "cuda", "hip"])
    options = parser.parse_args()

    engine = od.Engine(options.engine or (None if torch.cuda.is_available() else "cpu"))
    if engine.kind == "cpu":
        device, stream = "cpu", od.Stream(engine)
    else:  # Borrowing PyTorch's stream keeps its kernels and ours in order.
        device, stream = "cuda", od.Stream(engine, torch.cuda.current_stream())

    model = AutoModel.from_pretrained(options.model).to(device, torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(device)
    quantised = quantised_copy(model, stream)
    cosines = torch.cosine_similarity(embed(quantised, batch), embed(model, batch)).tolist()

    layers = [module for module in quantised.modules() if isinstance(module, QuantizedLinear)]
    print(f"{engine.kind}: {engine.name}")
    for role in ("quantise", "matmul"):
        for impl, count in Counter(getattr(layer, role).impl for layer in layers).items():
            print(f"{role:<9} {impl} in {count} layers")
    for cosine, sentence in zip(cosines, SENTENCES, strict=True):
        print(f"{cosine:.4f}    {sentence}")
    passed = all(cosine >= MIN_COSINE for cosine in cosines)
    print(f"{'every' if passed else 'not every'} cosine is at least {MIN_COSINE}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
