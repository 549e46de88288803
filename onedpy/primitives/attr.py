"""Attributes: quantisation parameters, post-ops and modes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TypeVar

from onedpy.errors import InvalidArgument
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import MAX_RANK, RUNTIME, ceil_div, whole_numbers
from onedpy.primitives.checks import checked_mask, flag, integer, one_of
from onedpy.primitives.post_ops import PostOp

MAX_POST_OPS = 32
QUANTISABLE: dict[str, None] = {}
"""The tensors that may have scales and zero points. Each operation's table adds its own."""

T = TypeVar("T")


@dataclass(frozen=True, init=False)
class Parameter:
    """How scales or zero points are spread over a tensor."""

    mask: int
    groups: tuple[int, ...] | None
    dtype: DataType
    layout: str | None
    dynamic: bool = False

    def __init__(
        self,
        mask: int,
        axes: Iterable[int] | int | None,
        groups: Iterable[int] | None,
        dtype: object,
        layout: str | None,
        dynamic: bool,
    ) -> None:
        mask = checked_mask(mask)
        if axes is not None:
            if mask:
                raise InvalidArgument(f"give mask {mask} or axes {axes!r}, not both")
            axes = whole_numbers("axes", [axes] if isinstance(axes, Integral) else axes)
            mask = sum({1 << integer("an axis", axis, 0, MAX_RANK - 1) for axis in axes})
        if groups is not None:
            groups = whole_numbers("groups", groups)
            if len(groups) != 2 or not all(0 < group < 2**31 for group in groups):
                raise InvalidArgument(f"groups must be two positive sizes below 2**31: {groups}")
        if not isinstance(layout, str | None):
            raise InvalidArgument(f"layout must be a tag such as 'ba', not {layout!r}")
        vars(self).update(mask=mask, groups=groups, dtype=DataType.of(dtype), layout=layout)
        vars(self).update(dynamic=flag("dynamic", dynamic))

    @property
    def axes(self) -> tuple[int, ...]:
        """The dims that the values vary along, which are the set bits of `mask`."""
        return tuple(d for d in range(MAX_RANK) if self.mask >> d & 1)

    def group_sizes(self, rank: int) -> tuple[int, ...]:
        """For each dim of a tensor of this rank, the group size if it is masked, or else 1."""
        sizes = ((1,) * rank + (self.groups or (1, 1)))[-rank:]
        return tuple(size if d in self.axes else 1 for d, size in enumerate(sizes))

    def desc(self, name: str, dims: Sequence[int]) -> MemoryDesc:
        """The descriptor of the argument `name`, for a tensor of these dims."""
        if self.mask >> len(dims) or (len(dims) == 1 and self.groups and self.groups[0] > 1):
            raise InvalidArgument(f"{name}: {self} names a dim that a tensor of {dims} lacks")
        extents = [
            1 if d not in self.axes else dim if dim == RUNTIME else ceil_div(dim, group)
            for d, (dim, group) in enumerate(zip(dims, self.group_sizes(len(dims)), strict=True))
        ]
        return MemoryDesc(extents, self.dtype, self.layout)


@dataclass(frozen=True, init=False)
class Scales(Parameter):
    """Which scales a tensor has, where real value = scale × (stored value − zero point).

    It goes in `Attr(scales={tensor: ...})`. The values come at execution, as "<tensor>_scales".
    That argument has the tensor's rank, with ceil(dim / group) elements along each masked dim and
    1 along the others.

    Args:
        mask: Bit d is set if the scales vary along dim d. 0 gives the whole tensor one scale.
        axes: Instead of `mask`, those dims by number: `axes=(0, 1)` is `mask=3`.
        groups: How many neighbours share a scale along each of the last two dims, if it is masked.
            The last group may be partial.
        dtype: A float type of 8 bits or more, or "e8m0".
        layout: The argument's layout, as in MemoryDesc. By default it is row-major.
        dynamic: For dst only. The primitive computes each scale from its group's largest
            magnitude, and "dst_scales" is an output. A group with NaN or infinity gets NaN.

    >>> import onedpy as od
    >>> scales = od.Scales(axes=(0, 1), groups=(128, 1), dtype="f16")  # for weights [K, N]
    >>> scales.mask, scales.desc("weights_scales", (512, 64))
    (3, MemoryDesc((4, 64), 'f16', 'ab'))
    """

    def __init__(
        self,
        mask: int = 0,
        *,
        axes: Iterable[int] | int | None = None,
        groups: Iterable[int] | None = None,
        dtype: object = "f32",
        layout: str | None = None,
        dynamic: bool = False,
    ) -> None:
        super().__init__(mask, axes, groups, dtype, layout, dynamic)
        if self.dtype.is_integer or self.dtype.bits < 8:
            raise InvalidArgument(f"scales must be floats of 8 bits or more, not {self.dtype}")


