"""The register-blocked microkernel, which all matmuls of one instruction set and type share.

All operands are 32-bit words. A word of src or weights holds one f32, two s16 or four bytes
along K, which is what one multiply-add consumes: one *step*. A word of the sums is one f32 or s32.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from onedpy.backends.cpu.kernels.panels import PANEL, PANEL_BYTES, WORD
from onedpy.backends.cpu.kernels.pieces import START, Piece, Scaling, staged
from onedpy.jit.code import (
    CACHE_LINE,
    F32,
    I8,
    I16,
    I32,
    I64,
    POINTER,
    Code,
    Index,
    Type,
    Value,
    vector,
)
from onedpy.jit.isa import AVX2, AVX512, NEON_DOT, Isa
from onedpy.memory.dtypes import DataType

# Six rows of accumulators fill three quarters of the registers: 4 vectors a row of 32 registers, or
# 2 of 16.
TILE_ROWS = 6
UNROLL = 4  # The steps in one iteration of the K loop. A matmul's are multiples of it.


@dataclass(frozen=True)
class Microkernel:
    """The microkernel's multiply-add instruction, and the register tile that it works on."""

    isa: Isa
    is_integer: bool
    signed_src: bool = False  # It is set only where a step multiplies bytes.
    # AVX2's byte instruction saturates at 16 bits, which UNROLL steps of 4-bit weights never reach.
    sums_in_halves: bool = False
    # Whether src's rows are the field `src_pitch` apart, and have any number of steps.
    is_strided: bool = False

    @staticmethod
    def for_integers(isa: Isa, src: DataType, weights: DataType) -> Microkernel:
        sums_in_halves = isa == AVX2 and weights.bits == 4
        has_bytes = isa.dot_length == 4 or sums_in_halves
        return Microkernel(isa, True, has_bytes and src is not DataType.u8, sums_in_halves)

    @property
    def element(self) -> Type:
        return I32 if self.is_integer else F32

    @property
    def k_per_step(self) -> int:
        """The elements of K in one step."""
        return 4 if self.sums_in_halves else self.isa.dot_length if self.is_integer else 1

    @property
    def signed_weights(self) -> bool:
        """x86 multiplies signed bytes by unsigned ones, and Arm by bytes of their own kind."""
        return self.signed_src == (self.isa == NEON_DOT)

    @property
    def chain(self) -> int:
        """The most steps that `multiply_row` should be given at once."""
        return UNROLL if self.sums_in_halves else 1

    @property
    def tile_n(self) -> int:
        """The columns of a register tile."""
        return self.isa.registers // 8 * self.isa.lanes

    @property
    def block_steps(self) -> int:
        """The steps in a block of K: as many as keep a tile's weights in the L1 cache."""
        return 128 if self.tile_n == PANEL else 256

    @property
    def block_length(self) -> int:
        """The elements of K in a block."""
        return self.block_steps * self.k_per_step

    def zeros(self, code: Code, count: int) -> list[Value]:
        return [code.constant(0, self.element, self.isa.lanes)] * count

    def start(self, piece: Piece, row: Value, height: int, vectors: int) -> list[Value]:
        """The tile for a piece. Integers begin by undoing the decoder's shift of the weights."""
        if not self.is_integer:
            return self.zeros(row.code, height * vectors)
        starts = (piece.by_row(START, row + i).splat(self.isa.lanes) for i in range(height))
        return [start for start in starts for _ in range(vectors)]

    def multiply_row(
        self, steps: Iterable[tuple[Value, Sequence[Value]]], totals: Sequence[Value]
    ) -> list[Value]:
        """Add to a row of a tile. Each step is a word of src and the vectors that it multiplies."""
        code, lanes = totals[0].code, self.isa.lanes
        row = [code.constant(0, I16, 2 * lanes)] * len(totals) if self.sums_in_halves else totals
        for word, line in steps:
            src = word.splat(lanes)
            row = [self._multiply_add(src, *pair) for pair in zip(line, row, strict=True)]
        if not self.sums_in_halves:
            return list(row)
        ones = code.constant(1, I16, 2 * lanes)
        return [_add_pairs(total, halves, ones) for total, halves in zip(totals, row, strict=True)]

    def _multiply_add(self, src: Value, weights: Value, total: Value) -> Value:
        code = total.code
        if not self.is_integer:
            return code.multiply_add(src, weights, total)
        unsigned, signed = (weights, src) if self.signed_src else (src, weights)
        if self.isa == AVX512:
            name = "llvm.x86.avx512.vpdpbusd.512"
            return code.intrinsic(name, total.type, total, unsigned, signed)
        if self.isa == NEON_DOT:
            name = f"llvm.aarch64.neon.{'sdot' if self.signed_src else 'udot'}.v4i32.v16i8"
            return code.intrinsic(name, total.type, total, weights.view(I8), src.view(I8))
        if self.sums_in_halves:
            name = "llvm.x86.avx2.pmadd.ub.sw"
            pairs = code.intrinsic(name, total.type, unsigned.view(I8), signed.view(I8))
            return (total + pairs).opaque()
        # 16-bit operands keep the sums exact; the byte instruction would saturate its pairs.
        src, weights = src.view(I16), weights.view(I16)
        if self.isa == AVX2:
            return _add_pairs(total, src, weights)
        products = src.to(I32) * weights.to(I32)
        even, odd = (products.shuffle(range(first, products.lanes, 2)) for first in (0, 1))
        return total + (even + odd)


