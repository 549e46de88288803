"""The kernel of an image norm that finds the statistics first, and then applies them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from onedpy.backends.gpu.device import KernelDevice
from onedpy.backends.gpu.portable.box import LINE_BYTES, Box, IndexBit, run_bits
from onedpy.backends.gpu.portable.builder import (
    THREADS,
    KernelBuilder,
    dims_by_stride,
    kernel_source,
    power_of_two_for,
)
from onedpy.backends.gpu.portable.elementwise import LONG_EPILOGUE
from onedpy.backends.gpu.portable.kernel import Kernel
from onedpy.backends.gpu.printer import Expr
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import ceil_div, round_up
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives import epilogue
from onedpy.primitives.operand import Operand
from onedpy.primitives.problem import Arithmetic, Elementwise, Problem
from onedpy.primitives.rows import ImageNorm
from onedpy.symbolic import largest

BLOCKS_PER_SM = 4
CHUNK_ELEMENTS, APPLY_ELEMENTS = 64, 32
"""The most elements that a thread loads at once, to summarise and to normalise them."""
TILE_BOXES = 8
"""A thread's boxes in one tile, unless a slab would then have too many tiles to merge."""
CLUSTER_TILE_BOXES = 12
"""The most boxes that it has in a cluster, whose tiles must stay in the L1 cache."""
MAX_CLUSTER = 8
"""A larger cluster waits so long for its slowest block that lagging is faster."""
MAX_PARTS, MAX_SUMMARIES = 512, 1 << 14
"""The most tiles of a slab, and the most summaries that they leave one block to merge."""
SUMMARIES_AT_ONCE = 8
LEAST_SUMMARIZED = 256
"""A tile whose summaries are stored has so many elements of each group, which bounds scratch."""
LEAST_LINES = 4
"""With the channels first, at least so many neighbouring threads read one channel."""
RUNS_BYTES = 32
"""Shared memory has room for the summaries of as many runs a thread as numbers fit in this."""
SLAB_BYTES = 128 << 10
"""With the channels last, slabs are as wide as fits in this, but at least a cache line wide."""
LAG_BYTES = 7 << 20
"""What is read between a slab's last summary and its first use, while they are merged."""
PHASES = ("SUMMARIZES", "MERGES", "APPLIES")


def shortcuts(problem: Problem) -> dict[str, int]:
    """The constants that an image norm's kernel has, beside those of any norm.

    A fast logistic function is well within the last place of 16 bits. It takes a fifth of the time,
    which decides whether a norm with SiLU keeps up with memory.
    """
    is_narrow = problem.dst.dtype.bits <= 16 and problem.arithmetic is Arithmetic.SINGLE
    return {"PREFERS_FAST_LOGISTIC": 1} if is_narrow and isinstance(problem, ImageNorm) else {}


