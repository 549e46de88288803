"""--eltwise: a function of each element."""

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
from onedpy.cli.reference.functions import ELTWISE
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Pipeline, PostOp

_WITH_BETA = ("clip", "clip_v2", "hardsigmoid", "hardswish", "linear", "pow")
_WITH_ALPHA = (*_WITH_BETA, "elu", "relu", "soft_relu", "swish")

# The halves are the ties of `round`. The rest reach from where a careless formula cancels to where
# exp overflows f32.
_MAGNITUDES = np.concatenate([np.arange(0, 10, 0.5), np.geomspace(1e-4, 100, 60)])


class Eltwise(Problem):
    name = "eltwise"
    flags: ClassVar = {
        "dir": DIRECTION,
        "dt": Flag(grammar.data_type, "f32"),
        "tag": Flag(grammar.tag, "abx"),
        "alg": Flag(grammar.algorithm(ELTWISE), "relu"),
        "alpha": Flag(grammar.number, "0"),
        "beta": Flag(grammar.number, "0"),
        "mb": BATCH,
        "inplace": IN_PLACE,
    }

    @staticmethod
    def parse_shape(text: str) -> tuple[Dims, ...]:
        return grammar.shapes(text, "dims such as 2x16x3x4")

    def lay_out(self, *shapes: Dims) -> dict[str, Tensor]:
        case, (dims,) = self.case, shapes
        self.function = PostOp("eltwise", case["alg"], case["alpha"], case["beta"])
        if fault := _fault(self.function):
            raise Skip(f"invalid case: {self.function.alg} {fault}")
        tensor = Tensor((case["mb"] or dims[0], *dims[1:]), case["dt"], case["tag"])
        return {"src": tensor, "dst": tensor}

    def describe(
        self, engine: od.Engine, descs: Mapping[str, od.MemoryDesc], attr: od.Attr
    ) -> od.PrimitiveDesc:
        src, dst, f = descs["src"], descs["dst"], self.function
        return od.eltwise_pd(engine, src, dst, attr, alg=f.alg, alpha=f.alpha, beta=f.beta)

    def fill(self, filler: Filler) -> None:
        """An integer src also holds the ends of its range, from which results saturate."""
        format_ = self.tensors["src"].format
        ends = [format_.lowest, format_.largest] if format_.is_integer else []
        filler.draw_nearest("src", [*_MAGNITUDES, *-_MAGNITUDES, *ends])

    def reference(self, pipeline: Pipeline) -> Interval:
        return pipeline.apply(self.function, pipeline.dequantized("src"))


def _fault(function: PostOp) -> str:
    """Why alpha and beta do not suit the algorithm. Lists rely on such cases being skipped."""
    if function.alpha and function.alg not in _WITH_ALPHA:
        return "takes no alpha"
    if function.beta and function.alg not in _WITH_BETA:
        return "takes no beta"
    if function.alg.startswith("clip") and function.alpha > function.beta:
        return "needs alpha <= beta"
    if function.alg == "soft_relu" and not function.alpha:
        return "needs an alpha that is not 0"
    return ""
