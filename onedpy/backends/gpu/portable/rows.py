"""The generated softmax, norm and reduction, which take every problem."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from onedpy.backends.gpu.device import KernelDevice
from onedpy.backends.gpu.portable import dynamic, image_norm
from onedpy.backends.gpu.portable.box import LINE_BYTES, Box, IndexBit, run_bits, vector
from onedpy.backends.gpu.portable.builder import (
    THREADS,
    KernelBuilder,
    dims_by_stride,
    power_of_two_for,
)
from onedpy.backends.gpu.portable.elementwise import LONG_EPILOGUE
from onedpy.backends.gpu.portable.generic import Generated
from onedpy.backends.gpu.portable.kernel import Kernel
from onedpy.backends.gpu.printer import Expr, literal
from onedpy.execution.implementation import Step, dispatch
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import RUNTIME, ceil_div
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives import epilogue
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Elementwise
from onedpy.primitives.rows import ImageNorm, Norm, Reduction, Rows, Softmax

BOXES_PER_THREAD = 2
"""A row gets enough threads, up to a block's, for each to have so many boxes."""
MAX_BOXES, MAX_CACHED = 16, 64
"""The most boxes, and the most elements, that a thread keeps in registers."""
CHUNK_ELEMENTS = 32
"""The elements that a thread loads at once from a row that is too long to be kept."""
MIN_COLUMN_RUN = 16
"""With so many neighbouring elements in different rows, a thread takes a row to itself."""
BUSY_THREADS = 1 << 17
"""Long rows are split into parts until there are so many threads."""
MAX_PARTS_PER_THREAD = 128
LEAST_IMAGE = 1 << 16
"""An image norm of fewer elements takes one launch, even if its reads do not coalesce."""
LONGEST_IMAGE_ROW = 4096
"""An image norm reads longer rows twice, which takes fewer instructions than keeping them."""
SUMMARY_BYTES = 24
"""The size of the largest summary, which is three doubles."""


class Phase(Enum):
    WHOLE = auto()
    STORES_PARTS = auto()
    MERGES_PARTS = auto()


class RowTiling(NamedTuple):
    """How threads share the rows, in the words of kernels/rows.c."""

    axes: list[int]
    """The dims of a row that are longer than 1, by rising stride."""
    bits: list[IndexBit]
    threads: int
    boxes: int
    is_cached: bool
    part_boxes: int
    parts: int

    @classmethod
    def of(cls, problem: Rows, max_cluster: int) -> RowTiling:
        src, order = problem.src.desc, dims_by_stride(problem.src.desc)
        axes = [d for d in order if d in problem.axes]
        # Neighbouring threads must read neighbouring elements, even if those are in other rows.
        is_across = order[:1] != axes[:1] and not problem.batch_invariant
        is_across = is_across and src.dims[order[0]] >= MIN_COLUMN_RUN
        bits = run_bits(axes[0], src.dtype, src.dims[axes[0]]) if axes and not is_across else []
        row_boxes = problem.length >> len(bits)
        threads = (
            1 if is_across else power_of_two_for(ceil_div(row_boxes, BOXES_PER_THREAD), THREADS)
        )
        most = min(MAX_BOXES, MAX_CACHED >> len(bits))
        if len(problem.stages) >= LONG_EPILOGUE:  # The stages are unrolled for each element.
            most = BOXES_PER_THREAD
        if 0 < row_boxes <= most * threads:
            boxes = _least_multiple(threads, row_boxes)
            return cls(axes, bits, threads, boxes, True, row_boxes, 1)
        boxes = min(most, CHUNK_ELEMENTS >> len(bits))
        fits_cluster = threads == THREADS and row_boxes <= most * threads * max_cluster
        if fits_cluster and not isinstance(problem, Reduction):
            parts = power_of_two_for(ceil_div(row_boxes, boxes * threads), max_cluster)
            part = ceil_div(row_boxes, parts)
            return cls(axes, bits, threads, _least_multiple(threads, part), True, part, parts)
        wanted = 1 if problem.batch_invariant else ceil_div(BUSY_THREADS, problem.count * threads)
        chunks = max(ceil_div(row_boxes, boxes * threads), 1)
        each = ceil_div(chunks, min(wanted, MAX_PARTS_PER_THREAD * threads))
        return cls(
            axes, bits, threads, boxes, False, each * boxes * threads, ceil_div(chunks, each)
        )

    def threads_per_scale(self, problem: Rows) -> int | None:
        """How many threads share a dynamic scale, if the kernel can compute the scales."""
        scales, dims = problem.dst.scales, problem.dst.desc.dims
        if not scales or not self.is_cached or self.parts > 1 or len(self.axes) != 1:
            return None
        extents, (axis,) = scales.group_extents(dims), self.axes
        if any(n != 1 for d, n in enumerate(extents) if d != axis):
            return None
        if not scales.varies(axis):
            return self.threads
        widths = (1 << place for place in range(self.threads.bit_length()))
        return next((n for n in widths if n << len(self.bits) == extents[axis]), None)


