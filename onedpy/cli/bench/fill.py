"""Input data: small integers and powers of two, so that every sum is exact in any order."""

import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onedpy.cli.bench.formats import F32, Array, Format
from onedpy.cli.bench.problem import Problem, Tensor, operand_names

# A large tensor repeats this many random values. It is prime, so no row or tile lines up with it.
_PERIOD = 131071

# None of these is neutral, so a dropped argument shows even when it is one number.
_INPUT_SCALES = (1 / 16, 1 / 8, 1 / 4)
_DST_SCALES = (1 / 2, 2, 4)
_ZERO_POINTS = (-2, -1, 1, 2)
_OPERANDS = (-3, -2, -0.5, 0.5, 2, 3, 4)
_REORDERED = (0, 0.25, 0.5, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 16, 64, 100)

_F32_INTEGERS = 2**24
_ACTIVATION_RANGE = 8  # beyond this most activations are flat or straight
_FEWEST_TERMS = 2
_FEWEST_WITH_ZEROS = 8  # a zero in a smaller factor would wipe out much of the result
_RELAXED_TERMS = 64  # the error bound of a narrow accumulator grows with the terms


class Values(NamedTuple):
    numbers: Array  # in a type that NumPy computes with quickly
    stored: Array  # in the tensor's own type


def expand(parameter: Array, groups: Sequence[int], dims: Sequence[int]) -> Array:
    """Repeat grouped scales or zero points until they broadcast against `dims`."""
    for axis in reversed(range(len(dims))):
        if groups[axis] > 1 and parameter.shape[axis] != 1:
            parameter = parameter.repeat(groups[axis], axis)
            parameter = parameter[(slice(None),) * axis + (slice(dims[axis]),)]
    return parameter


def old_dst_format(problem: Problem) -> Format:
    """The type as which a sum post-op reads dst."""
    formats = (op.format for op in problem.post_ops if op.kind == "sum" and op.format)
    return next(formats, problem.tensors["dst"].format)


def fill(problem: Problem, *, dense: bool = False) -> dict[str, Values]:
    """Every input, the same on every run and engine. `dense` data is for timing only."""
    return _Filler(problem).fill(dense)


