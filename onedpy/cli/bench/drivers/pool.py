"""--pool: the largest or the mean of each window."""

from collections.abc import Mapping
from typing import ClassVar

import onedpy as od
from onedpy.cli.bench import descriptor, grammar
from onedpy.cli.bench.descriptor import WINDOW, Descriptor, window_options
from onedpy.cli.bench.fill import QUARTERS, Filler
from onedpy.cli.bench.flags import BATCH, DIRECTION, Flag
from onedpy.cli.bench.grammar import Skip
from onedpy.cli.bench.problem import Problem
from onedpy.cli.bench.tensor import Tensor
from onedpy.cli.reference import windows
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline

_SHORT_NAMES = {"avg_p": "avg_include_padding", "avg_np": "avg_exclude_padding"}


class Pooling(Problem):
    name = "pool"
    flags: ClassVar = {
        "dir": DIRECTION,
        "dt": Flag(grammar.one_or_each("SRC:DST", grammar.data_type), "f32"),
        "tag": Flag(grammar.tag, "abx"),
        "alg": Flag(grammar.algorithm(["max", *_SHORT_NAMES, *_SHORT_NAMES.values()]), "max"),
        "mb": BATCH,
    }

    @staticmethod
    def parse_shape(text: str) -> tuple[Descriptor]:
        return descriptor.parse(text, "mb2ic16ih32oh16kh3sh2", spatial=WINDOW)

    def lay_out(self, *shapes: Descriptor) -> dict[str, Tensor]:
        case, (given,) = self.case, shapes
        self.axes, self.alg = given.axes(), _SHORT_NAMES.get(case["alg"], case["alg"])
        if self.alg == "avg_exclude_padding" and any(a.has_empty_places for a in self.axes):
            raise Skip("invalid case: avg_np of a window that is wholly in the padding")
        src = given.dims("i", case["mb"])
        dst = *src[:2], *(axis.places for axis in self.axes)
        return {
            "src": Tensor(src, case["dt"][0], case["tag"]),
            "dst": Tensor(dst, case["dt"][1], "any"),
        }

    def describe(
        self, engine: od.Engine, descs: Mapping[str, od.MemoryDesc], attr: od.Attr
    ) -> od.PrimitiveDesc:
        src, dst, kernel = descs["src"], descs["dst"], [axis.taps for axis in self.axes]
        options = window_options(self.axes)
        return od.pooling_pd(engine, src, dst, attr, alg=self.alg, kernel=kernel, **options)

    def fill(self, filler: Filler) -> None:
        filler.draw("src", QUARTERS)

    def reference(self, pipeline: Pipeline) -> Interval:
        return windows.pooling(pipeline, self.axes, self.alg)
