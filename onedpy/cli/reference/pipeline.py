"""The steps that every primitive shares: dequantise the inputs, apply post-ops, quantise dst."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onedpy.cli.reference import functions
from onedpy.cli.reference.dynamic import DynamicRange
from onedpy.cli.reference.formats import Array, Format
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.tolerance import ULP, Tolerance

_MAIN_TENSOR = re.compile(r"src(_[0-9]+)?|weights|query|key|value|residual|factors|dst")


@dataclass(frozen=True)
class Parameter:
    """The scales or zero points of one tensor."""

    mask: int
    groups: tuple[int, ...]
    """The size of a group along each dim."""
    dynamic: bool = False


@dataclass(frozen=True)
class PostOp:
    """A sum's scale is `alpha` and its zero point `beta`."""

    kind: str
    """sum, eltwise, binary, inplace (binary with the old dst), select or prelu."""
    alg: str = ""
    alpha: float = 0.0
    beta: float = 0.0


def operand_names(index: int) -> tuple[str, str]:
    """The arguments that the post-op at `index` may read."""
    return f"post_op_{index}", f"post_op_{index}_condition"


def expand(parameter: Array, groups: Sequence[int], dims: Sequence[int]) -> Array:
    """Repeat grouped scales or zero points until they broadcast against `dims`."""
    for axis in reversed(range(len(dims))):
        if groups[axis] > 1 and parameter.shape[axis] != 1:
            parameter = parameter.repeat(groups[axis], axis)
            parameter = parameter[(slice(None),) * axis + (slice(dims[axis]),)]
    return parameter


@dataclass(frozen=True)
class Pipeline:
    """One execution. The mappings are keyed by argument, and `data["dst"]` is the old dst.

    NaN and infinity are ordinary values here, so call the methods with NumPy's warnings off.
    """

    formats: Mapping[str, Format]
    parameters: Mapping[str, Parameter]
    post_ops: Sequence[PostOp]
    data: Mapping[str, Array]
    tolerance: Tolerance

    def values(self, name: str) -> Array:
        return np.asarray(self.data[name], np.float64)

    def parameter(self, name: str, dims: Sequence[int]) -> Array | None:
        """Scales or zero points that broadcast against their tensor's `dims`, if there are any."""
        if name not in self.parameters:
            return None
        return expand(self.values(name), self.parameters[name].groups, dims)

    def dequantized(self, name: str, *, via_f32: bool = True) -> Interval:
        """An input, with its zero points and scales. `via_f32` lets s32 and f64 be rounded."""
        x = Interval.exactly(self.data[name])
        x = x.or_in_f32() if via_f32 else x
        if (zero_points := self.parameter(f"{name}_zero_points", x.low.shape)) is not None:
            x = self.tolerance.add(x, -zero_points)
        if (scales := self.parameter(f"{name}_scales", x.low.shape)) is not None:
            x = self.tolerance.scale(x, scales)
        return x

    @property
    def is_double(self) -> bool:
        """Whether a main tensor is f64, so that the primitive computes in f64."""
        doubles = (name for name, format_ in self.formats.items() if format_.name == "f64")
        return any(map(_MAIN_TENSOR.fullmatch, doubles))

    @property
    def ulp(self) -> float:
        """The precision of sums. In f64 it leaves room for the reference's own roundings."""
        return 2.0**-51 if self.is_double else ULP

    def source(self, name: str) -> Interval:
        """A dequantised input of a primitive that computes with the precision `ulp`."""
        return self.dequantized(name, via_f32=not self.is_double)

    def after_post_ops(self, x: Interval) -> Interval:
        for index, op in enumerate(self.post_ops):
            x = self.apply(op, self.tolerance.post_op_input(x), index)
        return x

    def apply(self, op: PostOp, x: Interval, index: int = 0) -> Interval:
        """One step. `index` is its place among the post-ops, which names its operands."""
        tolerance, (operand, condition) = self.tolerance, operand_names(index)
        if op.kind == "eltwise":
            return functions.eltwise(tolerance, x, op.alg, op.alpha, op.beta, self.formats["dst"])
        y = self.values("dst" if op.kind in ("sum", "inplace") else operand)
        match op.kind:
            case "sum":
                return tolerance.add(x, op.alpha * (y - op.beta))
            case "prelu":
                return functions.leaky_relu(tolerance, x, y)
            case "select":
                return x.map(lambda v: np.where(self.data[condition] != 0, v, y))
        return functions.binary(tolerance, x, op.alg, Interval.exactly(y))

    def outputs(self, x: Interval, results: Mapping[str, Array]) -> Iterator[tuple[str, Interval]]:
        """What each output must hold, where `x` is the value after the post-ops. dst comes last.

        `results` holds what was written. Once dynamic scales and zero points have been judged, the
        later outputs must follow them exactly as they were stored.
        """
        dynamic = {name: results[name] for name, p in self.parameters.items() if p.dynamic}
        if dynamic:
            scales = self.parameters["dst_scales"]
            groups = [n if scales.mask >> axis & 1 else 0 for axis, n in enumerate(scales.groups)]
            is_asymmetric = "dst_zero_points" in dynamic
            ranges = DynamicRange(self.tolerance, x, groups, self.formats["dst"], is_asymmetric)
            yield "dst_scales", ranges.scales(self.formats["dst_scales"])
            if is_asymmetric:
                yield "dst_zero_points", ranges.zero_points(dynamic["dst_scales"])
        stored = replace(self, data={**self.data, **dynamic})
        yield "dst", stored._quantized(x, saturates=bool(dynamic))

    def _quantized(self, x: Interval, *, saturates: bool) -> Interval:
        dst = self.formats["dst"]
        if (scales := self.parameter("dst_scales", x.low.shape)) is not None:
            x = self.tolerance.divide(x, scales)
        if (zero_points := self.parameter("dst_zero_points", x.low.shape)) is not None:
            x = self.tolerance.add(x, zero_points)
        if saturates and dst.name != "e8m0":  # under dynamic scales even f16 never overflows
            x = x.map_ends(lambda v: np.clip(v, dst.lowest, dst.largest))
        return self.tolerance.store(x, dst, is_double=self.is_double)
