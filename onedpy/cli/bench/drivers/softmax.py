"""--softmax: softmax or log-softmax along one axis."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

import onedpy as od
from onedpy.cli.bench import grammar
from onedpy.cli.bench.fill import Filler
from onedpy.cli.bench.flags import BATCH, DIRECTION, IN_PLACE, Flag
from onedpy.cli.bench.grammar import Dims, Skip
from onedpy.cli.bench.problem import Problem
from onedpy.cli.bench.tensor import Tensor
from onedpy.cli.reference import rows
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline

# exp overflows f32 here unless a row's largest is subtracted first.
_LOGITS = np.arange(96, 102, 0.25)


class Softmax(Problem):
    name = "softmax"
    flags: ClassVar = {
        "dir": DIRECTION,
        "sdt": Flag(grammar.data_type, "f32"),
        "ddt": Flag(grammar.data_type, "f32"),
        "stag": Flag(grammar.tag, "abx"),
        "dtag": Flag(grammar.tag, "any"),
        "alg": Flag(grammar.algorithm(("softmax", "logsoftmax")), "SOFTMAX"),
        "axis": Flag(grammar.count, "1"),
        "mb": BATCH,
        "inplace": IN_PLACE,
    }
    scales_result = True

    @staticmethod
    def parse_shape(text: str) -> tuple[Dims, ...]:
        return grammar.shapes(text, "dims such as 2x16x3x4")

    def lay_out(self, *shapes: Dims) -> dict[str, Tensor]:
        case, ((first, *rest),) = self.case, shapes
        dims = (case["mb"] or first, *rest)
        if case["axis"] >= len(dims):
            raise Skip(f"invalid case: there is no axis {case['axis']}")
        self.is_log = case["alg"] == "logsoftmax"
        return {
            "src": Tensor(dims, case["sdt"], case["stag"]),
            "dst": Tensor(dims, case["ddt"], case["dtag"]),
        }

    def describe(
        self, engine: od.Engine, descs: Mapping[str, od.MemoryDesc], attr: od.Attr
    ) -> od.PrimitiveDesc:
        src, dst = descs["src"], descs["dst"]
        return od.softmax_pd(engine, src, dst, attr, axis=self.case["axis"], log=self.is_log)

    def fill(self, filler: Filler) -> None:
        is_coarse = len(np.unique(self.case["sdt"].convert(_LOGITS))) < np.ptp(_LOGITS)
        filler.draw_nearest("src", _LOGITS - is_coarse * _LOGITS[0])

    def reference(self, pipeline: Pipeline) -> Interval:
        return rows.softmax(pipeline, self.case["axis"], log=self.is_log)
