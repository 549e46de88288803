"""--bnorm: batch norm, with the batch's own statistics or with given ones."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import onedpy as od
from onedpy.cli.bench import descriptor, grammar
from onedpy.cli.bench.descriptor import Descriptor
from onedpy.cli.bench.flags import BATCH, DIRECTION, IN_PLACE, Flag
from onedpy.cli.bench.grammar import Operand, PostOp
from onedpy.cli.bench.norms import EPS, LETTERS, Norm
from onedpy.cli.bench.tensor import Tensor
from onedpy.cli.reference import rows
from onedpy.cli.reference.formats import F32
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline


class BatchNorm(Norm):
    name = "bnorm"
    flags: ClassVar = {
        "dir": DIRECTION,
        "dt": Flag(grammar.data_type, "f32"),
        "tag": Flag(grammar.tag, "abx"),
        "flags": Flag(grammar.letters(LETTERS | {"R": "ReLU", "A": "add and ReLU"})),
        "mb": BATCH,
        "inplace": IN_PLACE,
    }

    @staticmethod
    def parse_shape(text: str) -> tuple[Descriptor]:
        return descriptor.parse(text, "mb2ic16ih8", optional={"eps": EPS})

    def lay_out(self, *shapes: Descriptor) -> dict[str, Tensor]:
        """The flags R and A become the first post-ops."""
        case, (given,) = self.case, shapes
        self.eps: float = given.values["eps"]
        src = Tensor(given.dims("i", case["mb"]), case["dt"], case["tag"])
        if set(case["flags"]) & set("RA"):
            self.post_ops.insert(0, PostOp("eltwise", "relu"))
        if "A" in case["flags"]:
            added = Operand(src.format, "per_tensor", "abx" if src.is_any else src.tag)
            self.post_ops.insert(0, PostOp("binary", "add", operands=(added,)))
        per_channel = Tensor(src.dims[1:2], F32)
        return {
            "src": src,
            "dst": replace(src, tag="any"),
            **self.flagged(per_channel, per_channel),
        }

    def describe(
        self, engine: od.Engine, descs: Mapping[str, od.MemoryDesc], attr: od.Attr
    ) -> od.PrimitiveDesc:
        src, dst = descs["src"], descs["dst"]
        return od.batch_norm_pd(engine, src, dst, attr, eps=self.eps, **self.options(descs))

    def reference(self, pipeline: Pipeline) -> Interval:
        return rows.batch_norm(pipeline, self.eps)
