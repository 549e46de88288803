"""Group norm: each sample's groups of neighbouring channels, normalised over all their pixels."""

from __future__ import annotations

from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.primitives.attr import Attr
from onedpy.primitives.channels import ChannelNormOperation, ChannelNormOptions, statistics_descs
from onedpy.primitives.checks import MAX_DIM, integer, real
from onedpy.runtime.engine import Engine


class GroupNormOperation(ChannelNormOperation):
    name = "group_norm"


def group_norm_pd(
    engine: Engine,
    src_md: MemoryDesc,
    dst_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    groups: int,
    eps: float = 1e-5,
    gamma_md: MemoryDesc | None = None,
    beta_md: MemoryDesc | None = None,
    global_stats: bool = False,
    stats_md: MemoryDesc | None = None,
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe dst = post_ops(γ (x − mean) / √(variance + eps) + β), for each group x of a sample.

    Args:
        engine: The engine to run on.
        src_md, dst_md, attr: As for `batch_norm_pd`. src is [N, C, *spatial].
        groups: The number of groups, each of C / groups neighbouring channels and all their pixels.
            C, which is not RUNTIME, gives instance norm.
        eps: What is added to the variance, which divides by the number of a group's elements.
        gamma_md, beta_md: "gamma" and "beta", [C] of any float type. Without them γ = 1 and β = 0.
        global_stats: Take "mean" and "variance" as inputs.
        stats_md: Their descriptor, [N, groups] of any float type. By default it is row-major f32.
        impl: Try only the implementations whose name contains this text.

    Raises:
        InvalidArgument: The dims, `groups`, the types or the attributes do not fit together.
        Unimplemented: No implementation that `impl` allows takes the problem.

    >>> import numpy as np, onedpy as od
    >>> engine, x = od.Engine("cpu"), np.float32([[[1], [3], [40], [20]]])
    >>> desc = od.MemoryDesc(x.shape, "f32")
    >>> norm = od.group_norm_pd(engine, desc, desc, groups=2, eps=0).create()
    >>> norm.execute(od.Stream(engine), {"src": x, "dst": x})
    >>> x.ravel().tolist()
    [-1.0, 1.0, 1.0, -1.0]
    """
    options = ChannelNormOptions(real("eps", eps, least=0), integer("groups", groups, 1, MAX_DIM))
    descs = {"src": src_md, "dst": dst_md, "gamma": gamma_md, "beta": beta_md}
    descs |= statistics_descs(src_md, options.groups, global_stats, stats_md)
    return describe(engine, GroupNormOperation(attr, options, **descs), impl)
