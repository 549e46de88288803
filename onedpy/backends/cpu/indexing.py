"""Gather, scatter, top-k and route in NumPy."""

from __future__ import annotations

from functools import partial

import numpy as np

from onedpy.backends.cpu.reference import Evaluation
from onedpy.memory import host
from onedpy.memory.dtypes import Array, convert
from onedpy.primitives import epilogue
from onedpy.primitives.indexing import Gather, Route, Scatter, TopK
from onedpy.primitives.operand import Operand


def gather(problem: Gather, run: Evaluation) -> None:
    *_, rows, columns = problem.src.desc.dims
    indices = run.read(problem.indices)
    is_valid = (indices >= 0) & (indices < rows)

    def stored(operand: Operand, picks: Array) -> Array:
        at = picks // operand.group(-2) * operand.varies(-2)
        values = host.load_rows(operand.desc, run.bytes_of(operand), at)
        if operand.group(-1) == 1 or not operand.varies(-1):
            return values
        return values.repeat(operand.group(-1), 1)[:, :columns]

    def term(j: int, valid: Array) -> Array:
        def load(operand: Operand) -> Array:
            return stored(operand, indices[valid, j]).astype(run.dtype)

        values = load(problem.src.data)
        values = epilogue.apply(epilogue.dequantization(problem.src), run.math, values, load)
        if problem.factors:
            values *= run.read(problem.factors)[valid, j, None].astype(run.dtype)
        return np.asarray(values)

    if problem.is_copy:
        codes = np.zeros((len(indices), columns), problem.src.dtype.numpy)
        codes[is_valid[:, 0]] = stored(problem.src.data, indices[is_valid])
        run.write(problem.dst.data, codes)
        return
    sums = np.zeros((len(indices), columns), run.dtype)
    for j, valid in enumerate(is_valid.T):
        sums[slice(None) if valid.all() else valid] += term(j, valid)
    run.apply_epilogue(sums.reshape(run.dims))


def top_k(problem: TopK, run: Evaluation) -> None:
    values = run.dequantize(problem.src, run.dtype)
    # A stable sort of the reversed row, reversed again, puts NaN first and keeps ties in order.
    rising = np.argsort(values[..., ::-1], kind="stable")
    columns = values.shape[-1] - 1 - rising[..., : -run.dims[-1] - 1 : -1]
    top = np.take_along_axis(values, columns, -1)
    if problem.softmax:
        among, largest = values if problem.softmax == "all" else top, top[..., :1]
        top = np.exp(top - largest) / np.exp(among - largest).sum(-1, keepdims=True)
    run.write(problem.indices, columns)
    run.apply_epilogue(top)


def route(problem: Route, run: Evaluation) -> None:
    (count,), (_, k) = problem.ends.dims, run.dims
    chosen = run.read(problem.src.data).astype(np.int64).ravel() - problem.first
    is_here = (chosen >= 0) & (chosen < count)
    order = np.argsort(np.where(is_here, chosen, count), kind="stable")
    run.write(problem.ends, np.bincount(chosen[is_here], minlength=count).cumsum())
    run.write(problem.src_rows, np.where(is_here[order], order // max(k, 1), -1))
    run.write(problem.dst.data, np.where(is_here, np.argsort(order), -1).reshape(run.dims))


def scatter(problem: Scatter, run: Evaluation) -> None:
    src, dst, dims = problem.src, problem.dst, problem.src.desc.dims
    rows = np.broadcast_to(run.read(problem.indices)[..., 0], dims[:-1])
    picked = np.nonzero((rows >= 0) & (rows < run.dims[-2]))
    places = *picked[:-1], rows[picked]

    def at_places(operand: Operand) -> Array:
        return np.asarray(np.broadcast_to(run.load(operand), run.dims)[places])

    if problem.is_copy:
        values = run.read(src.data)[picked]
    else:
        load = partial(run.broadcast, dims=dims, dtype=run.dtype)
        values = epilogue.apply(problem.stages, run.math, run.dequantize(src, run.dtype), load)
        values = epilogue.apply(epilogue.quantization(dst), run.math, values[picked], at_places)
    whole = run.read(dst.data)
    whole[places] = convert(values, dst.dtype)
    if not np.may_share_memory(whole, run.bytes_of(dst.data)):
        run.write(dst.data, whole)


FUNCTIONS = {Gather.kind: gather, Scatter.kind: scatter, TopK.kind: top_k, Route.kind: route}