def _add_pairs(total: Value, a: Value, b: Value) -> Value:
    return (total + total.code.intrinsic("llvm.x86.avx2.pmadd.wd", total.type, a, b)).opaque()


def add_to_sums(code: Code, sums: Value, tile: list[Value], vectors: int, is_first: Value) -> None:
    """Add a register tile, `vectors` to a row, to the sums, or overwrite them if `is_first`."""
    size = tile[0].lanes * WORD
    places = [sums.at(i // vectors * PANEL_BYTES + i % vectors * size) for i in range(len(tile))]

    def store(adding: bool) -> None:
        for place, value in zip(places, tile, strict=True):
            place.store(place.load(value.type) + value if adding else value)

    code.branch(is_first == 0, lambda: store(True), lambda: store(False))


def emit_microkernel(microkernel: Microkernel, scaling: Scaling | None = None) -> Code:
    """sums[rows][PANEL] (+)= src[rows][block_steps] × weights[tile][steps][width].

    While it computes it prefetches `ahead_size` bytes from `ahead`, evenly, so that the next block
    of weights arrives from memory for free. With `scaling` it walks the staged `pieces`, and always
    adds. Without it, `pieces` is not read.
    """
    parameters = POINTER, POINTER, POINTER, I64, I64, I64, I64, POINTER, I64, POINTER
    code = Code(microkernel.isa, parameters)
    src, weights, sums, rows, columns, steps, is_first, ahead, ahead_size, pieces = code.arguments
    lanes, width = microkernel.isa.lanes, microkernel.tile_n
    kind, is_strided = vector(microkernel.element, lanes), microkernel.is_strided
    row_bytes = code.field("src_pitch") if is_strided else microkernel.block_steps * WORD
    fetches = width // lanes  # The prefetches in one iteration.
    tiles = (rows + (TILE_ROWS - 1)) // TILE_ROWS * ((columns + (width - 1)) // width)
    iterations = tiles * steps // UNROLL + int(is_strided)
    prefetch_step = code.min(ahead_size // (iterations * fetches) + 1, CACHE_LINE)

    def multiply(
        tile: list[Value], vectors: int, a: Value, b: Value, count: Index, cursors: list[Value]
    ) -> None:
        """Add `count` steps to the tile, and move the two cursors that prefetch."""

        def line(step: int) -> list[Value]:
            return [b.at((step * width + v * lanes) * WORD).load(kind) for v in range(vectors)]

        carry = [a, b, *cursors, *tile]
        for _ in code.loop(0, count, UNROLL, carry):
            a, b, ahead, next_a, *tile[:] = carry
            for step in range(UNROLL):
                if step % microkernel.chain == 0:
                    # A chain's weights do not fit the registers, so each row loads them again.
                    kept = line(step) if microkernel.chain == 1 else None
                    for i in range(0, len(tile), vectors):
                        words = a.at(i // vectors * row_bytes)
                        chain = (
                            (words.at(s * WORD).load(kind.element), kept or line(s))
                            for s in range(step, step + microkernel.chain)
                        )
                        tile[i : i + vectors] = microkernel.multiply_row(chain, tile[i:][:vectors])
                if step % (UNROLL // fetches) == 0:
                    ahead.prefetch(2)
                    ahead = ahead.at(prefetch_step)
                if step % 2 and not is_strided:
                    next_a.at(step // 2 * CACHE_LINE).prefetch(1)
            a, b = a.at(UNROLL * WORD), b.at(UNROLL * width * WORD)
            carry[:] = a, b, ahead, next_a.at(UNROLL * TILE_ROWS * WORD), *tile
        cursors[:], tile[:] = carry[2:4], carry[4:]

    def multiply_rest(tile: list[Value], vectors: int, a: Value, b: Value) -> None:
        """Add the steps that follow the last whole iteration."""
        for step in code.loop(steps & -UNROLL, steps, carry=tile):
            line = [b.at((step * width + v * lanes) * WORD).load(kind) for v in range(vectors)]
            for i in range(0, len(tile), vectors):
                word = a.at(i // vectors * row_bytes + step * WORD).load(kind.element)
                tile[i : i + vectors] = microkernel.multiply_row([(word, line)], tile[i:][:vectors])

    def emit_tile(height: int, vectors: int, row: Value, column: Value, ahead: Value) -> Value:
        a, b = src.at(row * row_bytes), weights.at(column * steps * WORD)
        c = sums.at(row * PANEL_BYTES + column * WORD)
        cursors = [ahead, a.at(TILE_ROWS * row_bytes)]
        if not scaling:
            tile = microkernel.zeros(code, height * vectors)
            multiply(tile, vectors, a, b, steps & -UNROLL if is_strided else steps, cursors)
            if is_strided:
                multiply_rest(tile, vectors, a, b)
            add_to_sums(code, c, tile, vectors, is_first)
            return cursors[0]
        for piece in staged(pieces, cursors):
            (begin, end), tile = piece.steps, microkernel.start(piece, row, height, vectors)
            operands = a.at(piece.plane + begin * WORD), b.at(begin * (width * WORD))
            multiply(tile, vectors, *operands, end - begin, cursors)
            scaling.settle(piece, row, column, tile, vectors, c)
        return cursors[0]

    def emit_fitting(
        shapes: list[tuple[int, int]], row: Value, column: Value, ahead: Value
    ) -> Value:
        """Emit a branch to the first tile shape that fits the remaining rows and columns.

        A shape fits if it stays within the rows and covers the columns. The last always runs if no
        other fits.
        """
        (height, vectors), *others = shapes
        emit = partial(emit_tile, height, vectors, row, column, ahead)
        if not others:
            return emit()
        fits = (rows - row >= height) & (code.min(columns - column, width) <= vectors * lanes)
        return code.branch(fits, emit, partial(emit_fitting, others, row, column, ahead))

    # There is a full-width tile of every height, and narrow tiles for an N far below a panel.
    shapes = [(TILE_ROWS, vectors) for vectors in range(1, width // lanes)]
    shapes += [(height, width // lanes) for height in range(TILE_ROWS, 0, -1)]
    cursor = [ahead]
    for column in code.loop(0, columns, width, cursor):
        for row in code.loop(0, rows, TILE_ROWS, cursor):
            cursor[0] = emit_fitting(shapes, row, column, cursor[0])
    return code
