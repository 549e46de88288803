"""Attention's masks and lengths, from the types that users have to those that kernels take.

Each array's own library converts it, without waiting for the device, and a tracer sees that work.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from onedpy.errors import InvalidArgument
from onedpy.memory import arrays
from onedpy.primitives.attention import MAX_LENGTH

INTEGER_MASK = "mask is of integers: give booleans to keep keys, or floats to add to their scores"


def additive(mask: Any) -> Any:
    """A mask of booleans as 0 where it is true and −∞ elsewhere. Any other stays as it is."""
    if (torch := arrays.loaded_torch()) is not None and isinstance(mask, torch.Tensor):
        return torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
    if isinstance(mask, (list, tuple)):
        numbers = arrays.host_numbers(mask)
        if numbers.dtype.kind == "i":  # A tokenizer's list of ones and zeros must not be added.
            raise InvalidArgument(INTEGER_MASK)
        return additive(numbers).tolist()
    if not (_is_like_numpys(mask) and mask.dtype == bool):
        return mask
    arrays.require_unmasked(mask)
    library: Any = np
    if not isinstance(mask, np.ndarray):
        library = sys.modules["cupy" if arrays.is_cupy(mask) else "jax.numpy"]
    return library.where(mask, np.float32(0), np.float32(-np.inf))


def narrow_lengths(lengths: Any) -> Any:
    """Lengths of 64 bits as s32. Kernels clamp them in any case, so none is lost."""
    if (torch := arrays.loaded_torch()) is not None and isinstance(lengths, torch.Tensor):
        return lengths.clamp(0, MAX_LENGTH).int() if lengths.dtype == torch.int64 else lengths
    if _is_like_numpys(lengths) and lengths.dtype == np.int64:
        return lengths.clip(0, MAX_LENGTH).astype(np.int32)
    return lengths


def _is_like_numpys(value: object) -> bool:
    """Code that torch.compile traces passes nothing that gets as far as `sys.modules`."""
    if not hasattr(value, "dtype"):
        return False
    return isinstance(value, np.ndarray) or arrays.is_cupy(value) or arrays.is_jax(value)
