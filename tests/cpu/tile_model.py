"""A software model of the AMX instructions, for processors that lack them.

Kernels call it in place of each instruction. As a plug-in, it runs any test as if on such a
processor: `pytest -p tests.cpu.tile_model tests/engines/test_matmul.py --impl amx`.
"""

import ctypes
import threading

import numpy as np
import pytest

from onedpy.jit import amx
from onedpy.jit.code import I64, POINTER, VOID, Value

TILES, ROWS, ROW_BYTES = 8, 16, 64
SMALLEST_NORMAL = np.float32(2.0**-126)
BYTES = {"s": np.int8, "u": np.uint8}
NAMES = (
    *("ldtilecfg", "tilerelease", "tilezero", "tileloadd64", "tileloaddt164", "tilestored64"),
    *("tdpbssd", "tdpbsud", "tdpbusd", "tdpbuud", "tdpbf16ps"),
)
REAL_INSTRUCTION = amx.instruction

configured = {}  # It holds the tiles of each thread that has any.
faults = []  # A callback cannot raise through machine code, so its exceptions gather here.


def _memory(address, pitch, rows=ROWS):
    block = (ctypes.c_uint8 * ((rows - 1) * pitch + ROW_BYTES)).from_address(address)
    return np.ndarray((rows, ROW_BYTES), np.uint8, block, strides=(pitch, 1))


def _flushed(x):
    return np.where(np.abs(x) < SMALLEST_NORMAL, x * 0, x)


def _add_bf16_products(sums, a, b):
    """Even and odd elements are summed apart, and subnormal inputs and sums count as zeros."""
    a, b = (_flushed((x.view(np.uint16).astype(np.uint32) << 16).view(np.float32)) for x in (a, b))
    even, odd = (_flushed((a[:, i::2, None] * b[None, :, i::2]).sum(1)) for i in (0, 1))
    sums[:] = _flushed(_flushed(sums) + _flushed(even + odd))


def _add_byte_products(sums, a, b):
    by_k = b.reshape(ROWS, -1, 4).transpose(0, 2, 1).reshape(ROW_BYTES, -1)
    sums += (a.astype(np.float32) @ by_k.astype(np.float32)).astype(np.int32)  # It is exact.


def _execute(name, x, y, z):
    thread = threading.get_ident()
    if name == "ldtilecfg":
        operand = _memory(x, 0, 1)[0]
        assert operand[:16].tolist() == [1] + [0] * 15, "the palette or a reserved byte is wrong"
        assert operand[16:48].view("<u2").tolist() == [ROW_BYTES] * TILES + [0] * 8
        assert operand[48:].tolist() == [ROWS] * TILES + [0] * 8
        configured[thread] = np.zeros((TILES, ROWS, ROW_BYTES), np.uint8)
        return
    if name == "tilerelease":
        configured.pop(thread, None)
        return
    assert thread in configured, f"{name} ran on a thread whose tiles are not configured"
    tiles = configured[thread]
    if name == "tilezero":
        tiles[x] = 0
    elif name.startswith("tileload"):
        tiles[x] = _memory(y, z)
    elif name == "tilestored64":
        _memory(y, z)[:] = tiles[x]
    else:
        assert len({x, y, z}) == 3, "a product needs three different tiles"
        if name == "tdpbf16ps":
            with np.errstate(all="ignore"):
                _add_bf16_products(tiles[x].view(np.float32), tiles[y], tiles[z])
        else:
            a, b = tiles[y].view(BYTES[name[4]]), tiles[z].view(BYTES[name[5]])
            _add_byte_products(tiles[x].view(np.int32), a, b)


@ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
def _callback(number, *operands):
    try:
        _execute(NAMES[number], *operands)
    except Exception as fault:
        faults.append(fault)


def _emit_call(code, name, tiles, *operands):
    words = [NAMES.index(name), *tiles, *(x if x.type == I64 else x.number for x in operands)]
    address = code.index(ctypes.cast(_callback, ctypes.c_void_p).value)
    code.call(
        Value(code, code.builder.inttoptr(address.raw, POINTER)), VOID, *[*words, 0, 0, 0][:4]
    )


def install(patch):
    """Stand in for the instructions, unless this process can run the real ones."""
    if amx.is_present() and amx.is_permitted():
        return
    patch.setattr(amx, "instruction", _emit_call)
    patch.setattr(amx, "is_present", lambda: True)
    patch.setattr(amx, "is_permitted", lambda: True)


def verify():
    """No instruction has faulted since the last call, and every thread has released its tiles."""
    found, left = faults.copy(), configured.copy()
    faults.clear()
    configured.clear()
    assert not found, found[0]
    assert not left, "a thread kept its tiles"


@pytest.fixture(autouse=True)
def modelled_tiles():
    with pytest.MonkeyPatch.context() as patch:
        install(patch)
        yield
    verify()
