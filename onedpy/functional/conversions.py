"""`reorder`, `quantize` and `dequantize` in one call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import NoneType
from typing import Any, NamedTuple

from onedpy.errors import InvalidArgument
from onedpy.functional.calls import call
from onedpy.functional.keywords import axes_of, group_sizes, parameters, present, sizes_of
from onedpy.functional.requests import (
    Groups,
    Shape,
    Tensor,
    Tensors,
    at_rank,
    attr_of,
    declared,
    dst_of,
)
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import ceil_div
from onedpy.primitives.attr import Attr, Scales, ZeroPoints
from onedpy.primitives.operation import Descs, Operation
from onedpy.primitives.reorder import ReorderOperation


def reorder(
    x: Any,
    layout: MemoryDesc | str | None = None,
    *,
    scales: Mapping[str, Any] | None = None,
    zero_points: Mapping[str, Any] | None = None,
    groups: Mapping[str, Sequence[int]] | None = None,
    dtype: object = None,
    out: Any = None,
) -> Any:
    """Copy x into another layout, type or quantisation.

    Args:
        x: An array or a Memory, as for `matmul`.
        layout: The result's tag, such as "ba", or its MemoryDesc. By default it is row-major.
        scales, zero_points, groups: As for `matmul`, keyed by "src" (x) and "dst" (the result).
        dtype: The result's type. By default it is that of `layout`'s descriptor, or else x's.
        out: Instead of `layout`, an array or a Memory to write the result to, and to return.

    Returns:
        An array of x's library, or a Memory if the result is 4-bit or in a blocked layout.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> od.reorder(np.float32([-1, 1, 99]), dtype="u8", scales={"dst": 0.25})
    array([  0,   4, 255], dtype=uint8)
    >>> od.reorder(np.ones((2, 2), "i1"), "col32")
    Memory(MemoryDesc((2, 2), 's8', 'col32'), Engine('cpu', 0))
    """
    if not isinstance(layout, (MemoryDesc, str, NoneType)):
        raise InvalidArgument(f"layout must be a tag or a MemoryDesc, not {layout!r}")
    if layout is not None and out is not None:
        raise InvalidArgument(f"give layout {layout!r} or out, which has its own, not both")
    given = present(dst=out) | {"src": x} | parameters(scales, zero_points)
    return call(ReorderRequest(dtype, group_sizes(groups), layout), given)[0]


def quantize(
    x: Any,
    dtype: object,
    *,
    axes: Iterable[int] | int | None = None,
    groups: Sequence[int] | None = None,
    scale_dtype: object = "f32",
    symmetric: bool | None = None,
) -> tuple[Any, ...]:
    """Quantise x to `dtype`, with scales that are computed from its values.

    Args:
        x: An array or a Memory, as for `matmul`.
        dtype: The type of the quantised data, such as "s8", "u4" or "f8_e4m3".
        axes: The dims that the scales vary along: 0 gives each row of a matrix its own. By default
            there is one scale, or with `groups` they vary along every dim.
        groups: How many neighbours share a scale along each of the last two dims.
        scale_dtype: A float type of 8 bits or more, or "e8m0" for the MX formats.
        symmetric: Whether to do without zero points. By default only u8 and u4 have them.

    Returns:
        (data, scales), or (data, scales, zero_points) if not symmetric. The scales and the s32 zero
        points have x's rank. 4-bit data is a Memory. A group with NaN or infinity has a NaN scale.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> data, scales = od.quantize(np.float32([[254, -100], [1, 127]]), "s8", axes=0)
    >>> data.tolist(), scales.tolist()
    ([[127, -50], [1, 127]], [[2.0], [1.0]])
    """
    request = QuantizeRequest(
        dtype, axes_of("axes", axes), sizes_of(groups), scale_dtype, symmetric
    )
    return tuple(call(request, {"src": x}))


def dequantize(
    x: Any,
    scales: Any,
    zero_points: Any = None,
    *,
    groups: Sequence[int] | None = None,
    dtype: object = None,
    out: Any = None,
) -> Any:
    """Compute scales × (x − zero_points), which undoes `quantize`.

    Args:
        x: An array or a Memory, as for `matmul`.
        scales: A number, or a tensor that broadcasts against x.
        zero_points: Likewise, of integers.
        groups: How many neighbours share a scale and a zero point along x's last two dims.
        dtype: The result's type. By default it is that of `out`, or else f32.
        out: An array or a Memory to write the result to, and to return.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> od.dequantize(np.uint8([0, 128, 130]), 0.5, 128).tolist()
    [-64.0, 0.0, 1.0]
    """
    given = present(dst=out) | {"src": x, "src_scales": scales}
    request = ReorderRequest(dtype, group_sizes(present(src=groups)), None, "f32")
    return call(request, given | present(src_zero_points=zero_points))[0]


@declared
class ReorderRequest(NamedTuple):
    dtype: Any = None
    groups: Groups = ()
    layout: MemoryDesc | str | None = None
    default_dtype: str | None = None

    def results(self, given: Tensors) -> Tensors:
        src, layout = given["src"], self.layout
        default = layout.dtype if isinstance(layout, MemoryDesc) else self.default_dtype
        if isinstance(layout, MemoryDesc) and self.dtype and DataType.of(self.dtype) != default:
            raise InvalidArgument(f"the result is {layout}, expected {self.dtype}")
        dst = dst_of(given, src.shape, self.dtype, DataType.of(default or src.dtype))["dst"]
        return {"dst": dst._replace(layout=layout)}

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        descs = at_rank(descs, descs["src"].rank)
        attr = attr_of(descs, self.groups)
        return ReorderOperation(attr, src=descs["src"], dst=descs["dst"]), descs


@declared
class QuantizeRequest(NamedTuple):
    dtype: Any
    axes: Shape | None
    groups: Shape | None
    scale_dtype: Any
    symmetric: bool | None

    def results(self, given: Tensors) -> Tensors:
        shape, dtype = given["src"].shape, DataType.of(self.dtype)
        scales = self._scales(len(shape) or 1)
        sizes = enumerate(zip(shape, scales.group_sizes(len(shape) or 1), strict=False))
        grid = tuple(ceil_div(n, group) if d in scales.axes else 1 for d, (n, group) in sizes)
        results = {**dst_of(given, shape, dtype, dtype), "dst_scales": Tensor(grid, scales.dtype)}
        if self.symmetric not in (None, False, True):
            raise InvalidArgument(f"symmetric must be True, False or None, not {self.symmetric!r}")
        if not (dtype not in ("u8", "u4") if self.symmetric is None else self.symmetric):
            results["dst_zero_points"] = Tensor(grid, DataType.s32)
        return results

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        return ReorderOperation(self.attr(descs), src=descs["src"], dst=descs["dst"]), descs

    def attr(self, descs: Descs) -> Attr:
        scales, zero_points = self._scales(descs["src"].rank), {}
        if "dst_zero_points" in descs:
            zero_points["dst"] = ZeroPoints(scales.mask, groups=scales.groups, dynamic=True)
        return Attr({"dst": scales}, zero_points)

    def _scales(self, rank: int) -> Scales:
        every = () if self.groups is None else range(rank)
        axes = (
            every if self.axes is None else [d + rank if -rank <= d < 0 else d for d in self.axes]
        )
        if self.groups is not None and not {max(rank - 2, 0), rank - 1} <= set(axes):
            raise InvalidArgument(f"with groups, axes {axes} must include the last two")
        return Scales(axes=axes, groups=self.groups, dtype=self.scale_dtype, dynamic=True)
