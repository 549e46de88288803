"""The number formats, described afresh so that the checks share no table with the library."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Format:
    name: str
    numpy: Any
    bits: int
    lowest: float
    largest: float
    epsilon: float  # 0 for integers

    @property
    def is_integer(self) -> bool:
        return self.epsilon == 0

    def store(self, values: ArrayLike) -> Array:
        """Convert as a primitive converts its result: to nearest even, and saturating."""
        x = np.asarray(values, np.float64)
        if self.is_integer or self.bits == 4:
            x = np.where(np.isnan(x), 0.0, x)
        if self.is_integer:
            whole: Array = np.rint(x).clip(self.lowest, self.largest).astype(np.int32)
            return np.asarray(whole, self.numpy)
        if self.bits == 64:
            return x
        if self.bits <= 8 and self.name != "e8m0":
            x = x.clip(self.lowest, self.largest)
        with np.errstate(over="ignore"):
            single = x.astype(np.float32)
            if self.name == "e8m0":  # just the exponent
                exponents: Array = (single.view(np.uint32) >> 23).astype(np.uint8)
                return np.asarray(exponents.view(self.numpy))
            return single.astype(self.numpy, copy=False)

    def round(self, values: ArrayLike) -> Array:
        """The values that `store` would keep, in float64."""
        return self.store(values).astype(np.float64)


def _integer(name: str, numpy: Any) -> Format:
    info = ml_dtypes.iinfo(numpy)
    return Format(name, numpy, info.bits, int(info.min), int(info.max), 0)


def _float(name: str, numpy: Any) -> Format:
    info = ml_dtypes.finfo(numpy)
    return Format(name, numpy, info.bits, float(info.min), float(info.max), float(info.eps))


FORMATS = {
    format_.name: format_
    for format_ in (
        _float("f64", np.float64),
        _float("f32", np.float32),
        _float("f16", np.float16),
        _float("bf16", ml_dtypes.bfloat16),
        _float("f8_e4m3", ml_dtypes.float8_e4m3fn),
        _float("f8_e5m2", ml_dtypes.float8_e5m2),
        _float("f8_e4m3fnuz", ml_dtypes.float8_e4m3fnuz),
        _float("f8_e5m2fnuz", ml_dtypes.float8_e5m2fnuz),
        _float("f4_e2m1", ml_dtypes.float4_e2m1fn),
        _float("e8m0", ml_dtypes.float8_e8m0fnu),
        _integer("s32", np.int32),
        _integer("s8", np.int8),
        _integer("u8", np.uint8),
        _integer("s4", ml_dtypes.int4),
        _integer("u4", ml_dtypes.uint4),
    )
}
F32 = FORMATS["f32"]
