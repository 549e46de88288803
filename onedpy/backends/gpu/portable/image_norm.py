"""The kernel of an image norm that finds the statistics first, and then applies them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from onedpy.backends.gpu.device import KernelDevice
from onedpy.backends.gpu.portable.box import LINE_BYTES, Box, IndexBit, run_bits
from onedpy.backends.gpu.portable.builder import (
    THREADS,
    KernelBuilder,
    dims_by_stride,
    power_of_two_for,
)
from onedpy.backends.gpu.portable.kernel import Kernel
from onedpy.backends.gpu.printer import Expr
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import ceil_div
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives import epilogue
from onedpy.primitives.operand import Operand
from onedpy.primitives.problem import Arithmetic, Elementwise, Problem
from onedpy.primitives.rows import ImageNorm
from onedpy.symbolic import largest

CHUNK_ELEMENTS = 32
"""The elements that a thread loads at once."""
MAX_BOXES = 8
CHUNKS = 2
"""The chunks of a tile, unless a slab would then have more than MAX_PARTS tiles."""
MAX_PARTS = 512
LEAST_SUMMARIZED = 256
"""A tile has room for at least so many elements of each group, which bounds the scratch."""
SUMMARIES_AT_ONCE = 8
SLAB_BYTES = 4 << 20
"""Slabs are as wide as fits in this, to stay in the L2 cache, but at least a cache line wide."""
LAG_BYTES = 6 << 20
"""What is read between a slab's last summary and its first use, while they are merged."""
FUSED = STREAM_LOADS = STREAM_STORES = True
PHASES = ("SUMMARIZES", "MERGES", "APPLIES")


def headers(problem: Problem) -> list[str]:
    """What an image norm's kernel includes, beside the headers of any norm."""
    is_narrow = problem.dst.dtype.bits <= 16 and problem.arithmetic is Arithmetic.SINGLE
    return ["quick_logistic.h"] * (is_narrow and isinstance(problem, ImageNorm))


