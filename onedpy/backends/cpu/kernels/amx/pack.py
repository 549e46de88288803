"""Copying one block of K of src's rows into tiles."""

from __future__ import annotations

from onedpy.backends.cpu.kernels.amx import subnormals
from onedpy.backends.cpu.kernels.amx.microkernel import TileMicrokernel
from onedpy.backends.cpu.kernels.panels import WORD
from onedpy.backends.cpu.kernels.rows import SrcPacking
from onedpy.backends.cpu.kernels.tensor import row_index
from onedpy.jit import amx
from onedpy.jit.code import I8, I32, I64, POINTER, Code, Value, vector

# The prefetch distances, in rows. A core's own prefetchers follow neither src's short runs nor the
# scattered lines of the tiles.
READ_AHEAD, WRITE_AHEAD = 4, 2


def emit_pack(microkernel: TileMicrokernel, packing: SrcPacking) -> Code:
    """Pack the block that begins at `start`, with zeros up to the end of its last tile.

    Integers add to the row sums or write their records, and bf16 sets the rows' flags.
    """
    code = Code(microkernel.isa, (I64, I64, I64, POINTER, POINTER, POINTER))
    first_row, rows, start, out, row_sums, flags = code.arguments
    src, records, length = packing.src, packing.records, microkernel.tile_length
    stop = code.min(start + microkernel.block_length, code.field("K"))
    element_bytes, lanes = src.dtype.bits // 8, code.constants(range(amx.ROW_BYTES), I8)
    ahead = READ_AHEAD * src.pitch(code, len(src.dims) - 2)

    def place(row: Value, k: Value) -> Value:
        step = (k - start) // length * (amx.ROW_BYTES // WORD)
        return out.at(microkernel.src_offset(row, code.index(0))).at(
            microkernel.src_offset(code.index(0), step)
        )

    def is_within(k: Value) -> Value:
        """A mask of the bytes of a tile's row that come before the end of K."""
        return lanes < (code.min(stop - k, length) * element_bytes).to(I8)

    def pack(row: Value, line: Value, begin: Value, end: Value) -> Value:
        """Copy a range of a row, and return its sum if that is needed."""
        total = [code.constant(0, I32, amx.ROW_BYTES)]

        def copy(k: Value, value: Value) -> None:
            place(row, k).store(value)
            if not microkernel.is_integer:
                subnormals.flag_any(flags.at(row), [value])
            elif records or packing.has_row_sums:
                total[0] += value.to(I32, signed=bool(src.dtype.min))

        for k in code.loop(begin, end & -length, length, total):
            address = line.at(k * element_bytes)
            address.at(ahead).prefetch(1)
            place(row + WRITE_AHEAD, k).prefetch_to_write()
            copy(k, address.load(vector(I8, amx.ROW_BYTES)))
        for k in code.loop(end & -length, end, length, total):
            copy(k, line.at(k * element_bytes).load_where(is_within(k), I8))
        return total[0].reduce(Value.__add__)

    for row in code.loop(0, rows):
        leading = row_index(code, first_row + row, len(src.dims))
        line = src.address(code, src.offset(code, [*leading, 0]))
        if records:
            for begin, end in records.pieces.within(code, start, stop, []):
                records.write(row_sums, row, [*leading, begin], pack(row, line, begin, end))
        elif packing.has_row_sums:
            segment = code.field("segment")
            for begin in code.loop(start, stop, segment):
                total = pack(row, line, begin, code.min(begin + segment, stop))
                kept = row_sums.at((begin // segment * code.field("row_capacity") + row) * WORD)
                kept.store(total + code.where(begin % segment == 0, 0, kept.load(I32)))
        else:
            pack(row, line, start, stop)
    if packing.has_row_of_ones:
        for k in code.loop(start, stop, length):
            place(rows, k).store(is_within(k).to(I8, signed=False))
    return code
