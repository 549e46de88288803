"""--concat: tensors joined along an axis."""

import sys
from collections.abc import Mapping
from typing import ClassVar

import onedpy as od
from onedpy.cli.bench import grammar
from onedpy.cli.bench.fill import QUARTERS, Filler
from onedpy.cli.bench.flags import Flag
from onedpy.cli.bench.grammar import Dims
from onedpy.cli.bench.sources import SOURCE_FLAGS, Sources
from onedpy.cli.bench.tensor import Tensor
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline


class Concat(Sources):
    name = "concat"
    flags: ClassVar = {**SOURCE_FLAGS, "axis": Flag(grammar.count, "1")}

    @staticmethod
    def parse_shape(text: str) -> tuple[Dims, ...]:
        expected = "each source's dims, such as 2x16x3:2x8x3"
        return grammar.shapes(text, expected, tensors=range(1, sys.maxsize))

    def lay_out(self, *shapes: Dims) -> dict[str, Tensor]:
        axis, first = self.case["axis"], shapes[0]
        if any(axis >= len(dims) for dims in shapes):
            raise od.InvalidArgument(f"a source has no axis {axis}")
        dst = *first[:axis], sum(dims[axis] for dims in shapes), *first[axis + 1 :]
        return self.sources_and_dst(shapes, dst)

    def describe(
        self, engine: od.Engine, descs: Mapping[str, od.MemoryDesc], attr: od.Attr
    ) -> od.PrimitiveDesc:
        sources = [descs[name] for name in self.sources]
        return od.concat_pd(engine, sources, descs["dst"], attr, axis=self.case["axis"])

    def fill(self, filler: Filler) -> None:
        """A copy must keep every bit. A conversion gets values that seldom saturate."""
        for name in self.sources:
            if self.only_copies:
                filler.draw_any(name)
            else:
                filler.draw(name, QUARTERS)

    def reference(self, pipeline: Pipeline) -> Interval:
        parts = [pipeline.dequantized(name, via_f32=not self.only_copies) for name in self.sources]
        return Interval.concatenate(parts, self.case["axis"])
