"""The microkernel on AMX tiles, which reads packed weights as they lie.

A tile of weights is 16 steps of 16 columns of a panel, and a tile of src is 16 rows of 16 steps.
Every tile has its full size, so the buffers of src and of the sums have room for whole tiles, and
their spare rows hold anything.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from onedpy.backends.cpu.kernels.amx import subnormals
from onedpy.backends.cpu.kernels.microkernel import Microkernel
from onedpy.backends.cpu.kernels.panels import PANEL, PANEL_BYTES, WORD
from onedpy.backends.cpu.kernels.pieces import Scaling, staged
from onedpy.backends.cpu.kernels.tensor import LANES
from onedpy.jit import amx
from onedpy.jit.code import CACHE_LINE, I32, I64, POINTER, Code, Index, Value, vector
from onedpy.jit.isa import AVX512
from onedpy.memory.dtypes import DataType

TILE_STEPS = amx.ROW_BYTES // WORD
BLOCK_STEPS = 256  # So many steps of a strip of src stay in the L1 cache while the weights pass.
STRIP_ROWS = 2 * amx.ROWS  # So many rows are multiplied together, by half a panel at a time.
SUM_TILES = 4  # The first tiles hold sums. src and the weights take turns in two others each.
SRC_TILES, WEIGHTS_TILES = (4, 5), (6, 7)
PREFETCH_RUN = 4  # The cache lines of weights that are prefetched together.
_WORDS = vector(I32, LANES)


@dataclass(frozen=True, kw_only=True)
class TileMicrokernel(Microkernel):
    """Tiles multiply both inputs in their stored types, so nothing is decoded or shifted."""

    types: tuple[DataType, DataType]

    @staticmethod
    def of(src: DataType, weights: DataType) -> TileMicrokernel:
        return TileMicrokernel(AVX512, src.is_integer, types=(src, weights))

    @property
    def k_per_step(self) -> int:
        return 32 // self.types[0].bits

    @property
    def signed_weights(self) -> bool:
        return self.types[1] is DataType.s8

    @property
    def block_steps(self) -> int:
        return BLOCK_STEPS

    @property
    def tile_length(self) -> int:
        """The elements of K in a tile."""
        return TILE_STEPS * self.k_per_step

    def src_offset(self, row: Value, step: Value) -> Value:
        """Where a word lies in a packed block of src, in which each tile is contiguous."""
        tile = row // amx.ROWS * (self.block_steps // TILE_STEPS) + step // TILE_STEPS
        return tile * amx.TILE_BYTES + row % amx.ROWS * amx.ROW_BYTES + step % TILE_STEPS * WORD


class RowsAhead(NamedTuple):
    """Rows of src or dst to prefetch, each of `1 << shift` cache lines."""

    start: Value
    pitch: Value
    shift: Value
    rows: Value


class _Prefetcher:
    """Spreads the prefetches for the next call evenly over a number of turns."""

    def __init__(self, weights: Value, size: Value, rows: RowsAhead, turns: Value) -> None:
        self.code, self.weights, self.rows = weights.code, weights, rows
        self.totals = size // (PREFETCH_RUN * CACHE_LINE), rows.rows << rows.shift
        self.shares = [(total + turns - 1) // turns for total in self.totals]
        self.turn = self.code.stack(8)
        self.turn.store(self.code.index(0))

    def take_turn(self) -> None:
        code, rows, turn = self.code, self.rows, self.turn.load(I64)
        self.turn.store(turn + 1)
        runs, lines = (
            code.loop(turn * share, code.min((turn + 1) * share, total))
            for share, total in zip(self.shares, self.totals, strict=True)
        )
        for run in runs:
            for line in range(PREFETCH_RUN):
                self.weights.at((run * PREFETCH_RUN + line) * CACHE_LINE).prefetch(2)
        for number in lines:
            row = number >> rows.shift
            rows.start.at(row * rows.pitch + (number - (row << rows.shift)) * CACHE_LINE).prefetch(
                2
            )


def emit_microkernel(microkernel: TileMicrokernel, scaling: Scaling | None) -> Code:
    """sums[rows][PANEL] (+)= src × weights[steps][PANEL], on tiles that the task has configured.

    It takes the vector microkernel's arguments, then a `RowsAhead`, and then a flag that it sets if
    bf16 weights hold a subnormal number.
    """
    parameters = POINTER, POINTER, POINTER, I64, I64, I64, I64, POINTER, I64, POINTER
    code = Code(microkernel.isa, (*parameters, POINTER, I64, I64, I64, POINTER))
    src, weights, sums, rows, columns, steps, is_first, ahead, ahead_size, pieces, *rest = (
        code.arguments
    )
    *rows_ahead, flag = rest
    whole_steps = steps & -TILE_STEPS
    last_tiles = _padded_copy(weights.at(whole_steps * PANEL_BYTES), steps - whole_steps)
    tile_rows = (rows + (amx.ROWS - 1)) // amx.ROWS
    rounds = tile_rows // 2 * ((columns + (PANEL // 2 - 1)) // (PANEL // 2)) + tile_rows % 2
    turns = rounds * ((steps + (TILE_STEPS - 1)) // TILE_STEPS)
    prefetcher = _Prefetcher(ahead, ahead_size, RowsAhead(*rows_ahead), turns)

    def multiply(height: int, row: Value, column: Index, begin: Index, end: Value) -> None:
        """Add a range of steps to the tiles of sums, which lie `height` above one another."""
        width = SUM_TILES // height
        first = src.at(microkernel.src_offset(row, code.index(0)))
        for step in code.loop(begin, end, TILE_STEPS):
            a = first.at(microkernel.src_offset(code.index(0), step & -TILE_STEPS))
            b = code.where(step < whole_steps, weights.at(step * PANEL_BYTES), last_tiles)
            b = b.at(column * WORD)
            below = amx.ROWS * microkernel.block_steps * WORD
            for j in range(width):
                for i in range(height):
                    if j == 0:
                        amx.load(SRC_TILES[i], a.at(i * below), amx.ROW_BYTES)
                    tile = WEIGHTS_TILES[j % 2]
                    if i == 0:
                        amx.load(tile, b.at(j * amx.ROW_BYTES), PANEL_BYTES, is_streamed=height > 1)
                    amx.multiply_add(code, microkernel.types, i * width + j, SRC_TILES[i], tile)
            if not microkernel.is_integer:
                with code.when(row == 0):
                    subnormals.flag_any(flag, _tile_rows(b, width))
            prefetcher.take_turn()

    def emit_tiles(height: int, row: Value, column: Value) -> None:
        width, c = SUM_TILES // height, sums.at(row * PANEL_BYTES + column * WORD)

        def places(start: Value) -> list[tuple[int, Value]]:
            offsets = (divmod(tile, width) for tile in range(SUM_TILES))
            return list(
                enumerate(
                    start.at(i * amx.ROWS * PANEL_BYTES + j * amx.ROW_BYTES) for i, j in offsets
                )
            )

        def clear() -> None:
            for tile in range(SUM_TILES):
                amx.zero(code, tile)

        def resume() -> None:
            for tile, place in places(c):
                amx.load(tile, place, PANEL_BYTES)

        def store(start: Value) -> None:
            for tile, place in places(start):
                amx.store(tile, place, PANEL_BYTES)

        if not scaling:
            code.branch(is_first == 0, resume, clear)
            multiply(height, row, column, 0, steps)
            store(c)
            return
        unscaled = code.stack(height * amx.ROWS * PANEL_BYTES)
        for piece in staged(pieces):
            clear()
            multiply(height, row, column, *piece.steps)
            store(unscaled)
            for i in code.loop(0, code.min(rows - row, height * amx.ROWS)):
                line = unscaled.at(i * PANEL_BYTES)
                vectors = [line.at(j * amx.ROW_BYTES).load(_WORDS) for j in range(width)]
                scaling.settle(piece, row + i, column, vectors, width, c.at(i * PANEL_BYTES))

    def emit_strip(row: Value) -> None:
        for column in code.loop(0, columns, PANEL // 2):
            emit_tiles(2, row, column)

    for row in code.loop(0, rows, STRIP_ROWS):
        low = partial(emit_tiles, 1, row, code.index(0))
        code.branch(rows - row > amx.ROWS, partial(emit_strip, row), low)
    return code


def _tile_rows(weights: Value, tiles: int) -> list[Value]:
    """The vectors of so many tiles of weights that lie side by side."""
    return [
        weights.at(step * PANEL_BYTES + tile * amx.ROW_BYTES).load(_WORDS)
        for step in range(TILE_STEPS)
        for tile in range(tiles)
    ]


def _padded_copy(weights: Value, steps: Value) -> Value:
    """A panel's last steps, if any, with zeros after them. The panel may end within a tile."""
    code = weights.code
    copy = code.stack(TILE_STEPS * PANEL_BYTES)
    with code.when(steps > 0):
        for offset in code.loop(0, steps * PANEL_BYTES, CACHE_LINE):
            copy.at(offset).store(weights.at(offset).load(_WORDS))
        for offset in code.loop(steps * PANEL_BYTES, TILE_STEPS * PANEL_BYTES, CACHE_LINE):
            copy.at(offset).store(code.constant(0, I32, LANES))
    return copy
