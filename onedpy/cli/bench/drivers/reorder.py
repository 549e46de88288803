"""--reorder: the same dims in another layout, type or quantisation."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

import onedpy as od
from onedpy.cli.bench import grammar
from onedpy.cli.bench.fill import Filler
from onedpy.cli.bench.flags import Flag
from onedpy.cli.bench.grammar import Dims
from onedpy.cli.bench.problem import Problem
from onedpy.cli.bench.tensor import Tensor
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline

# The halves are ties when they are rounded to an integer, and 2.5, 5 and 7 are ties in f4 or f8.
_MAGNITUDES = (0, 0.25, 0.5, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 16, 64, 100)


class Reorder(Problem):
    name = "reorder"
    flags: ClassVar = {
        "sdt": Flag(grammar.data_type, "f32"),
        "ddt": Flag(grammar.data_type, "f32"),
        "stag": Flag(grammar.tag, "abx"),
        "dtag": Flag(grammar.tag, "abx"),
        "strides": Flag(grammar.per_tensor(2, grammar.dims)),
        "runtime-dim-mask": Flag(grammar.count, "0"),
    }
    trusted_share = 0.2

    @staticmethod
    def parse_shape(text: str) -> tuple[Dims, ...]:
        return grammar.shapes(text, "dims such as 2x16x3x4")

    def lay_out(self, *shapes: Dims) -> dict[str, Tensor]:
        case, (dims,) = self.case, shapes
        strides, runtime = case["strides"], case["runtime-dim-mask"]
        return {
            "src": Tensor.from_flags(dims, case["sdt"], case["stag"], strides[0], runtime),
            "dst": Tensor.from_flags(dims, case["ddt"], case["dtag"], strides[1], runtime),
        }

    def describe(
        self, engine: od.Engine, descs: Mapping[str, od.MemoryDesc], attr: od.Attr
    ) -> od.PrimitiveDesc:
        return od.reorder_pd(engine, descs["src"], descs["dst"], attr)

    def fill(self, filler: Filler) -> None:
        """src holds ties, and the ends of both types' ranges."""
        src_end, dst_end = (min(self.case[flag].largest, 2.0**31) for flag in ("sdt", "ddt"))
        positive = np.array([*_MAGNITUDES, src_end, dst_end, dst_end + 1])
        filler.draw_nearest("src", np.concatenate([positive, -positive[::2], -positive[-3:]]))

    def reference(self, pipeline: Pipeline) -> Interval:
        return pipeline.dequantized("src", via_f32=not self.only_copies)
