"""Fills in kernels/windows.c, whose first lines explain lanes, runs and chunks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partialmethod
from typing import Any, NamedTuple, cast

from onedpy.backends.gpu.device import KernelDevice
from onedpy.backends.gpu.portable.box import Box, IndexBit, displace, run_bits
from onedpy.backends.gpu.portable.builder import KernelBuilder, declare, dims_by_stride, variables
from onedpy.backends.gpu.portable.elementwise import LONG_EPILOGUE
from onedpy.backends.gpu.portable.kernel import Kernel
from onedpy.backends.gpu.printer import CMath, Expr, decode, literal
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import ceil_div
from onedpy.primitives import epilogue
from onedpy.primitives.epilogue import Load
from onedpy.primitives.formulas import Math
from onedpy.primitives.geometry import Slide
from onedpy.primitives.operand import Quantized
from onedpy.primitives.problem import Elementwise
from onedpy.primitives.taps import Extents, Grouped, Sliding
from onedpy.primitives.windows import CHANNELS, Windows, contiguous_dim

THREADS = 128
TOTAL_TYPES = {DataType.s32: "int", DataType.s64: "i64", DataType.f32: "float"}

# A tile and its row are unrolled, so these limits bound registers and compile time.
TILE_BITS = 5
SMALL_TILE_BITS = 3
"""The limit with a long epilogue, or with totals of 64 bits."""
MAX_TAPS = 16
MAX_CHUNKS = 20
MAX_FACTORS = 64
RUN_BITS = 2
"""The limit on a run that is not contiguous. A longer one would save few more loads."""
SCALAR_TILE_BITS = 3
"""Lanes that are not contiguous still share their index arithmetic, and fill a tile up to this."""

CHUNK_BONUS = 1
NO_SLIDE = Sliding(Slide(1))


class Tile(NamedTuple):
    """The index bits of a thread's outputs and of a chunk."""

    lanes: list[IndexBit]
    run: list[IndexBit]
    chunk: list[IndexBit]
    run_dim: int | None = None
    """The dim whose window is unrolled, if any."""
    window: Sliding = NO_SLIDE

    @property
    def chunks(self) -> range:
        """The chunks of a row, numbered from the run's origin in src."""
        places = [place >> len(self.chunk) for place in self.window.footprint(1 << len(self.run))]
        return range(places[0], places[-1] + 1)


def choose_tile(problem: Windows) -> Tile:
    """Vectors go along the dim that is contiguous in src, and the other dim fills the tile."""
    src, dst, taps = problem.src.desc, problem.dst.desc, problem.taps
    is_small = len(problem.epilogue) > LONG_EPILOGUE or problem.total_type.bits > 32
    limit, fastest = SMALL_TILE_BITS if is_small else TILE_BITS, contiguous_dim(src)
    run_dim, lane_dim = problem.run_dim, problem.lane_dim
    window = NO_SLIDE if run_dim is None else cast("Sliding", taps[run_dim])
    width = problem.extents(lane_dim).dst if taps[lane_dim] else dst.dims[lane_dim]
    lanes = run_bits(lane_dim, src.dtype, width)[:limit]
    while problem.weights and lanes and window.slide.taps << len(lanes) > MAX_FACTORS:
        lanes.pop()

    def with_run(bits: Sequence[IndexBit]) -> Tile:
        step = window.origin(1 << len(bits))
        is_contiguous = fastest == run_dim
        chunk = run_bits(fastest, src.dtype, step, src.dims[fastest]) if is_contiguous else []
        room = (
            limit
            if fastest == lane_dim
            else min(limit, SCALAR_TILE_BITS + bool(chunk) * CHUNK_BONUS)
        )
        return Tile(lanes[: max(room - len(bits), 0)], list(bits), chunk, run_dim, window)

    if run_dim is not None and window.slide.taps <= MAX_TAPS:
        most = limit if fastest == run_dim else min(RUN_BITS, limit - len(lanes))
        run = run_bits(run_dim, dst.dtype if fastest == run_dim else DataType.s8, dst.dims[run_dim])
        for length in reversed(range(len(run[:most]) + 1)):
            is_regular = not window.transposed or (1 << length) % window.slide.stride == 0
            if is_regular and len((tile := with_run(run[:length])).chunks) <= MAX_CHUNKS:
                return tile
    return Tile(lanes if fastest == lane_dim else lanes[:SCALAR_TILE_BITS], [], [])


class TotalMath(CMath):
    """Implements `primitives.windows.WindowMath`."""

    maximum = partialmethod(CMath.call, "maximum")
    multiply_add = partialmethod(CMath.call, "multiply_add")


