"""Memory descriptors: dims, a type, and the place of every element."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from onedpy.concurrency import cached_property
from onedpy.errors import InvalidArgument
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import MAX_RANK, RUNTIME, Axis, Factor, Tag, round_up, whole_numbers
from onedpy.memory.reshape import reshape_axes
from onedpy.symbolic import value_of

MAX_SIZE = 2**56
"""The most elements, and the most bytes, of one tensor: every offset then fits 64 bits."""


@dataclass(frozen=True, init=False, eq=False, repr=False)
class MemoryDesc:
    """A tensor without its data: dims, a type, and the place of each element in memory.

    Args:
        dims: 1 to 12 logical sizes. Each may be 0, or RUNTIME to be read at execution.
        dtype: Anything that `DataType.of` takes, such as "bf16" or `np.int8`.
        layout: By default row-major. A oneDNN tag lists the dims, outermost first, and then any
            inner blocks: "ba", "nChw16c", "BA16a64b4a". "col32", "col4_4r2_8c" and "col32_2r_4r4"
            are cuBLASLt's orders. With "any" the implementation chooses: read `pd.desc(arg)`.
        strides: Instead of a layout, each dim's stride in elements. 0 broadcasts an input.

    Attributes:
        dims, dtype: As given.
        padded_dims: The dims, rounded up to whole blocks.
        offset: The number of elements before the first one, as in a submemory.

    Raises:
        InvalidArgument: The layout does not fit the dims, or the size is over 2**56.

    A descriptor is immutable, hashable and picklable. Two are equal when their dims, type, size and
    every element's place are.

    >>> import onedpy as od
    >>> desc = od.MemoryDesc((2, 3), "f32", "ba")
    >>> desc.strides, desc.size
    ((1, 2), 24)
    >>> od.MemoryDesc((40, 8), "s8", "Ab32a").padded_dims
    (64, 8)
    """

    dims: tuple[int, ...]
    dtype: DataType
    padded_dims: tuple[int, ...]
    axes: tuple[Axis, ...]
    """Where the elements lie along each dim. It is empty while the layout is "any"."""
    offset: int
    """The number of elements before the first one."""
    tag: Tag | None
    """The tag that gave the axes, if any. It gives new ones once a runtime dim is known."""

    def __init__(
        self,
        dims: Iterable[int],
        dtype: object,
        layout: str | Tag | None = None,
        *,
        strides: Iterable[int] | None = None,
    ) -> None:
        dims = _checked_dims(dims)
        tag = None
        axes: tuple[Axis, ...] = ()
        if strides is not None:
            strides = whole_numbers("strides", strides, runtime=True)
            if layout is not None:
                raise InvalidArgument(f"give layout {layout!r} or strides {strides}, not both")
            if len(strides) != len(dims):
                raise InvalidArgument(f"strides {strides} must have one entry for each of {dims}")
            axes = tuple(map(Axis, strides))
        elif not isinstance(layout, str | Tag | None):
            raise InvalidArgument(f"layout must be a tag such as 'ab', not {layout!r}")
        elif layout != "any":
            tag = Tag.parse(layout, len(dims)) if isinstance(layout, str) else layout
            tag = tag or Tag.plain(range(len(dims)))
            axes = tag.axes(dims)
        self._fill(dims, DataType.of(dtype), axes, tag=tag)
        count = math.prod(d for d in self.padded_dims if d > 0)
        longest = max((axis.stride for axis in axes), default=0)
        if max(count, longest) > MAX_SIZE or (self.is_concrete and self.size > MAX_SIZE):
            raise InvalidArgument(f"{self} is past the limit of 2**56 elements or bytes")

    @staticmethod
    def from_axes(
        dims: Sequence[int],
        dtype: DataType,
        axes: Sequence[Axis],
        *,
        offset: int = 0,
        padded_dims: Sequence[int] = (),
        tag: Tag | None = None,
    ) -> MemoryDesc:
        """Make a descriptor from its fields, without checking them. It is meant for back ends."""
        desc = object.__new__(MemoryDesc)
        desc._fill(dims, dtype, axes, offset, padded_dims, tag)
        return desc

    def _fill(
        self,
        dims: Sequence[int],
        dtype: DataType,
        axes: Sequence[Axis],
        offset: int = 0,
        padded_dims: Sequence[int] = (),
        tag: Tag | None = None,
    ) -> None:
        if not padded_dims:
            blocks = [axis.block for axis in axes] or [1] * len(dims)
            padded_dims = [
                d if d == RUNTIME else round_up(d, b) for d, b in zip(dims, blocks, strict=True)
            ]
        vars(self).update(
            dims=tuple(dims),
            dtype=dtype,
            axes=tuple(axes),
            offset=offset,
            padded_dims=tuple(padded_dims),
            tag=tag,
        )

    @property
    def rank(self) -> int:
        """The number of dims."""
        return len(self.dims)

    @property
    def is_any(self) -> bool:
        """Whether the layout is "any", and so is still for an implementation to choose."""
        return not self.axes

    @cached_property
    def is_runtime(self) -> bool:
        """Whether a dim or a stride is RUNTIME."""
        return RUNTIME in self.dims or any(axis.stride == RUNTIME for axis in self.axes)

    @property
    def is_concrete(self) -> bool:
        """Whether the dims and the layout are all known, as a Memory needs them to be."""
        return not (self.is_any or self.is_runtime)

    @property
    def is_empty(self) -> bool:
        """Whether a dim is 0."""
        return 0 in self.dims

    @property
    def is_padded(self) -> bool:
        """Whether a dim is padded to fill its last block."""
        return self.padded_dims != self.dims

    @cached_property
    def strides(self) -> tuple[int, ...] | None:
        """Each dim's stride in elements, or None if the layout is blocked or "any"."""
        if self.is_any or any(axis.blocks for axis in self.axes):
            return None
        return tuple(axis.stride for axis in self.axes)

    @cached_property
    def span(self) -> int:
        """The elements from the start of the buffer to the end of the tensor, padding included."""
        if not self.is_concrete:
            raise InvalidArgument(f"{self} has no size yet: take the resolved one from pd.desc()")
        if self.is_empty:
            return 0
        return self.offset + sum(map(Axis.reach, self.axes, self.padded_dims)) + 1

    @cached_property
    def size(self) -> int:
        """The bytes that a buffer needs for this tensor, with its offset and its padding.

        Raises InvalidArgument while the layout is "any", or a dim or a stride is RUNTIME.
        """
        return self.dtype.nbytes(self.span)

    @property
    def factors(self) -> list[Factor]:
        """The (size, stride) of every dim and inner block, padding included, by rising stride."""
        every = (f for fs in map(Axis.factors, self.axes, self.padded_dims) for f in fs)
        return sorted(every, key=lambda factor: factor.stride)

    @property
    def overlaps_itself(self) -> bool:
        """Whether two elements may share a place, as they do with a stride of 0."""
        reach = 0
        for size, stride in () if self.is_empty else self.factors:
            if stride <= reach:
                return True
            reach += (size - 1) * stride
        return False

    @property
    def is_dense(self) -> bool:
        """Whether every bit up to `size` belongs to one element or to padding."""
        bits = math.prod(self.padded_dims) * self.dtype.bits
        return bits == 8 * self.size and not self.overlaps_itself

    @property
    def dense_tag(self) -> Tag:
        """The tag, or else the dense layout that has the dims in the order of their strides."""
        if self.tag:
            return self.tag
        strides = [math.inf if axis.stride <= 0 else axis.stride for axis in self.axes]
        return Tag.plain(sorted(range(self.rank), key=lambda d: -strides[d]))

    @property
    def mT(self) -> MemoryDesc:
        """The same bytes, with the last two dims swapped."""
        if self.rank < 2:
            raise InvalidArgument(f"mT needs at least 2 dims, got {self.dims}")
        return self.take([*range(self.rank - 2), self.rank - 1, self.rank - 2])

    def permute_axes(self, perm: Iterable[int]) -> MemoryDesc:
        """The same bytes, with dim i moved to `perm[i]`: the inverse of NumPy's convention."""
        perm = whole_numbers("perm", perm)
        if sorted(perm) != list(range(self.rank)):
            raise InvalidArgument(f"perm {perm} must hold each of 0 to {self.rank - 1} once")
        return self.take([perm.index(d) for d in range(self.rank)])

    def take(self, sources: Sequence[int | None]) -> MemoryDesc:
        """The same bytes, where dim i is `sources[i]`, or a new dim of 1 for None. Unchecked."""

        def pick(values: Sequence[Any], new: Any) -> list[Any]:
            return [new if d is None else values[d] for d in sources]

        dims = pick(self.dims, 1)
        tag = self.tag and self.tag.take(sources)
        axes = tag.axes(dims) if tag else pick(self.axes, Axis(0)) if self.axes else ()
        padded = pick(self.padded_dims, 1)
        return self.from_axes(
            dims, self.dtype, axes, offset=self.offset, padded_dims=padded, tag=tag
        )

    def reshape(self, dims: Iterable[int]) -> MemoryDesc:
        """The same bytes under other dims, with the elements counted in row-major order.

        It can split dims that have no padding, and merge dense, unblocked neighbours. Raises
        InvalidArgument if elements would have to move.
        """
        dims = _checked_dims(dims)
        if not self.is_concrete or RUNTIME in dims:
            raise InvalidArgument(f"reshape needs known dims and strides, got {self} and {dims}")
        if math.prod(dims) != math.prod(self.dims):
            raise InvalidArgument(f"reshape to {dims} must keep the element count of {self.dims}")
        if self.is_empty:
            return MemoryDesc(dims, self.dtype)
        axes, padded = reshape_axes(self.dims, self.padded_dims, self.axes, dims)
        return self.from_axes(dims, self.dtype, axes, offset=self.offset, padded_dims=padded)

    def submemory(self, dims: Iterable[int], offsets: Iterable[int]) -> MemoryDesc:
        """The descriptor of the box of size `dims` that starts at the indices `offsets`.

        It is addressed from the start of the same buffer, so wrap the parent's memory with it.
        Raises InvalidArgument if the box leaves the tensor or cuts across its blocks.

        >>> import onedpy as od
        >>> whole = od.Memory(od.MemoryDesc((2, 3), "s8"), od.Engine("cpu"))
        >>> column = od.Memory(whole.desc.submemory((2, 1), (0, 2)), whole.engine, whole)
        >>> _ = column.write([[5], [6]])
        >>> whole.numpy().tolist()
        [[0, 0, 5], [0, 0, 6]]
        """
        dims, offsets = whole_numbers("dims", dims), whole_numbers("offsets", offsets)
        if not self.is_concrete or not len(dims) == len(offsets) == self.rank:
            raise InvalidArgument(
                f"submemory needs a known layout, and {self.rank} dims and offsets: "
                f"got {dims} at {offsets} in {self}"
            )
        padded = []
        for d, (extent, start, axis) in enumerate(zip(dims, offsets, self.axes, strict=True)):
            at_end = start + extent == self.dims[d]
            if start + extent > self.dims[d]:
                raise InvalidArgument(f"submemory {dims} at {offsets} must lie within {self.dims}")
            if start % axis.block or (not at_end and extent > axis.block and extent % axis.block):
                raise InvalidArgument(
                    f"submemory {dims} at {offsets} must keep to the blocks of {axis.block} "
                    f"along dim {d}"
                )
            padded.append(self.padded_dims[d] - start if at_end else extent)
        offset = self.offset + sum(map(Axis.offset, self.axes, offsets))
        return self.from_axes(dims, self.dtype, self.axes, offset=offset, padded_dims=padded)

    def with_rank(self, rank: int) -> MemoryDesc:
        """The same bytes, with leading dims of 1 up to a rank, as NumPy broadcasts."""
        missing = rank - self.rank
        return self.take([*[None] * missing, *range(self.rank)]) if missing > 0 else self

    def broadcast_to(self, dims: Sequence[int]) -> MemoryDesc:
        """The same bytes under larger dims, repeated along those that were 1. Unchecked."""
        if self.dims == tuple(dims) or self.is_any:
            return self
        is_kept = [old == new for old, new in zip(self.dims, dims, strict=True)]
        axes = [axis if kept else Axis(0) for kept, axis in zip(is_kept, self.axes, strict=True)]
        padded = [
            p if kept else n for kept, p, n in zip(is_kept, self.padded_dims, dims, strict=True)
        ]
        return self.from_axes(dims, self.dtype, axes, offset=self.offset, padded_dims=padded)

    def with_dtype(self, dtype: object) -> MemoryDesc:
        """The same dims and strides, counted in elements of another type."""
        return self._replace(dtype=DataType.of(dtype))

    def rebased(self) -> tuple[int, MemoryDesc]:
        """The whole bytes before the first element, and the descriptor that starts after them."""
        skip, bits = divmod(self.offset * self.dtype.bits, 8)
        return (skip, self._replace(offset=bits // self.dtype.bits)) if skip else (0, self)

    def with_extents(self, dims: Sequence[int], strides: Sequence[int] | None = None) -> MemoryDesc:
        """Fill in the runtime dims and strides. Strides that are not given become dense."""
        if not self.is_runtime:
            return self
        dims = [new if old == RUNTIME else old for old, new in zip(self.dims, dims, strict=True)]
        if self.tag or self.is_any:
            return MemoryDesc(dims, self.dtype, self.tag or "any")
        actual = [axis.stride for axis in self.axes]
        for d in reversed(range(self.rank)):
            if actual[d] == RUNTIME and strides:
                actual[d] = strides[d]
            elif actual[d] == RUNTIME and RUNTIME not in dims:
                actual[d] = max(1, *(n * s for n, s in zip(dims, actual, strict=True)))
        return MemoryDesc(dims, self.dtype, strides=actual)

    def _replace(self, **changes: Any) -> MemoryDesc:
        return self.from_axes(**{name: getattr(self, name) for name in _FIELDS} | changes)

    @cached_property
    def placement(self) -> Hashable:
        """A key that is equal for concrete descriptors that differ only in dims of 1."""
        if self.is_empty:
            return self.dtype, tuple(d for d in self.dims if d != 1)
        axes = [(d, axis.factors(d)) for d, axis in zip(self.dims, self.axes, strict=True) if d > 1]
        # The key has the span and not the size, since a last half byte may be padding in one
        # descriptor and a neighbour's element in another.
        return self.dtype, self.span, self.offset, *axes

    @cached_property
    def _key(self) -> Hashable:
        if self.is_concrete:
            return self.dims, self.placement
        has_runtime_strides = any(axis.stride == RUNTIME for axis in self.axes)
        return self.dims, self.dtype, self.axes, self.tag if has_runtime_strides else None

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, MemoryDesc) else NotImplemented

    def __hash__(self) -> int:
        return hash((self.dtype, *map(value_of, self.dims)))

    def __repr__(self) -> str:
        if self.tag or self.is_any:
            layout = repr(str(self.tag or "any"))
        else:
            layout = f"strides={self.strides}" if self.strides else f"axes={self.axes}"
        offset = f", offset={self.offset}" if self.offset else ""
        return f"MemoryDesc({self.dims}, {self.dtype!r}, {layout}{offset})"


_FIELDS = ("dims", "dtype", "axes", "offset", "padded_dims", "tag")


def _checked_dims(dims: Iterable[int]) -> tuple[int, ...]:
    dims = whole_numbers("dims", dims, runtime=True)
    if not 1 <= len(dims) <= MAX_RANK:
        raise InvalidArgument(f"a tensor has 1 to {MAX_RANK} dims, got {len(dims)}: {dims}")
    return dims
