"""Reads a checkpoint of the Llama family for generate.py: its shape, weights and text."""

import json
import math
import re
import sys
import time
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  # It gives NumPy the bfloat16 that safetensors asks for.
import numpy as np

import onedpy as od

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
SCHEMES = ("w8a16", "w4a16")
GROUP_SIZE = 128


class Unsupported(ValueError):
    """The checkpoint asks for something that this example does not compute."""


def require(what: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise Unsupported(f"{what} is {value!r}, not {' or '.join(map(repr, choices))}")


class Config(NamedTuple):
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    has_head_norms: bool
    windows: list[int | None]
    """For each layer, how many keys a query sees, or None if it sees them all."""
    rope: dict[str, Any]

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Config":
        """From the fields of a config.json. Those that are missing have transformers' defaults."""
        require("model_type", family := fields.get("model_type"), *FAMILIES)
        require("hidden_act", fields.get("hidden_act", "silu"), "silu", "swish")
        for name in ("hidden_size", "num_attention_heads", "num_hidden_layers"):
            require(f"the type of {name}", type(fields.get(name)).__name__, "int")
        hidden, heads = fields["hidden_size"], fields["num_attention_heads"]
        has_window = family == "mistral" or fields.get("use_sliding_window")
        window = fields.get("sliding_window", 4096) if has_window else None
        first = 0 if family == "mistral" else fields.get("max_window_layers", 28)
        slides = [kind == "sliding_attention" for kind in fields.get("layer_types") or ()]
        slides = slides or [layer >= first for layer in range(fields["num_hidden_layers"])]
        rope = {"rope_theta": 1e4, "partial_rotary_factor": 1}
        rope["original_max_position_embeddings"] = fields.get("max_position_embeddings")
        rope |= {name: fields[name] for name in rope if name in fields}
        rope |= fields.get("rope_scaling") or fields.get("rope_parameters") or {}
        rope.setdefault("rope_type", rope.get("type", "default"))
        require("rope_type", rope["rope_type"], "default", "linear", "llama3", "yarn")
        require("partial_rotary_factor", rope["partial_rotary_factor"], 1)
        require("the rope's mscale", rope.get("mscale"), None)
        return cls(
            hidden,
            heads,
            fields.get("num_key_value_heads") or heads,
            fields.get("head_dim") or (128 if family == "qwen3" else hidden // heads),
            fields.get("rms_norm_eps", 1e-6),
            family == "qwen3",
            [window if is_sliding else None for is_sliding in slides],
            rope,
        )

    def rotations(self, positions: int) -> tuple[np.ndarray, np.ndarray]:
        """The cosines and the sines of rotary embedding, [positions, pairs]."""
        rope, pairs = self.rope, np.arange(self.head_size // 2)
        frequencies = rope["rope_theta"] ** -(pairs / len(pairs))
        # A longer context slows the pairs down: all of them, or those that made few turns in the
        # context that the model was trained on.
        slowed, gain = float(rope["rope_type"] == "linear"), 1.0
        turns = frequencies * (rope["original_max_position_embeddings"] or 0) / (2 * math.pi)
        if rope["rope_type"] == "llama3":
            slowed = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (1, 0))
        elif rope["rope_type"] == "yarn":
            limits = rope.get("beta_fast") or 32, rope.get("beta_slow") or 1
            low, high = (len(pairs) * math.log(turns[0] / n, rope["rope_theta"]) for n in limits)
            if rope.get("truncate", True):
                low, high = math.floor(low), math.ceil(high)
            slowed = np.interp(pairs, (max(low, 0), min(high, self.head_size - 1)), (0, 1))
            gain = rope.get("attention_factor") or 1 + math.log(max(rope["factor"], 1)) / 10
        frequencies *= 1 - slowed + slowed / rope.get("factor", 1)
        angles = np.outer(np.arange(positions), frequencies)
        return np.float32(gain * np.cos(angles)), np.float32(gain * np.sin(angles))


class Weights(NamedTuple):
    """A module's tensors on an engine. A matrix is `scales × (values − zero_points)`."""

    values: od.Memory
    """A vector, or a matrix [outputs, inputs]."""
    scales: od.Memory | None = None
    """[outputs, groups], as the zero points are."""
    zero_points: od.Memory | None = None
    group_size: int | None = None
    """How many inputs share a scale, or None if they all do."""
    bias: od.Memory | None = None


class Checkpoint:
    """A folder of safetensors, or a name on Hugging Face: in floats, or in compressed-tensors."""

    def __init__(self, model: str) -> None:
        self.folder = Path(model)
        if not self.folder.is_dir():
            if self.folder.exists() or model.startswith((".", "/")):
                raise Unsupported(f"{model} is not a folder")
            from huggingface_hub import snapshot_download

            wanted = ["*.json", "*.jinja", "model*.safetensors"]
            found = snapshot_download(model, allow_patterns=wanted, ignore_patterns="*/*")
            self.folder = Path(found)
        fields = self._json("config")
        self.config = Config.of(fields)
        self.is_quantised = "quantization_config" in fields
        self._group_sizes = _group_sizes(fields["quantization_config"]) if self.is_quantised else ()
        stop = (fields | self._json("generation_config")).get("eos_token_id")
        self._stop_tokens = set(stop if isinstance(stop, list) else [stop])

        # Saving over an older checkpoint can leave both. As in transformers, the one file wins.
        shards = self._json("model.safetensors.index").get("weight_map", {}).values()
        is_whole = (self.folder / "model.safetensors").exists() or not shards
        files = [_open(self.folder / n) for n in (["model.safetensors"] if is_whole else {*shards})]
        self._files = {key: file for file in files for key in file.keys()}  # noqa: SIM118
        has_head = any(key.startswith("lm_head.") for key in self._files)
        self._is_tied = fields.get("tie_word_embeddings") and not has_head

    def load(self, *names: str, engine: od.Engine, dtype: str, scheme: str | None) -> Weights:
        """The weights of some modules, stacked along their outputs, for activations of `dtype`."""
        is_embedding = names == ("model.embed_tokens",)
        if names == ("lm_head",) and self._is_tied:
            names = ("model.embed_tokens",)
        modules = [self._module(name) for name in names]
        if len({tuple((k, t.shape[1:], t.dtype) for k, t in m.items()) for m in modules}) > 1:
            raise Unsupported(f"{', '.join(names)} are not all stored alike")
        stacked = {key: np.concatenate([m[key] for m in modules]) for key in modules[0]}
        weights = Weights(**{k: od.Memory.from_array(t, engine) for k, t in stacked.items()})
        if weights.scales:
            size = self._group_size(weights.values.shape[1], weights.scales.shape[1])
            if is_embedding:
                return Weights(od.dequantize(*weights[:3], groups=size and (1, size), dtype=dtype))
            return weights._replace(group_size=size)
        if not scheme or not names[0].endswith("_proj"):
            return weights
        if scheme == "w8a16":
            return Weights(*od.quantize(weights.values, "s8", axes=0), bias=weights.bias)
        parts = od.quantize(weights.values, "u4", groups=(1, GROUP_SIZE), scale_dtype=dtype)
        return Weights(*parts, GROUP_SIZE, weights.bias)

    def encode(self, prompt: str, *, as_chat: bool) -> list[int]:
        chat = as_chat and self._chat(prompt)
        return self._tokenizer.encode(chat or prompt, add_special_tokens=not chat).ids

    def show(self, batches: Iterable[list[int]]) -> None:
        """Print text as its tokens come, up to the end of the answer, and then their rate."""
        tokens, times, shown = [], [], 0
        for batch in batches:
            times.append(time.perf_counter())
            tokens += batch
            stop = next((i for i, token in enumerate(tokens) if token in self._stop_tokens), None)
            # The last token may hold only a part of a character.
            text = self._tokenizer.decode(tokens[:stop]).rstrip("\N{REPLACEMENT CHARACTER}")
            print(text[shown:], end="", flush=True)
            shown = len(text)
            if stop is not None:
                break
        print()
        if len(times) > 1:
            rate = (len(tokens) - 1) / (times[-1] - times[0])
            print(f"{rate:.1f} tokens a second", file=sys.stderr)

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_buffer((self.folder / "tokenizer.json").read_bytes())
        tokenizer.no_padding()  # The file keeps the settings of the last batch that was tokenised.
        tokenizer.no_truncation()
        return tokenizer

    def _chat(self, question: str) -> str | None:
        """The text that asks a chat model a question, or None if this is no chat model."""
        from jinja2.sandbox import SandboxedEnvironment

        fields, file = self._json("tokenizer_config"), self.folder / "chat_template.jinja"
        template = file.read_text("utf-8") if file.exists() else fields.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        if not template:
            return None
        tokens = {name: token for name, token in fields.items() if name.endswith("_token")}
        tokens |= {name: t["content"] for name, t in tokens.items() if isinstance(t, dict)}
        jinja = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        jinja.add_extension("jinja2.ext.loopcontrols")
        chat = {
            "messages": [{"role": "user", "content": question}],
            "tools": None,
            "documents": None,
        }
        # transformers' `generation` tag only marks an answer, for training.
        template = re.sub(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})", r"\1with", template)
        return jinja.from_string(template).render(
            tokens | chat, add_generation_prompt=True, strftime_now=time.strftime
        )

    def _json(self, name: str) -> dict[str, Any]:
        path = self.folder / f"{name}.json"
        try:
            return json.loads(path.read_bytes()) if path.exists() or name == "config" else {}
        except ValueError as error:
            raise Unsupported(f"{path} is not JSON: {error}") from None

    def _tensor(self, key: str) -> np.ndarray:
        if key not in self._files:
            raise Unsupported(f"{self.folder} has no tensor {key}")
        return self._files[key].get_tensor(key)

    def _module(self, name: str) -> dict[str, np.ndarray]:
        """A module's arrays, by their names in `Weights`. Integers are as wide as a byte."""
        bias = {"bias": self._tensor(f"{name}.bias")} if f"{name}.bias" in self._files else {}
        if f"{name}.weight_packed" not in self._files:
            return {"values": self._tensor(f"{name}.weight"), **bias}
        outputs, inputs = self._tensor(f"{name}.weight_shape")
        words = self._tensor(f"{name}.weight_packed")
        bits = 8 if 4 * words.shape[1] >= inputs else 4
        arrays = {"scales": self._tensor(f"{name}.weight_scale"), **bias}
        if is_asymmetric := f"{name}.weight_zero_point" in self._files:
            words_by_group = self._tensor(f"{name}.weight_zero_point").T
            arrays["zero_points"] = _unpacked(words_by_group, bits, True)[:, :outputs].T
        return arrays | {"values": _unpacked(words, bits, is_asymmetric)[:, :inputs]}

    def _group_size(self, inputs: int, groups: int) -> int | None:
        if groups == 1:
            return None
        sizes = [size for size in self._group_sizes if math.ceil(inputs / size) == groups]
        if not sizes:
            raise Unsupported(f"no group_size of config.json makes {groups} groups of {inputs}")
        return min(sizes)


def _open(path: Path) -> Any:
    from safetensors import SafetensorError, safe_open

    try:
        return safe_open(path, "np")
    except SafetensorError as error:
        raise Unsupported(f"{path} is cut short, or is a Git LFS pointer ({error})") from None


def _group_sizes(quantisation: dict[str, Any]) -> list[int]:
    """Check that only weights are quantised, as packed integers, and list their group sizes."""
    for name, value in {"quant_method": "compressed-tensors", "format": "pack-quantized"}.items():
        if quantisation.get(name) != value:
            raise Unsupported(
                f"{name} is {quantisation.get(name)!r}: this example reads floats, and the "
                f"{' and '.join(SCHEMES)} of compressed-tensors. onedpy.transformers reads more"
            )
    for name in ("kv_cache_scheme", "transform_config"):
        require(name, quantisation.get(name) or None, None)
    groups = quantisation["config_groups"].values()
    for group in groups:
        for name in ("input_activations", "output_activations"):
            require(name, group.get(name), None)
        require("num_bits", group["weights"]["num_bits"], 4, 8)
        require("strategy", group["weights"].get("strategy"), "channel", "group")
        require("actorder", group["weights"].get("actorder") or None, None, "weight", "static")
    return [size for group in groups if (size := group["weights"].get("group_size") or 0) > 0]


def _unpacked(words: np.ndarray, bits: int, is_unsigned: bool) -> np.ndarray:
    """The codes in each row of words. Signed ones are stored with half of their range added."""
    codes = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
    dtype = od.DataType.of(f"{'u' if is_unsigned else 's'}{bits}")
    return (codes if is_unsigned else codes ^ (1 << bits - 1)).view(dtype.numpy)