@dataclass(frozen=True, init=False)
class ZeroPoints(Parameter):
    """Which zero points a tensor has, where real value = scale × (stored value − zero point).

    It goes in `Attr(zero_points={tensor: ...})`. The values come at execution, as
    "<tensor>_zero_points".

    Args:
        mask, axes, groups, layout: As for Scales.
        dtype: An integer type.
        dynamic: For an s8, u8, s4 or u4 dst only. The primitive computes the zero points, as an
            output, so that each group's values and 0 span the type's range. dst's scales must be
            dynamic too, with the same mask, groups and layout.
    """

    def __init__(
        self,
        mask: int = 0,
        *,
        axes: Iterable[int] | int | None = None,
        groups: Iterable[int] | None = None,
        dtype: object = "s32",
        layout: str | None = None,
        dynamic: bool = False,
    ) -> None:
        super().__init__(mask, axes, groups, dtype, layout, dynamic)
        if not self.dtype.is_integer:
            raise InvalidArgument(f"zero points must have an integer type, not {self.dtype}")


class ByTensor(Mapping[str, T]):
    """An immutable, hashable map from a tensor's name to its scales or zero points."""

    def __init__(self, what: str, given: Mapping[str, T] | None, kind: type[T]) -> None:
        if not isinstance(given, Mapping | None):
            raise InvalidArgument(f"{what} must map tensor names to {kind.__name__}: {given!r}")
        items = (given or {}).items()
        self._items = {_tensor_name(what, key): value for key, value in items}
        for key, value in self._items.items():
            if not isinstance(value, kind):
                raise InvalidArgument(f"{what}[{key!r}] must be {kind.__name__}, not {value!r}")

    def __getitem__(self, key: str) -> T:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


@dataclass(frozen=True, init=False)
class Attr:
    """What is fused into a primitive, and the modes that it runs in. It is immutable and hashable.

    A primitive dequantises its inputs, computes, applies the post-ops, and then stores
    x / dst_scale + dst_zero_point. An implementation honours every attribute, or declines.

    Args:
        scales: Scales by tensor: "src", "weights", "query", "key", "value", "dst", or a further
            source: "src_1", "src_2" and so on.
        zero_points: ZeroPoints by tensor, likewise.
        post_ops: Up to 32 of Sum, Eltwise, Binary, Select and PRelu. They apply in order, in f32,
            or in f64 if a tensor is f64.
        fpmath: The type that a matmul may round its f32 or dequantised inputs to: "tf32", "bf16" or
            "f16". "any" allows tf32 and bf16, which keep f32's range. "strict" allows none.
        accumulation: With "strict", "f32" or "s32", fp8 products are added into f32 at least every
            128 of K, and a split K is reduced in f32; "s32" also requires integer inputs.
            "relaxed", "f16" and "any" let fp8 accumulate in the tensor core, and let a split K be
            reduced in dst's type.
        deterministic: Give the same bits on every run on one card.
        batch_invariant: Give a row the same bits whatever M is and whatever the other rows hold.
        scratchpad: With "library", onedpy provides the temporary memory. With "user", each
            execution takes a "scratchpad" argument of at least `pd.desc("scratchpad")`.

    Raises:
        InvalidArgument: A key or a mode is unknown, or a tensor other than dst is dynamic.

    >>> import onedpy as od
    >>> attr = od.Attr(scales={"weights": od.Scales(axes=1)}, post_ops=[od.Eltwise("relu")])
    >>> x, w = od.MemoryDesc((2, 2), "f32"), od.MemoryDesc((2, 2), "s8")
    >>> od.matmul_pd(od.Engine("cpu"), x, w, x, attr).args
    ('src', 'weights', 'dst', 'weights_scales')
    """

    scales: Mapping[str, Scales]
    zero_points: Mapping[str, ZeroPoints]
    post_ops: tuple[PostOp, ...]
    fpmath: str
    accumulation: str
    deterministic: bool
    batch_invariant: bool
    scratchpad: str

    def __init__(
        self,
        scales: Mapping[str, Scales] | None = None,
        zero_points: Mapping[str, ZeroPoints] | None = None,
        post_ops: Iterable[PostOp] = (),
        fpmath: str = "strict",
        accumulation: str = "strict",
        deterministic: bool = False,
        batch_invariant: bool = False,
        scratchpad: str = "library",
    ) -> None:
        vars(self).update(
            scales=ByTensor("scales", scales, Scales),
            zero_points=ByTensor("zero_points", zero_points, ZeroPoints),
            post_ops=_chain(post_ops),
            fpmath=one_of("fpmath", fpmath, ("strict", "tf32", "bf16", "f16", "any")),
            accumulation=one_of(
                "accumulation", accumulation, ("strict", "relaxed", "any", "f32", "f16", "s32")
            ),
            deterministic=flag("deterministic", deterministic),
            batch_invariant=flag("batch_invariant", batch_invariant),
            scratchpad=one_of("scratchpad", scratchpad, ("library", "user")),
        )
        parameters: list[tuple[str, Parameter]] = [*self.scales.items(), *self.zero_points.items()]
        for tensor, parameter in parameters:
            if parameter.dynamic and tensor != "dst":
                raise InvalidArgument(f"only dst's parameters can be dynamic, not {tensor}'s")
        if (points := self.zero_points.get("dst")) and (points.dynamic or self.is_dynamic):
            _check_asymmetric(self.scales.get("dst"), points)

    @property
    def is_relaxed(self) -> bool:
        """Whether partial sums may be kept in fewer bits than f32."""
        return self.accumulation in ("relaxed", "any", "f16")

    @property
    def is_dynamic(self) -> bool:
        """Whether the primitive computes dst's scales, as an output."""
        return "dst" in self.scales and self.scales["dst"].dynamic

    def check_dst(self, dst: MemoryDesc, *, is_image: bool) -> None:
        """Raise unless the dynamic scales and zero points, if there are any, suit this dst."""
        if self.is_dynamic and self.batch_invariant:
            _check_scales_are_per_row(self.scales["dst"], dst, 1 if is_image else dst.rank - 1)
        if self.is_dynamic and "dst" in self.zero_points:
            _check_zero_points_fit(self.zero_points["dst"].dtype, dst.dtype)