def _least_multiple(step: int, count: int) -> int:
    """How many steps cover `count`. Unlike a division, this guards a trace by a range of counts."""
    return next(n for n in itertools.count(1) if count <= n * step)


def _prefers_slabs(problem: ImageNorm, tiling: RowTiling) -> bool:
    _, groups, size, _ = problem.src.desc.dims
    elements = problem.length * (groups if problem.batch_invariant else problem.count)
    has_short_runs = problem.src.dtype.nbytes(size) < LINE_BYTES
    is_scattered = elements >= LEAST_IMAGE and has_short_runs and problem.interleaved
    return bool(is_scattered) or problem.length > LONGEST_IMAGE_ROW or not tiling.is_cached


class GenericRows(Generated[Rows]):
    def writes_dst(self, problem: Rows) -> bool:
        if isinstance(problem, Reduction):
            return super().writes_dst(problem)
        dst, tiling = problem.dst.desc, RowTiling.of(problem, self.device.max_cluster)
        if dst.is_empty or any(output.desc.is_padded for output in problem.outputs):
            return False
        if isinstance(problem, ImageNorm):
            return super().writes_dst(problem)
        has_whole_bytes = dst.dtype.bits >= 8 or any(b in tiling.bits for b in vector(dst)[:1])
        return has_whole_bytes and (not problem.dynamic or bool(tiling.threads_per_scale(problem)))

    def kernels(self, problem: Rows, scratch: Scratchpad) -> Sequence[Step]:
        if isinstance(problem, Norm) and (sums := problem.residual_dst) and sums.desc.is_padded:
            plain = Operand.book(scratch, "residual", MemoryDesc(sums.dims, sums.dtype))
            pad = Elementwise(src=Quantized(plain), dst=Quantized(sums))
            first = self.kernels(replace(problem, residual_dst=plain), scratch)
            return [*first, *dispatch(self.device, pad, scratch.nested("residual"))]
        tiling = RowTiling.of(problem, self.device.max_cluster)
        if isinstance(problem, ImageNorm):
            buffers = image_norm.Buffers.book(problem, scratch)
            if _prefers_slabs(problem, tiling):
                return image_norm.image_norm(self.device, problem, buffers)
        is_split = tiling.parts > 1 and not tiling.is_cached
        count = problem.count * tiling.parts if is_split else 0
        if self.declared.src.desc.is_runtime:
            count = self._book_for_other_shapes(problem, tiling, scratch)
        summaries = Operand.book(scratch, "summaries", MemoryDesc([count * SUMMARY_BYTES], "u8"))
        phases = [Phase.STORES_PARTS, Phase.MERGES_PARTS] if is_split else [Phase.WHOLE]
        return [_RowKernel(self.device, problem, tiling, p).build(summaries) for p in phases]

    def _book_for_other_shapes(self, problem: Rows, tiling: RowTiling, scratch: Scratchpad) -> int:
        """Book what a smaller shape might need, and give the most summaries that one might have."""
        dims, src = self.declared.src.desc.dims, problem.src.desc
        is_fixed = all(dims[d] != RUNTIME for d in problem.axes)
        if not is_fixed and (problem.dynamic or problem.dst.dtype.bits < 8):
            dispatch(self.device, problem.through_rows(scratch)[1], scratch.nested("dst"))
        is_contiguous = [src.axes[d].stride for d in problem.axes if dims[d] != 1] == [1]
        if is_fixed and tiling.is_cached:
            return 0
        return 2 * BUSY_THREADS // (THREADS if is_contiguous and src.strides else 1)


