"""Layer norm and RMS norm along the last axis, with the residual's addition before them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from onedpy.errors import InvalidArgument
from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.primitives.attr import Attr
from onedpy.primitives.checks import checked_desc, equal_dims, flag, real
from onedpy.primitives.epilogue import NormalizeStage, affine
from onedpy.primitives.formulas import Scalar
from onedpy.primitives.operand import Operand
from onedpy.primitives.operation import Argument, Descs, Dims, Operation, Role, floats
from onedpy.primitives.problem import Elementwise, Problem
from onedpy.primitives.rows import Norm
from onedpy.runtime.engine import Engine

STATISTICS = ("mean", "variance")


class NormOptions(NamedTuple):
    eps: float
    rms: bool


class LayerNormOperation(Operation):
    name = "layer_norm"
    table = (
        Argument("src", layout_like="dst"),
        floats("residual", is_optional=True, layout_like="src"),
        Argument("dst", Role.OUTPUT, may_alias=("src", "residual"), layout_like="src"),
        floats(
            "residual_dst",
            Role.OUTPUT,
            is_optional=True,
            may_alias=("residual", "src"),
            layout_like="residual",
            parameter="residual_md",
        ),
        *(floats(name, is_optional=True) for name in ("gamma", "beta")),
        *(floats(name, is_optional=True, parameter="stats_md") for name in STATISTICS),
    )
    options: NormOptions

    def check(self, dims: Dims) -> None:
        equal_dims(dims, "src", "dst", "residual", "residual_dst")
        *rows, channels = src = dims["src"]
        expected = {"gamma": [channels], "beta": [channels], **dict.fromkeys(STATISTICS, rows)}
        for name, extents in expected.items():
            if name in dims and dims[name] != tuple(extents or [1]):
                raise InvalidArgument(
                    f"{name} has dims {dims[name]}, and src {src} needs {tuple(extents or [1])}"
                )

    def tied_dims(self) -> Iterator[list[tuple[str, int]]]:
        for d in range(self.tensors["src"].rank - 1):
            yield [(name, d) for name in self.tensors if name not in ("gamma", "beta")]
        yield [(name, -1) for name in self.tensors if name not in STATISTICS]

    def operand(self, name: str, descs: Descs) -> Operand | None:
        found, rank = super().operand(name, descs), descs["src"].rank
        if found and name in STATISTICS and rank > 1:
            return Operand(name, found.desc.take([*range(rank - 1), None]))
        return found and Operand(name, found.desc.with_rank(rank), found.groups)

    def user_desc(self, name: str, desc: MemoryDesc) -> MemoryDesc:
        declared = self.arguments[name]
        return desc if desc.rank == declared.rank else MemoryDesc(declared.dims, declared.dtype)

    def lower(self, descs: Descs) -> Problem:
        names = "gamma", "beta", *STATISTICS
        gamma, beta, mean, variance = (self.operand(name, descs) for name in names)
        eps, stages = Scalar(self.options.eps), affine(gamma, beta)
        if variance:
            stage = NormalizeStage(mean, variance, eps)
            return Elementwise(**self.src_to_dst(descs, stage, *stages))
        return Norm(
            **self.src_to_dst(descs, *stages),
            axes=(descs["src"].rank - 1,),
            batch_invariant=self.attr.batch_invariant,
            eps=eps,
            rms=self.options.rms,
            residual=self.operand("residual", descs),
            residual_dst=self.operand("residual_dst", descs),
        )


def layer_norm_pd(
    engine: Engine,
    src_md: MemoryDesc,
    dst_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    eps: float = 1e-5,
    rms: bool = False,
    gamma_md: MemoryDesc | None = None,
    beta_md: MemoryDesc | None = None,
    residual_md: MemoryDesc | None = None,
    global_stats: bool = False,
    stats_md: MemoryDesc | None = None,
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe dst = post_ops(γ (x − mean) / √(variance + eps) + β), for each row x of src.

    Args:
        engine: The engine to run on.
        src_md: "src", [..., C]. A layout of "any", here or in dst, follows the other tensor's.
        dst_md: "dst", with src's dims. It may be src itself, in the same layout and type.
        attr: Scales and zero points of "src" and "dst", post-ops, and modes. With dynamic scales
            along the rows, the norm also quantises the next matmul's input.
        eps: What is added to the variance, which divides by C.
        rms: Take the mean to be 0, which gives RMS norm.
        gamma_md, beta_md: "gamma" and "beta", [C] of any float type. Without them γ = 1 and β = 0.
        residual_md: "residual", with src's dims. Then x = src + residual, and "residual_dst", which
            has this descriptor too and may be "residual" itself, gets that sum.
        global_stats: Take "variance" and, unless `rms` is set, "mean" as inputs.
        stats_md: Their descriptor, with src's dims less the last. By default it is row-major f32.
        impl: Try only the implementations whose name contains this text.

    Raises:
        InvalidArgument: The dims, types or attributes do not fit together.
        Unimplemented: No implementation that `impl` allows takes the problem.

    >>> import numpy as np, onedpy as od
    >>> engine, desc = od.Engine("cpu"), od.MemoryDesc((4,), "f32")
    >>> norm = od.layer_norm_pd(engine, desc, desc, eps=0, rms=True, residual_md=desc).create()
    >>> x, sums = np.float32([1, 0, 0, 0]), np.float32([3, 0, 0, 0])
    >>> args = {"src": x, "dst": x, "residual": sums, "residual_dst": sums}
    >>> norm.execute(od.Stream(engine), args)
    >>> x.tolist(), sums.tolist()
    ([2.0, 0.0, 0.0, 0.0], [4.0, 0.0, 0.0, 0.0])
    """
    options = NormOptions(real("eps", eps, least=0), flag("rms", rms))
    if flag("global_stats", global_stats):
        if residual_md is not None:
            raise InvalidArgument("global_stats takes no residual_md: add it with binary_pd first")
        stats_md = stats_md or MemoryDesc(checked_desc("src_md", src_md).dims[:-1] or [1], "f32")
    elif stats_md is not None:
        raise InvalidArgument("stats_md describes the inputs of global_stats=True")
    descs = {"src": src_md, "dst": dst_md, "gamma": gamma_md, "beta": beta_md}
    descs |= {"residual": residual_md, "residual_dst": residual_md}
    descs |= {"mean": None if rms else stats_md, "variance": stats_md}
    return describe(engine, LayerNormOperation(attr, options, **descs), impl)
