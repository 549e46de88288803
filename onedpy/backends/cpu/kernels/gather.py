"""Packing weights of any other layout as the matmul runs, so one set of kernels serves them all.

The unit is a *slab*: some panels side by side, each some blocks long. It is long in the direction
in which the weights are contiguous, since memory is fast only for long runs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from operator import methodcaller

from onedpy.backends.cpu.kernels.panels import PANEL, PANEL_BYTES, WORD
from onedpy.backends.cpu.kernels.tensor import (
    LANES,
    Access,
    Fields,
    Tensor,
    as_words,
    row_index,
    tail_mask,
    transpose,
)
from onedpy.jit.code import CACHE_LINE, I8, I32, I64, POINTER, Code, Index, Value, integer, vector
from onedpy.jit.isa import Isa
from onedpy.primitives.operand import Operand

ROWS_AHEAD = 16  # The prefetch distance where rows are contiguous.


class Contiguous(Enum):
    """What lies side by side in the weights' memory."""

    WORDS = auto()  # They are the words of a panel's row already, as in f32 `ab` and GPTQ's layout.
    ROWS = auto()
    COLUMNS = auto()
    NOTHING = auto()


@dataclass(frozen=True)
class Gathering:
    isa: Isa
    weights: Tensor
    contiguous: Contiguous
    words: Tensor | None = None
    is_skewed: bool = False  # Whether a run of 4-bit weights may start in the middle of a byte.

    @staticmethod
    def of(isa: Isa, fields: Fields, data: Operand) -> Gathering:
        weights = fields.tensor(data)
        if whole := as_words(data, -2):
            words = fields.tensor(whole, label="words")
            if words.access is Access.CONTIGUOUS:
                return Gathering(isa, weights, Contiguous.WORDS, words)
        is_skewed = data.dtype.bits == 4 and sum(f.stride % 2 for f in data.desc.factors) > 1
        if _has_runs(data, -1, PANEL):
            return Gathering(isa, weights, Contiguous.ROWS, is_skewed=is_skewed)
        is_regular = all(size % LANES == 0 for size, _ in data.desc.axes[-1].blocks[:1])
        if is_regular and _has_runs(data, -2, LANES * 32 // data.dtype.bits):
            return Gathering(isa, weights, Contiguous.COLUMNS, is_skewed=is_skewed)
        return Gathering(isa, weights, Contiguous.NOTHING)


def _has_runs(data: Operand, axis: int, length: int) -> bool:
    """Whether each `length` neighbours along an axis are contiguous."""
    own = data.desc.axes[axis]
    size, stride = own.blocks[0] if own.blocks else (length, own.stride)
    return data.varies(axis) and stride == 1 and size % length == 0


class _Slab:
    """The arguments of the routine, and the ways in which it fills parts of a slab."""

    def __init__(self, code: Code, gathering: Gathering) -> None:
        self.code, self.is_skewed = code, gathering.is_skewed
        self.weights = weights = gathering.weights
        self.per_word = 32 // weights.dtype.bits
        row, self.start, self.length, self.first_column, self.columns, self.out = code.arguments
        self.batch = row_index(code, row, len(weights.dims))[:-1]
        self.left = code.field("K") - self.start
        self.whole_words = code.min(self.left, self.length) // self.per_word
        self.padded_columns = (self.columns + (PANEL - 1)) & -PANEL

    def index(self, k: Index, column: Index) -> list[Index]:
        return [*self.batch, self.start + k, self.first_column + column]

    def address(self, k: Index, column: Index) -> Value:
        return self.weights.address(
            self.code, self.weights.offset(self.code, self.index(k, column))
        )

    def read(self, k: Index, column: Index, load: Callable[[Value], Value]) -> Value:
        """The words of a run. A skewed one joins two loads, and touches no byte outside itself."""
        offset = self.weights.offset(self.code, self.index(k, column))
        address = self.weights.address(self.code, offset)
        if not self.is_skewed:
            return load(address)
        is_odd = offset & 1
        shift = (is_odd * 4).to(I32)
        return load(address).shift_in_zeros(shift) | load(address.at(is_odd)) << shift

    def place(self, word: Value, column: Value) -> Value:
        panel = self.out.at(column // PANEL * self.code.field("gathered_pitch"))
        return panel.at(word * PANEL_BYTES + column % PANEL * WORD)

    def copy_words(self, words: Tensor, columns: Value) -> None:
        code = self.code
        for word in code.loop(0, self.whole_words):
            k = self.start // self.per_word + word
            line, ahead = (words.pinned(code, [*self.batch, k + i, 0]) for i in (0, ROWS_AHEAD))
            for panel in code.loop(0, columns, PANEL):
                place = self.place(word, panel)
                for column in range(0, PANEL, LANES):
                    index = self.index(0, panel + column)
                    ahead.prefetch(code, index)
                    place.at(column * WORD).store(line.load_bits(code, index, LANES))

    def interleave_rows(self, columns: Value) -> None:
        code, bits = self.code, self.weights.dtype.bits
        size = PANEL * bits // 8
        load = methodcaller("load", vector(I32, size // WORD))
        for word in code.loop(0, self.whole_words):
            ks = [word * self.per_word + j for j in range(self.per_word)]
            for panel in code.loop(0, columns, PANEL):
                for k in ks:
                    for line in range(0, size, CACHE_LINE):
                        self.address(k + 2 * ROWS_AHEAD, panel).at(line).prefetch(2)
                rows = [self.read(k, panel, load).view(I8) for k in ks]
                self.place(word, panel).store(_words_of(rows, bits))

    def transpose_columns(self) -> None:
        code, line_bytes, across = self.code, LANES * WORD, len(self.batch) + 1
        pitch, edge = self.weights.pitch(code, across), code.stack(LANES * line_bytes)

        def square(word: Value, column: Value) -> None:
            first = self.address(word * self.per_word, column)
            lines, count = self.columns - column, self.whole_words - word

            def copied() -> Value:
                for line in code.loop(0, LANES):
                    mask = tail_mask(code, code.where(line < lines, count, 0))
                    load = methodcaller("load_where", mask, I32)
                    run = self.read(word * self.per_word, column + line, load)
                    edge.at(line * line_bytes).store(run)
                return edge

            is_whole = (code.min(lines, count) >= LANES) & (not self.is_skewed)
            source = code.branch(is_whole, lambda: first, copied)
            step = code.where(is_whole, pitch, line_bytes)
            transpose(source, step, self.place(word, column), PANEL_BYTES, I32)

        for column in code.loop(0, self.padded_columns, LANES):
            # The columns that come next are the panel's own again, if K goes on after this slab.
            goes_down = (column + LANES == self.padded_columns) & (self.length < self.left)
            k = code.where(column + LANES < self.padded_columns, 0, -self.start)
            k, n = code.where(goes_down, self.length, k), code.where(goes_down, 0, column + LANES)
            for word in code.loop(0, self.whole_words, LANES):
                self.weights.prefetch_lines(code, self.index(k + word * self.per_word, n), across)
                square(word, column)

    def assemble(self, first_word: Index, first_column: Index, stop: Value) -> None:
        """Build words an element at a time, which suits any layout and the edges of each."""
        code, weights, per_word = self.code, self.weights, self.per_word
        for word in code.loop(first_word, self.length // per_word):
            count = code.min(self.left - word * per_word, per_word)
            for column in code.loop(first_column, stop, LANES):
                packed = [code.constant(0, I32, LANES)]
                for j in code.loop(0, count, carry=packed):
                    k = word * per_word + j
                    weights.prefetch(code, self.index(k + 2 * ROWS_AHEAD, column))
                    raw = weights.load_bits(code, self.index(k, column), self.columns - column)
                    packed[0] |= raw.to(I32, signed=False) << (j * weights.dtype.bits).to(I32)
                self.place(word, column).store(packed[0])


def emit_gather(gathering: Gathering) -> Code:
    """Pack a slab, with zeros past the ends of K and N."""
    code = Code(gathering.isa, (I64, I64, I64, I64, I64, POINTER))
    slab = _Slab(code, gathering)
    done = slab.columns & -PANEL  # These columns take a fast way, as far as their words are whole.
    if gathering.words:
        slab.copy_words(gathering.words, done)
    elif gathering.contiguous is Contiguous.ROWS:
        slab.interleave_rows(done)
    elif gathering.contiguous is Contiguous.COLUMNS:
        slab.transpose_columns()
        done = slab.padded_columns
    else:
        done = code.index(0)
    slab.assemble(slab.whole_words, 0, done)
    slab.assemble(0, done, slab.padded_columns)
    return code


def _words_of(rows: list[Value], bits: int) -> Value:
    """Interleave the elements of rows of bytes, in rounds that each join pairs of rows."""

    def joined(a: Value, b: Value, bits: int) -> Value:
        if bits == 4:
            a, b, bits = a & 0x0F | b << 4, a.shift_in_zeros(4) | b & 0xF0, 8
        a, b = a.view(integer(bits)), b.view(integer(bits))
        return a.shuffle([i // 2 + i % 2 * a.lanes for i in range(2 * a.lanes)], b)

    while len(rows) > 1:
        rows = [joined(a, b, bits) for a, b in zip(rows[::2], rows[1::2], strict=True)]
        bits *= 2
    return rows[0]
