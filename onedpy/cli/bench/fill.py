"""Input data, drawn from small sets of values that the tensor's type holds exactly."""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from onedpy.cli.bench.tensor import Tensor
from onedpy.cli.reference.formats import Array, Format

# A large tensor repeats this many random values. It is prime, so no row or tile lines up with it.
_PERIOD = 131071

# No scale is 1 and no zero point 0, so an argument that is ignored shows even if it is one number.
INPUT_SCALES = (1 / 16, 1 / 8, 1 / 4)
DST_SCALES = (1 / 2, 2, 4)
ZERO_POINTS = (-2, -1, 1, 2)
OPERANDS = (-3, -2, -0.5, 0.5, 2, 3, 4)
# Sums of these are exact. The last is beyond s8, so it shows a u8 that is read as signed.
QUARTERS = np.append(np.arange(-32, 32, 0.25), 200)


class Values(NamedTuple):
    numbers: Array
    """The values, in a type that NumPy computes with quickly."""
    stored: Array
    """The values in the tensor's own type."""


class Filler:
    """Collects the inputs of one problem in `values`. The tensors alone decide the seed."""

    def __init__(self, tensors: Mapping[str, Tensor], *, dense: bool) -> None:
        self._tensors = tensors
        self.dense = dense
        """Whether the data is only for timing, so that it should not be made sparse."""
        self.rng = np.random.default_rng(zlib.crc32(repr(tensors).encode()))
        self.values: dict[str, Values] = {}

    def period(self, name: str) -> int:
        """How many random values a tensor needs."""
        return min(self._tensors[name].elements, _PERIOD)

    def put(self, name: str, values: ArrayLike, read_as: Format | None = None) -> None:
        """Repeat `values` over a tensor, whose bits the primitive may read as another type."""
        tensor, values = self._tensors[name], np.asarray(values)
        stored = (read_as or tensor.format).store(values)
        arrays = stored.astype(values.dtype), stored.view(tensor.format.numpy)
        self.values[name] = Values(*(np.resize(array, tensor.dims) for array in arrays))

    def draw(self, name: str, choices: ArrayLike, read_as: Format | None = None) -> None:
        """Fill a tensor at random from those of `choices` that its type holds."""
        options = np.asarray(choices, np.float64)
        options = options[(read_as or self._tensors[name].format).convert(options) == options]
        self.put(name, self.rng.choice(options, self.period(name)), read_as)

    def draw_any(self, name: str) -> None:
        """Fill a tensor with values that use every bit of its type."""
        self.put(name, self._tensors[name].format.random(self.rng, [self.period(name)]))

    def draw_nearest(self, name: str, choices: ArrayLike, *, with_zero: bool = True) -> None:
        """Fill a tensor at random from the finite values that `choices` convert to."""
        options = np.unique(self._tensors[name].format.convert(choices))
        self.draw(name, options[np.isfinite(options) & (with_zero | (options != 0))])