class Slabs(NamedTuple):
    """How a norm is cut up, in the words of kernels/image_norm.c."""

    view: Problem
    """The problem, with the dims that the other fields refer to."""
    bits: list[IndexBit]
    counts: Mapping[int, int]
    """The number of slabs along some dims, fastest first."""
    extents: Mapping[int, int]
    """The number of a slab's positions along some dims, likewise."""
    groups: int = 1
    columns: int = 1
    runs: int = 1
    are_columns_apart: bool = False
    """Whether the columns are the channels of a group, each of which is contiguous."""

    @classmethod
    def of(cls, problem: ImageNorm) -> Slabs:
        if (view := problem.interleaved) and (slabs := cls._side_by_side(problem, view)):
            return slabs
        src, order = problem.src.desc, dims_by_stride(problem.src.desc)
        axes = [d for d in order if d in problem.axes]
        bits = run_bits(axes[0], src.dtype, src.dims[axes[0]])
        extents = {d: src.dims[d] >> len(bits) * (d == axes[0]) for d in axes}
        counts, size = {d: src.dims[d] for d in order if d not in axes}, src.dims[2]
        # A thread that keeps to one channel divides no index, and loads γ and β once.
        if axes == [3, 2] and size * LEAST_LINES <= THREADS <= size * extents[3]:
            columns = int(extents.pop(2))
            return cls(problem, bits, counts, extents, columns=columns, are_columns_apart=True)
        return cls(problem, bits, counts, extents)

    @classmethod
    def _side_by_side(cls, problem: ImageNorm, view: Problem) -> Slabs | None:
        """With the channels last, a slab is some whole groups that are also whole boxes."""
        src = view.src.desc
        channels, size = int(src.dims[1]), int(problem.src.desc.dims[2])
        most_runs = RUNS_BYTES // DataType.of(problem.arithmetic.value).nbytes(1)
        bits = run_bits(1, src.dtype, channels, most_runs * size)
        box = 1 << len(bits)
        unit, most = math.lcm(size, box), min(THREADS * min(size, box), channels)
        widths = [n for n in range(unit, most + 1, unit) if channels % n == 0]
        if not widths:
            return None
        extents = {d: src.dims[d] for d in ((2, 0) if 0 in problem.axes else (2,))}
        widths = [n for n in widths if src.dtype.nbytes(n) >= LINE_BYTES] or widths[-1:]
        positions = math.prod(extents.values())
        fitting = (n for n in reversed(widths) if src.dtype.nbytes(n * positions) <= SLAB_BYTES)
        width = next(fitting, widths[0])
        counts = {1: channels // width} | ({} if 0 in extents else {0: src.dims[0]})
        runs = box // math.gcd(size, box)
        return cls(view, bits, counts, extents, width // size, width // box, runs)

    @property
    def box(self) -> int:
        return 1 << len(self.bits)

    @property
    def number(self) -> int:
        return math.prod(self.counts.values())

    @property
    def positions(self) -> int:
        return math.prod(self.extents.values())

    @property
    def lines(self) -> int:
        """The positions that a block covers with one box a thread. Two boxes fill a sector."""
        lines = THREADS // self.columns
        return lines - lines % 2 if self.are_columns_apart else lines


class Tiles(NamedTuple):
    """How blocks share a slab: as `parts` tiles of so many positions, in chunks of `boxes`."""

    parts: int
    positions: int
    boxes: int
    cluster: int = 0
    """The blocks of a cluster that has a whole slab, or 0 if a slab is too large for that."""

    @classmethod
    def of(cls, slabs: Slabs, max_cluster: int) -> Tiles:
        lines, most = slabs.lines, min(CHUNK_ELEMENTS // slabs.box, TILE_BOXES)
        blocks = ceil_div(slabs.positions, CLUSTER_TILE_BOXES * lines)
        if blocks <= min(max_cluster, MAX_CLUSTER):
            parts = power_of_two_for(blocks, MAX_CLUSTER)
            positions = ceil_div(slabs.positions, parts)
            return cls(parts, positions, _evenly(int(ceil_div(positions, lines)), most), parts)
        per_group = lines * slabs.columns * slabs.box // slabs.groups
        least = max(TILE_BOXES, ceil_div(LEAST_SUMMARIZED, per_group))
        parts = min(MAX_PARTS, MAX_SUMMARIES // slabs.groups)
        positions = round_up(largest(least, ceil_div(slabs.positions, parts * lines)), most) * lines
        return cls(ceil_div(slabs.positions, positions), positions, most)


def _evenly(count: int, most: int) -> int:
    """The size of the fewest equal chunks, of up to `most`, that cover `count`."""
    return ceil_div(count, ceil_div(count, most))


class Buffers(NamedTuple):
    summaries: Operand
    normalizers: Operand
    counters: Operand

    @classmethod
    def book(cls, problem: ImageNorm, scratch: Scratchpad) -> Buffers:
        """Enough for any tiles, so that it does not shrink as a runtime dim grows."""
        real, rows = DataType.of(problem.arithmetic.value), problem.count
        summaries = rows * ceil_div(problem.length, LEAST_SUMMARIZED)
        return cls(
            Operand.book(scratch, "tiles", MemoryDesc([summaries, 3], real)),
            Operand.book(scratch, "normalizers", MemoryDesc([rows, 2], real)),
            Operand.book(scratch, "counters", MemoryDesc([rows], "s32")),
        )


def image_norm(device: KernelDevice, problem: ImageNorm, buffers: Buffers) -> list[Kernel]:
    slabs = Slabs.of(problem)
    tiles = Tiles.of(slabs, device.max_cluster)
    kernel = partial(_kernel, device, problem, slabs, tiles, buffers)
    if tiles.cluster:
        return [kernel(PHASES).needing(cluster=tiles.cluster)]
    if not device.arrivals:
        return [kernel((phase,)) for phase in PHASES]
    builder = KernelBuilder(device, problem)
    count, counters = builder.size("count", slabs.number), builder.pointer(buffers.counters)
    names = {"count": count, "counters": counters}
    return [builder.kernel("clear", ceil_div(slabs.number, THREADS), {}, names), kernel(PHASES)]


def _kernel(
    device: KernelDevice,
    problem: ImageNorm,
    slabs: Slabs,
    tiles: Tiles,
    buffers: Buffers,
    phases: tuple[str, ...],
) -> Kernel:
    view, builder = slabs.view, KernelBuilder(device, problem)
    src, is_lagging = view.src.desc, phases == PHASES and not tiles.cluster
    locate_slab, slab = builder.unravel("slab", slabs.counts, src.rank)
    locate_position, position = builder.unravel("position", slabs.extents, src.rank)
    origin = [position[d] if d in slabs.extents else slab[d] for d in range(src.rank)]
    if slabs.are_columns_apart:
        origin[2] = Expr("column")
    elif slabs.columns > 1:
        origin[1] = origin[1] * slabs.columns + Expr("column")
    for bit in slabs.bits[:1]:
        origin[bit.dim] *= slabs.box
    box = partial(Box, builder, Elementwise(src=view.src, dst=view.dst), slabs.bits, origin)
    last_use = box(streamed=(view.src.data, view.dst.data) if is_lagging else ())

    count = slabs.number * tiles.parts
    tile_bytes = src.dtype.nbytes(tiles.positions * slabs.columns * slabs.box)
    lag = tiles.parts + ceil_div(LAG_BYTES, tile_bytes) if is_lagging else 0
    sizes = {"tiles": count, "lag": lag, "parts": tiles.parts}
    sizes |= {"positions": slabs.positions, "part_positions": tiles.positions}
    substitutions = {
        **{name: builder.pointer(buffer) for name, buffer in buffers._asdict().items()},
        **{name: builder.size(name, size) for name, size in sizes.items()},
        "locate_slab": locate_slab,
        "locate_position": locate_position,
        "load_box": box().load(),
        "reload_box": last_use.load(),
        "eps": epilogue.value(builder.math, problem.eps),
        "apply_stages": box().apply(view.stages),
        "store_box": last_use.store(view.dst),
    }
    is_long = len(view.stages) >= LONG_EPILOGUE  # The stages are unrolled for each element.
    constants = {
        **{phase: int(phase in phases) for phase in PHASES},
        "CLUSTER": tiles.cluster,
        "BLOCKS_PER_SM": BLOCKS_PER_SM,
        "BOX": slabs.box,
        "BOXES": tiles.boxes,
        "APPLY_BOXES": 1 if is_long else _evenly(tiles.boxes, APPLY_ELEMENTS // slabs.box),
        "GROUPS": slabs.groups,
        "COLUMNS": slabs.columns,
        "LINES": slabs.lines,
        "ARE_COLUMNS_APART": int(slabs.are_columns_apart),
        "RUNS": slabs.runs,
        "THREADS_PER_GROUP": THREADS // power_of_two_for(slabs.groups, THREADS),
        "SUMMARIES_AT_ONCE": SUMMARIES_AT_ONCE,
        "IS_RMS": 0,
        **shortcuts(problem),
    }
    template = device.arrivals + kernel_source("image_norm.c")
    blocks = slabs.number if phases == ("MERGES",) else count + lag
    kernel = builder.kernel(
        "image_norm", blocks, constants, substitutions, ["reduce.h", "norm.h"], template=template
    )
    return kernel.needing(may_contract=not problem.batch_invariant)
