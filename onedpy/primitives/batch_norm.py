"""Batch norm: each channel normalised by statistics that all the samples share."""

from __future__ import annotations

from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.primitives.attr import Attr
from onedpy.primitives.channels import ChannelNormOperation, ChannelNormOptions, statistics_descs
from onedpy.primitives.checks import real
from onedpy.runtime.engine import Engine


class BatchNormOperation(ChannelNormOperation):
    name = "batch_norm"


def batch_norm_pd(
    engine: Engine,
    src_md: MemoryDesc,
    dst_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    eps: float = 1e-5,
    gamma_md: MemoryDesc | None = None,
    beta_md: MemoryDesc | None = None,
    global_stats: bool = True,
    stats_md: MemoryDesc | None = None,
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe dst = post_ops(γ (x − mean) / √(variance + eps) + β), for each channel x of src.

    Args:
        engine: The engine to run on.
        src_md: "src", [N, C, *spatial]. A layout of "any", here or in dst, follows the other
            tensor's, or else has the channels last.
        dst_md: "dst", with src's dims. It may be src itself, in the same layout and type.
        attr: Scales and zero points of "src" and "dst", post-ops, and modes. A ReLU, and a
            residual's addition before it, are post-ops.
        eps: What is added to the variance.
        gamma_md, beta_md: "gamma" and "beta", [C] of any float type. Without them γ = 1 and β = 0.
        global_stats: Take "mean" and "variance" as inputs. Otherwise they are the batch's own, and
            the variance divides by the number of a channel's elements.
        stats_md: Their descriptor, [C] of any float type. By default it is f32.
        impl: Try only the implementations whose name contains this text.

    Raises:
        InvalidArgument: The dims, types or attributes do not fit together.
        Unimplemented: No implementation that `impl` allows takes the problem.

    >>> import numpy as np, onedpy as od
    >>> engine, desc, x = od.Engine("cpu"), od.MemoryDesc((1, 2), "f32"), np.float32([[5, 5]])
    >>> norm = od.batch_norm_pd(engine, desc, desc, eps=0).create()
    >>> statistics = {"mean": np.float32([1, 7]), "variance": np.float32([4, 1])}
    >>> norm.execute(od.Stream(engine), {"src": x, "dst": x} | statistics)
    >>> x.tolist()
    [[2.0, -2.0]]
    """
    options = ChannelNormOptions(real("eps", eps, least=0))
    statistics = statistics_descs(src_md, None, global_stats, stats_md)
    operation = BatchNormOperation(
        attr, options, src=src_md, dst=dst_md, gamma=gamma_md, beta=beta_md, **statistics
    )
    return describe(engine, operation, impl)
