"""A matmul's task on AMX tiles.

Tiles multiply faster than a core can fetch from the shared cache. So where a block's packed rows
are too long to be kept in L2, a task covers several panels, whose sums stay there instead, and
takes all of them through one block of K before it packs the next.
"""

from __future__ import annotations

from collections.abc import Callable

from onedpy.backends.cpu.kernels.amx import subnormals
from onedpy.backends.cpu.kernels.amx.microkernel import RowsAhead, TileMicrokernel
from onedpy.backends.cpu.kernels.matmul import Product, Task, TaskWriter
from onedpy.backends.cpu.kernels.panels import PANEL, WORD
from onedpy.backends.cpu.kernels.tensor import Tensor, row_index
from onedpy.jit import amx
from onedpy.jit.code import CACHE_LINE, Code, Value

NEAR_BYTES = 8 << 10  # The prefetch distance in weights that are read only once, in order.


def emit_task(task: Task, microkernel: TileMicrokernel, src: Tensor, dst: Tensor) -> Code:
    return _TileTaskWriter(task, microkernel, src, dst).emit()


class _TileTaskWriter(TaskWriter):
    microkernel: TileMicrokernel

    def __init__(self, task: Task, microkernel: TileMicrokernel, src: Tensor, dst: Tensor) -> None:
        super().__init__(task)
        self.microkernel, self.src_tensor, self.dst_tensor = microkernel, src, dst
        self.row_flags, self.panel_flags = map(self.buffer, ("row_flags", "panel_flags"))
        self.keeps_src = self.code.field("keeps_src") != 0
        self.packs = self.is_new_block | ~self.keeps_src

    def multiply_stripe(self) -> None:
        code, has_flags = self.code, not self.microkernel.is_integer
        if has_flags:
            subnormals.clear(self.row_flags, code.where(self.packs, self.rows, 0))
            subnormals.clear(self.panel_flags, self.panels)
        # Another library may have reshaped or released this thread's tiles since the last task.
        amx.configure(code)
        self._walk(self.multiply)
        amx.release(code)
        if has_flags:
            in_rows = subnormals.is_any_set(self.row_flags, self.rows)
            with code.when(in_rows | subnormals.is_any_set(self.panel_flags, self.panels)):
                self._walk(self._recompute)

    def _walk(self, multiply: Callable[[Product], None]) -> None:
        code, block, packed = self.code, self.microkernel.block_length, self.task.packed
        for start in code.loop(0, self.padded_k, block):
            stop = code.min(start + block, self.padded_k)
            with code.when(self.packs):
                buffers = self.packed_src(start, code.index(0)), self.row_sums, self.row_flags
                code.call_routine("pack", self.row, self.rows, start, *buffers)
            for panel in map(self.panel, code.loop(0, self.panels)):
                if packed:
                    weights = self.packed_weights(packed, panel.column).at(start * self.k_bytes)
                else:
                    weights = self._gathered(panel.number, start, stop)
                self.multiply_panel(panel, weights, start, stop, multiply)

    def _gathered(self, number: Value, start: Value, stop: Value) -> Value:
        """A block of one panel's weights. The first panel of each slab gathers the whole slab."""
        code, slab_panels = self.code, self.code.field("slab_panels")
        with code.when(number % slab_panels == 0):
            columns = code.min(self.stripe_columns - number * PANEL, slab_panels * PANEL)
            slab = start, stop - start, self.first_column + number * PANEL, columns
            code.call_routine("gather", self.row, *slab, self.gathered)
        return self.gathered.at(number % slab_panels * code.field("gathered_pitch"))

    def packed_src(self, start: Value, skip: Value) -> Value:
        code, zero = self.code, self.code.index(0)
        block = super().packed_src(code.where(self.keeps_src, start, 0), zero)
        return block.at(self.microkernel.src_offset(zero, skip // self.microkernel.k_per_step))

    def multiply(self, product: Product) -> None:
        self.code.call_routine(
            "microkernel",
            *(product.src, product.weights, product.panel.sums),
            *(*self.sizes(product), product.is_first),
            *(*self._weights_ahead(product), self.pieces),
            *(*self._rows_ahead(product), self.panel_flags.at(product.panel.number)),
        )

    def _recompute(self, product: Product) -> None:
        rows, _, steps = self.sizes(product)
        operands = product.src, product.weights, product.panel.sums
        flags = self.row_flags, self.panel_flags.at(product.panel.number)
        self.code.call_routine("recompute", *operands, rows, steps, product.is_first, *flags)

    def _is_in_last_block(self, product: Product) -> Value:
        block = self.microkernel.block_length
        return (product.k & -block) + block >= self.padded_k

    def _weights_ahead(self, product: Product) -> tuple[Value, Value]:
        """The address and the size of the weights that are multiplied a block after these.

        They are the next panel's, or the first panel's further along K, or the next stripe's.
        """
        code, panel, block = self.code, product.panel, self.microkernel.block_length
        if not self.task.packed:
            return product.weights, code.index(0)
        is_last_panel = panel.number + 1 == self.panels
        goes_down = is_last_panel & ~self._is_in_last_block(product)
        column = code.where(goes_down, self.first_column, panel.column + PANEL)
        column = code.where(column < code.field("N"), column, 0)
        k = code.where(is_last_panel, product.k % block, product.k)
        k = code.where(goes_down, product.k + block, k)
        length = code.min(code.min(code.field("segment"), block), code.max(self.padded_k - k, 0))
        start = self.packed_weights(self.task.packed, column)
        start, size = start.at(k * self.k_bytes), length * self.k_bytes
        is_stream = (self.height <= amx.ROWS) & (self.panels == 1)
        start = code.where(is_stream, product.weights.at(NEAR_BYTES), start)
        return start, code.where(is_stream, product.length * self.k_bytes, size)

    def _rows_ahead(self, product: Product) -> RowsAhead:
        """The panel's share of src's next block, or in the last block the panel's part of dst."""
        code, panel, block = self.code, product.panel, self.microkernel.block_length

        def rows_of(tensor: Tensor, row: Value, column: Value, size: int, rows: Value) -> RowsAhead:
            index = [*row_index(code, row, len(tensor.dims)), column]
            return RowsAhead(
                tensor.address(code, tensor.offset(code, index)),
                tensor.pitch(code, len(tensor.dims) - 2),
                code.index((size // CACHE_LINE).bit_length() - 1),
                code.where(product.k % block == 0, rows, 0),
            )

        share = (self.rows + self.panels - 1) // self.panels
        skipped = code.min(panel.number * share, self.rows)
        count = code.where(self.packs, code.min(share, self.rows - skipped), 0)
        size = self.microkernel.block_steps * WORD
        src = rows_of(self.src_tensor, self.row + skipped, product.k + block, size, count)
        size = self.dst_tensor.dtype.nbytes(PANEL)
        dst = rows_of(self.dst_tensor, self.row, panel.column, size, self.rows)
        is_last = self._is_in_last_block(product)
        return RowsAhead(*(code.where(is_last, *pair) for pair in zip(dst, src, strict=True)))