class Finish(NamedTuple):
    """`Windows.finish` as a stage, so that a box loads what it reads in vectors."""

    problem: Windows
    taps: Expr

    def apply(self, m: Math, x: Expr, load: Load) -> Any:
        return self.problem.finish(m, x, self.taps, load)


class WindowKernel:
    """In the source, the tile starts at o0, o1, …, and the taps k0, k1, … read at a0, a1, …"""

    def __init__(self, device: KernelDevice, problem: Windows) -> None:
        self.problem, self.tile = problem, choose_tile(problem)
        self.builder = builder = KernelBuilder(device, problem)
        self.ctype = TOTAL_TYPES.get(problem.total_type, "double")
        self.has_bare_integers = problem.total_type is DataType.s32 and problem.src.is_bare
        self.compares_codes = self.has_bare_integers and problem.selects
        """Whether a total holds an integer in its top bits, and anything in those below."""
        if self.compares_codes and not problem.src.dtype.min:
            self.ctype = "u32"
        self.math: Any = TotalMath(self.ctype, builder.arguments.scalar)
        self.index_math: Any = CMath("index_t", builder.arguments.scalar)
        self.origin = variables("o", len(problem.taps))
        rules = ((d, rule) for d, rule in enumerate(problem.taps) if d != self.tile.run_dim)
        # The loop over a group's channels is innermost, since it has no taps to skip.
        self.loops = dict(sorted(((d, r) for d, r in rules if r), key=lambda p: p[0] == CHANNELS))

    def step(self) -> Kernel:
        problem, tile, builder, dst = self.problem, self.tile, self.builder, self.problem.dst
        outputs = self._box(problem.src, tile.run + tile.lanes, self.origin)
        steps = [1 << sum(bit.dim == d for bit in outputs.bits) for d in range(dst.desc.rank)]
        tiles = {d: dst.desc.dims[d] // steps[d] for d in dims_by_stride(dst.desc)}
        threads = math.prod(tiles.values())
        unravel, position = builder.unravel("tile", tiles, dst.desc.rank)
        origin = (p * step for p, step in zip(position, steps, strict=True))

        # The lanes of a group all read the same channel.
        src_lanes = [] if problem.weights and CHANNELS in self.loops else tile.lanes
        chunk = self._box(problem.src, tile.chunk + src_lanes, self._chunk_origin())
        factor, load_weights = self._factor()
        total, term, each = (Expr(x, self.ctype) for x in ("total", "term", "factors[tap][lane]"))
        finish: Any = Finish(problem, Expr("(real)counts[e % RUN]", builder.real))
        src_type, identity = problem.src.dtype, problem.identity(problem.total_type)
        element = self._element(chunk, "chunks[c]")
        substitutions = {
            "threads": builder.size("threads", threads),
            "locate_tile": f"{unravel}\n{declare(self.origin, origin)}",
            "identity": literal(0 if self.ctype == "u32" else identity, self.ctype),
            "find_flips": self._find_flips(chunk.bits),
            "for_each_row": "\n".join(map(self._loop, self.loops)),
            "is_chunk_inside": self._is_inside(tile.run_dim, chunk.origin),
            "load_chunk": _load(chunk, "chunks[c]"),
            "term": "integer_term(chunks[c], e)"
            if self.has_bare_integers
            else problem.term(element),
            "total": f"(totals[e] >> {32 - src_type.bits})" if self.compares_codes else "totals[e]",
            "load_weights": load_weights,
            "factor": factor,
            "add": problem.add(self.math, total, term, factor and each),
            "finish": outputs.apply([finish, *problem.stages]),
            "store_tile": outputs.store(dst),
        }
        slide = tile.window.slide
        constants = {
            "total_t": self.ctype,
            "IS_INTEGER": int(problem.total_type.is_integer),
            "IS_SINGLE": int(self.ctype == "float"),
            "HAS_BARE_INTEGERS": int(self.has_bare_integers),
            "IS_SIGNED": int(src_type.min < 0),
            "SELECTS": int(problem.selects),
            "FILL": self._fill(),
            "LANES": 1 << len(tile.lanes),
            "SRC_LANES": 1 << len(src_lanes),
            "RUN": 1 << len(tile.run),
            "CHUNK": 1 << len(tile.chunk),
            "CHUNKS": len(tile.chunks),
            "FIRST_CHUNK": tile.chunks.start,
            "TAPS": slide.taps,
            "STRIDE": slide.stride,
            "DILATION": slide.dilation,
            "BEFORE": slide.before,
            "IS_TRANSPOSED": int(tile.window.transposed),
            "HAS_FACTORS": int(factor is not None),
            "SRC_BITS": problem.src.dtype.bits,
            "WEIGHTS_BITS": problem.inputs[-1].dtype.bits,
        }
        blocks = ceil_div(threads, THREADS)
        return builder.kernel("windows", blocks, constants, substitutions, threads=THREADS)

    def _box(self, tensor: Quantized, bits: Sequence[IndexBit], origin: Sequence[Expr]) -> Box:
        return Box(self.builder, Elementwise(src=tensor, dst=self.problem.dst), bits, origin)

    def _fill(self) -> str:
        """The word that stands for integers outside src."""
        dtype = self.problem.src.dtype
        lowest = -int(dtype.min) if self.compares_codes else 0
        return f"{sum(lowest << at for at in range(0, 32, dtype.bits)):#x}u"

    def _extents(self, dim: int) -> Extents:
        sizes = zip(Extents._fields, self.problem.extents(dim), strict=True)
        return Extents(*(self.builder.size((side, dim), n) for side, n in sizes))

    def _is_inside(self, dim: int | None, index: Sequence[Expr]) -> str:
        if dim is None or isinstance(self.problem.taps[dim], Grouped):
            return "true"
        return f"{index[dim]} < {self._extents(dim).src}"

    def _loop(self, dim: int) -> str:
        """The head of a loop over the taps along a dim that lie in src."""
        rule, extents, tap = self.loops[dim], self._extents(dim), Expr(f"k{dim}")
        # An argument that large makes the indices 64 bits wide.
        self.builder.size(("reach", dim), rule.reach(self.problem.extents(dim)))
        coordinate = rule.coordinate(self.index_math, self.origin[dim], tap, extents)
        is_inside = self._is_inside(dim, variables("a", len(self.origin)))
        count = rule.count(extents)
        unroll = "UNROLL" if isinstance(count, int) and count <= 2 else "\n#pragma unroll 1\n"
        return (
            f"{unroll} for (index_t {tap} = 0, a{dim}; {tap} < {count}; {tap}++) "
            f"if ((a{dim} = {coordinate}), {is_inside})"
        )

    def _chunk_origin(self) -> list[Expr]:
        origin = [Expr(f"a{d}") if d in self.loops else o for d, o in enumerate(self.origin)]
        if (d := self.tile.run_dim) is not None:
            origin[d] = self.tile.window.origin(origin[d]) + Expr("(index_t)first")
        return origin

    def _element(self, box: Box, words: str) -> Expr:
        """The dequantised element e of a box, whose codes `_load` has put into `words`."""
        tensor, bits = box.problem.src, box.problem.src.dtype.bits
        x = decode(f"get_bits({words}, e * {bits}, {bits})", tensor.dtype, self.ctype)
        load = self.builder.loader(displace(box.origin, "e", box.bits), self.ctype)
        value: Expr = epilogue.apply(epilogue.dequantization(tensor), self.math, x, load)
        return value

    def _factor(self) -> tuple[Expr | None, str]:
        """What multiplies the taps of lane e, if anything, and the statements that it needs."""
        if weights := self.problem.weights:
            later = range(CHANNELS, len(self.origin))
            taps = (f"k{d}" if d in self.loops else "tap" if d > CHANNELS else "0" for d in later)
            lanes = [bit._replace(dim=0) for bit in self.tile.lanes]
            box = self._box(weights, lanes, [self.origin[CHANNELS], *map(Expr, taps)])
            return self._element(box, "weights"), _load(box, "weights")
        fractions = [
            rule.weight(self.index_math, self.origin[d], Expr(f"k{d}"), self._extents(d))
            for d, rule in self.loops.items()
            if rule.has_weights
        ]
        product = " * ".join(f"((total_t){above} / (total_t){below})" for above, below in fractions)
        return Expr(product, self.ctype) if product else None, ""

    def _find_flips(self, bits: Sequence[IndexBit]) -> str:
        scales, width = self.problem.reversing_scales, self.problem.src.dtype.bits
        if not scales:
            return ""
        box = self._box(Quantized(scales), bits, self.origin)
        is_negative = f"{self.builder.loader(box.index)(scales)} < 0"
        ones = f"{(1 << width) - 1}u"
        return box.each(f"put_bits(flips, e * {width}, {width}, {is_negative} ? {ones} : 0);")


def _load(box: Box, words: str) -> str:
    """Statements that put the codes of a box's elements into `words`, in their order."""
    data = box.problem.src.data
    vector, bits = box.vector(data), data.dtype.bits
    if vector and vector == box.bits[: len(vector)]:
        return box.load_codes(data, words)
    code = box.builder.load_code(data, box.index)
    return box.each(f"put_bits({words}, e * {bits}, {bits}, {code});")
