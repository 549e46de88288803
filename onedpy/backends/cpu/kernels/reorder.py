"""The kernel of a reorder: it moves a box of elements, and converts them on the way."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from onedpy.backends.cpu.kernels import formats
from onedpy.backends.cpu.kernels.boxes import box_origin, valid_extents
from onedpy.backends.cpu.kernels.tensor import LANES, Tensor, apply, tail_mask
from onedpy.jit.code import (
    CACHE_LINE,
    I32,
    TASK_PARAMETERS,
    Code,
    Index,
    Type,
    Value,
    vector,
)
from onedpy.jit.isa import Isa
from onedpy.memory.dtypes import DataType
from onedpy.primitives.epilogue import Stage

TILE = 64  # The side of the square tile that is transposed through the L1 cache.
# Rows this far apart share a few sets of the L1 cache, and evict one another while half written.
ALIASING_PITCH = 1024


@dataclass(frozen=True)
class ReorderKernel:
    """What a reorder's code depends on.

    dst is written in vectors along its rows. If src is contiguous along the columns instead, each
    tile is transposed first.
    """

    isa: Isa
    src: Tensor
    dst: Tensor  # It is viewed as elements, or as 32-bit words that each hold several rows.
    dtype: DataType  # The type of dst's elements, even if `dst` is viewed as words.
    element: Type | None  # The type that the stages compute in, or None to copy the bits.
    stages: tuple[Stage, ...]
    order: tuple[int, ...]  # The axes, outermost first. The last two are the rows and columns.
    is_column_order: bool  # Whether the next task's box is below this one, rather than beside it.
    may_be_padded: bool
    offsets: Tensor | None


class Tile(NamedTuple):
    row: Value
    column: Value
    rows: Value
    columns: Value


def emit_reorder(kernel: ReorderKernel) -> Code:
    return ReorderEmitter(kernel).emit()


class ReorderEmitter:
    def __init__(self, kernel: ReorderKernel) -> None:
        self.kernel, self.src, self.dst = kernel, kernel.src, kernel.dst
        self.code = code = Code(kernel.isa, TASK_PARAMETERS)
        *outer, self.p, self.q = kernel.order
        rank = len(kernel.order)
        self.extents = self.ends = valid_extents(code, rank, kernel.offsets)
        if kernel.may_be_padded:
            self.ends = [code.field(f"padded{d}") for d in range(rank)]
        self.origin = box_origin(
            code, (*outer, self.q, self.p) if kernel.is_column_order else kernel.order
        )
        self.has_values = self.is_written = code.index(0) == 0
        for d in outer:
            self.has_values &= self.extents[d] > self.origin[d]
            self.is_written &= self.ends[d] > self.origin[d]
        self.lane = formats.storage(self.src.dtype)
        self.width: int = self.lane.width // 8
        self.per_word = self.dst.dtype.bits // kernel.dtype.bits
        self.buffer = code.stack(TILE * TILE * self.width) if self.src.along != self.q else None

    def emit(self) -> Code:
        code, p, q = self.code, self.p, self.q
        bottom, right = (
            code.min(self.origin[d] + code.field(f"box{d}"), self.ends[d]) for d in (p, q)
        )
        span = code.field("span")
        # Only narrow copies are transposed straight into dst. 32-bit elements go through the
        # buffer, so that dst is written a whole cache line at a time.
        is_narrow_copy = self.kernel.element is None and self.dst.dtype.bits < 32
        for row in code.loop(self.origin[p], code.where(self.is_written, bottom, 0), TILE):
            for column in code.loop(self.origin[q], right, span):
                tile = Tile(
                    row, column, code.min(bottom - row, TILE), code.min(right - column, span)
                )
                if self.buffer is not None and is_narrow_copy and self.dst.has_regular_squares(p):
                    unpadded = self._unpadded(tile)
                    is_whole = (unpadded.rows == tile.rows) & (unpadded.columns == tile.columns)
                    is_whole &= (tile.rows | tile.columns) % LANES == 0
                    is_whole &= self.dst.pitch(code, p) % ALIASING_PITCH != 0
                    code.branch(is_whole, partial(self._copy, tile), partial(self._write, tile))
                else:
                    self._write(tile)
        code.builder.fence("seq_cst")  # This orders the non-temporal stores.
        return code

    def _at(self, row: Index, column: Index) -> list[Index]:
        return [{self.p: row, self.q: column}.get(d, i) for d, i in enumerate(self.origin)]

    def _prefetch_index(self, row: Value, column: Value) -> list[Index]:
        field = self.code.field
        return self._at(row + field("ahead_rows"), column + field("ahead_columns"))

    def _unpadded(self, tile: Tile) -> Tile:
        """The part of a tile that is not padding."""
        rows = self.code.min(tile.rows, self.extents[self.p] - tile.row)
        columns = self.code.min(tile.columns, self.extents[self.q] - tile.column)
        return tile._replace(rows=self.code.where(self.has_values, rows, 0), columns=columns)

    def _transpose(self, tile: Tile, target: Callable[[Value, Value], tuple[Value, Index]]) -> None:
        """Transpose a tile. `target(i, j)` gives the address and pitch for its square at (i, j)."""
        code = self.code
        for j in code.loop(0, tile.columns, LANES):
            for i in code.loop(0, tile.rows, LANES):
                row, column = tile.row + i, tile.column + j
                with code.when(i * self.width % CACHE_LINE == 0):
                    self.src.prefetch_lines(code, self._prefetch_index(row, column), self.q)
                left = tile.columns - j, tile.rows - i
                self.src.transpose_square(self._at(row, column), self.q, *left, *target(i, j))

    def _copy(self, tile: Tile) -> None:
        """Transpose whole squares straight into dst."""
        code, dst = self.code, self.dst

        def target(i: Value, j: Value) -> tuple[Value, Index]:
            row, column = tile.row + i, tile.column + j
            with code.when(j * self.width % CACHE_LINE == 0):
                dst.prefetch_lines(code, self._prefetch_index(row, column), self.p)
            address = dst.address(code, dst.offset(code, self._at(row, column)))
            return address, dst.pitch(code, self.p)

        self._transpose(tile, target)

    def _write(self, tile: Tile) -> None:
        code, per_word = self.code, self.per_word
        if self.buffer is not None:
            self._transpose(
                self._unpadded(tile), lambda i, j: (self._buffer_at(i, j), TILE * self.width)
            )
        for i in code.loop(0, tile.rows, per_word):
            for j in code.loop(0, tile.columns, LANES):
                raw = self._bits(tile, i, j) if per_word == 1 else self._words(tile, i, j)
                index = self._at((tile.row + i) // per_word, tile.column + j)
                self.dst.store_bits(
                    code, index, tile.columns - j, raw, code.field("is_nontemporal") != 0
                )

    def _buffer_at(self, i: Value, j: Value) -> Value:
        assert self.buffer is not None
        return self.buffer.at((i * TILE + j) * self.width)

    def _words(self, tile: Tile, i: Value, j: Value) -> Value:
        words = [self.code.constant(0, I32, LANES)]
        for part in self.code.loop(0, self.per_word, carry=words):
            bits = self._bits(tile, i + part, j).to(I32, signed=False)
            words[0] |= bits << (part * self.kernel.dtype.bits).to(I32)
        return words[0]

    def _bits(self, tile: Tile, i: Value, j: Value) -> Value:
        """The vector of bits to store at (i, j) of the tile, with zeros in dst's padding."""
        code, kernel = self.code, self.kernel
        row, column = tile.row + i, tile.column + j
        index, count = self._at(row, column), self.extents[self.q] - column

        def converted() -> Value:
            if self.buffer is None:
                self.src.prefetch(code, self._prefetch_index(row, column))
                raw = self.src.load_bits(code, index, count)
            else:
                raw = self._buffer_at(i, j).load(vector(self.lane, LANES))
            if kernel.element is None:
                return raw
            value = formats.decode(raw, self.src.dtype, kernel.element)
            return formats.encode(apply(kernel.stages, value, index, count), kernel.dtype)

        if not kernel.may_be_padded:
            return converted()
        return code.branch(
            self.has_values & (row < self.extents[self.p]) & (count > 0),
            lambda: code.where(tail_mask(code, count), converted(), 0),
            lambda: code.constant(0, formats.storage(kernel.dtype), LANES),
        )
