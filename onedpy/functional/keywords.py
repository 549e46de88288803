"""From the functions' keywords to a request's fields, and to arrays by argument name.

torch.compile traces this code and the functions, and cannot trace a union of types.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from types import NoneType
from typing import Any, TypeAlias

import numpy as np

from onedpy.errors import InvalidArgument
from onedpy.functional.requests import Chain, Groups, Shape
from onedpy.primitives.post_ops import Eltwise, Sum

PostOps: TypeAlias = Sequence[Eltwise | Sum | tuple[str, Any]]


def present(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def parameters(scales: object, zero_points: object) -> dict[str, Any]:
    kinds = {"scales": scales, "zero_points": zero_points}
    return {f"{t}_{kind}": value for kind in kinds for t, value in _items(kind, kinds[kind])}


def group_sizes(groups: object) -> Groups:
    return tuple((tensor, _integers("groups", sizes)) for tensor, sizes in _items("groups", groups))


def sizes_of(groups: Iterable[int] | None) -> Shape | None:
    return None if groups is None else _integers("groups", groups)


def axes_of(what: str, axes: Iterable[int] | int | None) -> Shape | None:
    if axes is None:
        return None
    return _integers(what, axes if isinstance(axes, Iterable) else [axes])


def frozen(value: Any) -> Any:
    """Arrays and sequences as tuples, and integers as Python's. Anything else is refused later."""
    if isinstance(value, np.ndarray):
        return frozen(value.tolist())
    if isinstance(value, (tuple, list, range)):
        return tuple(frozen(item) for item in value)
    return operator.index(value) if isinstance(value, Integral) else value


def chain_of(post_ops: object, out: object) -> tuple[Chain, dict[str, Any]]:
    """The chain without its arrays, and those arrays by argument name."""
    if not isinstance(post_ops, Sequence):
        raise InvalidArgument(f"post_ops must be a list, not {post_ops!r}")
    chain: list[Eltwise | Sum | str] = []
    operands = {}
    for i, op in enumerate(post_ops):
        if isinstance(op, Sum) and out is None:
            raise InvalidArgument(f"post_ops[{i}] is a Sum, which needs `out` to add to")
        if isinstance(op, (Eltwise, Sum)):
            chain.append(op)
        elif isinstance(op, (tuple, list)) and len(op) == 2 and isinstance(op[0], str):
            chain.append(op[0])
            operands[f"post_op_{i}"] = op[1]
        else:
            raise InvalidArgument(
                f'post_ops[{i}] must be an Eltwise, a Sum or a pair such as ("mul", array), '
                f"not {op!r}"
            )
    return tuple(chain), operands


def _items(what: str, by_tensor: object) -> Iterable[tuple[str, Any]]:
    if not isinstance(by_tensor, (Mapping, NoneType)):
        raise InvalidArgument(
            f"{what} must be a dict keyed by the tensors' names, not a {type(by_tensor).__name__}"
        )
    return by_tensor.items() if by_tensor else ()


def _integers(what: str, values: Iterable[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise InvalidArgument(f"{what} must be a tuple of integers, not {values!r}") from None
