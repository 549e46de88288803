"""The layout of packed weights.

They are panels of PANEL columns. A row of a panel has one 32-bit word for each column, and the word
holds as many neighbours along K as fit, in their stored type.
"""

from __future__ import annotations

from onedpy.backends.cpu.kernels.tensor import LANES
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import LETTERS
from onedpy.primitives.operand import Operand

WORD = 4
PANEL = 64  # The columns of weights that are packed and multiplied together.
PANEL_BYTES = PANEL * WORD


def packed_layout(weights: Operand) -> MemoryDesc:
    """K is padded to a multiple of LANES."""
    *batch, k, n = list(LETTERS[: weights.desc.rank])
    per_word = 32 // weights.dtype.bits
    blocks = f"{LANES // per_word}{k}{PANEL}{n}{per_word}{k}"
    return MemoryDesc(weights.dims, weights.dtype, "".join(batch) + (n + k).upper() + blocks)


def packed_filters(dims: tuple[int, ...], dtype: DataType, per_word: int = 0) -> MemoryDesc:
    """A convolution's weights. K is the taps and then the input channels, padded to whole words."""
    blocks = f"{PANEL}a{per_word or 32 // dtype.bits}b"
    return MemoryDesc(dims, dtype, f"A{LETTERS[2 : len(dims)]}B{blocks}")
