"""--shuffle: the channels of each group, dealt out among the groups."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import numpy as np

import onedpy as od
from onedpy.cli.bench import grammar
from onedpy.cli.bench.fill import Filler
from onedpy.cli.bench.flags import DIRECTION, Flag
from onedpy.cli.bench.grammar import Dims
from onedpy.cli.bench.problem import Problem
from onedpy.cli.bench.tensor import Tensor
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline


class Shuffle(Problem):
    name = "shuffle"
    flags: ClassVar = {
        "dir": DIRECTION,
        "dt": Flag(grammar.data_type, "f32"),
        "tag": Flag(grammar.tag, "abx"),
        "axis": Flag(grammar.count, "1"),
        "group": Flag(grammar.count, "1"),
    }

    @staticmethod
    def parse_shape(text: str) -> tuple[Dims, ...]:
        return grammar.shapes(text, "dims such as 2x16x3x4")

    def lay_out(self, *shapes: Dims) -> dict[str, Tensor]:
        """--group is the size of a group, and onedpy takes their number."""
        case, (dims,) = self.case, shapes
        axis, size = case["axis"], case["group"]
        if axis >= len(dims) or not size or dims[axis] % size:
            raise od.InvalidArgument(f"{dims} has no axis {axis} that groups of {size} divide")
        self.groups = max(dims[axis] // size, 1)
        src = Tensor(dims, case["dt"], case["tag"])
        return {"src": src, "dst": replace(src, tag="any")}

    def describe(
        self, engine: od.Engine, descs: Mapping[str, od.MemoryDesc], attr: od.Attr
    ) -> od.PrimitiveDesc:
        src, dst = descs["src"], descs["dst"]
        return od.shuffle_pd(engine, src, dst, attr, groups=self.groups, axis=self.case["axis"])

    def fill(self, filler: Filler) -> None:
        filler.draw_any("src")

    def reference(self, pipeline: Pipeline) -> Interval:
        x = pipeline.dequantized("src", via_f32=not self.only_copies)
        member, group = np.divmod(np.arange(x.low.shape[self.case["axis"]]), self.groups)
        origins = group * self.case["group"] + member
        return x.map_ends(lambda end: end.take(origins, self.case["axis"]))
