"""What a one-call function declares, and the rules that the declarations share.

A function puts its options into a request, and hands that to `calls.call` with its arrays by their
names in the primitive. Plans, other libraries' arrays and PyTorch's operator then come for free.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from string import ascii_lowercase
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from onedpy.errors import InvalidArgument
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.primitives.attr import Attr, Scales, ZeroPoints
from onedpy.primitives.checks import flag, integer
from onedpy.primitives.operation import Descs, Operation
from onedpy.primitives.post_ops import Binary, Eltwise, Sum

Shape: TypeAlias = tuple[int, ...]
Groups: TypeAlias = tuple[tuple[str, Shape], ...]
Chain: TypeAlias = tuple[Eltwise | Sum | str, ...]
"""Post-ops. A string is a binary algorithm, whose operand is among the arguments."""

VALUES = ("src", "src_1", "weights", "query", "dst")
"""The arguments whose types decide whether Python's numbers are f32 or f64."""
INDICES = {"indices": "int64", "positions": "int64", "key_lengths": "int32"}
"""The arguments that are integers, with the type that Python's numbers get there."""


class Tensor(NamedTuple):
    """An argument or a result, as its array library sees it. It may have no dims."""

    shape: Shape
    dtype: DataType
    layout: MemoryDesc | str | None = None
    """A result's layout. By default it is row-major."""
    strides: Shape | None = None
    """An argument's strides, unless it is blocked."""


Tensors: TypeAlias = Mapping[str, Tensor]


class Request(Protocol):
    """A function's options, as a NamedTuple. They are checked only when a call is planned."""

    @property
    def dtype(self) -> Any:
        """The type that was asked for as the result's, or None."""

    def results(self, given: Tensors) -> Tensors:
        """The outputs, with those that are given first. Sizes may be PyTorch's symbolic ones."""

    def operation(self, given: Tensors, descs: Descs) -> tuple[Operation, Descs]:
        """The operation on every argument and output, and their descriptors as it takes them."""

    def _asdict(self) -> dict[str, Any]: ...


R = TypeVar("R", bound=type)

KINDS: dict[str, Any] = {}
"""The classes of requests by name, which is how an exported program refers to them."""


def declared(kind: R) -> R:
    KINDS[kind.__name__] = kind
    return kind


def written(request: Request, names: Collection[str]) -> tuple[str, ...]:
    """The given arguments that a call writes: dst, and its scales if they are `dynamic`."""
    if getattr(request, "dynamic", False):
        return tuple(name for name in names if name.startswith("dst"))
    return ("dst",) if "dst" in names else ()


def dst_of(
    given: Tensors, shape: Shape, dtype: object, default: DataType, layout: str | None = None
) -> Tensors:
    """The result, which is `out` if there is one."""
    wanted = None if dtype is None else DataType.of(dtype)
    out = given.get("dst", Tensor(shape, wanted or default, layout))
    if (out.shape or (1,)) != (shape or (1,)) or wanted not in (None, out.dtype):
        raise InvalidArgument(
            f"out is {out.dtype} {out.shape}, expected {wanted or 'dims'} {shape}"
        )
    return {"dst": out._replace(shape=shape)}


def like_src(given: Tensors, dtype: object) -> Tensors:
    """A result of src's shape and order, and by default of its float type."""
    src = given["src"]
    return dst_of(given, src.shape, dtype, float_type(src.dtype), order_of(src))


def float_type(*types: DataType) -> DataType:
    """The narrowest type that holds those floats of 16 bits or more. Without any it is f32."""
    wide = {dtype for dtype in types if not dtype.is_integer and dtype.bits > 8}
    return DataType.f64 if "f64" in wide else wide.pop() if len(wide) == 1 else DataType.f32


def own_type(tensor: Tensor) -> DataType:
    """The type for values that are picked from a tensor: its own, if an array can have that."""
    return tensor.dtype if tensor.dtype.bits >= 8 else DataType.f32


def order_of(tensor: Tensor) -> str | None:
    """The tag of an argument's memory order. Dims of 1 and broadcast dims keep their places."""
    strides = tensor.strides or (0,) * len(tensor.shape)
    dims = [d for d, extent in enumerate(tensor.shape) if extent > 1 and strides[d] > 0]
    moves = dict(zip(dims, sorted(dims, key=lambda d: -strides[d]), strict=True))
    return "".join(ascii_lowercase[moves.get(d, d)] for d in range(len(tensor.shape))) or None


def broadcast(a: Shape, b: Shape) -> Shape | None:
    """The shape that NumPy would broadcast two to, if it would."""
    pairs = list(itertools.zip_longest(a[::-1], b[::-1], fillvalue=1))
    if any(x != y and x != 1 and y != 1 for x, y in pairs):
        return None
    return tuple(y if x == 1 else x for x, y in reversed(pairs))


def dim_of(axis: object, tensor: Tensor) -> int:
    """An axis, counted from the first. A tensor without dims is taken to have one."""
    rank = len(tensor.shape) or 1
    return integer("axis", axis, -rank, rank - 1) % rank


def reduced(shape: Shape, dims: Collection[int], keepdims: object) -> Shape:
    if flag("keepdims", keepdims):
        return tuple(1 if d in dims else extent for d, extent in enumerate(shape))
    return tuple(extent for d, extent in enumerate(shape) if d not in dims)


def with_ones(desc: MemoryDesc, dims: Collection[int], rank: int) -> MemoryDesc:
    """A reduced result's descriptor, with 1 in place of the dims that it has lost."""
    kept = itertools.count()
    return desc.take([None if d in dims else next(kept) for d in range(rank)])


def at_rank(descs: Descs, rank: int) -> Descs:
    return {name: with_rank(name, desc, rank) for name, desc in descs.items()}


def require_no_batch(name: str, dims: Shape, rank: int) -> None:
    """Refuse [B, S] against [B, H, S], which NumPy's rule would read as [H, S] whenever B is H."""
    if 1 < len(dims) < rank and 1 not in (dims[0], dims[-1]):
        raise InvalidArgument(
            f"the rows {dims} of {name} are ambiguous: give all {rank} dims, as [B, 1, S] does"
        )


def with_rank(name: str, desc: MemoryDesc, rank: int) -> MemoryDesc:
    if desc.rank > rank:
        raise InvalidArgument(f"{name} has dims {desc.dims}, expected at most {rank} dims")
    return desc.with_rank(rank)


def attr_of(descs: Descs, groups: Groups = (), post_ops: Chain = (), dynamic: bool = False) -> Attr:
    """A scale or a zero point varies along those of its dims that are not 1."""

    def parameters(suffix: str, kind: Any) -> dict[str, Any]:
        return {
            (tensor := name.removesuffix(suffix)): kind(
                axes=[d for d, extent in enumerate(desc.dims) if extent != 1],
                groups=dict(groups).get(tensor),
                dtype=desc.dtype,
                dynamic=dynamic and tensor == "dst",
            )
            for name, desc in descs.items()
            if name.endswith(suffix)
        }

    scales, zero_points = parameters("_scales", Scales), parameters("_zero_points", ZeroPoints)
    if unused := dict(groups).keys() - scales.keys() - zero_points.keys():
        raise InvalidArgument(f"groups names {unused}, which has no scales or zero points")
    chain = [
        Binary(op, descs[f"post_op_{i}"]) if isinstance(op, str) else op
        for i, op in enumerate(post_ops)
    ]
    return Attr(scales, zero_points, chain)
