"""--reduction: a sum, product, mean, extreme or norm along the dims where dst has 1."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

import onedpy as od
from onedpy.cli.bench import grammar
from onedpy.cli.bench.fill import Filler
from onedpy.cli.bench.flags import Flag
from onedpy.cli.bench.grammar import Dims
from onedpy.cli.bench.problem import Problem
from onedpy.cli.bench.tensor import Tensor, with_rank
from onedpy.cli.reference import rows
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline

_DEVIATION = 4
_FACTORS_ABOVE_ONE = 3  # in a typical product


class Reduction(Problem):
    name = "reduction"
    flags: ClassVar = {
        "sdt": Flag(grammar.data_type, "f32"),
        "ddt": Flag(grammar.data_type, "f32"),
        "stag": Flag(grammar.tag, "abx"),
        "dtag": Flag(grammar.tag, "any"),
        "alg": Flag(grammar.algorithm(rows.REDUCTIONS), "sum"),
        "p": Flag(grammar.number, "1"),
        "eps": Flag(grammar.number, "0"),
    }

    @staticmethod
    def parse_shape(text: str) -> tuple[Dims, ...]:
        return grammar.shapes(text, "the dims of src and dst, such as 8x7x6:8x1x6", tensors=(2,))

    def lay_out(self, *shapes: Dims) -> dict[str, Tensor]:
        case, (src, dst) = self.case, shapes
        return {
            "src": Tensor(src, case["sdt"], case["stag"]),
            "dst": Tensor(with_rank(dst, len(src)), case["ddt"], case["dtag"]),
        }

    def describe(
        self, engine: od.Engine, descs: Mapping[str, od.MemoryDesc], attr: od.Attr
    ) -> od.PrimitiveDesc:
        """As in oneDNN, only the norms look at p and eps."""
        case = self.case
        numbers = {"p": case["p"], "eps": case["eps"]} if case["alg"] in rows.NORMS else {}
        return od.reduction_pd(engine, descs["src"], descs["dst"], attr, alg=case["alg"], **numbers)

    def fill(self, filler: Filler) -> None:
        """Rows have different extremes, and are thinned until sums and products seldom saturate."""
        src, dst, alg = self.tensors["src"], self.tensors["dst"], self.case["alg"]
        length, size = max(src.elements // max(dst.elements, 1), 1), filler.period("src")
        values = np.rint(filler.rng.normal(0, 4 * _DEVIATION, size)) / 4
        values = values if src.format.lowest < 0 else np.abs(values)
        chances = filler.rng.random(size) * length
        if alg == "mul":
            values = np.copysign(np.where(chances < _FACTORS_ABOVE_ONE, 2, 1), values)
        elif alg not in ("max", "min", "mean") and not filler.dense:
            values *= chances < dst.format.largest / (2 * _DEVIATION ** self.case["p"])
        filler.put("src", values)

    def reference(self, pipeline: Pipeline) -> Interval:
        case, dims = self.case, self.tensors["dst"].dims
        axes = tuple(axis for axis, extent in enumerate(dims) if extent == 1)
        return rows.reduction(pipeline, axes, case["alg"], case["p"], case["eps"])
