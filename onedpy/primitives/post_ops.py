"""Post-ops, as users write them."""

from __future__ import annotations

import contextlib
import numbers
from dataclasses import dataclass
from typing import TypeAlias

from onedpy.errors import InvalidArgument
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.primitives.checks import checked_desc, checked_mask, integer, one_of
from onedpy.primitives.formulas import BINARY, ELTWISE, INTERNAL

_DEFAULTS: dict[str, tuple[float | None, float | None]] = {
    "relu": (0.0, 0.0),
    "hardsigmoid": (1 / 6, 0.5),
    "hardswish": (1 / 6, 0.5),
    "clip": (None, None),
    "clip_v2": (None, None),
    "pow": (None, None),
}
_OTHER_NAMES = {"silu": "swish", "sigmoid": "logistic"}


def _real(what: str, value: object) -> float:
    with contextlib.suppress(OverflowError):
        if isinstance(value, numbers.Real) and value == value:  # Dynamo cannot always trace isnan.
            return float(value)
    raise InvalidArgument(f"{what} must be a real number, not {value!r}")


def binary_algorithm(alg: object) -> str:
    return one_of("Binary algorithm", alg, [name for name in BINARY if name not in INTERNAL])


@dataclass(frozen=True, init=False)
class Sum:
    """The post-op x + scale × (old − zero_point), where old is what dst held beforehand.

    Args:
        scale: A real number. With 0, dst is not read, so it may hold NaN.
        zero_point: An integer within the range of s32.
        dtype: A type as wide as dst's, which the old bits are read as. By default it is dst's.

    >>> import numpy as np, onedpy as od
    >>> x, out = np.ones((1, 1), "f4"), np.full((1, 1), 10, "f4")
    >>> od.matmul(x, x, post_ops=[od.Sum(0.5)], out=out).tolist()
    [[6.0]]
    """

    scale: float
    zero_point: int
    dtype: DataType | None

    def __init__(self, scale: float = 1.0, zero_point: int = 0, dtype: object = None) -> None:
        _set_fields(
            self,
            scale=_real("Sum's scale", scale),
            zero_point=integer("Sum's zero_point", zero_point, -(2**31), 2**31 - 1),
            dtype=None if dtype is None else DataType.of(dtype),
        )


@dataclass(frozen=True, init=False)
class Eltwise:
    """The post-op that applies a function to each value x. Names and formulas are oneDNN's.

    Args:
        alg: One of the algorithms below. "silu" means swish, and "sigmoid" logistic.
        alpha: The formula's α. It is 1 by default, but 0 for relu.
        beta: The formula's β. It is 0 by default.

    The algorithms:
        abs, exp, log, sqrt, square, tanh, gelu_erf, gelu_tanh
        round           the nearest integer, ties to even
        relu            x if x > 0, else αx
        elu             x if x > 0, else α(exp(x) − 1)
        linear          αx + β
        clip, clip_v2   min(max(x, α), β); both must be given, and α ≤ β
        pow             α × x ** β; both must be given
        logistic        1 / (1 + exp(−x))
        swish           x × logistic(αx)
        soft_relu       log(1 + exp(αx)) / α, where α is not 0
        mish            x × tanh(log(1 + exp(x)))
        hardsigmoid     clip(αx + β, 0, 1); by default α is 1/6 and β is 1/2
        hardswish       x × hardsigmoid(x), with the same defaults

    >>> import onedpy as od
    >>> od.Eltwise("silu")
    Eltwise(alg='swish', alpha=1.0, beta=0.0)
    """

    alg: str
    alpha: float
    beta: float

    def __init__(self, alg: str, alpha: float | None = None, beta: float | None = None) -> None:
        if isinstance(alg, str):
            alg = _OTHER_NAMES.get(alg, alg).removesuffix("_use_dst_for_bwd")
        alg = one_of("Eltwise algorithm", alg, [name for name in ELTWISE if name not in INTERNAL])
        default_alpha, default_beta = _DEFAULTS.get(alg, (1.0, 0.0))
        alpha = _real(f"{alg}'s alpha", default_alpha if alpha is None else alpha)
        beta = _real(f"{alg}'s beta", default_beta if beta is None else beta)
        if alg.startswith("clip") and beta < alpha:
            raise InvalidArgument(f"{alg} needs alpha <= beta, got {alpha} and {beta}")
        if alg == "soft_relu" and alpha == 0:
            raise InvalidArgument("soft_relu divides by alpha, which must not be 0")
        _set_fields(self, alg=alg, alpha=alpha, beta=beta)


@dataclass(frozen=True)
class Binary:
    """The post-op alg(x, y), where y is the argument "post_op_<i>" for the post-op at index i.

    Args:
        alg: add, sub, mul, div, min or max; or ge, gt, le, lt, eq or ne, which give 0 or 1.
        desc: y's descriptor. It has dst's rank, and each dim is dst's or 1. y may be dst itself.
    """

    alg: str
    desc: MemoryDesc

    def __post_init__(self) -> None:
        _set_fields(self, alg=binary_algorithm(self.alg))
        checked_desc("Binary's desc", self.desc)


@dataclass(frozen=True)
class Select:
    """The post-op that keeps x where a condition is not 0, and gives y elsewhere.

    Args:
        desc: The descriptor of y, the argument "post_op_<i>" for the post-op at index i.
        condition_desc: The descriptor of the argument "post_op_<i>_condition".

    Both have dst's rank, and each of their dims is dst's or 1.
    """

    desc: MemoryDesc
    condition_desc: MemoryDesc

    def __post_init__(self) -> None:
        checked_desc("Select's desc", self.desc)
        checked_desc("Select's condition_desc", self.condition_desc)


@dataclass(frozen=True)
class PRelu:
    """The post-op x if x > 0, else w × x, where w is the f32 argument "post_op_<i>".

    Args:
        mask: Bit d is set if w varies along dst's dim d. Its other dims are 1.
    """

    mask: int

    def __post_init__(self) -> None:
        _set_fields(self, mask=checked_mask(self.mask))


PostOp: TypeAlias = Sum | Eltwise | Binary | Select | PRelu


def _set_fields(post_op: PostOp, **fields: object) -> None:
    """Fill in a frozen post-op, in a way that torch.compile can trace."""
    for name, value in fields.items():
        object.__setattr__(post_op, name, value)
