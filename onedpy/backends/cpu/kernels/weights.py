"""Decoding packed weights, and the GEMV kernel that decodes as it multiplies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from onedpy.backends.cpu.kernels import formats
from onedpy.backends.cpu.kernels.microkernel import Microkernel, add_to_sums
from onedpy.backends.cpu.kernels.panels import PANEL, PANEL_BYTES, WORD
from onedpy.backends.cpu.kernels.pieces import SCALES, ZERO_POINTS, Piece, Scaling, staged
from onedpy.jit.code import CACHE_LINE, I16, I32, I64, POINTER, Code, Index, Value, vector
from onedpy.memory.dtypes import DataType

GEMV_ROWS = 4  # With at most this many rows, weights are multiplied as they are decoded.
GEMV_VECTORS = 4  # The accumulators in a row: enough to hide the latency of a multiply-add.
GEMV_AHEAD = 4096  # The least prefetch distance for the weights, in bytes.

Walk: TypeAlias = Iterator[tuple[Value, Sequence[Callable[[], list[Value]]]]]
"""A loop over a panel. It yields a step's number, and what emits its vectors and its followers'."""


@dataclass(frozen=True)
class Decoder:
    """Turns a vector of packed words into the operands of one or more steps.

    Of the elements in a word, step j takes j, j + steps, j + 2 × steps and so on: those are the
    ones that a single shift and mask leaves in place.
    """

    microkernel: Microkernel
    dtype: DataType
    # Only float arithmetic applies zero points and scales here. Integer sums are corrected later.
    has_zero_points: bool = False
    has_scales: bool = False
    is_ragged: bool = False  # Whether they may change within a word.

    @property
    def steps(self) -> int:
        return 32 // self.dtype.bits // self.microkernel.k_per_step

    @property
    def shift(self) -> int:
        """What decoding adds to each weight, to give it the signedness that a step needs."""
        if self.microkernel.k_per_step < 4:
            return 0
        if self.dtype is DataType.s4:
            return 8
        if self.microkernel.signed_weights:
            return -128 if self.dtype is DataType.u8 else 0
        return 128 if self.dtype is DataType.s8 else 0

    @property
    def has_parameters(self) -> bool:
        return self.has_zero_points or self.has_scales

    @property
    def is_identity(self) -> bool:
        """Whether the microkernel can read packed weights as they are."""
        is_unchanged = self.steps == 1 and not self.shift and not self.has_parameters
        return is_unchanged and self.microkernel.tile_n == PANEL

    def _unpacker(self, code: Code, zero: Value | None, scale: Value | None) -> formats.Unpack:
        if self.microkernel.is_integer:
            return self._unpack_integers
        unpack = formats.unpacker(code, self.dtype, zero)
        return unpack if scale is None else lambda words, step: unpack(words, step) * scale

    def _unpack_integers(self, words: Value, step: int) -> Value:
        bits = self.dtype.bits
        if self.microkernel.k_per_step == 4:
            words = words ^ (0x80808080 if bits == 8 else 0x88888888) if self.shift else words
            return words if bits == 8 else words.shift_in_zeros(step * bits) & 0x0F0F0F0F
        halves = words.view(I16)
        if self.dtype.min:
            return (halves << (16 - bits - step * bits) >> (16 - bits)).view(I32)
        return (halves.shift_in_zeros(step * bits) & int(self.dtype.max)).view(I32)

    def walk(
        self, panel: Value, column: Value, vectors: int, steps: Value | Piece, carry: list[Value]
    ) -> Walk:
        """Emit a loop over a piece, or over a number of steps that need no parameters."""
        code, lanes = panel.code, self.microkernel.isa.lanes
        zero_points, scales = (
            steps.by_column(part, column, vectors, lanes)
            if is_applied and isinstance(steps, Piece)
            else [None] * vectors
            for part, is_applied in ((ZERO_POINTS, self.has_zero_points), (SCALES, self.has_scales))
        )
        unpackers = [self._unpacker(code, *pair) for pair in zip(zero_points, scales, strict=True)]

        def load(step: Value) -> list[Value]:
            row = panel.at(step * (PANEL_BYTES // self.steps) + column * WORD)
            return [row.at(v * lanes * WORD).load(vector(I32, lanes)) for v in range(vectors)]

        def line(words: list[Value], step: int) -> list[Value]:
            return [unpack(word, step) for unpack, word in zip(unpackers, words, strict=True)]

        def by_word(begin: Index, end: Value) -> Walk:
            for step in code.loop(begin, end, self.steps, carry):
                words = load(step)
                yield step, [partial(line, words, j) for j in range(self.steps)]

        def by_step(begin: Value, end: Value) -> Walk:
            for step in code.loop(begin, end, 1, carry):
                skipped = (step % self.steps * self.dtype.bits).to(I32)
                words = [word.shift_in_zeros(skipped) for word in load(step & -self.steps)]
                yield step, [partial(line, words, 0)]

        begin, end = steps.steps if isinstance(steps, Piece) else (code.index(0), steps)
        if self.is_ragged:
            first = code.min((begin + (self.steps - 1)) & -self.steps, end)
            last = code.max(end & -self.steps, first)
            yield from by_step(begin, first)
            yield from by_word(first, last)
            yield from by_step(last, end)
        else:
            yield from by_word(begin, end)

    def parts(self, pieces: Value, steps: Value, carry: list[Value]) -> Iterable[Value | Piece]:
        """What to walk in turn, to cover a block."""
        return staged(pieces, carry) if self.has_parameters else [steps]


def emit_expand(decoder: Decoder) -> Code:
    """Decode a block for the microkernel, as [tile][step][width]."""
    microkernel = decoder.microkernel
    code = Code(microkernel.isa, (POINTER, POINTER, POINTER, I64, I64))
    packed, pieces, expanded, columns, steps = code.arguments
    lanes, width = microkernel.isa.lanes, microkernel.tile_n
    for column in code.loop(0, columns, width):
        tile = expanded.at(column * steps * WORD)
        for part in decoder.parts(pieces, steps, []):
            for step, lines in decoder.walk(packed, column, width // lanes, part, []):
                out = tile.at(step * (width * WORD))
                for i, operand in enumerate(operand for line in lines for operand in line()):
                    out.at(i * lanes * WORD).store(operand)
    return code


def emit_gemv(decoder: Decoder, scaling: Scaling | None) -> Code:
    """Multiply a few rows by a block, decoding in registers: the kernel of LLM decoding.

    It adds in the same order as the microkernel, so a row's bits do not depend on which one ran.
    """
    microkernel = decoder.microkernel
    isa, row_bytes = microkernel.isa, microkernel.block_steps * WORD
    code = Code(isa, (POINTER, POINTER, POINTER, POINTER, I64, I64, I64, I64))
    src, packed, pieces, sums, rows, columns, steps, is_first = code.arguments
    following = packed.at(code.max(steps * (PANEL_BYTES // decoder.steps), GEMV_AHEAD))

    def multiply(
        tile: list[Value], vectors: int, a: Value, column: Value, part: Value | Piece
    ) -> None:
        size = vectors * isa.lanes * WORD
        ahead = following.at(column * WORD * steps // decoder.steps)
        for step, lines in decoder.walk(packed, column, vectors, part, tile):
            for offset in range(0, size, CACHE_LINE):
                ahead.at(step * (size // decoder.steps) + offset).prefetch(2)
            first = a.at(step * WORD)
            for j in range(0, len(lines), microkernel.chain):
                chain = [line() for line in lines[j : j + microkernel.chain]]
                for i in range(0, len(tile), vectors):
                    places = (i // vectors * row_bytes + s * WORD for s in range(j, len(lines)))
                    words = (first.at(place).load(microkernel.element) for place in places)
                    products = ((word, line) for line, word in zip(chain, words, strict=False))
                    tile[i : i + vectors] = microkernel.multiply_row(products, tile[i:][:vectors])

    def emit_rows(height: int) -> None:
        # At most half of the registers hold sums: the decoder needs the rest.
        vectors = min(GEMV_VECTORS, isa.registers // 2 >> (height - 1).bit_length())
        for column in code.loop(0, columns, vectors * isa.lanes):
            c, row = sums.at(column * WORD), code.index(0)
            if scaling:
                for piece in staged(pieces):
                    tile = microkernel.start(piece, row, height, vectors)
                    multiply(tile, vectors, src.at(piece.plane), column, piece)
                    scaling.settle(piece, row, column, tile, vectors, c)
            else:
                tile = microkernel.zeros(code, height * vectors)
                for part in decoder.parts(pieces, steps, tile):
                    multiply(tile, vectors, src, column, part)
                add_to_sums(code, c, tile, vectors, is_first)

    for height in range(1, GEMV_ROWS + 1):
        with code.when(rows == height):
            emit_rows(height)
    return code
