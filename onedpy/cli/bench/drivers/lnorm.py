"""--lnorm: layer norm or RMS norm along the last axis."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

import onedpy as od
from onedpy.cli.bench import grammar
from onedpy.cli.bench.fill import OPERANDS, Filler
from onedpy.cli.bench.flags import DIRECTION, IN_PLACE, Flag
from onedpy.cli.bench.grammar import Dims
from onedpy.cli.bench.problem import Problem
from onedpy.cli.bench.tensor import Tensor
from onedpy.cli.reference import rows
from onedpy.cli.reference.formats import F32
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline

_EPS = 1 / 16  # benchdnn's
_SRC = np.arange(-2, 6.25, 0.25)  # Its mean is not 0, so the two norms differ.
_VARIANCES = (0, 0.25, 1, 3, 10)


def _letters(text: str) -> str:
    if set(text) - set("GCHM"):
        raise ValueError(f"'{text}' is not made of G (global stats), C (γ), H (β) and M (RMS)")
    return text


class LayerNorm(Problem):
    name = "lnorm"
    flags: ClassVar = {
        "dir": DIRECTION,
        "dt": Flag(grammar.one_or_each("SRC:DST", grammar.data_type), "f32"),
        "tag": Flag(grammar.one_or_each("SRC:DST", grammar.tag), "abx:any"),
        "stat_tag": Flag(grammar.tag, "any"),
        "ss_dt": Flag(grammar.data_type, "f32"),
        "flags": Flag(_letters),
        "inplace": IN_PLACE,
    }
    scales_result = True

    @staticmethod
    def parse_shape(text: str) -> tuple[Dims, ...]:
        return grammar.shapes(text, "dims such as 8x128x768", least_rank=2)

    def lay_out(self, *shapes: Dims) -> dict[str, Tensor]:
        case, (dims,), letters = self.case, shapes, self.case["flags"]
        main = zip(("src", "dst"), case["dt"], case["tag"], strict=True)
        tensors = {name: Tensor(dims, format_, tag) for name, format_, tag in main}
        for letter, name in (("C", "gamma"), ("H", "beta")):
            if letter in letters:
                tensors[name] = Tensor(dims[-1:], case["ss_dt"])
        self.is_rms = "M" in letters
        if "G" in letters:
            stats = Tensor(dims[:-1], F32, case["stat_tag"].replace("undef", "any"))
            tensors |= dict.fromkeys(["variance"] if self.is_rms else ["mean", "variance"], stats)
        return tensors

    def describe(
        self, engine: od.Engine, descs: Mapping[str, od.MemoryDesc], attr: od.Attr
    ) -> od.PrimitiveDesc:
        return od.layer_norm_pd(
            engine,
            descs["src"],
            descs["dst"],
            attr,
            eps=_EPS,
            rms=self.is_rms,
            gamma_md=descs.get("gamma"),
            beta_md=descs.get("beta"),
            global_stats="variance" in descs,
            stats_md=descs.get("variance"),
        )

    def fill(self, filler: Filler) -> None:
        filler.draw("src", _SRC)
        for name in ("gamma", "beta", "mean", "variance"):
            if name in self.tensors:
                filler.draw(name, _VARIANCES if name == "variance" else OPERANDS)

    def reference(self, pipeline: Pipeline) -> Interval:
        return rows.layer_norm(pipeline, _EPS, rms=self.is_rms)
