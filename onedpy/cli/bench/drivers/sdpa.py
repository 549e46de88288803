"""--sdpa: scaled dot-product attention."""

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

import onedpy as od
from onedpy.cli.bench import grammar
from onedpy.cli.bench.fill import Filler
from onedpy.cli.bench.flags import DIRECTION, Flag
from onedpy.cli.bench.grammar import Dims
from onedpy.cli.bench.problem import Problem
from onedpy.cli.bench.tensor import Tensor, masked
from onedpy.cli.reference import heads
from onedpy.cli.reference.formats import Array
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline

_BUFFERS = {"buffer": 0b1111, "buffer_2d": 0b1100, "buffer_1d": 0b1000}  # masks of the scores' dims
_CORNERS = {"causal_top_left": "top_left", "causal_bottom_right": "bottom_right"}

_INPUTS = ("query", "key", "value")
_VALUES = np.arange(-2, 2.125, 0.125)
_MASK_VALUES = (-np.inf, -2, -0.5, 0, 0, 1)
_OWN_SCALE = 0.75  # times the default, so that a scale which is ignored shows
_CHECKED_SCORES, _FEWEST_CHECKED_QUERIES = 1 << 20, 256


class Attention(Problem):
    name = "sdpa"
    flags: ClassVar = {
        "dir": DIRECTION,
        "dt": Flag(grammar.one_or_each("Q:K:V:DST", grammar.data_type), "f32"),
        **dict.fromkeys(("qtag", "ktag", "vtag", "dtag"), Flag(grammar.tag, "abx")),
        "mask": Flag(grammar.one_of("none", *_BUFFERS, *_CORNERS), "none"),
        "mdt": Flag(grammar.data_type, "f32"),
        "scale": Flag(grammar.one_of("library", "mul", "div"), "library"),
    }

    @staticmethod
    def parse_shape(text: str) -> tuple[Dims, ...]:
        expected = "a problem such as 1x8x32x64:1x2x64x99:1x2x99x64 (Q:K:V)"
        return grammar.shapes(text, expected, tensors=(3,), least_rank=4)

    def lay_out(self, *shapes: Dims) -> dict[str, Tensor]:
        case, (query, _, value) = self.case, shapes
        dims, tags = (*shapes, (*query[:-1], value[-1])), (case[f"{x}tag"] for x in "qkvd")
        tensors = dict(zip((*_INPUTS, "dst"), map(Tensor, dims, case["dt"], tags), strict=True))
        tensors["key"] = tensors["key"].transposed()  # benchdnn's is [B, Hkv, D, Sk]
        self.scores = (*query[:-1], value[-2])
        if mask := _BUFFERS.get(case["mask"]):
            tensors["mask"] = Tensor(masked(self.scores, mask), case["mdt"])
        self.corner = _CORNERS.get(case["mask"])
        self.scale = None if case["scale"] == "library" else _OWN_SCALE / max(query[-1], 1) ** 0.5
        return tensors

    @property
    def operations(self) -> int:
        """As in benchdnn, a causal mask halves them."""
        sizes = self.tensors["key"].dims[-1] + self.tensors["value"].dims[-1]
        return (1 if self.corner else 2) * math.prod(self.scores) * sizes

    def describe(
        self, engine: od.Engine, descs: Mapping[str, od.MemoryDesc], attr: od.Attr
    ) -> od.PrimitiveDesc:
        query, key, value, dst = (descs[name] for name in (*_INPUTS, "dst"))
        causal, mask = self.corner or False, descs.get("mask")
        return od.attention_pd(
            engine, query, key, value, dst, attr, scale=self.scale, causal=causal, mask_md=mask
        )

    def fill(self, filler: Filler) -> None:
        for name in _INPUTS:
            filler.draw(name, _VALUES)
        if "mask" in self.tensors:
            filler.draw("mask", _MASK_VALUES)

    def reference(self, pipeline: Pipeline) -> Interval:
        """A query that is not checked in full must still give a number within the values' range."""
        is_cuda = self.case["engine"][0] in ("cuda", "gpu")
        attention = heads.Attention(pipeline, self.scale, self.corner, has_matrix_units=is_cuda)
        x, reach = attention.result(self._checked_queries()), 1.01 * _VALUES.max()
        return Interval(np.where(x.known, x.low, -reach), np.where(x.known, x.high, reach))

    def _checked_queries(self) -> Array:
        """A seeded sample of [B, H, Sq], with the first and the last."""
        *rows, keys = self.scores
        count = max(_CHECKED_SCORES // max(keys, 1), _FEWEST_CHECKED_QUERIES)
        chosen = np.random.default_rng(self.scores).random(rows) * math.prod(rows) < count
        chosen.flat[[0, -1]] = True
        return chosen
