"""--resampling: an image at another size, from the nearest pixel or a blend of the nearest."""

from collections.abc import Mapping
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


class Resampling(Problem):
    name = "resampling"
    flags: ClassVar = {
        "dir": DIRECTION,
        "sdt": Flag(grammar.data_type, "f32"),
        "ddt": Flag(grammar.data_type, "f32"),
        "tag": Flag(grammar.tag, "abx"),
        "alg": Flag(grammar.algorithm(("nearest", "linear")), "nearest"),
        "mb": BATCH,
    }

    @staticmethod
    def parse_shape(text: str) -> tuple[Descriptor]:
        return descriptor.parse(text, "mb2ic16ih8oh16", spatial="io")

    def lay_out(self, *shapes: Descriptor) -> dict[str, Tensor]:
        case, (given,) = self.case, shapes
        return {
            "src": Tensor(given.dims("i", case["mb"]), case["sdt"], case["tag"]),
            "dst": Tensor(given.dims("o", case["mb"]), case["ddt"], "any"),
        }

    def describe(
        self, engine: od.Engine, descs: Mapping[str, od.MemoryDesc], attr: od.Attr
    ) -> od.PrimitiveDesc:
        return od.resampling_pd(engine, descs["src"], descs["dst"], attr, alg=self.case["alg"])

    def fill(self, filler: Filler) -> None:
        filler.draw("src", QUARTERS)

    def reference(self, pipeline: Pipeline) -> Interval:
        dims = self.tensors["dst"].dims
        return windows.resampling(pipeline, dims, linear=self.case["alg"] == "linear")
