"""`softmax`, `log_softmax` and `reduce` in one call."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from onedpy.errors import InvalidArgument
from onedpy.functional.calls import call
from onedpy.functional.keywords import axes_of, present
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
from onedpy.primitives.operation import Descs, Operation
from onedpy.primitives.reduction import ReductionOperation, ReductionOptions
from onedpy.primitives.softmax import SoftmaxOperation, SoftmaxOptions

_OTHER_NAMES = {"prod": "mul", "norm": "norm_lp_sum"}


def softmax(x: Any, axis: int = -1, *, dtype: object = None, out: Any = None) -> Any:
    """Compute exp(x) / Σ exp(x), with the sum along one axis.

    An element of −∞ gives 0. A row that is all −∞, or that holds +∞ or NaN, gives NaN.

    Args:
        x: An array or a Memory, as for `matmul`.
        axis: The dim to normalise. A negative one counts from the end.
        dtype: The result's type. By default it is x's float type of 16 bits or more, or else f32.
        out: An array or a Memory to write the result to, and to return. It may be x.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> od.softmax(np.float32([5, -np.inf, 5])).tolist()
    [0.5, 0.0, 0.5]
    """
    return call(SoftmaxRequest(dtype, axis, False), present(dst=out) | {"src": x})[0]


def log_softmax(x: Any, axis: int = -1, *, dtype: object = None, out: Any = None) -> Any:
    """Compute x − log(Σ exp(x)), which is the logarithm of `softmax` and takes its arguments.

    >>> import numpy as np, onedpy as od
    >>> od.log_softmax(np.float32([[0, -1000]]), axis=1).tolist()
    [[0.0, -1000.0]]
    """
    return call(SoftmaxRequest(dtype, axis, True), present(dst=out) | {"src": x})[0]


def reduce(
    x: Any,
    alg: str,
    axis: Iterable[int] | int | None = None,
    *,
    keepdims: bool = False,
    p: float = 2,
    eps: float = 0,
    dtype: object = None,
    out: Any = None,
) -> Any:
    """Compute the sum, mean, product, extreme or norm along some axes.

    Args:
        x: An array or a Memory, as for `matmul`.
        alg: sum, mean, prod, max or min, each of which keeps NaN; or norm, which is
            (Σ |x|ᵖ + eps)^(1/p). `reduction_pd` has oneDNN's names, which are taken too.
        axis: The dim or dims to reduce. By default they all are.
        keepdims: Keep those dims, with a size of 1.
        p, eps: A norm's power, from 1 up, and its eps. The other algorithms take neither.
        dtype: The result's type. By default max and min keep x's, and a sum of integers is s32,
            which saturates. The rest give x's float type of 16 bits or more, or else f32.
        out: An array or a Memory to write the result to, and to return.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> x = np.float32([[3, 4], [6, 8]])
    >>> od.reduce(x, "sum").item(), od.reduce(x, "norm", axis=-1, keepdims=True).tolist()
    (21.0, [[5.0], [10.0]])
    """
    request = ReduceRequest(dtype, alg, axes_of("axis", axis), keepdims, p, eps)
    return call(request, present(dst=out) | {"src": x})[0]


@declared
class SoftmaxRequest(NamedTuple):
    dtype: Any
    axis: int
    log: bool

    def results(self, given: Tensors) -> Tensors:
        return dst_of(given, given["src"].shape, self.dtype, float_type(given["src"].dtype))

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        options = SoftmaxOptions(dim_of(self.axis, given["src"]), self.log)
        return SoftmaxOperation(None, options, **descs), descs


@declared
class ReduceRequest(NamedTuple):
    dtype: Any
    alg: str
    axes: Shape | None
    keepdims: bool
    p: float
    eps: float

    def results(self, given: Tensors) -> Tensors:
        src = given["src"]
        dtype = own_type(src) if self.alg in ("max", "min") else float_type(src.dtype)
        if self.alg == "sum" and src.dtype.is_integer:
            dtype = DataType.s32
        return dst_of(given, reduced(src.shape, self._dims(src), self.keepdims), self.dtype, dtype)

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        options = ReductionOptions.of(self.alg, self.p, self.eps, aliases=_OTHER_NAMES)
        if not self.keepdims:
            dst = with_ones(descs["dst"], self._dims(given["src"]), descs["src"].rank)
            descs = {**descs, "dst": dst}
        return ReductionOperation(None, options, **descs), descs

    def _dims(self, src: Tensor) -> Shape:
        if self.axes is None:
            return tuple(range(len(src.shape) or 1))
        dims = tuple(dim_of(axis, src) for axis in self.axes)
        if len(set(dims)) < len(dims):
            raise InvalidArgument(f"axis {self.axes} names a dim twice")
        return dims
