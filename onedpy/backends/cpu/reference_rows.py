"""Softmax, norms, reductions, attention and rotary embedding in NumPy."""

from __future__ import annotations

import numpy as np

from onedpy.backends.cpu.reference import Evaluation
from onedpy.memory.dtypes import Array
from onedpy.primitives import epilogue
from onedpy.primitives.heads import Attention, Rotary
from onedpy.primitives.rows import Norm, Reduction, Rows, Softmax

SCORES_AT_ONCE = 1 << 20
"""Attention takes as many queries at a time as have about so many scores."""
UFUNCS: dict[str, np.ufunc] = {"max": np.maximum, "min": np.minimum, "mul": np.multiply}


def _rows(problem: Rows, run: Evaluation) -> Array:
    values = run.dequantize(problem.src, run.dtype)
    return np.asarray(epilogue.apply(problem.prologue, run.math, values, run.load))


def _reduced(problem: Rows, ufunc: np.ufunc, values: Array, identity: float = 0) -> Array:
    """Each row is made contiguous, since NumPy orders its sums by the layout."""
    dims, axes = values.shape, problem.axes
    rows = np.moveaxis(values, axes, range(-len(axes), 0)).reshape(problem.count, problem.length)
    totals = ufunc.reduce(np.ascontiguousarray(rows), -1, initial=identity)
    return np.asarray(totals).reshape([1 if d in axes else n for d, n in enumerate(dims)])


def softmax(problem: Softmax, run: Evaluation) -> None:
    values = _rows(problem, run)
    values = values - _reduced(problem, np.maximum, values, -np.inf)
    total = _reduced(problem, np.add, powers := np.exp(values))
    run.apply_epilogue(values - np.log(total) if problem.log else powers / total)


def norm(problem: Norm, run: Evaluation) -> None:
    centred = values = _rows(problem, run)
    for _ in range(0 if problem.rms else 2):  # The second round removes the first one's error.
        centred = centred - _reduced(problem, np.add, centred) / problem.length
    variance = _reduced(problem, np.add, centred * centred) / problem.length
    result = centred / np.sqrt(variance + float(problem.eps))
    result = epilogue.apply(problem.stages, run.math, result, run.load)
    if problem.residual_dst:
        run.write(problem.residual_dst, values)
    run.finish(result)


def reduction(problem: Reduction, run: Evaluation) -> None:
    terms = problem.term(run.math, _rows(problem, run))
    total = _reduced(problem, UFUNCS.get(problem.alg, np.add), terms, problem.identity)
    run.apply_epilogue(problem.finish(run.math, total, problem.length))


def attention(problem: Attention, run: Evaluation) -> None:
    query, key, value = (run.dequantize(tensor, np.float64) for tensor in problem.inputs)
    (batches, heads, queries, _), keys = query.shape, key.shape[2]
    lengths = run.read(problem.key_lengths).ravel() if problem.key_lengths else [keys] * batches
    mask = np.broadcast_to(run.read(problem.mask) if problem.mask else 0, (*query.shape[:3], keys))
    sinks = run.read(problem.sinks).ravel() if problem.sinks else [-np.inf] * heads
    step = 1 if problem.attr.batch_invariant else max(SCORES_AT_ONCE // max(keys, 1), 1)
    result = np.empty(run.dims)
    for b, h in np.ndindex(batches, heads):
        length, sink = int(np.clip(lengths[b], 0, keys)), float(sinks[h])
        shift = 0 if problem.causal == "top_left" else length - queries
        for first in range(0, queries, step):
            rows = slice(first, first + step)
            positions = np.arange(queries)[rows, None] + shift
            end = np.clip(positions.max() + 1, 0, length) if problem.causal else length
            k, v = (tensor[b, h // problem.group, :end] for tensor in (key, value))
            scores = problem.score(run.math, query[b, h, rows] @ k.T)
            scores += mask[b, h, rows, :end].astype(run.dtype)
            if problem.causal:
                behind = positions - np.arange(end)
                scores[(behind < 0) | (behind >= (problem.window or np.inf))] = -np.inf
            largest = scores.max(-1, keepdims=True, initial=sink)
            largest[largest == -np.inf] = 0
            weights = np.exp(scores - largest)
            total = weights.sum(-1, keepdims=True) + np.exp(sink - largest)
            result[b, h, rows] = weights @ v / np.where(total == 0, 1, total)
    run.apply_epilogue(result.astype(run.dtype))


def rotary(problem: Rotary, run: Evaluation) -> None:
    values, n = run.dequantize(problem.src, run.dtype), problem.pairs
    cos, sin = (run.read(table) for table in (problem.cos, problem.sin))
    if problem.positions:
        at = run.read(problem.positions)[..., 0]
        is_valid = (at >= 0) & (at < cos.shape[-2])
        tables, (cos, sin) = (cos, sin), np.zeros((2, *at.shape, n))
        cos[is_valid], sin[is_valid] = (table.reshape(-1, n)[at[is_valid]] for table in tables)
    cos, sin = cos.astype(run.dtype), sin.astype(run.dtype)
    halves = np.s_[0 : 2 * n : 2, 1 : 2 * n : 2] if problem.interleaved else np.s_[:n, n : 2 * n]
    a, b = (values[..., half] for half in halves)
    a[...], b[...] = a * cos - b * sin, b * cos + a * sin
    run.apply_epilogue(values)


FUNCTIONS = {
    Softmax.kind: softmax,
    Norm.kind: norm,
    Reduction.kind: reduction,
    Attention.kind: attention,
    Rotary.kind: rotary,
}
