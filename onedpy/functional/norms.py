"""`layer_norm` and `rms_norm` in one call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from onedpy.errors import InvalidArgument
from onedpy.functional.calls import call
from onedpy.functional.conversions import QuantizeRequest
from onedpy.functional.keywords import axes_of, present, sizes_of
from onedpy.functional.requests import Shape, Tensor, Tensors, declared, dst_of, float_type
from onedpy.memory.dtypes import DataType
from onedpy.primitives.checks import real
from onedpy.primitives.layer_norm import LayerNormOperation, NormOptions
from onedpy.primitives.operation import Descs, Operation


def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    residual: Any = None,
    dtype: object = None,
    axes: Iterable[int] | int | None = None,
    groups: Sequence[int] | None = None,
    scale_dtype: object = "f32",
    symmetric: bool | None = None,
    out: Any = None,
) -> Any:
    """Compute weight × (x − mean) / √(variance + eps) + bias, along x's last dim.

    Args:
        x: [..., C], an array or a Memory as for `matmul`.
        weight, bias: [C], of any float type. By default they are 1 and 0.
        eps: What is added to the variance, which divides by C.
        residual: Floats with x's dims. Then x + residual is normalised, and is returned too.
        dtype: The result's type. By default it is x's float type of 16 bits or more, or else f32.
            With a type of 8 or 4 bits, the result is quantised in the same pass.
        axes, groups, scale_dtype, symmetric: How it is quantised, as for `quantize`.
        out: An array or a Memory to write the result to, and to return. It may be x.

    Returns:
        The result alone, or a tuple: the result, then its scales and any zero points if it is
        quantised, and then x + residual, in the residual's type, if there is one.

    It raises as `matmul` does.

    >>> import numpy as np, onedpy as od
    >>> od.layer_norm(np.float32([[1, 3]]), [2, 2], [10, 10], eps=0).tolist()
    [[8.0, 12.0]]
    """
    request = NormRequest(
        dtype, eps, False, axes_of("axes", axes), sizes_of(groups), scale_dtype, symmetric
    )
    return _norm(request, out, x, weight, bias, residual)


def rms_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    residual: Any = None,
    dtype: object = None,
    axes: Iterable[int] | int | None = None,
    groups: Sequence[int] | None = None,
    scale_dtype: object = "f32",
    symmetric: bool | None = None,
    out: Any = None,
) -> Any:
    """Compute weight × x / √(mean(x²) + eps) + bias, along x's last dim.

    Args:
        x, weight, bias, eps, out: As for `layer_norm`. weight and bias are [C], or None.
        residual: Floats with x's dims. Then x + residual is normalised, and is returned too.
        dtype: The result's type. With one of 8 or 4 bits, it is quantised in the same pass.
        axes, groups, scale_dtype, symmetric: How it is quantised, as for `quantize`.

    Returns:
        The result alone, or a tuple: the result, then its scales and any zero points if it is
        quantised, and then x + residual, in the residual's type, if there is one.

    >>> import numpy as np, onedpy as od
    >>> x, residual = np.float32([[1, 0, 0, 0]]), np.float32([[3, 0, 0, 0]])
    >>> od.rms_norm(x, eps=0).tolist()
    [[2.0, 0.0, 0.0, 0.0]]
    >>> data, scales, sums = od.rms_norm(x, residual=residual, dtype="s8", axes=0)
    >>> data.tolist(), scales.shape, sums.tolist()
    ([[127, 0, 0, 0]], (1, 1), [[4.0, 0.0, 0.0, 0.0]])
    """
    request = NormRequest(
        dtype, eps, True, axes_of("axes", axes), sizes_of(groups), scale_dtype, symmetric
    )
    return _norm(request, out, x, weight, bias, residual)


def _norm(request: NormRequest, out: Any, x: Any, weight: Any, bias: Any, residual: Any) -> Any:
    given = {"src": x} if out is None else {"dst": out, "src": x}
    results = call(request, given | present(gamma=weight, beta=bias, residual=residual))
    return results[0] if len(results) == 1 else tuple(results)


@declared
class NormRequest(NamedTuple):
    dtype: Any
    eps: float
    rms: bool
    axes: Shape | None
    groups: Shape | None
    scale_dtype: Any
    symmetric: bool | None

    def results(self, given: Tensors) -> Tensors:
        src, residual = given["src"], given.get("residual")
        for name, what in (("gamma", "weight"), ("beta", "bias")):
            if name in given and given[name].shape != src.shape[-1:]:
                raise InvalidArgument(
                    f"{what} has dims {given[name].shape}, and x {src.shape} needs {src.shape[-1:]}"
                )
        results = dst_of(given, src.shape, self.dtype, float_type(src.dtype))
        if quantization := self._quantization(results["dst"].dtype):
            results = quantization.results(given)
        return (
            {**results, "residual_dst": Tensor(src.shape, residual.dtype)} if residual else results
        )

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        quantization = self._quantization(given["dst"].dtype)
        options = NormOptions(real("eps", self.eps, least=0), self.rms)
        attr = quantization.attr(descs) if quantization else None
        return LayerNormOperation(attr, options, **descs), descs

    def _quantization(self, dtype: DataType) -> QuantizeRequest | None:
        request = QuantizeRequest(
            dtype, self.axes, self.groups, DataType.of(self.scale_dtype), self.symmetric
        )
        if dtype.bits <= 8:
            return request
        if request != (dtype, None, None, "f32", None):
            raise InvalidArgument(
                f"axes, groups, scale_dtype and symmetric describe the scales of a result of 8 or "
                f"4 bits, and this one is {dtype}. The norm itself is always along the last dim"
            )
        return None
