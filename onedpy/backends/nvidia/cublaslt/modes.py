"""What cuBLASLt multiplies on each generation of cards, after the tables of cublasLtMatmul."""

from __future__ import annotations

import functools

from onedpy.backends.blas.mode import BlockScales, Mode
from onedpy.backends.nvidia.capabilities import ADA, AMPERE, BLACKWELL, HOPPER
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import Factor, Tag

_F64, _F32, _F16, _BF16 = DataType.f64, DataType.f32, DataType.f16, DataType.bf16
_E4M3, _E5M2, _E2M1 = DataType.f8_e4m3, DataType.f8_e5m2, DataType.f4_e2m1
_S8, _S32 = DataType.s8, DataType.s32
_FP8_PAIRS = (_E4M3, _E4M3), (_E4M3, _E5M2), (_E5M2, _E4M3)

# Block scales come in tiles of 128 rows by 4 groups, one after another along K. Within a tile, the
# scale of row r and group g is at r % 32 × 16 + r // 32 × 4 + g.
SCALE_TILES = Tag((0, 1), ((Factor(32, 16), Factor(4, 4)), (Factor(4, 1),)))
MX = BlockScales(DataType.e8m0, 32, SCALE_TILES)
NVFP4 = BlockScales(_E4M3, 16, SCALE_TILES)
# Hopper's: for single rows they are contiguous across rows, for 128 rows along K, padded to 4.
ROWS_OF_128 = BlockScales(_F32, 128, Tag.plain((1, 0)))
SQUARES_OF_128 = BlockScales(_F32, 128, Tag((0, 1), ((), (Factor(4, 1),))), rows=128)
SCALE_MODES = {
    MX: "VEC32_UE8M0",
    NVFP4: "VEC16_UE4M3",
    ROWS_OF_128: "VEC128_32F",
    SQUARES_OF_128: "BLK128x128_32F",
}

IMMA = Mode((_S8, _S8), (_S32,), multiples=(1, 32, 32), orders=("col32", "col32_2r_4r4", "col32"))
"""oneDNN's blocked path. n and k cover whole tiles, so that D's padding is written, with zeros."""


def _narrow(
    inputs: tuple[DataType, DataType], b: BlockScales | None = None, a: BlockScales | None = None
) -> Mode:
    return Mode(
        inputs,
        (_F32, _BF16, _F16),
        k_major=True,
        multiples=(16, 4 if b is ROWS_OF_128 else 1, b.group if b else 16),
        alignment=16,
        block_scales=b,
        a_block_scales=a,
    )


@functools.cache
def column_major_modes(capability: tuple[int, int]) -> tuple[Mode, ...]:
    since = [
        *((BLACKWELL, _narrow(pair, MX)) for pair in _FP8_PAIRS),
        (BLACKWELL, _narrow((_E2M1, _E2M1), NVFP4)),
        *((ADA, _narrow(pair)) for pair in _FP8_PAIRS),
        ((0, 0), Mode((_S8, _S8), (_S32,), k_major=True, multiples=(4, 1, 4), alignment=4)),
        (AMPERE, Mode((_BF16, _BF16), (_F32, _BF16))),
        ((0, 0), Mode((_F16, _F16), (_F32, _F16))),
        (AMPERE, Mode((_F32, _F32), (_F32,), tf32=True)),
        # These two lose too little to misalignment to be worth a copy.
        ((0, 0), Mode((_F32, _F32), (_F32,), fast_alignment=1)),
        ((0, 0), Mode((_F64, _F64), (_F64,), fast_alignment=1)),
    ]
    modes = [mode for oldest, mode in since if capability >= oldest]
    if capability == HOPPER:
        weights = ROWS_OF_128, SQUARES_OF_128
        modes[:0] = (_narrow(pair, ROWS_OF_128, a) for pair in _FP8_PAIRS for a in weights)
    return tuple(modes)