class _RowKernel:
    """Fills in kernels/rows.c. A placeholder that a variant does not use is left empty."""

    def __init__(
        self, device: KernelDevice, problem: Rows, tiling: RowTiling, phase: Phase
    ) -> None:
        self.problem, self.tiling, self.phase = problem, tiling, phase
        self.builder = builder = KernelBuilder(device, problem)
        src, axes = problem.src.desc, tiling.axes
        kept = {d: src.dims[d] for d in dims_by_stride(src) if d not in problem.axes}
        locate_row, self.row = builder.unravel("row", kept, src.rank)
        along = {d: src.dims[d] >> len(tiling.bits) * (d == axes[0]) for d in axes}
        locate_box, place = builder.unravel("box", along, src.rank)
        origin = [place[d] if d in axes else i for d, i in enumerate(self.row)]
        for d in axes[:1]:
            origin[d] *= 1 << len(tiling.bits)
        loads = Elementwise(src=problem.src, dst=problem.dst, stages=problem.prologue)
        self.box = Box(builder, loads, tiling.bits, origin)
        self.parts = defaultdict[str, object](str, locate_row=locate_row, locate_box=locate_box)
        self.constants: dict[str, object] = {
            "BOX": self.box.size,
            "BOXES": tiling.boxes,
            "THREADS_PER_GROUP": tiling.threads,
            "IS_CACHED": int(tiling.is_cached),
            "STORES_PARTS": int(phase is Phase.STORES_PARTS),
            "MERGES_PARTS": int(phase is Phase.MERGES_PARTS),
            "REDUCES": int(isinstance(problem, Reduction)),
            **image_norm.shortcuts(problem),
        }
        self.headers = ["reduce.h", f"{problem.kind}.h"]

    def build(self, summaries: Operand) -> Kernel:
        builder, problem, tiling = self.builder, self.problem, self.tiling
        only_merges = isinstance(problem, Reduction) and self.phase is Phase.MERGES_PARTS
        cluster, t = tiling.parts if tiling.is_cached else 1, Expr("t")
        has_parts = self.phase is not Phase.WHOLE and not only_merges
        groups = problem.count * (tiling.parts if has_parts else cluster)
        rows = builder.size("rows", problem.count)
        self.constants["CLUSTER"] = cluster
        self.parts.update(
            groups=builder.size("groups", groups),
            rows=rows,
            part=t // rows if has_parts else t % cluster if cluster > 1 else 0,
            row=t % rows if has_parts else t // cluster,
            part_boxes=builder.size("part_boxes", tiling.part_boxes),
            row_boxes=builder.size("row_boxes", problem.length >> len(tiling.bits)),
            load_box=self.box.load(),
        )
        if self.phase is not Phase.WHOLE:
            parts = builder.size("parts", tiling.parts)
            self.parts.update(parts=parts, summaries=builder.pointer(summaries))
        if isinstance(problem, Reduction):
            self._reduce(problem)
        else:
            self._normalize(problem)
        blocks = ceil_div(groups * tiling.threads, THREADS)
        kernel = builder.kernel("rows", blocks, self.constants, self.parts, self.headers)
        return kernel.needing(cluster=cluster)

    def _reduce(self, problem: Reduction) -> None:
        builder, real = self.builder, self.builder.real
        a, b, term, whole, length = (
            Expr(name, real) for name in ("a", "b", "values[e]", "whole", "length")
        )
        self.constants["IDENTITY"] = literal(problem.identity, real)
        self.constants["COMBINE(a, b)"] = problem.combine(builder.math, a, b)
        self.parts.update(
            take_terms=self.box.each(f"{term} = {problem.term(builder.math, term)};"),
            result=problem.finish(builder.math, whole, length),
            epilogue=builder.stages(problem.epilogue, builder.loader(self.row)),
            store=builder.store_code(problem.dst.data, self.row, builder.code()),
        )

    def _normalize(self, problem: Rows) -> None:
        box, dst = self.box, problem.dst
        if isinstance(problem, Norm):
            self.constants["IS_RMS"] = int(problem.rms)
            self.parts["eps"] = epilogue.value(self.builder.math, problem.eps)
            if problem.residual_dst:
                self.parts["store_residual"] = box.store(Quantized(problem.residual_dst))
        elif isinstance(problem, Softmax):
            self.constants["IS_LOG"], self.parts["eps"] = int(problem.log), 0
        if threads := problem.dynamic and self.tiling.threads_per_scale(problem):
            self._find_scales(threads)
            dst = replace(dst, scales=None, zero_points=None)
        # γ and β are usually not in any cache, and are not needed until the row has been reduced.
        vectors = (o for o in epilogue.operands(problem.stages) if o.dims != dst.desc.dims)
        self.parts.update(
            prefetch="".join(map(box.prefetch, vectors)),
            apply_stages=box.apply(problem.stages),
            store_box=box.store(dst),
        )

    def _find_scales(self, threads: int) -> None:
        problem, (axis,) = self.problem, self.tiling.axes
        assert problem.dst.scales
        position = [Expr("group") if d == axis else i for d, i in enumerate(self.row)]
        self.parts.update(dynamic.box_substitutions(self.builder, problem, position))
        self.constants |= dynamic.box_constants(problem) | {
            "THREADS_PER_SCALE": threads,
            "BOXES_PER_SCALE": 1 if problem.dst.scales.varies(axis) else self.tiling.boxes,
        }
        self.headers.append("dynamic.h")
