"""--sum: a weighted sum of tensors, each of its own type and layout."""

from collections.abc import Mapping
from typing import ClassVar

import onedpy as od
from onedpy.cli.bench import grammar
from onedpy.cli.bench.fill import Filler
from onedpy.cli.bench.flags import IN_PLACE, Flag
from onedpy.cli.bench.grammar import Dims
from onedpy.cli.bench.sources import SOURCE_FLAGS, Sources
from onedpy.cli.bench.tensor import Tensor
from onedpy.cli.reference import rows
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline

_SRC = range(-48, 49)  # With the usual scales, sums are exact, and some are ties or saturate.


class Sum(Sources):
    name = "sum"
    flags: ClassVar = {
        **SOURCE_FLAGS,
        "sdt": Flag(grammar.several(grammar.data_type), "f32:f32"),
        "scales": Flag(grammar.several(grammar.number), "1"),
        "inplace": IN_PLACE,
    }

    @staticmethod
    def parse_shape(text: str) -> tuple[Dims, ...]:
        return grammar.shapes(text, "dims such as 2x16x3x4")

    def lay_out(self, *shapes: Dims) -> dict[str, Tensor]:
        """There is a source for each type in --sdt."""
        tensors = self.sources_and_dst(shapes * len(self.case["sdt"]), shapes[0])
        self.factors = self.for_each_source("scales")
        return tensors

    def describe(
        self, engine: od.Engine, descs: Mapping[str, od.MemoryDesc], attr: od.Attr
    ) -> od.PrimitiveDesc:
        sources = [descs[name] for name in self.sources]
        return od.sum_pd(engine, sources, descs["dst"], attr, scales=self.factors)

    def fill(self, filler: Filler) -> None:
        for name in self.sources:
            filler.draw(name, _SRC)

    def reference(self, pipeline: Pipeline) -> Interval:
        return rows.weighted_sum(pipeline, dict(zip(self.sources, self.factors, strict=True)))
