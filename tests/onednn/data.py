"""Arguments for the `agree` fixture."""

import zlib

import numpy as np

from tests.onednn.dnnl import Desc

EXACT = 0  # a tolerance: equal values, though oneDNN may turn -0 into 0
CLOSE = 1e-5  # a tolerance for results in f32
QUARTERS = tuple(np.arange(-2, 6, 0.25))


def drawn(dims, dtype, choices, tag=None):
    """A tensor of values drawn from `choices`, the same on every run."""
    rng = np.random.default_rng(zlib.crc32(repr((dims, dtype, choices)).encode()))
    return Desc(dims, dtype, tag), rng.choice(np.array(choices, np.float64), dims)


def scales(dims, dtype="f32"):
    """Powers of two, which keep every result exact."""
    return drawn(dims, dtype, (0.125, 0.25, 0.5, 2))
