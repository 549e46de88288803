"""--binary: a function of each pair of elements of two tensors, either of which may broadcast."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

import onedpy as od
from onedpy.cli.bench import grammar
from onedpy.cli.bench.fill import Filler
from onedpy.cli.bench.flags import IN_PLACE, Flag
from onedpy.cli.bench.grammar import Dims, LeftOut
from onedpy.cli.bench.problem import Problem
from onedpy.cli.bench.tensor import Tensor, with_rank
from onedpy.cli.reference.functions import BINARY, COMPARISONS, binary
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline

# The thirds use every bit of a mantissa, so that sums and products must be rounded.
_SRC_MAGNITUDES = np.concatenate([np.arange(0, 12, 0.5), np.arange(1, 12, 2) / 3, [50, 100]])
_SRC_1_MAGNITUDES = np.array([1 / 3, 0.5, 1, 2, 3, 5, 7])
# Whichever value src_1 has, a comparison finds some of src below it, at it and above it.
_COMPARED_SRC, _COMPARED_SRC_1 = (-2, 0, 1, 2, 4), (1, 2)


class Binary(Problem):
    name = "binary"
    flags: ClassVar = {
        "sdt": Flag(grammar.one_or_each("SRC0:SRC1", grammar.data_type), "f32:f32"),
        "ddt": Flag(grammar.data_type, "f32"),
        "stag": Flag(grammar.one_or_each("SRC0:SRC1", grammar.tag), "abx:any"),
        "dtag": Flag(grammar.tag, "any"),
        "strides": Flag(grammar.per_tensor(3, grammar.dims)),
        "alg": Flag(grammar.algorithm([*BINARY, "select"]), "ADD"),
        "inplace": IN_PLACE,
    }

    @staticmethod
    def parse_shape(text: str) -> tuple[Dims, ...]:
        return grammar.shapes(text, "two tensors' dims such as 8x7x6:1x7", tensors=(2,))

    def lay_out(self, *shapes: Dims) -> dict[str, Tensor]:
        case = self.case
        if case["alg"] == "select":
            raise LeftOut("--alg=SELECT, which is only a post-op")
        rank = max(map(len, shapes))
        src, src_1 = (with_rank(dims, rank) for dims in shapes)
        dst = tuple(b if a == 1 else a for a, b in zip(src, src_1, strict=True))
        formats, tags = [*case["sdt"], case["ddt"]], [*case["stag"], case["dtag"]]
        rows = zip((src, src_1, dst), formats, tags, case["strides"], strict=True)
        tensors = (Tensor.from_flags(*row) for row in rows)
        return dict(zip(("src", "src_1", "dst"), tensors, strict=True))

    def describe(
        self, engine: od.Engine, descs: Mapping[str, od.MemoryDesc], attr: od.Attr
    ) -> od.PrimitiveDesc:
        src, src_1, dst = descs["src"], descs["src_1"], descs["dst"]
        return od.binary_pd(engine, src, src_1, dst, attr, alg=self.case["alg"])

    def fill(self, filler: Filler) -> None:
        if self.case["alg"] in COMPARISONS:
            filler.draw("src", _COMPARED_SRC)
            filler.draw("src_1", _COMPARED_SRC_1)
        else:
            filler.draw_nearest("src", [*_SRC_MAGNITUDES, *-_SRC_MAGNITUDES])
            filler.draw_nearest("src_1", [*_SRC_1_MAGNITUDES, *-_SRC_1_MAGNITUDES], with_zero=False)

    def reference(self, pipeline: Pipeline) -> Interval:
        x, y = pipeline.dequantized("src"), pipeline.dequantized("src_1")
        return binary(pipeline.tolerance, x, self.case["alg"], y)
