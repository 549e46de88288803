"""Fills in kernels/windows.c, whose first lines explain lanes, runs, chunks and patches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partialmethod
from typing import Any, NamedTuple

import numpy as np

from onedpy.backends.gpu.device import KernelDevice
from onedpy.backends.gpu.portable.box import Box, IndexBit, displace
from onedpy.backends.gpu.portable.builder import KernelBuilder, declare, dims_by_stride, variables
from onedpy.backends.gpu.portable.kernel import Kernel
from onedpy.backends.gpu.portable.window_tile import choose_tile
from onedpy.backends.gpu.printer import CMath, Expr, decode, literal
from onedpy.memory.dtypes import DataType, convert
from onedpy.memory.layout import ceil_div
from onedpy.primitives import epilogue
from onedpy.primitives.epilogue import Load
from onedpy.primitives.formulas import Math
from onedpy.primitives.operand import Quantized
from onedpy.primitives.problem import Elementwise
from onedpy.primitives.taps import Extents, Grouped
from onedpy.primitives.windows import CHANNELS, Windows

THREADS = 128
TOTAL_TYPES = {DataType.s32: "int", DataType.s64: "i64", DataType.f32: "float"}


class TotalMath(CMath):
    """Implements `primitives.windows.WindowMath`."""

    maximum = partialmethod(CMath.call, "maximum")
    multiply_add = partialmethod(CMath.call, "multiply_add")


class Dividend(Expr):
    """A float that is divided by the kernel's `quotient`, since a tile shares its divisors."""

    def __truediv__(self, other: Expr | float) -> Expr:
        return Expr(f"quotient({self}, {literal(other, self.ctype)})", self.ctype)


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
        if builder.real == "float":
            builder.x = Dividend(builder.x.text, builder.real)
        self.ctype = TOTAL_TYPES.get(problem.total_type, "double")
        self.has_bare_integers = problem.total_type is DataType.s32 and problem.src.is_bare
        self.compares_codes = self.has_bare_integers and problem.selects
        """Whether a total holds an integer in its top bits, and anything in those below."""
        if self.compares_codes and not problem.src.dtype.min:
            self.ctype = "u32"
        self.math: Any = TotalMath(self.ctype, builder.arguments.scalar)
        self.index_math: Any = CMath("index_t", builder.arguments.scalar)
        self.origin = variables("o", len(problem.taps))
        self.rules = {d: r for d, r in enumerate(problem.taps) if r and d != self.tile.run_dim}
        """The rules of the dims along which a row has one tap."""

    def step(self) -> Kernel:
        tile, builder, dst = self.tile, self.builder, self.problem.dst
        outputs = self._box(self.problem.src, tile.run + tile.lanes, self.origin)
        steps = [1 << sum(bit.dim == d for bit in outputs.bits) for d in range(dst.desc.rank)]
        tiles = {d: dst.desc.dims[d] // steps[d] for d in dims_by_stride(dst.desc)}
        threads = math.prod(tiles.values())
        unravel, position = builder.unravel("tile", tiles, dst.desc.rank)
        origin = (p * step for p, step in zip(position, steps, strict=True))
        finish: Any = Finish(self.problem, Expr("(real)counts[e % RUN]", builder.real))
        substitutions = {
            "threads": builder.size("threads", threads),
            "locate_tile": f"{unravel}\n{declare(self.origin, origin)}",
            **self._totals(),
            "finish": outputs.apply([finish, *self.problem.stages]),
            "store_tile": outputs.store(dst),
        }
        blocks = ceil_div(threads, THREADS)
        return builder.kernel("windows", blocks, self._constants(), substitutions, threads=THREADS)

    def _constants(self) -> dict[str, object]:
        problem, tile, slide, fill = self.problem, self.tile, self.tile.window.slide, self._fill()
        has_factors = problem.weights or any(rule.has_weights for rule in self.rules.values())
        flags = {
            "IS_INTEGER": problem.total_type.is_integer,
            "IS_SINGLE": self.ctype == "float",
            "HAS_BARE_INTEGERS": self.has_bare_integers,
            "COMPARES_CODES": self.compares_codes,
            "IS_SIGNED": problem.src.dtype.min < 0,
            "IS_FILLED": fill is not None,
            "IS_TRANSPOSED": tile.window.transposed,
            "HAS_FACTORS": bool(has_factors),
        }
        return {name: int(flag) for name, flag in flags.items()} | {
            "total_t": self.ctype,
            "FILL": f"{fill or 0:#x}u",
            "LANES": 1 << len(tile.lanes),
            "SRC_LANES": 1 << len(tile.src_lanes),
            "RUN": 1 << len(tile.run),
            "CHUNK": 1 << len(tile.chunk),
            "CHUNKS": len(tile.chunks),
            "FIRST_CHUNK": tile.chunks.start,
            "ROWS": tile.rows,
            "TAPS": slide.taps,
            "STRIDE": slide.stride,
            "DILATION": slide.dilation,
            "BEFORE": slide.before,
            "SRC_BITS": problem.src.dtype.bits,
            "WEIGHTS_BITS": problem.inputs[-1].dtype.bits,
        }

    def _totals(self) -> dict[str, object]:
        """The substitutions that take src into the totals."""
        problem, tile = self.problem, self.tile
        at = [Expr(f"a{d}") if d in self.rules else o for d, o in enumerate(self.origin)]
        if tile.run_dim is not None:
            at[tile.run_dim] = tile.window.origin(at[tile.run_dim]) + Expr("(index_t)first")
        chunk = self._box(problem.src, tile.chunk + tile.src_lanes, at)
        # The loop over a group's channels is innermost, since it has no taps to skip.
        loops = sorted(self.rules.keys() - {tile.row_dim}, key=lambda d: (d == CHANNELS, d))
        unrolled = [d for d in (tile.row_dim, tile.run_dim) if d is not None]
        locate_row = ""
        if (d := tile.row_dim) is not None:
            locate_row = f"const index_t k{d} = row, a{d} = {self._coordinate(d)};"

        factor, load_weights = self._factor()
        total, term, each = (Expr(x, self.ctype) for x in ("total", "term", "factors[tap][lane]"))
        identity = 0 if self.ctype == "u32" else problem.identity(problem.total_type)
        element = problem.term(self._element(chunk, "chunk"))
        # A copy's values are codes, so they must not be extended by their sign.
        top = "(u32)totals[e]" if problem.is_copy else "totals[e]"
        return {
            "identity": literal(identity, self.ctype),
            "find_flips": self._find_flips(chunk.bits),
            "for_each_patch": "\n".join(map(self._loop, loops)),
            "locate_row": locate_row,
            "is_chunk_inside": " && ".join(self._is_inside(d, at[d]) for d in unrolled) or "true",
            "load_chunk": _load(chunk, "chunk"),
            "term": "integer_term(chunk, e)" if self.has_bare_integers else element,
            "load_weights": load_weights,
            "factor": factor,
            "add": problem.add(self.math, total, term, factor and each),
            "total": f"({top} >> (32 - SRC_BITS))" if self.compares_codes else top,
        }

    def _box(self, tensor: Quantized, bits: Sequence[IndexBit], origin: Sequence[Expr]) -> Box:
        return Box(self.builder, Elementwise(src=tensor, dst=self.problem.dst), bits, origin)

    def _fill(self) -> int | None:
        """A word of elements that leave a total as it is, if src's type has such a value."""
        problem, dtype = self.problem, self.problem.src.dtype
        may_be_infinite = problem.weights and not self.has_bare_integers
        if may_be_infinite or not problem.src.is_bare or dtype.bits > 32:
            return None
        neutral = problem.identity(dtype)
        stored = convert(np.array([neutral], np.float64), dtype)
        code = int(stored.view(f"u{stored.itemsize}")[0]) % (1 << dtype.bits)
        word = sum(code << at for at in range(0, 32, dtype.bits))
        return word if float(stored[0]) == neutral else None

    def _extents(self, dim: int) -> Extents:
        sizes = zip(Extents._fields, self.problem.extents(dim), strict=True)
        return Extents(*(self.builder.size((side, dim), n) for side, n in sizes))

    def _coordinate(self, dim: int) -> Any:
        rule = self.rules[dim]
        # An argument that is this large makes the indices 64 bits wide.
        self.builder.size(("reach", dim), rule.reach(self.problem.extents(dim)))
        return rule.coordinate(
            self.index_math, self.origin[dim], Expr(f"k{dim}"), self._extents(dim)
        )

    def _is_inside(self, dim: int, coordinate: object) -> str:
        if isinstance(self.problem.taps[dim], Grouped):
            return "true"
        return f"{coordinate} < {self._extents(dim).src}"

    def _loop(self, dim: int) -> str:
        """The head of a loop over the taps along a dim that lie in src."""
        count, tap, at = self.rules[dim].count(self._extents(dim)), f"k{dim}", f"a{dim}"
        unroll = "UNROLL" if isinstance(count, int) and count <= 2 else "\n#pragma unroll 1\n"
        return (
            f"{unroll} for (index_t {tap} = 0, {at}; {tap} < {count}; {tap}++) "
            f"if (({at} = {self._coordinate(dim)}), {self._is_inside(dim, at)})"
        )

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
            taps = (f"k{d}" if d in self.rules else "tap" if d > CHANNELS else "0" for d in later)
            lanes = [bit._replace(dim=0) for bit in self.tile.lanes]
            box = self._box(weights, lanes, [self.origin[CHANNELS], *map(Expr, taps)])
            return self._element(box, "weights"), _load(box, "weights")
        fractions = [
            rule.weight(self.index_math, self.origin[d], Expr(f"k{d}"), self._extents(d))
            for d, rule in self.rules.items()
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
