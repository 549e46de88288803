"""--prelu: a leaky ReLU whose slopes are a tensor."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import onedpy as od
from onedpy.cli.bench import grammar
from onedpy.cli.bench.fill import OPERANDS, QUARTERS, Filler
from onedpy.cli.bench.flags import DIRECTION, Flag
from onedpy.cli.bench.grammar import Dims
from onedpy.cli.bench.problem import Problem
from onedpy.cli.bench.tensor import Tensor, with_rank
from onedpy.cli.reference.functions import leaky_relu
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline


class PRelu(Problem):
    name = "prelu"
    flags: ClassVar = {
        "dir": DIRECTION,
        "sdt": Flag(grammar.one_or_each("SRC:WEI", grammar.data_type), "f32"),
        "stag": Flag(grammar.one_or_each("SRC:WEI", grammar.tag), "abx:any"),
    }

    @staticmethod
    def parse_shape(text: str) -> tuple[Dims, ...]:
        return grammar.shapes(text, "the dims of src and weights, such as 8x7x6:1x7", tensors=(2,))

    def lay_out(self, *shapes: Dims) -> dict[str, Tensor]:
        case, (dims, slopes) = self.case, shapes
        src = Tensor(dims, case["sdt"][0], case["stag"][0])
        weights = Tensor(with_rank(slopes, len(dims)), case["sdt"][1], case["stag"][1])
        return {"src": src, "weights": weights, "dst": replace(src, tag="any")}

    def describe(
        self, engine: od.Engine, descs: Mapping[str, od.MemoryDesc], attr: od.Attr
    ) -> od.PrimitiveDesc:
        return od.prelu_pd(engine, descs["src"], descs["weights"], descs["dst"], attr)

    def fill(self, filler: Filler) -> None:
        filler.draw("src", QUARTERS)
        filler.draw("weights", OPERANDS)

    def reference(self, pipeline: Pipeline) -> Interval:
        x, slopes = pipeline.dequantized("src"), pipeline.dequantized("weights")
        low, high = (leaky_relu(pipeline.tolerance, x, end) for end in (slopes.low, slopes.high))
        return low.hull(high)