def _tensor_name(what: str, key: object) -> str:
    """A sum or a concat has any number of sources, so no table can list them all."""
    is_source = isinstance(key, str) and re.fullmatch("src_[1-9][0-9]*", key)
    return str(key) if is_source else one_of(f"{what} key", key, QUANTISABLE)


def _check_scales_are_per_row(scales: Scales, dst: MemoryDesc, outer: int) -> None:
    """Check batch invariance: rows that shared a dynamic scale would depend on one another.

    The first `outer` dims count the rows. Of an image, a row is a whole sample.
    """
    for d, extent in enumerate(dst.dims[:outer]):
        is_shared = d not in scales.axes or scales.group_sizes(dst.rank)[d] > 1
        if is_shared and (extent != 1 or d == outer - 1):
            raise InvalidArgument(
                f"batch_invariant needs a dynamic scale for each row or image of dst, got {scales}"
            )


def _check_zero_points_fit(dtype: DataType, data: DataType) -> None:
    if not (data.is_integer and data.bits <= 8):
        raise InvalidArgument(f"dynamic zero points need an s8, u8, s4 or u4 dst, not {data}")
    if dtype.bits < 8 or dtype.min > data.min or dtype.max < data.max:
        raise InvalidArgument(
            f"dynamic zero points must be whole bytes that hold every {data}, not {dtype}"
        )


def _check_asymmetric(scales: Scales | None, zero_points: ZeroPoints) -> None:
    if not (scales and scales.dynamic and zero_points.dynamic):
        raise InvalidArgument(
            "dst's scales and zero points must both be dynamic, or neither: a range that is fitted "
            "by one and then moved by the other would saturate"
        )
    if any(getattr(scales, f) != getattr(zero_points, f) for f in ("mask", "groups", "layout")):
        raise InvalidArgument(
            f"dynamic zero points need their scales' mask, groups and layout: "
            f"got {zero_points} and {scales}"
        )
    if scales.dtype is DataType.e8m0:
        raise InvalidArgument("dynamic zero points need scales that have a mantissa, not e8m0")


def _chain(post_ops: Iterable[PostOp]) -> tuple[PostOp, ...]:
    chain = tuple(post_ops) if isinstance(post_ops, Iterable) else None
    if chain is None or not all(isinstance(op, PostOp) for op in chain):
        raise InvalidArgument(
            f"post_ops must be a list of Sum, Eltwise, Binary, Select and PRelu, not {post_ops!r}"
        )
    if len(chain) > MAX_POST_OPS:
        raise InvalidArgument(f"post_ops has {len(chain)} entries; the limit is {MAX_POST_OPS}")
    return chain
