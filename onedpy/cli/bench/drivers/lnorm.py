"""--lnorm: layer norm or RMS norm along the last axis."""

from collections.abc import Mapping
from typing import ClassVar

import onedpy as od
from onedpy.cli.bench import grammar
from onedpy.cli.bench.flags import DIRECTION, IN_PLACE, Flag
from onedpy.cli.bench.grammar import Dims
from onedpy.cli.bench.norms import EPS, LETTERS, Norm
from onedpy.cli.bench.tensor import Tensor
from onedpy.cli.reference import rows
from onedpy.cli.reference.formats import F32
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline


class LayerNorm(Norm):
    name = "lnorm"
    flags: ClassVar = {
        "dir": DIRECTION,
        "dt": Flag(grammar.one_or_each("SRC:DST", grammar.data_type), "f32"),
        "tag": Flag(grammar.one_or_each("SRC:DST", grammar.tag), "abx:any"),
        "stat_tag": Flag(grammar.tag, "any"),
        "ss_dt": Flag(grammar.data_type, "f32"),
        "flags": Flag(grammar.letters(LETTERS | {"M": "RMS"})),
        "inplace": IN_PLACE,
    }
    scales_result = True

    @staticmethod
    def parse_shape(text: str) -> tuple[Dims, ...]:
        return grammar.shapes(text, "dims such as 8x128x768", least_rank=2)

    def lay_out(self, *shapes: Dims) -> dict[str, Tensor]:
        case, (dims,) = self.case, shapes
        main = zip(("src", "dst"), case["dt"], case["tag"], strict=True)
        tensors = {name: Tensor(dims, format_, tag) for name, format_, tag in main}
        stats = Tensor(dims[:-1], F32, case["stat_tag"].replace("undef", "any"))
        tensors |= self.flagged(Tensor(dims[-1:], case["ss_dt"]), stats)
        self.is_rms = "M" in case["flags"]
        if self.is_rms:
            tensors.pop("mean", None)
        return tensors

    def describe(
        self, engine: od.Engine, descs: Mapping[str, od.MemoryDesc], attr: od.Attr
    ) -> od.PrimitiveDesc:
        main, stats = (descs["src"], descs["dst"]), descs.get("variance")
        return od.layer_norm_pd(
            engine, *main, attr, eps=EPS, rms=self.is_rms, stats_md=stats, **self.options(descs)
        )

    def reference(self, pipeline: Pipeline) -> Interval:
        return rows.layer_norm(pipeline, EPS, rms=self.is_rms)
