"""Kernels that compute dst's scales and zero points from its values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from onedpy.backends.gpu import printer
from onedpy.backends.gpu.device import KernelDevice
from onedpy.backends.gpu.portable.box import Box, IndexBit, compute, vector
from onedpy.backends.gpu.portable.builder import (
    THREADS,
    WARP,
    KernelBuilder,
    declare,
    dims_by_stride,
    variables,
)
from onedpy.backends.gpu.portable.elementwise import LONG_EPILOGUE
from onedpy.backends.gpu.portable.kernel import Kernel
from onedpy.backends.gpu.printer import Expr
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import ceil_div
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.formulas import DynamicRange
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Arithmetic, Elementwise, Problem
from onedpy.symbolic import gcd

HEADERS = ("reduce.h", "dynamic.h")
MAX_BOX_BITS = 4
MIN_BOX_BITS = 2
MAX_GROUP = 32768
"""The largest group that fits the registers of one block."""
MAX_SERIAL = 256
"""The most elements for one thread of the amax kernel. A larger group takes two launches."""


def fused_rows(device: KernelDevice, problem: Elementwise, scales: Operand) -> Kernel | None:
    """Scales and data in one pass, if each group is part of a row and fits a block's registers."""
    dst = problem.dst.desc
    last, extents = dst.rank - 1, scales.group_extents(dst.dims)
    length, group = dst.dims[last], extents[last]
    is_padded = any(o.desc.is_padded for o in problem.outputs)
    is_along_rows = all(n == 1 for n in extents[:last])
    if is_padded or not is_along_rows or problem.offsets or dst.is_empty:
        return None
    bits = [IndexBit(last, p) for p in range(MAX_BOX_BITS) if gcd(length, group) % (2 << p) == 0]
    if len(bits) < MIN_BOX_BITS or vector(dst)[:1] != bits[:1]:
        return None
    boxes = group >> len(bits)
    threads = min(THREADS, 1 << (boxes - 1).bit_length())
    each = ceil_div(boxes, threads)
    if group > MAX_GROUP or len(problem.stages) >= LONG_EPILOGUE:
        return None

    builder = KernelBuilder(device, problem)
    locate, position, count = _locate_group(builder, scales.desc)
    box = Box(builder, problem, bits, [*position[:last], Expr("column")])
    begin = position[last] * builder.size("boxes", boxes)
    end, row_end = begin + builder.size("boxes", boxes), builder.size("row", length // box.size)
    substitutions = {
        "groups": builder.size("groups", count),
        "locate_group": locate,
        "group_begin": begin,
        "group_end": f"({end} < {row_end} ? {end} : {row_end})",
        "load_box": box.load(),
        **box_substitutions(builder, problem, position),
        "store_box": box.store(replace(problem.dst, scales=None, zero_points=None)),
    }
    constants = {"BOX": box.size, "BOXES": each, "THREADS_PER_GROUP": threads}
    blocks = ceil_div(count * threads, THREADS)
    return builder.kernel(
        "quantize", blocks, constants | box_constants(problem), substitutions, HEADERS
    )


def box_substitutions(
    builder: KernelBuilder, problem: Problem, position: Sequence[Expr]
) -> dict[str, str]:
    """The statements of a kernel that quantises boxes, whose scale is at `position`."""
    return {
        "update_maxima": _update_maxima(builder, problem.dynamic_range),
        "declare_parameters": _declare_parameters(builder, problem.dynamic_range),
        "store_parameters": _store_parameters(builder, problem.dst, position),
    }


def box_constants(problem: Problem) -> dict[str, int]:
    """The constants that kernels/dynamic.h needs to quantise boxes."""
    is_narrow = problem.dst.dtype.bits <= 8 and problem.dst.dtype is not DataType.e8m0
    return {"NARROW_DST": int(is_narrow), "MAXIMA": problem.dynamic_range.sides}


def scales_only(
    device: KernelDevice, problem: Elementwise, scales: Operand, scratch: Scratchpad
) -> list[Kernel]:
    """Scales for any groups, from a pass over the values that stores none of them."""
    dst, sides = problem.dst.desc, problem.dynamic_range.sides
    if scales.desc.is_empty:
        return []
    extents = scales.group_extents(dst.dims)
    capacity = _threads_per_group(problem, extents) * MAX_SERIAL
    if math.prod(extents) <= capacity or problem.offsets:
        return [_amax(device, problem, extents)]
    # A few large groups would leave the device idle, so reduce chunks of them first, and then
    # reduce the chunks' results.
    chunks = list(extents)
    for d in dims_by_stride(dst):
        # A grouped dim is not chunked even if it has only one group, or else a longer one could
        # need less scratch.
        if not scales.varies(d) and scales.group(d) == 1:
            chunks[d] = min(extents[d], capacity)
        capacity = max(capacity // chunks[d], 1)
    wide = DataType.f64 if problem.arithmetic is Arithmetic.DOUBLE else DataType.f32
    *outer, columns = map(ceil_div, dst.dims, chunks)
    # Each chunk stores its greatest value and, for zero points, its least value beside it.
    extremes = Operand.book(scratch, "extremes", MemoryDesc([*outer, columns * sides], wide))
    groups = (*[1] * len(outer), sides)
    whole, *zero_points = (replace(operand, groups=groups) for operand in problem.outputs[1:])
    shape_only = Operand(extremes.name, extremes.desc.with_dtype(dst.dtype))
    target = Quantized(shape_only, whole, next(iter(zero_points), None))
    second = Elementwise(src=Quantized(extremes), dst=target, dynamic=True)
    return [
        _amax(device, problem, chunks, extremes),
        _amax(device, second, whole.group_extents(extremes.dims)),
    ]


def _amax(
    device: KernelDevice,
    problem: Elementwise,
    extents: Sequence[int],
    extremes: Operand | None = None,
) -> Kernel:
    """The kernel that reduces each block of `extents` elements.

    It stores the block's scale and zero point or, if `extremes` is given, its extreme values.
    """
    dims, rule, scales = problem.dst.desc.dims, problem.dynamic_range, problem.dst.scales
    assert scales
    grid = MemoryDesc(map(ceil_div, dims, extents), scales.dtype) if extremes else scales.desc
    builder = KernelBuilder(device, problem)
    locate, position, count = _locate_group(builder, grid)
    origin = [p * builder.size(("extent", d), extents[d]) for d, p in enumerate(position)]
    inner = {d: extents[d] for d in dims_by_stride(problem.src.desc) if extents[d] > 1}
    unravel, steps = builder.unravel("step", inner, len(dims))
    index = variables("i", len(dims))
    if extremes:
        results = _store_extremes(builder, rule, extremes, position)
    else:
        results = _declare_parameters(builder, rule)
        results += _store_parameters(builder, problem.dst, position)
    substitutions = {
        "groups": builder.size("groups", count),
        "valid_rows": builder.valid_rows(),
        "locate_group": locate,
        "is_group_in_dims": builder.within("scales", position, grid.dims),
        "is_group_valid": builder.is_valid_row(origin),
        "group_volume": builder.size("volume", math.prod(extents)),
        "locate_element": f"{unravel}\n{declare(index, map(Expr.__add__, origin, steps))}",
        "is_in_dims": builder.within("dims", index, dims),
        "is_valid_row": builder.is_valid_row(index),
        "compute": compute(builder, problem, lambda o: builder.load_code(o, index)),
        "update_maxima": _update_maxima(builder, rule),
        "store_results": results,
    }
    threads = _threads_per_group(problem, extents)
    constants = {"THREADS_PER_GROUP": threads, "MAXIMA": rule.sides}
    return builder.kernel(
        "amax", ceil_div(count * threads, THREADS), constants, substitutions, HEADERS
    )


def _threads_per_group(problem: Elementwise, extents: Sequence[int]) -> int:
    """The threads that reduce one group.

    If adjacent elements are in different groups, one thread is best, since its warp's loads
    coalesce.
    """
    volume = math.prod(extents)
    if volume < WARP or any(extents[d] == 1 for d in dims_by_stride(problem.src.desc)[:1]):
        return 1
    return WARP if volume < 4 * THREADS else THREADS


def _locate_group(builder: KernelBuilder, grid: MemoryDesc) -> tuple[str, list[Expr], int]:
    padded = grid.padded_dims
    extents = {d: padded[d] for d in reversed(range(len(padded))) if padded[d] > 1}
    return *builder.unravel("group", extents, len(padded)), math.prod(padded)


def _maxima(builder: KernelBuilder, rule: DynamicRange) -> list[Expr]:
    return [Expr(f"maxima[{side}]", builder.real) for side in range(rule.sides)]


def _update_maxima(builder: KernelBuilder, rule: DynamicRange) -> str:
    """Statements that take the value x into `maxima`."""
    pairs = zip(_maxima(builder, rule), rule.magnitudes(builder.math, builder.x), strict=True)
    return " ".join(f"{largest} = fmax({largest}, {size});" for largest, size in pairs)


def _declare_parameters(builder: KernelBuilder, rule: DynamicRange) -> str:
    """Statements that declare `scale_code`, the `scale` that it stands for, and `zero_point`."""
    maxima = _maxima(builder, rule)
    code = printer.encode(rule.scale(builder.math, maxima), rule.scales)
    text = f"const {printer.code_type(rule.scales)} scale_code = {code};\n"
    text += f"const real scale = {printer.decode('scale_code', rule.scales, builder.real)};\n"
    scale = Expr("scale", builder.real)
    zero_point = rule.zero_point(builder.math, maxima, scale) if rule.is_asymmetric else 0
    return f"{text}const real zero_point = {zero_point};\n"


def _store_parameters(builder: KernelBuilder, dst: Quantized, position: Sequence[Expr]) -> str:
    assert dst.scales
    codes = {dst.scales: "scale_code"}
    if points := dst.zero_points:
        codes[points] = printer.encode(Expr("zero_point", builder.real), points.dtype)
    return "\n".join(
        builder.store_code(operand, position, f"is_padding ? 0 : {code}")
        for operand, code in codes.items()
    )


def _store_extremes(
    builder: KernelBuilder, rule: DynamicRange, extremes: Operand, position: Sequence[Expr]
) -> str:
    *outer, column = position
    return "\n".join(
        builder.store_code(
            extremes,
            [*outer, column * rule.sides + side],
            printer.encode(-size if side else size, extremes.dtype),
        )
        for side, size in enumerate(_maxima(builder, rule))
    )