class _Filler:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.rng = np.random.default_rng(zlib.crc32(repr(problem.tensors).encode()))
        self.values: dict[str, Values] = {}

    def fill(self, dense: bool) -> dict[str, Values]:
        problem = self.problem
        for name, parameter in problem.parameters.items():
            if parameter.value is not None:
                self._put(name, np.array([parameter.value]))
            elif name.endswith("zero_points"):
                self._draw(name, _ZERO_POINTS)
            elif not parameter.dynamic:
                self._draw(name, _DST_SCALES if name == "dst_scales" else _INPUT_SCALES)
        for index, op in enumerate(problem.post_ops):
            operands = zip(operand_names(index), (_OPERANDS, (0, 1)), op.operands, strict=False)
            for name, choices, _ in operands:
                self._draw(name, choices)
        if "bias" in problem.tensors:
            self._draw("bias", _OPERANDS)
        if problem.group_rows:
            ends = np.cumsum(problem.group_rows, dtype=np.int32)
            self.values["offsets"] = Values(ends, ends)
        if problem.reads_dst:
            self._fill_old_dst()
        if problem.is_matmul:
            self._fill_factors(dense)
        else:
            self._fill_reorder_src()
        return self.values

    def _put(self, name: str, period: Array, tensor: Tensor | None = None) -> None:
        tensor = tensor or self.problem.tensors[name]
        stored = tensor.format.store(period)
        numbers = stored.astype(period.dtype)
        self.values[name] = Values(np.resize(numbers, tensor.dims), np.resize(stored, tensor.dims))

    def _draw(self, name: str, choices: Sequence[float], tensor: Tensor | None = None) -> None:
        tensor = tensor or self.problem.tensors[name]
        options = np.array(choices, np.float64)
        options = options[tensor.format.round(options) == options]
        self._put(name, self.rng.choice(options, min(tensor.elements, _PERIOD)), tensor)

    def _fill_old_dst(self) -> None:
        dst = self.problem.tensors["dst"]
        self._draw("dst", _OPERANDS, Tensor(dst.dims, old_dst_format(self.problem)))
        numbers, stored = self.values["dst"]
        self.values["dst"] = Values(numbers, stored.view(dst.format.numpy))

    def _fill_reorder_src(self) -> None:
        """Ties, and the ends of both types' ranges."""
        src, dst = (self.problem.tensors[name].format for name in ("src", "dst"))
        ends = [min(format_.largest, 2.0**31) for format_ in (src, dst)]
        magnitudes = np.array([*_REORDERED, *ends, ends[1] + 1])
        choices = src.round(np.concatenate([magnitudes, -magnitudes[::2], -magnitudes[-3:]]))
        self._draw("src", np.unique(choices[np.isfinite(choices)]).tolist())

    def _fill_factors(self, dense: bool) -> None:
        tensors = self.problem.tensors
        ranges = {name: self._range(name) for name in ("src", "weights")}
        density = 1.0 if dense else self._terms(**ranges) / max(tensors["src"].dims[-1], 1)
        # Thinning the factor with more rows or columns leaves fewer positions along K unchecked.
        rows, columns = tensors["dst"].dims[-2:]
        thinned = "src" if rows > columns else "weights"
        for name, choices in ranges.items():
            size = min(tensors[name].elements, _PERIOD)
            period = self.rng.integers(choices[0], choices[-1] + 1, size, np.int16)
            if size < _FEWEST_WITH_ZEROS:
                period[period == 0] = choices[-1]
            if name == thinned and density < 1:
                period *= self.rng.random(size, np.float32) < density
            if f"{name}_zero_points" in tensors and tensors[name].format.is_integer:
                self._put_around_zero_points(name, period)
            else:
                self._put(name, period)

    def _put_around_zero_points(self, name: str, period: Array) -> None:
        tensor = self.problem.tensors[name]
        zero_points = self.values[f"{name}_zero_points"].numbers.clip(-256, 256).astype(np.int16)
        groups = self.problem.parameters[f"{name}_zero_points"].groups
        numbers = np.resize(period, tensor.dims)
        numbers += expand(zero_points, groups, tensor.dims)
        numbers.clip(max(tensor.format.lowest, -512), min(tensor.format.largest, 512), out=numbers)
        self.values[name] = Values(numbers, numbers.astype(tensor.format.numpy))

    def _range(self, name: str) -> Array:
        """benchdnn's ranges. The wide one of f32 is kept for results that can show it."""
        format_, dst = (self.problem.tensors[key].format for key in (name, "dst"))
        if format_.is_integer:
            return np.arange(-4, 5) if format_.lowest else np.arange(9)
        limit = 4 if name == "src" else 2
        if format_.bits >= 32 and dst.largest >= F32.largest and not self._has_activation():
            limit = 64 if name == "src" else 128
        return np.arange(-limit, limit + 1)

    def _has_activation(self) -> bool:
        return any(op.kind == "eltwise" and op.alg != "linear" for op in self.problem.post_ops)

    def _terms(self, src: Array, weights: Array) -> float:
        """How many terms of a sum may be non-zero, for it to be exact and seldom to saturate."""
        problem = self.problem
        scales = [
            np.abs(self.values[name].numbers.flat[:64])
            for name in ("src_scales", "weights_scales")
            if name in self.values and self.values[name].numbers.any()
        ]
        varied = sum(scale.size > 1 for scale in scales)
        spread = (max(_INPUT_SCALES) / min(_INPUT_SCALES)) ** varied
        limits = [_F32_INTEGERS / (src[-1] * weights[-1] * spread)]

        reach = _ACTIVATION_RANGE if self._has_activation() else math.inf
        if not problem.has_dynamic_scales:
            reach = min(reach, problem.tensors["dst"].format.largest, F32.largest)
        typical = reach / 2 / math.prod(float(scale.mean()) for scale in scales)
        limits.append(typical**2 / (np.mean(src**2) * np.mean(weights**2)))
        if drift := src.mean() * weights.mean():
            limits.append(typical / drift)
        if problem.case["attr-acc-mode"] in ("relaxed", "any", "f16"):
            limits.append(_RELAXED_TERMS)
        return float(max(min(limits), _FEWEST_TERMS))
