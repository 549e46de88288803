"""A whole language model on onedpy alone: Llama, Mistral, Qwen2, Qwen3 or SmolLM2.

    python examples/generate.py --scheme w8a16 --prompt "Why is the sky blue?"

One recording holds all the work of a token, and is replayed for each. The token and its position
stay on the device, so the host enqueues tokens without waiting for those before them.
Needs no PyTorch: pip install safetensors tokenizers jinja2 huggingface_hub
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from checkpoint import SCHEMES, Checkpoint, Config, Weights

import onedpy as od

Load = Callable[..., Weights]
"""Gives the weights of the modules that it is given the names of, stacked along their outputs."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS_AT_ONCE = 8  # The host looks at the text after so many tokens.


def run(stream: od.Stream, pd: od.PrimitiveDesc, **args: od.Memory) -> None:
    """Enqueue a primitive. Descriptors are cached, so all the layers share their kernels."""
    pd.create().execute(stream, args)


def view(memory: od.Memory, desc: od.MemoryDesc) -> od.Memory:
    """The same bytes under another descriptor. Kernels take any strides, so nothing is copied."""
    return od.Memory(desc, memory.engine, memory)


def part(memory: od.Memory, axis: int, start: int, count: int) -> od.Memory:
    dims, offsets = list(memory.shape), [0] * len(memory.shape)
    dims[axis], offsets[axis] = count, start
    return view(memory, memory.desc.submemory(dims, offsets))


