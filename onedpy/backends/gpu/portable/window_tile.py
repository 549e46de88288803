"""Chooses a thread's share of kernels/windows.c, whose first lines explain the words."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

from onedpy.backends.gpu.portable.box import IndexBit, run_bits
from onedpy.backends.gpu.portable.elementwise import LONG_EPILOGUE
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import ceil_div
from onedpy.primitives.geometry import Slide
from onedpy.primitives.taps import Grouped, Sliding
from onedpy.primitives.windows import CHANNELS, Windows, contiguous_dim

# A tile and its patch are unrolled, so these limits bound registers and compile time.
TILE_BITS = 5
SMALL_TILE_BITS = 3
"""The limit with a long epilogue, or with totals of 64 bits."""
STRIDED_TILE_BITS = 3
"""The limit where the lanes are not contiguous, and share only their index arithmetic."""
FILTER_LANE_BITS = 3
"""The limit on a convolution's lanes, each of which keeps a row of weights."""
RUN_BITS = 2
"""The limit on a run that is not contiguous. A longer one would save few more loads."""
SCALAR_RUN_BITS = 1
"""The limit on a contiguous run that has no vectors. A warp's loads would be too far apart."""
MAX_TAPS = 16
MAX_CHUNKS = 20
MAX_PATCH_WORDS = 64
MAX_PATCH_TERMS = 512

NO_SLIDE = Sliding(Slide(1))


class Tile(NamedTuple):
    """The index bits of a thread's outputs and of a chunk, and the dims whose taps are unrolled."""

    lanes: list[IndexBit]
    src_lanes: list[IndexBit]
    """There are none if the lanes belong to one group, and so read the same channel."""
    run: list[IndexBit]
    chunk: list[IndexBit]
    run_dim: int | None = None
    window: Sliding = NO_SLIDE
    row_dim: int | None = None
    rows: int = 1

    @property
    def chunks(self) -> range:
        """The chunks of a row, numbered from the run's origin in src."""
        places = [place >> len(self.chunk) for place in self.window.footprint(1 << len(self.run))]
        return range(places[0], places[-1] + 1)


def choose_tile(problem: Windows) -> Tile:
    """The longest run whose row is short enough, with a patch of rows if that fits."""
    tile = next(tile for tile in _tiles(problem) if len(tile.chunks) <= MAX_CHUNKS)
    loops = [d for d, rule in enumerate(problem.taps) if rule and d != tile.run_dim]
    if not loops or CHANNELS in loops or not (rule := problem.taps[loops[-1]]):
        return tile
    patch = tile._replace(row_dim=loops[-1], rows=rule.count(problem.extents(loops[-1])))
    # Lanes that share no taps with a run, and no weights, are given up for a patch.
    fewest = len(tile.lanes) if problem.weights or tile.run else 0
    for bits in reversed(range(fewest, len(tile.lanes) + 1)):
        narrower = patch._replace(lanes=tile.lanes[:bits], src_lanes=tile.src_lanes[:bits])
        if _fits(problem, narrower):
            return narrower
    return tile


def _tiles(problem: Windows) -> Iterator[Tile]:
    """Vectors go along the dim that is contiguous in src, and the other dim fills the tile."""
    src, dst, lane_dim = problem.src.desc, problem.dst.desc, problem.lane_dim
    fastest, is_grouped = contiguous_dim(src), isinstance(problem.taps[lane_dim], Grouped)
    limit = TILE_BITS if fastest == lane_dim else STRIDED_TILE_BITS
    if len(problem.epilogue) > LONG_EPILOGUE or problem.total_type.bits > 32:
        limit = SMALL_TILE_BITS
    width = problem.extents(lane_dim).dst if is_grouped else dst.dims[lane_dim]
    widest = run_bits(lane_dim, src.dtype, width)[: FILTER_LANE_BITS if problem.weights else limit]

    def tile(run: list[IndexBit], chunk: list[IndexBit], *window: Any) -> Tile:
        lanes = widest[: limit - len(run)]
        return Tile(lanes, [] if is_grouped else lanes, run, chunk, *window)

    dim = problem.run_dim
    if dim is not None and (window := cast("Sliding", problem.taps[dim])).slide.taps <= MAX_TAPS:
        stride, vector = window.slide.stride, run_bits(dim, src.dtype, src.dims[dim])
        if dim == fastest:
            run = run_bits(dim, dst.dtype, dst.dims[dim])[: limit if vector else SCALAR_RUN_BITS]
        else:  # The outputs of a strided pooling share too little to be worth their registers.
            room = min(limit - len(widest), RUN_BITS) if problem.weights or stride == 1 else 0
            run = run_bits(dim, DataType.s8, dst.dims[dim])[:room]
        for bits in reversed(range(len(run) + 1)):
            if not window.transposed or (1 << bits) % stride == 0:
                chunk = run_bits(dim, src.dtype, window.origin(1 << bits), src.dims[dim])
                yield tile(run[:bits], chunk if dim == fastest else [], dim, window)
    yield tile([], [])


def _fits(problem: Windows, tile: Tile) -> bool:
    """Whether a tile's patch is within the limits. Each load takes at least a word."""
    bits, lanes = problem.src.dtype.bits << len(tile.chunk), 1 << len(tile.src_lanes)
    is_vector = problem.lane_dim == contiguous_dim(problem.src.desc)
    words = ceil_div(bits * lanes, 32) if is_vector else ceil_div(bits, 32) * lanes
    terms = tile.rows * tile.window.slide.taps << len(tile.lanes + tile.run)
    return tile.rows * len(tile.chunks) * words <= MAX_PATCH_WORDS and terms <= MAX_PATCH_TERMS
