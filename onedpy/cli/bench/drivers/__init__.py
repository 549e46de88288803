"""One driver for each primitive. The rest of `onedpy bench` knows them only through `Problem`."""

from onedpy.cli.bench.drivers.binary import Binary
from onedpy.cli.bench.drivers.bnorm import BatchNorm
from onedpy.cli.bench.drivers.concat import Concat
from onedpy.cli.bench.drivers.conv import Convolution
from onedpy.cli.bench.drivers.deconv import Deconvolution
from onedpy.cli.bench.drivers.eltwise import Eltwise
from onedpy.cli.bench.drivers.gnorm import GroupNorm
from onedpy.cli.bench.drivers.ip import InnerProduct
from onedpy.cli.bench.drivers.lnorm import LayerNorm
from onedpy.cli.bench.drivers.lrn import LocalResponseNorm
from onedpy.cli.bench.drivers.matmul import Matmul
from onedpy.cli.bench.drivers.pool import Pooling
from onedpy.cli.bench.drivers.prelu import PRelu
from onedpy.cli.bench.drivers.reduction import Reduction
from onedpy.cli.bench.drivers.reorder import Reorder
from onedpy.cli.bench.drivers.resampling import Resampling
from onedpy.cli.bench.drivers.sdpa import Attention
from onedpy.cli.bench.drivers.shuffle import Shuffle
from onedpy.cli.bench.drivers.softmax import Softmax
from onedpy.cli.bench.drivers.sum import Sum
from onedpy.cli.bench.problem import Problem

DRIVERS: dict[str, type[Problem]] = {
    driver.name: driver
    for driver in (
        *(Matmul, Reorder, Eltwise, Binary, LayerNorm, Softmax, Reduction, Attention),
        *(Convolution, Deconvolution, InnerProduct, Pooling, Resampling, LocalResponseNorm),
        *(BatchNorm, GroupNorm, PRelu, Shuffle, Concat, Sum),
    )
}
