"""--deconv: the adjoint of a convolution, in which the window slides over dst."""

import math
from typing import ClassVar

from onedpy.cli.bench.drivers.conv import Convolution


class Deconvolution(Convolution):
    name = "deconv"
    is_transposed: ClassVar = True

    @property
    def operations(self) -> int:
        """Each of src's pixels meets every weight once."""
        batch, _, *size = self.tensors["src"].dims
        return 2 * batch * math.prod(size) * self.tensors["weights"].elements
