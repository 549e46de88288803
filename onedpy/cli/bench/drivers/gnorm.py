"""--gnorm: group norm, over each image's groups of channels."""

from collections.abc import Mapping
from typing import ClassVar

import onedpy as od
from onedpy.cli.bench import descriptor, grammar
from onedpy.cli.bench.descriptor import Descriptor
from onedpy.cli.bench.flags import BATCH, DIRECTION, IN_PLACE, Flag
from onedpy.cli.bench.norms import EPS, LETTERS, Norm
from onedpy.cli.bench.tensor import Tensor
from onedpy.cli.reference import rows
from onedpy.cli.reference.formats import F32
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline


class GroupNorm(Norm):
    name = "gnorm"
    flags: ClassVar = {
        "dir": DIRECTION,
        "dt": Flag(grammar.one_or_each("SRC:DST", grammar.data_type), "f32"),
        "tag": Flag(grammar.one_or_each("SRC:DST", grammar.tag), "abx:any"),
        "flags": Flag(grammar.letters(LETTERS)),
        "mb": BATCH,
        "inplace": IN_PLACE,
    }
    scales_result = True

    @staticmethod
    def parse_shape(text: str) -> tuple[Descriptor]:
        return descriptor.parse(text, "g4mb2ic16ih8", optional={"g": 1, "eps": EPS})

    def lay_out(self, *shapes: Descriptor) -> dict[str, Tensor]:
        case, (given,) = self.case, shapes
        self.groups, self.eps = given.values["g"], given.values["eps"]
        dims = given.dims("i", case["mb"])
        main = zip(("src", "dst"), case["dt"], case["tag"], strict=True)
        tensors = {name: Tensor(dims, format_, tag) for name, format_, tag in main}
        return tensors | self.flagged(Tensor(dims[1:2], F32), Tensor((dims[0], self.groups), F32))

    def describe(
        self, engine: od.Engine, descs: Mapping[str, od.MemoryDesc], attr: od.Attr
    ) -> od.PrimitiveDesc:
        options = self.options(descs) | {"groups": self.groups, "eps": self.eps}
        return od.group_norm_pd(engine, descs["src"], descs["dst"], attr, **options)

    def reference(self, pipeline: Pipeline) -> Interval:
        return rows.group_norm(pipeline, self.groups, self.eps)
