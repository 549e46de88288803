"""The NumPy reference: every matmul and reorder, written for reading rather than for speed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from onedpy.execution.implementation import Implementation, PythonStep, Step, require
from onedpy.memory import host
from onedpy.memory.dtypes import Array, DataType, convert
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives import epilogue
from onedpy.primitives.indexing import Scatter
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Arithmetic, Elementwise, Matmul, Problem
from onedpy.runtime.device import Device, Work

_COMPARE = {
    ">=": np.greater_equal,
    ">": np.greater,
    "<=": np.less_equal,
    "<": np.less,
    "==": np.equal,
    "!=": np.not_equal,
}


class NumpyMath:
    """The epilogue's maths on arrays of one float type."""

    abs, exp, expm1, log, log1p = np.abs, np.exp, np.expm1, np.log, np.log1p
    rint, sqrt, tanh, fmin, fmax, pow = np.rint, np.sqrt, np.tanh, np.fmin, np.fmax, np.power

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def scalar(self, number: float) -> float:
        return float(number)

    def erf(self, x: Array) -> Array:
        values: Array = np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size)
        return values.reshape(x.shape)

    def logistic(self, x: Array) -> Array:
        return np.asarray(1 / (1 + np.exp(-x)))

    def compare(self, a: Array, operator: str, b: Array) -> Any:
        return _COMPARE[operator](a, b)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b).astype(self.dtype, copy=False)