def by_head(rows: od.Memory, size: int) -> od.Memory:
    """[tokens, heads × size] as [1, heads, tokens, size]."""
    tokens, width = rows.shape
    return view(
        rows, rows.desc.reshape((1, tokens, width // size, size)).permute_axes((0, 2, 1, 3))
    )


class Linear:
    """A matmul that dequantises its weights as it reads them, in the layout that it chooses."""

    def __init__(self, weights: Weights, dtype: str) -> None:
        values, scales, zero_points, group_size, bias = weights
        self.engine, (self.outputs, inputs), stored = values.engine, values.shape, values.desc.dtype
        grid = {"axes": (0, 1), "groups": (group_size, 1)} if group_size else {"axes": (1,)}
        self.scales = scales and {"weights": od.Scales(**grid, dtype=scales.desc.dtype)}
        self.zero_points = zero_points and {"weights": od.ZeroPoints(**grid, dtype=stored)}
        self.args = {"bias": bias} if bias else {}
        # Tensor cores multiply floats of one type. The CPU widens weights as it reads them.
        kept = stored if scales or self.engine.kind == "cpu" else dtype
        src, dst = (od.MemoryDesc((1, width), dtype) for width in (inputs, self.outputs))
        pd = self.describe(src, od.MemoryDesc((inputs, self.outputs), kept, "any"), dst)
        tensors = {"weights": values, "weights_scales": scales, "weights_zero_points": zero_points}
        for name, tensor in tensors.items():
            if tensor:
                self.args[name] = od.reorder(view(tensor, tensor.desc.mT), pd.desc(name))

    def describe(self, *descs: od.MemoryDesc, post_ops: Sequence[Any] = ()) -> od.PrimitiveDesc:
        attr, bias = od.Attr(self.scales, self.zero_points, post_ops), self.args.get("bias")
        return od.matmul_pd(self.engine, *descs, attr, bias_md=bias and bias.desc)

    def __call__(
        self, stream: od.Stream, src: od.Memory, dst: od.Memory, *post_ops: Any, **args: od.Memory
    ) -> None:
        pd = self.describe(src.desc, self.args["weights"].desc, dst.desc, post_ops=post_ops)
        run(stream, pd, src=src, dst=dst, **self.args, **args)


class Layer:
    """A decoder layer's weights, and its cache: the heads of the keys, then those of the values."""

    def __init__(self, config: Config, load: Load, name: str, cache: od.Memory) -> None:
        def linear(*names: str) -> Linear:
            return Linear(load(*(f"{name}.{n}_proj" for n in names)), cache.desc.dtype)

        self.qkv = linear("self_attn.q", "self_attn.k", "self_attn.v")
        self.o, self.down = linear("self_attn.o"), linear("mlp.down")
        self.gate, self.up = linear("mlp.gate"), linear("mlp.up")
        self.attention_norm = load(f"{name}.input_layernorm").values
        self.mlp_norm = load(f"{name}.post_attention_layernorm").values
        self.cache, self.head_norms, size = cache, None, config.head_size
        if config.has_head_norms:  # With a row for each head, one norm serves q and k.
            heads = "q" * config.heads + "k" * config.kv_heads
            gammas = load(*(f"{name}.self_attn.{head}_norm" for head in heads)).values
            self.head_norms = view(gammas, gammas.desc.reshape((1, len(heads), 1, size)))


class Decoder:
    """A model with room for `capacity` tokens, and the recording of one token's work."""

    def __init__(
        self, engine: od.Engine, config: Config, load: Load, capacity: int, dtype: str
    ) -> None:
        self.engine, self.stream, self.config, self.dtype = engine, od.Stream(engine), config, dtype
        cache = 1, 2 * config.kv_heads, capacity, config.head_size
        names = (f"model.layers.{index}" for index in range(len(config.windows)))
        self.layers = [Layer(config, load, name, self.new(*cache)) for name in names]
        self.embedding = load("model.embed_tokens").values
        self.final_norm, self.head = load("model.norm").values, Linear(load("lm_head"), dtype)
        self.cos, self.sin = (od.Memory.from_array(t, engine) for t in config.rotations(capacity))
        self.logits = self.new(1, self.head.outputs, dtype="f32")
        self.token, self.text = self.new(1, 1, dtype="s32"), self.new(capacity + 1, 1, dtype="s32")
        self.position, self.length = self.new(1, dtype="s32"), self.new(1, dtype="s32")
        one = self.position.desc
        add_one = od.eltwise_pd(engine, one, one, alg="linear", alpha=1, beta=1)
        with self.stream.capture() as self.step:  # Nothing runs yet.
            self.forward(view(self.token, one), self.position, self.length)
            for counter in (self.position, self.length):
                run(self.stream, add_one, src=counter, dst=counter)

    def new(self, *dims: int, dtype: str | None = None) -> od.Memory:
        return od.Memory(od.MemoryDesc(dims, dtype or self.dtype), self.engine)

    def forward(self, tokens: od.Memory, positions: od.Memory, length: od.Memory) -> None:
        """Read some tokens, which bring the text to `length`, and append the likeliest next one."""
        engine, stream, config, (rows,) = self.engine, self.stream, self.config, tokens.shape
        heads, kv_heads, size = config.heads, config.kv_heads, config.head_size
        x, normed = (self.new(rows, config.hidden) for _ in range(2))
        up, gated = (self.new(rows, self.layers[0].up.outputs) for _ in range(2))
        qkv, mixed = (self.new(rows, n * size) for n in (heads + 2 * kv_heads, heads))
        spans = (0, heads), (0, heads + kv_heads), (heads, 2 * kv_heads)
        q, qk, kv = (part(by_head(qkv, size), 1, *span) for span in spans)
        out = by_head(mixed, size)

        embed = od.gather_pd(engine, self.embedding.desc, tokens.desc, x.desc)
        rotate = od.rotary_pd(engine, qk.desc, self.cos.desc, qk.desc, positions_md=positions.desc)
        run(stream, embed, src=self.embedding, indices=tokens, dst=x)
        for layer, window in zip(self.layers, config.windows, strict=True):
            self.norm(x, normed, layer.attention_norm)
            layer.qkv(stream, normed, qkv)
            if gammas := layer.head_norms:
                attr = od.Attr(post_ops=[od.Binary("mul", gammas.desc)])
                pd = od.layer_norm_pd(engine, qk.desc, qk.desc, attr, eps=config.eps, rms=True)
                run(stream, pd, src=qk, dst=qk, post_op_0=gammas)
            run(stream, rotate, src=qk, dst=qk, cos=self.cos, sin=self.sin, positions=positions)
            self.append(kv, positions, layer.cache)
            k, v = (part(layer.cache, 1, start, kv_heads) for start in (0, kv_heads))
            descs = q.desc, k.desc, v.desc, out.desc
            pd = od.attention_pd(engine, *descs, causal=True, window=window, key_lengths=True)
            run(stream, pd, query=q, key=k, value=v, dst=out, key_lengths=length)
            layer.o(stream, mixed, x, od.Sum())  # Post-ops run in the matmul's own kernel.

            self.norm(x, normed, layer.mlp_norm)
            layer.up(stream, normed, up)
            swiglu = od.Eltwise("silu"), od.Binary("mul", up.desc)
            layer.gate(stream, normed, gated, *swiglu, post_op_1=up)
            layer.down(stream, gated, x, od.Sum())

        last, best = self.new(1, config.hidden), self.new(1, 1, dtype="f32")
        self.norm(part(x, 0, rows - 1, 1), last, self.final_norm)
        self.head(stream, last, self.logits)
        argmax = od.top_k_pd(engine, self.logits.desc, best.desc, self.token.desc)
        run(stream, argmax, src=self.logits, dst=best, indices=self.token)
        self.append(self.token, length, self.text)

    def norm(self, src: od.Memory, dst: od.Memory, gamma: od.Memory) -> None:
        options = {"eps": self.config.eps, "rms": True, "gamma_md": gamma.desc}
        pd = od.layer_norm_pd(self.engine, src.desc, dst.desc, **options)
        run(self.stream, pd, src=src, dst=dst, gamma=gamma)

    def append(self, rows: od.Memory, positions: od.Memory, dst: od.Memory) -> None:
        pd = od.scatter_pd(self.engine, rows.desc, positions.desc, dst.desc)
        run(self.stream, pd, src=rows, indices=positions, dst=dst)

    def generate(self, prompt: Sequence[int]) -> Iterator[list[int]]:
        """Yield the likeliest token after the prompt, and then more of them, until it is full."""
        done, end = len(prompt), self.text.shape[0]
        if not 0 < done < end or not 0 <= min(prompt) <= max(prompt) < self.embedding.shape[0]:
            raise ValueError(f"the prompt must have from 1 to {end - 1} tokens of the vocabulary")
        inputs = prompt, range(done), [done]
        self.forward(*(self.new(len(ints), dtype="s32").write(list(ints)) for ints in inputs))
        self.position.write(done)
        self.length.write(done + 1)
        count = 1
        while count:
            yield self.text.numpy()[done : done + count, 0].tolist()  # Only this waits.
            done += count
            for _ in range(count := min(TOKENS_AT_ONCE, end - done)):
                self.step.replay(self.stream)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default=MODEL, help="a folder, or a name on the Hub")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--raw", action="store_true", help="continue the prompt, and do not chat")
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
    parser.add_argument("--scheme", choices=SCHEMES, help="quantise a float model as it loads")
    parser.add_argument("--engine", choices=("cpu", "cuda", "hip", "sycl"))
    parser.add_argument("--dtype", choices=("f32", "bf16", "f16"), help="bf16 on a GPU, else f32")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")

    engine, checkpoint = od.Engine(options.engine), Checkpoint(options.model)
    if options.scheme and checkpoint.is_quantised:
        parser.error(f"{options.model} is already quantised: leave --scheme out")
    dtype = options.dtype or ("f32" if engine.kind == "cpu" else "bf16")
    prompt = checkpoint.encode(options.prompt, as_chat=not options.raw)
    load = partial(checkpoint.load, engine=engine, dtype=dtype, scheme=options.scheme)
    decoder = Decoder(engine, checkpoint.config, load, len(prompt) + options.tokens - 1, dtype)

    checkpoint.show(decoder.generate(prompt))


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError, od.Error) as error:
        sys.exit(f"generate.py: {error}")
