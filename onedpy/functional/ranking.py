"""`top_k` and `argmax` in one call."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from onedpy.errors import InvalidArgument
from onedpy.functional.calls import call
from onedpy.functional.requests import (
    Shape,
    Tensor,
    Tensors,
    declared,
    dim_of,
    dst_of,
    float_type,
    own_type,
    reduced,
    with_ones,
)
from onedpy.memory.dtypes import DataType
from onedpy.primitives.checks import integer, one_of
from onedpy.primitives.operation import Descs, Operation
from onedpy.primitives.top_k import MAX_LENGTH, TopKOperation


def top_k(
    x: Any, k: int, axis: int = -1, *, softmax: str | None = None, dtype: object = None
) -> tuple[Any, Any]:
    """Find the k largest elements along an axis, largest first.

    Of equal elements the first goes first, and NaN counts as the largest.

    Args:
        x: An array or a Memory, as for `matmul`.
        k: How many to keep. It is at most the size of the axis.
        axis: The dim to search. A negative one counts from the end.
        softmax: With "all", give the values' probabilities under a softmax of the whole axis. With
            "top", the softmax is of the k values alone, as in a router.
        dtype: The values' type. By default it is x's, and for probabilities as in `softmax`.

    Returns:
        (values, indices), each with k in place of the axis. The indices are int64.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> values, indices = od.top_k(np.float32([1, 7, 3, 9]), 2)
    >>> values.tolist(), indices.tolist()
    ([9.0, 7.0], [3, 1])
    """
    values, indices = call(TopKRequest(dtype, k, axis, softmax), {"src": x})
    return values, indices


def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    """Find the int64 index of the first of the largest elements. NaN counts as the largest.

    Args:
        x: An array or a Memory, as for `matmul`.
        axis: The dim to search. By default the index counts all elements, in row-major order.
        keepdims: Keep the searched dims, with a size of 1.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> logits = np.float32([[1, 7, 7], [9, 2, 3]])
    >>> od.argmax(logits, -1).tolist(), od.argmax(logits).item()
    ([1, 0], 3)
    """
    if axis is None and hasattr(x, "ravel"):
        x = x.ravel().reshape(x.shape)  # It is copied only if it is not row-major.
    return call(ArgmaxRequest(axis, keepdims), {"src": x})[1]


@declared
class TopKRequest(NamedTuple):
    dtype: Any
    k: int
    axis: int
    softmax: str | None

    def results(self, given: Tensors) -> Tensors:
        src, k = given["src"], integer("k", self.k, 0, MAX_LENGTH)
        dim = dim_of(self.axis, src)
        shape = *src.shape[:dim], k, *src.shape[dim + 1 :]
        dtype = own_type(src) if self.softmax is None else float_type(src.dtype)
        return {**dst_of(given, shape, self.dtype, dtype), "indices": Tensor(shape, DataType.s64)}

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        mode = None if self.softmax is None else one_of("softmax", self.softmax, ("all", "top"))
        return _along(dim_of(self.axis, given["src"]), mode, descs)


@declared
class ArgmaxRequest(NamedTuple):
    axis: int | None
    keepdims: bool
    dtype: None = None

    def results(self, given: Tensors) -> Tensors:
        src = given["src"]
        shape = reduced(src.shape, self._dims(src), self.keepdims)
        return {"dst": Tensor(shape, _maxima_type(src)), "indices": Tensor(shape, DataType.s64)}

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        src, dims = descs["src"], self._dims(given["src"])
        if any(src.dims[d] == 0 for d in dims):
            raise InvalidArgument(f"x has dims {src.dims}, so there is no element to choose")
        if self.axis is None:
            return _along(0, None, {n: d.reshape([math.prod(d.dims)]) for n, d in descs.items()})
        if not self.keepdims:
            descs = {n: d if n == "src" else with_ones(d, dims, src.rank) for n, d in descs.items()}
        return _along(dims[0], None, descs)

    def _dims(self, src: Tensor) -> Shape:
        return tuple(range(len(src.shape))) if self.axis is None else (dim_of(self.axis, src),)


def _maxima_type(src: Tensor) -> DataType:
    """Every library can hold it, and it keeps the comparisons of integers exact."""
    return DataType.s32 if src.dtype.is_integer else float_type(src.dtype)


def _along(dim: int, softmax: str | None, descs: Descs) -> tuple[Operation, Descs]:
    """The primitive searches the last dim, so that is where `dim` moves."""
    order = [*(d for d in range(descs["src"].rank) if d != dim), dim]
    descs = {name: desc.take(order) for name, desc in descs.items()}
    return TopKOperation(None, softmax, **descs), descs
