"""The cases of the primitives that lie between a transformer's matmuls.

Each dim has a letter, by which `runtime` and `Side` name it. Unless a case says otherwise, they are
src's tag letters.
"""

from dataclasses import dataclass
from string import ascii_lowercase
from typing import NamedTuple

import onedpy as od
from tests.support.cases import Case
from tests.support.layouts import Tensor


class Side(NamedTuple):
    """An argument whose dims are those of the main tensors that `letters` names, or "1"."""

    letters: str
    dtype: str = "f32"
    layout: object = None


@dataclass(frozen=True)
class Layer(Case):
    MAIN = ("src", "dst")

    def main_dims(self, src, dst=None):
        return src, dst or src

    def letters(self, name, dims):
        return ascii_lowercase[: len(dims)]

    def sides(self, tensors):
        """The primitive's other arguments, by name. Those that it lacks are None."""
        return {}

    def runtime_axes(self, name, dims):
        return self._runtime(self.letters(name, dims))

    def _runtime(self, letters):
        return [axis for axis, letter in enumerate(letters) if letter in self.runtime]

    def tensors(self, shape):
        tensors, extents = super().tensors(shape), {"1": 1}
        for name in self.MAIN:
            dims = tensors[name].dims
            extents |= zip(self.letters(name, dims), dims, strict=True)
        return tensors | {
            name: Tensor(tuple(map(extents.get, side.letters)), side.dtype, side.layout)
            for name, side in self.sides(tensors).items()
            if side
        }

    def descs(self, shape):
        tensors = self.tensors(shape)
        return super().descs(shape) | {
            name: tensors[name].desc(self._runtime(side.letters))
            for name, side in self.sides(tensors).items()
            if side
        }

    def pd(self, engine, shape, impl=None):
        descs = self.descs(shape)
        return self.describe(engine, descs, attr=self.attr(descs), impl=impl)


@dataclass(frozen=True, kw_only=True)
class Softmax(Layer):
    axis: int = -1
    log: bool = False

    def describe(self, engine, descs, **common):
        options = {"axis": self.axis, "log": self.log}
        return od.softmax_pd(engine, descs["src"], descs["dst"], **options, **common)


@dataclass(frozen=True, kw_only=True)
class LayerNorm(Layer):
    """`gamma`, `beta`, `residual` and `stats` are those arguments' types, if there are any."""

    eps: float = 1e-5
    rms: bool = False
    gamma: str | None = None
    beta: str | None = None
    residual: str | None = None
    stats: str | None = None

    def sides(self, tensors):
        letters = self.letters("src", tensors["src"].dims)
        residual = self.residual and Side(letters, self.residual, tensors["src"].layout)
        stats = self.stats and Side(letters[:-1] or "1", self.stats)
        return {
            "gamma": self.gamma and Side(letters[-1], self.gamma),
            "beta": self.beta and Side(letters[-1], self.beta),
            "residual": residual,
            "residual_dst": residual,
            "mean": None if self.rms else stats,
            "variance": stats,
        }

    def describe(self, engine, descs, **common):
        options = {f"{name}_md": descs.get(name) for name in ("gamma", "beta", "residual")}
        options |= {"global_stats": bool(self.stats), "stats_md": descs.get("variance")}
        options |= {"eps": self.eps, "rms": self.rms}
        return od.layer_norm_pd(engine, descs["src"], descs["dst"], **options, **common)


@dataclass(frozen=True, kw_only=True)
class Reduction(Layer):
    """Shapes are "SRC:DST"."""

    alg: str = "sum"
    p: float = 2
    eps: float = 0

    def letters(self, name, dims):
        pairs = zip(ascii_lowercase, dims, strict=False)
        return ["1" if name == "dst" and n == 1 else letter for letter, n in pairs]

    def describe(self, engine, descs, **common):
        options = {"alg": self.alg, "p": self.p, "eps": self.eps}
        return od.reduction_pd(engine, descs["src"], descs["dst"], **options, **common)


@dataclass(frozen=True, kw_only=True)
class Attention(Layer):
    """Shapes are "BxHxQxD:GxK", or "BxHxQxD:GxKxV" if the values have a size V of their own."""

    MAIN = ("query", "key", "value", "dst")

    scale: float | None = None
    causal: bool | str = False
    window: int | None = None
    softcap: float | None = None
    mask: Side | None = None
    sinks: str | None = None
    key_lengths: bool = False

    def main_dims(self, query, cache):
        batches, *_, size = query
        heads, keys, width = (*cache, size)[:3]
        key, value = ((batches, heads, keys, last) for last in (size, width))
        return query, key, value, (*query[:3], width)

    def letters(self, name, dims):
        return {"query": "BHQD", "key": "BGKD", "value": "BGKV", "dst": "BHQV"}[name]

    def sides(self, tensors):
        return {
            "mask": self.mask,
            "sinks": self.sinks and Side("H", self.sinks),
            "key_lengths": self.key_lengths and Side("B", "s32"),
        }

    def describe(self, engine, descs, **common):
        names = "scale", "causal", "window", "softcap", "key_lengths"
        options = {name: getattr(self, name) for name in names}
        options |= {"mask_md": descs.get("mask"), "sinks_md": descs.get("sinks")}
        return od.attention_pd(engine, *map(descs.get, self.MAIN), **options, **common)


@dataclass(frozen=True, kw_only=True)
class Rotary(Layer):
    """Shapes are "SRC:TABLE". With positions, the tables' rows have the letter P."""

    MAIN = ("src", "cos", "dst")

    positions: Side | None = None
    interleaved: bool = False

    def main_dims(self, src, table):
        return src, table, src

    def letters(self, name, dims):
        if name != "cos":
            return super().letters(name, dims)
        return "Pp" if self.positions else "ABCDE"[: len(dims)]

    def sides(self, tensors):
        cos = tensors["cos"]
        sin = Side(self.letters("cos", cos.dims), cos.dtype, cos.layout)
        return {"sin": sin, "positions": self.positions}

    def describe(self, engine, descs, **common):
        options = {"positions_md": descs.get("positions"), "interleaved": self.interleaved}
        return od.rotary_pd(engine, *map(descs.get, self.MAIN), **options, **common)


@dataclass(frozen=True, kw_only=True)
class Scatter(Layer):
    """Shapes are "SRC:ROWS". dst's rows have the letter R."""

    SPAN = "src"

    indices: Side

    def main_dims(self, src, rows):
        return src, (*src[:-2], *rows, src[-1])

    def letters(self, name, dims):
        letters = super().letters(name, dims)
        return letters if name == "src" else f"{letters[:-2]}R{letters[-1]}"

    def sides(self, tensors):
        return {"indices": self.indices}

    def describe(self, engine, descs, **common):
        return od.scatter_pd(engine, descs["src"], descs["indices"], descs["dst"], **common)
