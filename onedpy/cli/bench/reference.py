"""What a problem must give: float64 arithmetic, with bounds where f32 may round."""

import math
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from onedpy.cli.bench.bounds import Bounds
from onedpy.cli.bench.fill import Values, expand
from onedpy.cli.bench.formats import F32, FORMATS, Array, Format
from onedpy.cli.bench.formulas import BINARY, ELTWISE, EXACT_ELTWISE
from onedpy.cli.bench.grammar import PostOp
from onedpy.cli.bench.problem import Problem, operand_names

# benchdnn's thresholds for an eltwise function. It raises both to the epsilon of a narrow dst;
# here that stops at the epsilon of f16.
_ELTWISE_ABSOLUTE = 2e-5
_ELTWISE_RELATIVE = 8e-6
_F16 = FORMATS["f16"]
# A quotient may be a product with a reciprocal, and scales may be multiplied in any order.
_A_FEW_ULPS = 4 * F32.epsilon


def _powers_of_two(values: Array) -> bool:
    return bool(np.all(np.abs(np.frexp(values)[0]) == 0.5))


class Reference:
    def __init__(self, problem: Problem, inputs: dict[str, Values]) -> None:
        self._problem = problem
        self._inputs = {name: values.numbers for name, values in inputs.items()}
        self._dst = problem.tensors["dst"]

    def outputs(self, results: dict[str, Array]) -> Iterator[tuple[str, Bounds]]:
        """The bounds of each output. dst follows the dynamic scales that `results` holds."""
        x = self._product() if self._problem.is_matmul else self._reordered()
        for index, op in enumerate(self._problem.post_ops):
            # What min, max or a comparison makes of NaN is not defined.
            x = self._post_op(x.release(np.isnan(x.low)), index, op)
        if self._problem.has_dynamic_scales:
            scales = self._dynamic_scales(x)
            yield "dst_scales", scales
            self._inputs["dst_scales"] = results["dst_scales"]
            groups = self._problem.parameters["dst_scales"].groups
            x = x.release(expand(scales.free, groups, self._dst.dims))
        if "dst_scales" in self._inputs:
            x = self._divide(x, self._parameter("dst_scales"))
        if "dst_zero_points" in self._inputs:
            x = x.apply(lambda v: v + self._parameter("dst_zero_points"))
        yield "dst", x.stored_as(self._dst.format)

    def _parameter(self, name: str) -> Array:
        dims = self._problem.tensors[name.partition("_")[0]].dims
        return expand(self._inputs[name], self._problem.parameters[name].groups, dims)

    def _dequantized(self, name: str) -> Array:
        x = self._inputs[name].astype(np.float64)
        if f"{name}_zero_points" in self._inputs:
            x -= self._parameter(f"{name}_zero_points")
        if f"{name}_scales" in self._inputs:
            x *= self._parameter(f"{name}_scales")
        return x

    def _reordered(self) -> Bounds:
        x = Bounds.exactly(self._inputs["src"])
        converts = self._problem.tensors["src"].format != self._dst.format
        if converts or self._problem.parameters or self._problem.post_ops:
            x = x.through_f32()
        if "src_zero_points" in self._inputs:
            x = x.apply(lambda v: v - self._parameter("src_zero_points"))
        if "src_scales" in self._inputs:
            x = x.apply(lambda v: v * self._parameter("src_scales"))
            if not _powers_of_two(self._inputs["src_scales"]):
                x = x.widen(relative=_A_FEW_ULPS)
        return x

    def _multiply(self, src: Array, weights: Array) -> Array:
        if not self._problem.group_rows:
            return np.asarray(np.broadcast_to(src @ weights, self._dst.dims))
        product = np.zeros(self._dst.dims)
        start = 0
        for expert, end in zip(weights, self._inputs["offsets"], strict=True):
            product[start:end] = src[start:end] @ expert
            start = end
        return product

    def _product(self) -> Bounds:
        src, weights = self._dequantized("src"), self._dequantized("weights")
        x = Bounds.exactly(self._multiply(src, weights))
        if (error := self._weights_error(weights)) is not None:
            x = x.widen(self._multiply(np.abs(src), error))
        bias = self._inputs.get("bias")
        if self._problem.group_rows:
            rows = np.arange(self._dst.dims[0])
            expert = np.searchsorted(self._inputs["offsets"], rows, side="right")
            x = x.release((expert == len(weights))[:, None])
            bias = None if bias is None else bias.take(expert, axis=0, mode="clip")
        return x if bias is None else x.apply(lambda v: v + bias)

    def _weights_error(self, weights: Array) -> Array | None:
        """The error of a sum as a change in the weights, or None where the sum is exact."""
        case, tensors = self._problem.case, self._problem.tensors
        relative = 0.0
        if case["attr-acc-mode"] in ("relaxed", "any", "f16"):
            narrowest = _F16.epsilon if case["attr-acc-mode"] != "relaxed" else F32.epsilon
            relative = max(narrowest, self._dst.format.epsilon)
        scales = (self._problem.parameters.get(f"{name}_scales") for name in ("src", "weights"))
        given = [scale.value for scale in scales if scale and scale.value is not None]
        if _powers_of_two(np.array(given)):
            return relative * np.abs(weights) if relative else None

        error = np.abs(weights) * (relative + _A_FEW_ULPS)
        src = tensors["src"].format
        if not src.is_integer and src != tensors["weights"].format:
            # Dequantised weights may be rounded to the type in which src is multiplied.
            operand = src if case["attr-fpmath"] == "strict" else FORMATS["bf16"]
            error += np.abs(operand.round(weights) - weights)
        return np.asarray(error)

    def _post_op(self, x: Bounds, index: int, op: PostOp) -> Bounds:
        operand, condition = operand_names(index)
        if op.kind == "eltwise":
            return self._eltwise(x, op)
        y = self._inputs["dst" if op.kind in ("sum", "inplace") else operand]
        if op.kind == "sum":
            term = Bounds.exactly(op.alpha * (y - op.beta))
            if not (rounded := term.through_f32()).is_exact:
                x = x.widen(rounded.high - rounded.low)
            return x.apply(lambda v: v + term.low)
        if op.kind == "prelu":
            return x.apply(lambda v: np.where(v > 0, v, v * y), turn=0)
        if op.kind == "select":
            return x.apply(lambda v: np.where(self._inputs[condition], v, y))
        if op.alg == "div":
            return self._divide(x, y)
        return x.apply(lambda v: BINARY[op.alg](v, y), turn=y if op.alg in ("eq", "ne") else None)

    def _eltwise(self, x: Bounds, op: PostOp) -> Bounds:
        if op.alg == "linear":
            return x.apply(lambda v: op.alpha * v).apply(lambda v: v + op.beta)
        if op.alg == "pow" and op.beta < 0:  # the sign of a zero would decide
            x = x.release((x.low <= 0) & (x.high >= 0))
        x = x.apply(lambda v: ELTWISE[op.alg](v, op.alpha, op.beta), turn=0)
        if op.alg in EXACT_ELTWISE:
            return x
        epsilon = min(self._dst.format.epsilon, _F16.epsilon)
        return x.widen(max(epsilon, _ELTWISE_ABSOLUTE), max(epsilon, _ELTWISE_RELATIVE))

    @staticmethod
    def _divide(x: Bounds, divisor: Array) -> Bounds:
        x = x.apply(lambda v: v / divisor)
        return x if _powers_of_two(divisor) else x.widen(relative=_A_FEW_ULPS)

    def _dynamic_scales(self, x: Bounds) -> Bounds:
        format_ = self._problem.tensors["dst_scales"].format
        groups = self._problem.parameters["dst_scales"].groups

        def largest(values: Array) -> Array:
            values = np.broadcast_to(values, self._dst.dims)
            for axis, group in enumerate(groups):
                if group > 1:
                    starts = np.arange(0, values.shape[axis], group)
                    values = np.maximum.reduceat(values, starts, axis)
            return values

        most = largest(np.maximum(-x.low, x.high))
        least = most if x.is_exact else largest(np.maximum(x.low, -x.high).clip(min=0))
        slack = 0 if format_.name == "e8m0" else _A_FEW_ULPS
        low = _scale_for(least * (1 - slack), format_, self._dst.format)
        high = _scale_for(most * (1 + slack), format_, self._dst.format)
        undefined = largest(x.free) | ~(most <= F32.largest) | (low > high)
        return Bounds(low, high, undefined)


def _scale_for(amax: Array, scale: Format, data: Format) -> Array:
    if scale.name == "e8m0":
        exponent = np.floor(np.log2(amax)) - math.floor(math.log2(data.largest))
        return np.asarray(np.exp2(exponent.clip(-127, 127)))
    smallest = float(ml_dtypes.finfo(scale.numpy).smallest_subnormal)
    ratio = (amax / data.largest).clip(smallest, scale.largest)
    return scale.round(ratio if scale.name == "f8_e4m3" else np.where(amax == 0, 1, ratio))
