"""One driver for each primitive. The rest of `onedpy bench` knows them only through `Problem`."""

from onedpy.cli.bench.drivers.binary import Binary
from onedpy.cli.bench.drivers.eltwise import Eltwise
from onedpy.cli.bench.drivers.lnorm import LayerNorm
from onedpy.cli.bench.drivers.matmul import Matmul
from onedpy.cli.bench.drivers.reduction import Reduction
from onedpy.cli.bench.drivers.reorder import Reorder
from onedpy.cli.bench.drivers.sdpa import Attention
from onedpy.cli.bench.drivers.softmax import Softmax
from onedpy.cli.bench.problem import Problem

DRIVERS: dict[str, type[Problem]] = {
    driver.name: driver
    for driver in (Matmul, Reorder, Eltwise, Binary, LayerNorm, Softmax, Reduction, Attention)
}
