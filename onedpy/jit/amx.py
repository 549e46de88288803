"""Intel's Advanced Matrix Extensions: the permission to use them, and their instructions.

A thread has eight *tiles*, which are registers of 16 rows of 64 bytes. They are named by number,
so LLVM neither allocates nor configures them.
"""

from __future__ import annotations

import ctypes
import sys

from onedpy.concurrency import once
from onedpy.jit.code import I8, VOID, Code, Index, Value
from onedpy.jit.isa import host_has
from onedpy.memory.dtypes import DataType

FEATURES = ("amx-tile", "amx-int8", "amx-bf16")
TILES, ROWS, ROW_BYTES = 8, 16, 64
TILE_BYTES = ROWS * ROW_BYTES

SYS_ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA = 158, 0x1023, 18

# The operand of `ldtilecfg` holds a palette, and then has room for the shapes of 16 tiles.
_PALETTE, _SLOTS = 1, 16
_CONFIGURATION = (
    bytes([_PALETTE]).ljust(_SLOTS, b"\0")
    + (ROW_BYTES.to_bytes(2, "little") * TILES).ljust(2 * _SLOTS, b"\0")
    + bytes([ROWS] * TILES).ljust(_SLOTS, b"\0")
)
_PRODUCTS = {
    (DataType.s8, DataType.s8): "tdpbssd",
    (DataType.s8, DataType.u8): "tdpbsud",
    (DataType.u8, DataType.s8): "tdpbusd",
    (DataType.u8, DataType.u8): "tdpbuud",
    (DataType.bf16, DataType.bf16): "tdpbf16ps",
}


def is_present() -> bool:
    return all(map(host_has, FEATURES))


def _request_permission() -> bool:
    """Ask Linux for the tiles, without which their first use would end the process.

    The answer holds for every thread and for forked children. Linux refuses if a thread's signal
    stack is too small to save the tiles.
    """
    if sys.platform != "linux":
        return False
    request = map(ctypes.c_long, (SYS_ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA))
    return bool(ctypes.CDLL(None).syscall(*request) == 0)


is_permitted = once(_request_permission)


def multiplies(src: DataType, weights: DataType) -> bool:
    return (src, weights) in _PRODUCTS


def configure(code: Code) -> None:
    """Give each of this thread's tiles its full size."""
    operand = code.stack(len(_CONFIGURATION))
    operand.store(code.constants(_CONFIGURATION, I8))
    instruction(code, "ldtilecfg", (), operand)


def release(code: Code) -> None:
    """Give up this thread's tiles, so that a context switch need not save them."""
    instruction(code, "tilerelease", ())


def zero(code: Code, tile: int) -> None:
    instruction(code, "tilezero", (tile,))


def load(tile: int, address: Value, pitch: Index, *, is_streamed: bool = False) -> None:
    """If `is_streamed`, the rows are the first to leave the L1 cache again."""
    name = "tileloaddt164" if is_streamed else "tileloadd64"
    instruction(address.code, name, (tile,), address, address.code.index(pitch))


def store(tile: int, address: Value, pitch: Index) -> None:
    instruction(address.code, "tilestored64", (tile,), address, address.code.index(pitch))


def multiply_add(code: Code, types: tuple[DataType, DataType], sums: int, a: int, b: int) -> None:
    """Add a × b to the sums. A word of `a` or `b` holds neighbours along K."""
    instruction(code, _PRODUCTS[types], (sums, a, b))


def instruction(code: Code, name: str, tiles: tuple[int, ...], *operands: Value) -> None:
    code.extensions.update(FEATURES)
    numbers = (code.constant(tile, I8) for tile in tiles)
    code.intrinsic(f"llvm.x86.{name}", VOID, *numbers, *operands)
