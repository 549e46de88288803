"""What the tests share. Its types, layouts and arithmetic are independent of the library's.

    layer = Matmul("s8:s8:bf16", "ab:ba:ab", bias=Param(-1), post_ops=[Eltwise("gelu_tanh")])
    check(engine, layer, "1x64:64x48", "130x200:200x77")

runs every implementation that takes the problem against the float64 reference.
"""

from tests.support.cases import (
    W8A8,
    Binary,
    Eltwise,
    GroupedMatmul,
    Matmul,
    Param,
    PRelu,
    Reorder,
    Select,
    Sum,
)
from tests.support.convolution import Convolution
from tests.support.harness import (
    Trial,
    check,
    check_parts,
    check_repeats,
    implementations,
    keep_busy,
    named,
    run_python,
    window,
)
from tests.support.layers import Attention, LayerNorm, Reduction, Rotary, Scatter, Side, Softmax
from tests.support.layouts import Gaps, Tensor

__all__ = [
    "W8A8",
    "Attention",
    "Binary",
    "Convolution",
    "Eltwise",
    "Gaps",
    "GroupedMatmul",
    "LayerNorm",
    "Matmul",
    "PRelu",
    "Param",
    "Reduction",
    "Reorder",
    "Rotary",
    "Scatter",
    "Select",
    "Side",
    "Softmax",
    "Sum",
    "Tensor",
    "Trial",
    "check",
    "check_parts",
    "check_repeats",
    "implementations",
    "keep_busy",
    "named",
    "run_python",
    "window",
]
