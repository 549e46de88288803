"""Resampling: an image at another size."""

from __future__ import annotations

from collections.abc import Iterator

from onedpy.errors import InvalidArgument
from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.primitives.attr import Attr
from onedpy.primitives.checks import one_of
from onedpy.primitives.geometry import MAX_EXTENT, spatial_rank
from onedpy.primitives.operation import Argument, Descs, Dims, Operation, Role
from onedpy.primitives.taps import Linear, Nearest
from onedpy.primitives.windows import Resampling
from onedpy.runtime.engine import Engine

ALGORITHMS = {"nearest": Nearest(), "linear": Linear()}


class ResamplingOperation(Operation):
    name = "resampling"
    has_images = True
    table = (Argument("src"), Argument("dst", Role.OUTPUT, layout_like="src"))
    options: str

    def check(self, dims: Dims) -> None:
        src, dst = dims["src"], dims["dst"]
        spatial_rank(len(src))
        if len(src) != len(dst) or src[:2] != dst[:2]:
            raise InvalidArgument(
                f"src {src} and dst {dst} must have one rank, one batch and the same channels"
            )
        if any(extent > MAX_EXTENT for extent in (*src[2:], *dst[2:])):
            raise InvalidArgument(f"src {src} and dst {dst}: a spatial dim is at most {MAX_EXTENT}")
        if 0 in src[2:] and 0 not in dst:
            raise InvalidArgument(f"src {src} has no pixels to make dst {dst} from")

    def tied_dims(self) -> Iterator[list[tuple[str, int]]]:
        for d, tie in enumerate(super().tied_dims()):
            yield from [tie] if d < 2 else ([each] for each in tie)

    def lower(self, descs: Descs) -> Resampling:
        spatial = (ALGORITHMS[self.options],) * spatial_rank(descs["src"].rank)
        return Resampling(
            **self.src_to_dst(descs),
            taps=(None, None, *spatial),
            batch_invariant=self.attr.batch_invariant,
        )


def resampling_pd(
    engine: Engine,
    src_md: MemoryDesc,
    dst_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    alg: str = "nearest",
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe dst = post_ops(src, resized to dst's spatial dims).

    Along a dim of I pixels in src and O in dst, output o lies at x = (o + 0.5) × I / O − 0.5.

    Args:
        engine: The engine to run on.
        src_md: "src", [N, C, *spatial], with 1 to 3 spatial dims. "any" gives channels last.
        dst_md: "dst", [N, C, *spatial], of any size.
        attr: Scales and zero points of "src" and "dst", and post-ops.
        alg: nearest rounds x, with halves going up, as PyTorch's "nearest-exact" does. linear
            blends the pixels on either side of x along each dim, as PyTorch does without
            `align_corners` or antialiasing.
        impl: Try only the implementations whose name contains this text.

    Raises:
        InvalidArgument: `alg` is unknown, or the dims or attributes do not fit together.
        Unimplemented: No implementation that `impl` allows takes the problem.

    >>> import numpy as np, onedpy as od
    >>> engine, x, y = od.Engine("cpu"), np.float32([[[0, 4]]]), np.empty((1, 1, 4), "f4")
    >>> descs = od.MemoryDesc(x.shape, "f32"), od.MemoryDesc(y.shape, "f32")
    >>> double = od.resampling_pd(engine, *descs, alg="linear").create()
    >>> double.execute(od.Stream(engine), {"src": x, "dst": y})
    >>> y.tolist()
    [[[0.0, 1.0, 3.0, 4.0]]]
    """
    operation = ResamplingOperation(attr, one_of("alg", alg, ALGORITHMS), src=src_md, dst=dst_md)
    return describe(engine, operation, impl)