class Slabs(NamedTuple):
    """How a norm is cut up, in the words of kernels/image_norm.c."""

    view: Problem
    """The problem, with the dims that the other fields refer to."""
    bits: list[IndexBit]
    counts: Mapping[int, int]
    """The number of slabs along some dims, fastest first."""
    extents: Mapping[int, int]
    """The number of positions along the dims of a row, likewise."""
    groups: int = 1
    columns: int = 1
    channels: int = 1

    @classmethod
    def of(cls, problem: ImageNorm) -> Slabs:
        if (view := problem.interleaved) and (slabs := cls._side_by_side(problem, view)):
            return slabs
        src, order = problem.src.desc, dims_by_stride(problem.src.desc)
        axes = [d for d in order if d in problem.axes]
        bits = run_bits(axes[0], src.dtype, src.dims[axes[0]])
        extents = {d: src.dims[d] >> len(bits) * (d == axes[0]) for d in axes}
        return cls(problem, bits, {d: src.dims[d] for d in order if d not in axes}, extents)

    @classmethod
    def _side_by_side(cls, problem: ImageNorm, view: Problem) -> Slabs | None:
        """With the channels last, a slab is some whole groups that are also whole boxes."""
        src, size = view.src.desc, problem.src.desc.dims[2]
        channels = int(src.dims[1])
        bits = run_bits(1, src.dtype, channels)
        box = 1 << len(bits)
        unit, most = math.lcm(size, box), THREADS * min(size, box)
        widths = [n for n in range(unit, min(channels, most) + 1, unit) if channels % n == 0]
        if not widths:
            return None
        extents = {d: src.dims[d] for d in ((2, 0) if 0 in problem.axes else (2,))}
        wide = [n for n in widths if src.dtype.nbytes(n) >= LINE_BYTES] or widths[-1:]
        positions = math.prod(extents.values())
        width = next(
            (n for n in wide[::-1] if src.dtype.nbytes(n * positions) <= SLAB_BYTES), wide[0]
        )
        counts = {1: channels // width} | ({} if 0 in extents else {0: src.dims[0]})
        return cls(view, bits, counts, extents, width // size, width // box, box)

    @property
    def box(self) -> int:
        return 1 << len(self.bits)

    @property
    def boxes(self) -> int:
        return min(CHUNK_ELEMENTS // self.box, MAX_BOXES)

    @property
    def number(self) -> int:
        return math.prod(self.counts.values())

    @property
    def positions(self) -> int:
        return math.prod(self.extents.values())

    @property
    def part_positions(self) -> int:
        chunk = self.boxes * (THREADS // self.columns)
        least = max(
            CHUNKS, ceil_div(LEAST_SUMMARIZED * self.groups, chunk * self.columns * self.box)
        )
        return chunk * largest(least, ceil_div(self.positions, MAX_PARTS * chunk))

    @property
    def parts(self) -> int:
        return ceil_div(self.positions, self.part_positions)


class Buffers(NamedTuple):
    summaries: Operand
    normalizers: Operand
    counters: Operand

    @classmethod
    def book(cls, problem: ImageNorm, scratch: Scratchpad) -> Buffers:
        """Enough for any slabs, so that it does not shrink as a runtime dim grows."""
        real, rows = DataType.of(problem.arithmetic.value), problem.count
        summaries = rows * ceil_div(problem.length, LEAST_SUMMARIZED)
        return cls(
            Operand.book(scratch, "tiles", MemoryDesc([summaries, 3], real)),
            Operand.book(scratch, "normalizers", MemoryDesc([rows, 2], real)),
            Operand.book(scratch, "counters", MemoryDesc([rows], "s32")),
        )


def image_norm(device: KernelDevice, problem: ImageNorm, buffers: Buffers) -> list[Kernel]:
    slabs = Slabs.of(problem)
    if device.kind != "cuda" or not FUSED:
        return [_kernel(device, problem, slabs, buffers, (phase,)) for phase in PHASES]
    builder = KernelBuilder(device, problem)
    names = {
        "count": builder.size("count", slabs.number),
        "counters": builder.pointer(buffers.counters),
    }
    clear = builder.kernel("clear", ceil_div(slabs.number, THREADS), {}, names)
    return [clear, _kernel(device, problem, slabs, buffers, PHASES)]


def _kernel(
    device: KernelDevice,
    problem: ImageNorm,
    slabs: Slabs,
    buffers: Buffers,
    phases: tuple[str, ...],
) -> Kernel:
    view, is_fused = slabs.view, phases == PHASES
    builder, rank = KernelBuilder(device, problem), view.src.desc.rank
    locate_slab, slab = builder.unravel("slab", slabs.counts, rank)
    locate_position, position = builder.unravel("position", slabs.extents, rank)
    origin = [position[d] if d in slabs.extents else slab[d] for d in range(rank)]
    if view is not problem:
        origin[1] = origin[1] * slabs.columns + Expr("column")
    for bit in slabs.bits[:1]:
        origin[bit.dim] *= slabs.box
    box = Box(builder, Elementwise(src=view.src, dst=view.dst), slabs.bits, origin)

    tiles, lag = slabs.number * slabs.parts, 0
    if is_fused:
        tile_bytes = view.src.dtype.nbytes(slabs.part_positions * slabs.columns * slabs.box)
        lag = slabs.parts + ceil_div(LAG_BYTES, tile_bytes)
    load, store = box.load(), box.store(view.dst)
    substitutions = {
        **{name: builder.pointer(buffer) for name, buffer in buffers._asdict().items()},
        "tiles": builder.size("tiles", tiles),
        "lag": builder.size("lag", lag),
        "parts": builder.size("parts", slabs.parts),
        "positions": builder.size("positions", slabs.positions),
        "part_positions": builder.size("part_positions", slabs.part_positions),
        "locate_slab": locate_slab,
        "locate_position": locate_position,
        "load_box": load,
        "reload_box": load.replace("load_vector", "load_streaming")
        if is_fused and STREAM_LOADS
        else load,
        "eps": epilogue.value(builder.math, problem.eps),
        "apply_stages": box.apply(view.stages),
        "store_box": store.replace("store_vector", "store_streaming")
        if is_fused and STREAM_STORES
        else store,
    }
    per_group = THREADS // power_of_two_for(slabs.groups, THREADS)
    own = THREADS // slabs.columns * slabs.columns * slabs.channels // slabs.groups
    constants = {
        **{phase: int(phase in phases) for phase in PHASES},
        "BOX": slabs.box,
        "BOXES": slabs.boxes,
        "GROUPS": slabs.groups,
        "COLUMNS": slabs.columns,
        "CHANNELS": slabs.channels,
        "THREADS_PER_GROUP": per_group,
        "SHARES": ceil_div(own, per_group),
        "SUMMARIES_AT_ONCE": SUMMARIES_AT_ONCE,
        "IS_RMS": 0,
    }
    included = ["reduce.h", "norm.h", *headers(problem), *["arrivals.h"] * is_fused]
    blocks = slabs.number if phases == ("MERGES",) else tiles + lag
    return builder.kernel("image_norm", blocks, constants, substitutions, included)
