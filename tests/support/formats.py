"""Between a buffer's bytes and the codes of its elements, the integers that their bits spell."""

import numpy as np

from onedpy.cli.reference import formats

FORMATS = formats.FORMATS | {"s64": formats.Integer("s64", np.int64, 64, signed=True)}
"""The types of values, and the one that only indices have."""


def every_value(dtype):
    format = FORMATS[dtype]
    return format.decode(np.arange(2**format.bits).astype(format.code_type))


def to_codes(data, dtype):
    """One code for each physical element of `data`, an array of bytes."""
    format = FORMATS[dtype]
    if format.bits == 4:
        return np.stack([data & 15, data >> 4], axis=-1).ravel()
    return data.view(format.code_type)


def to_bytes(codes, dtype):
    if FORMATS[dtype].bits == 4:
        return codes[0::2] | codes[1::2] << 4
    return codes.view(np.uint8)
