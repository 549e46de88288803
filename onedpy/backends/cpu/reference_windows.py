"""Pooling, LRN and resampling in NumPy. Their windows are separable, so dims are taken in turn."""

from __future__ import annotations

from typing import Any

import numpy as np

from onedpy.backends.cpu.reference import Evaluation, NumpyMath, Reference
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import Array, DataType
from onedpy.primitives.operand import Operand
from onedpy.primitives.taps import Taps
from onedpy.primitives.windows import Windows, preferred_layout


class TotalMath(NumpyMath):
    """Implements `primitives.windows.WindowMath`."""

    maximum = np.maximum

    def multiply_add(self, a: Array, b: Array, c: Array) -> Any:
        return a * b + c


def windows(problem: Windows, run: Evaluation) -> None:
    values = run.dequantize(problem.src, run.dtype)
    totals = problem.term(values if problem.selects else values.astype(np.float64))
    counts = np.ones([1] * len(run.dims), run.dtype)
    for dim, rule in enumerate(problem.taps):
        if rule:
            totals, inside = _along(problem, rule, dim, totals)
            counts = counts * inside.astype(run.dtype)
    run.apply_epilogue(problem.finish(run.math, totals.astype(run.dtype), counts, run.load))


def _along(problem: Windows, rule: Taps, dim: int, terms: Array) -> tuple[Array, Array]:
    """The totals over the taps along one dim, and how many of those each output has in src."""
    m: Any = TotalMath("int64")
    extents, terms = problem.extents(dim), np.moveaxis(terms, dim, -1)
    outputs, counts = np.arange(extents.dst), np.zeros(extents.dst, np.int64)
    identity = problem.identity(DataType.of(terms.dtype))
    totals = np.full((*terms.shape[:-1], extents.dst), identity, terms.dtype)
    for tap in range(rule.count(extents)):
        at = rule.coordinate(m, outputs, tap, extents)
        inside = np.flatnonzero((at >= 0) & (at < extents.src))
        factor = np.divide(*rule.weight(m, inside, tap, extents)) if rule.has_weights else None
        totals[..., inside] = problem.add(m, totals[..., inside], terms[..., at[inside]], factor)
        counts[inside] += 1
    return np.moveaxis(totals, -1, dim), counts.reshape(-1, *[1] * (terms.ndim - dim - 1))


class ReferenceWindows(Reference):
    function = windows

    def layout(self, operand: Operand) -> MemoryDesc:
        return preferred_layout(operand)
