"""Chooses, from a problem's types, how kernels/dequantize.cuh converts its weights."""

from __future__ import annotations

from onedpy.memory.dtypes import DataType
from onedpy.primitives.problem import Matmul


def constants(problem: Matmul, half: DataType) -> dict[str, int]:
    """The constants of a mixed-input mainloop whose src has the type `half`.

    Types say only what values are possible. Where one might not suit the fastest conversion, the
    kernel checks the values themselves, and has a slower loop for those that do not.
    """
    weights = problem.weights
    scales = weights.scales.dtype if weights.scales else None
    largest_scale = scales.max if scales else 1
    largest_zero = weights.zero_points.dtype.magnitude if weights.zero_points else 0
    is_f16 = half is DataType.f16
    wide_scales = bool(scales and scales.digits > half.digits)
    exceeds_f16 = is_f16 and largest_scale > half.max
    may_overflow = is_f16 and (weights.dtype.magnitude + largest_zero) * largest_scale > half.max
    wide_zeros = largest_zero > DataType.u4.max

    # With such scales, the two conversions could differ in a weight's last bit.
    is_inexact = wide_scales or exceeds_f16
    if weights.dtype is DataType.f8_e4m3:
        in_pairs = not is_inexact
    else:
        uses_both = is_f16 or wide_zeros or not weights.dtype.is_integer
        depends_on_tiling = is_inexact and uses_both and problem.attr.batch_invariant
        in_pairs = weights.dtype.bits == 4 and not depends_on_tiling
    return {
        "DEQUANTIZES_PAIRS": in_pairs,
        "BF16": not is_f16,
        "WEIGHTS_INTEGER": weights.dtype.is_integer,
        "WEIGHTS_E4M3": weights.dtype is DataType.f8_e4m3,
        "LARGEST_WEIGHT": int(weights.dtype.magnitude),
        "MAY_OVERFLOW": may_overflow,
        "WIDE_SCALES": wide_scales,
        "SCALES_EXCEED_F16": exceeds_f16,
        "E8M0_SCALES": scales is DataType.e8m0,
        "E4M3_SCALES": scales is DataType.f8_e4m3,
        "WIDE_ZERO_POINTS": wide_zeros,
    }