class Evaluation:
    """One execution of a problem."""

    def __init__(self, problem: Problem, addresses: Mapping[str, int]) -> None:
        self.problem = problem
        self.addresses = addresses
        self.dtype = problem.arithmetic.value
        self.math: Any = NumpyMath(self.dtype)
        self.dims = problem.dst.desc.dims
        self.ends = self._row_ends(problem.offsets) if problem.offsets else None

    def _row_ends(self, offsets: Operand) -> Array:
        ends = np.maximum.accumulate(np.append(0, self.read(offsets)))
        return np.asarray(np.minimum(ends, self.dims[-2]))

    def bytes_of(self, operand: Operand) -> Array:
        return host.array_at(self.addresses[operand.name], [operand.desc.size])

    def read(self, operand: Operand) -> Array:
        return host.load(operand.desc, self.bytes_of(operand))

    def write(self, operand: Operand, values: Array) -> None:
        values = np.broadcast_to(convert(values, operand.dtype), operand.dims)
        if self.ends is not None:
            values = np.where(self._written_rows(operand), _bits(values), _bits(self.read(operand)))
        host.store(operand.desc, self.bytes_of(operand), values)

    def _written_rows(self, operand: Operand) -> Array:
        """Which of an output's rows begin before the last expert's end."""
        assert self.ends is not None
        first_rows = np.arange(operand.dims[-2]) * operand.group(-2)
        return np.asarray(first_rows < self.ends[-1])[:, None]

    def broadcast(self, operand: Operand, dims: Sequence[int], dtype: Any) -> Array:
        """An operand's values, with its groups repeated so that it broadcasts against `dims`."""
        values = self.read(operand).astype(dtype)
        for axis, extent in enumerate(dims):
            if operand.group(axis) > 1 and operand.varies(axis):
                values = values.take(np.arange(extent) // operand.group(axis), axis)
        return values

    def dequantize(self, tensor: Quantized, dtype: Any) -> Array:
        def load(operand: Operand) -> Array:
            return self.broadcast(operand, tensor.desc.dims, dtype)

        stages = epilogue.dequantization(tensor)
        return np.asarray(epilogue.apply(stages, self.math, load(tensor.data), load))

    def load(self, operand: Operand) -> Array:
        return self.broadcast(operand, self.dims, self.dtype)

    def apply_epilogue(self, values: Array) -> None:
        self.finish(epilogue.apply(self.problem.stages, self.math, values, self.load))

    def finish(self, values: Array) -> None:
        """Quantise values that have passed the stages, and store them."""
        dst = self.problem.dst
        if self.problem.dynamic and dst.scales:
            rule = self.problem.dynamic_range
            maxima = [self._group_max(m, dst.scales) for m in rule.magnitudes(self.math, values)]
            self.write(dst.scales, rule.scale(self.math, maxima))
            if dst.zero_points:
                stored = self.read(dst.scales).astype(self.dtype)
                self.write(dst.zero_points, rule.zero_point(self.math, maxima, stored))
        stages = epilogue.quantization(dst)
        self.write(dst.data, epilogue.apply(stages, self.math, values, self.load))

    def _group_max(self, magnitudes: Array, scales: Operand) -> Array:
        amax: Array = np.fmax(np.broadcast_to(magnitudes, self.dims), 0)
        if self.ends is not None:
            amax = np.where(self._written_rows(self.problem.dst.data), amax, 0)
        for axis, extent in enumerate(self.dims):
            if not scales.varies(axis):
                amax = amax.max(axis, keepdims=True, initial=0)
            elif scales.group(axis) > 1:
                amax = np.maximum.reduceat(amax, np.arange(0, extent, scales.group(axis)), axis)
        return amax


def _bits(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def reorder(problem: Elementwise, run: Evaluation) -> None:
    if problem.is_copy:
        run.write(problem.dst.data, run.read(problem.src.data))
        return
    if correction := problem.correction:
        sums = run.dequantize(problem.src, np.int64)
        sums = correction.apply(sums, lambda o: run.broadcast(o, run.dims, np.int64), correction.k)
        values = sums.astype(run.dtype)
    else:
        values = run.dequantize(problem.src, run.dtype)
    run.apply_epilogue(values)


def matmul(problem: Matmul, run: Evaluation) -> None:
    def in_f64(tensor: Quantized) -> Array:
        """f64 holds integer sums exactly, and unlike NumPy's integers it has a BLAS."""
        is_ready = tensor.is_bare and tensor.dtype is DataType.f64 and tensor.data.has_blas_layout
        return run.read(tensor.data) if is_ready else run.dequantize(tensor, np.float64)

    src, weights = map(in_f64, problem.inputs)

    def product(a: Array, b: Array) -> Array:
        if problem.attr.batch_invariant:  # A BLAS orders its sums by the shape, so go row by row.
            a, b = np.ascontiguousarray(a)[..., None, :], b[..., None, :, :]
            return np.asarray(a @ b)[..., 0, :]
        return np.asarray(a @ b)

    load = run.load
    if run.ends is None:
        sums = product(src, weights)
    else:
        sums, expert = np.zeros(run.dims), np.zeros(problem.m, np.intp)
        for g, rows in enumerate(map(slice, run.ends, run.ends[1:])):
            sums[0, rows], expert[rows] = product(src[0, rows], weights[g]), g

        def load(operand: Operand) -> Array:
            values = run.load(operand)
            if not operand.varies(0):
                return values
            return values[None, expert, 0] if len(values) else sums.astype(run.dtype)

    if problem.arithmetic is Arithmetic.INTEGER:
        sums = np.clip(sums, -(2.0**62), 2.0**62)
    run.finish(epilogue.apply(problem.stages, run.math, sums.astype(run.dtype), load))


@dataclass(frozen=True)
class Evaluate(PythonStep):
    function: Callable[[Any, Evaluation], None]
    problem: Problem

    def closure(self, addresses: Mapping[str, int]) -> Work:
        def launch(_: object) -> None:
            with np.errstate(all="ignore"):
                self.function(self.problem, Evaluation(self.problem, addresses))

        return launch


class Reference(Implementation[Device, Problem]):
    """Takes every problem of the kind that its function evaluates."""

    name = "ref"
    is_generic = True
    runs_in_python = True
    function: ClassVar[Callable[[Any, Evaluation], None]]

    @classmethod
    def of(cls, function: Callable[[Any, Evaluation], None]) -> type[Reference]:
        return type(cls.__name__, (cls,), {"function": function})

    def schedule(self, problem: Problem, scratch: Scratchpad) -> Sequence[Step]:
        is_quantizing = isinstance(problem, Scatter) and problem.dynamic
        require(not is_quantizing, "a scatter's dynamic scales are left to QuantizingScatter")
        return [Evaluate(type(self).function, problem)]


class ReferenceMatmul(Reference):
    function = matmul
