"""--lrn: local response norm, across the channels or within each."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import onedpy as od
from onedpy.cli.bench import descriptor, grammar
from onedpy.cli.bench.descriptor import Descriptor
from onedpy.cli.bench.fill import QUARTERS, Filler
from onedpy.cli.bench.flags import BATCH, DIRECTION, Flag
from onedpy.cli.bench.problem import Problem
from onedpy.cli.bench.tensor import Tensor
from onedpy.cli.reference import windows
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline

_DEFAULTS = {"ls": 5, "alpha": 1 / 8192, "beta": 0.75, "k": 1.0}
_ALGORITHMS = {"across": "across_channels", "within": "within_channel"}


class LocalResponseNorm(Problem):
    name = "lrn"
    flags: ClassVar = {
        "dir": DIRECTION,
        "dt": Flag(grammar.data_type, "f32"),
        "tag": Flag(grammar.tag, "abx"),
        "alg": Flag(grammar.algorithm(_ALGORITHMS), "ACROSS"),
        "mb": BATCH,
    }

    @staticmethod
    def parse_shape(text: str) -> tuple[Descriptor]:
        return descriptor.parse(text, "mb2ic32ih8ls5", optional=_DEFAULTS)

    def lay_out(self, *shapes: Descriptor) -> dict[str, Tensor]:
        case, (given,) = self.case, shapes
        self.numbers = {"size" if key == "ls" else key: given.values[key] for key in _DEFAULTS}
        src = Tensor(given.dims("i", case["mb"]), case["dt"], case["tag"])
        return {"src": src, "dst": replace(src, tag="any")}

    def describe(
        self, engine: od.Engine, descs: Mapping[str, od.MemoryDesc], attr: od.Attr
    ) -> od.PrimitiveDesc:
        alg = _ALGORITHMS[self.case["alg"]]
        return od.lrn_pd(engine, descs["src"], descs["dst"], attr, alg=alg, **self.numbers)

    def fill(self, filler: Filler) -> None:
        """The values are large, since alpha is small, and the neighbours must still count."""
        filler.draw("src", 8 * QUARTERS)

    def reference(self, pipeline: Pipeline) -> Interval:
        return windows.lrn(pipeline, **self.numbers, across=self.case["alg"] == "across")
