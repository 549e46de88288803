"""Reading and writing a tensor of any layout and type, a vector at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

from onedpy.backends.cpu.kernels import formats
from onedpy.backends.cpu.kernels.vector_math import VectorMath
from onedpy.jit.code import (
    CACHE_LINE,
    F32,
    I8,
    I16,
    POINTER,
    Code,
    Index,
    Type,
    Value,
    integer,
    vector,
)
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import Axis, Factor, ceil_div
from onedpy.primitives import epilogue
from onedpy.primitives.epilogue import Stage
from onedpy.primitives.formulas import Scalar
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Problem

T = TypeVar("T")
R = TypeVar("R", Value, None)

LANES = 16  # The vector length of every elementwise kernel. LLVM splits it over narrower registers.
READ_AHEAD = 1024  # The prefetch distance of a sequential read, in elements.


class Access(Enum):
    """Where a vector's lanes are in memory, given that its first index is a multiple of LANES."""

    UNIFORM = auto()
    CONTIGUOUS = auto()
    SCATTERED = auto()


class Tail(Value):
    """A count of lanes that is known to be below LANES, so that a move need not test it."""

    @staticmethod
    def of(length: Value) -> Tail:
        return Tail(length.code, (length & LANES - 1).raw)


class Dim(NamedTuple):
    group: int
    blocks: tuple[Factor, ...]


@dataclass(frozen=True)
class Tensor:
    """The compile-time part of an operand. Its sizes and outer strides are fields of the frame."""

    name: str  # The field that holds its address.
    label: str  # The prefix of the fields that hold its strides.
    dtype: DataType
    dims: tuple[Dim, ...]
    along: int  # The axis along which it is vectorised.
    access: Access

    def offset(
        self, code: Code, index: Sequence[Index], axes: Iterable[int] | None = None
    ) -> Value:
        """The element offset for an index into the tensor that this one broadcasts against."""
        total = code.index(0)
        for d in range(len(self.dims)) if axes is None else axes:
            group, blocks = self.dims[d]
            stride: Any = 1 if self._is_dense(d) else code.field(f"{self.label}.stride{d}")
            total = total + Axis(stride, blocks).offset(code.index(index[d]) // group)
        return total

    def _is_dense(self, axis: int) -> bool:
        return (axis, self.access, self.dims[axis].blocks) == (self.along, Access.CONTIGUOUS, ())

    def address(self, code: Code, offset: Value) -> Value:
        bits = self.dtype.bits
        return self._start(code).at(offset >> 1 if bits == 4 else offset * (bits // 8))

    def _start(self, code: Code) -> Value:
        return code.field(self.name, POINTER)

    def pinned(self, code: Code, index: Sequence[Index]) -> Tensor:
        """The vectors whose other coordinates are those of `index`, addressed from one pointer."""
        offset = self.offset(code, index, (d for d in range(len(self.dims)) if d != self.along))
        nibble = offset & 1 if self.dtype.bits == 4 else 0
        return Pinned(**vars(self), start=self.address(code, offset), nibble=nibble)

    def prefetch(self, code: Code, index: Sequence[Index], level: int = 2) -> None:
        self.address(code, self.offset(code, index)).prefetch(level)

    def prefetch_lines(self, code: Code, index: Sequence[Index], across: int) -> None:
        """Prefetch the start of each of LANES vectors that follow one another along `across`."""
        start, pitch = self.address(code, self.offset(code, index)), self.pitch(code, across)
        for line in range(LANES):
            start.at(line * pitch).prefetch(2)

    def pitch(self, code: Code, axis: int) -> Value:
        """Bytes between the first two elements along an axis."""
        return self.offset(code, [1] * len(self.dims), [axis]) * self.dtype.bits // 8

    def has_regular_squares(self, across: int) -> bool:
        """Whether LANES consecutive vectors along `across` are whole bytes, one pitch apart."""
        is_even = all(size % LANES == 0 for size, _ in self.dims[across].blocks[:1])
        return is_even and self.access is Access.CONTIGUOUS and self.dtype.bits > 4

    def load(self, code: Code, index: Sequence[Index], count: Index, element: Type = F32) -> Value:
        """The vector of values that starts at `index`. Lanes from `count` on are unspecified."""
        if self.access is Access.UNIFORM:
            return self.load_one(code, index, element).splat(LANES)
        return formats.decode(self.load_bits(code, index, count), self.dtype, element)

    def load_one(self, code: Code, index: Sequence[Index], element: Type = F32) -> Value:
        return formats.decode(self._read(code, self.offset(code, index)), self.dtype, element)

    def store_one(self, code: Code, index: Sequence[Index], raw: Value) -> None:
        self._write(code, self.offset(code, index), raw)

    def load_bits(self, code: Code, index: Sequence[Index], count: Index) -> Value:
        """The stored bits. Lanes from `count` on are not read, and hold zeros."""
        lane = formats.storage(self.dtype)
        kind, offset = vector(lane, LANES), self.offset(code, index)

        def whole() -> Value:
            if self.dtype.bits > 4:
                return self.address(code, offset).load(kind)
            pairs = self.address(code, offset).load(vector(I8, LANES // 2)).to(I16, signed=False)
            return ((pairs | pairs << 4) & 0x0F0F).view(I8)

        def by_lane() -> Value:
            buffer = code.stack(LANES * lane.width // 8)
            buffer.store(code.constant(0, lane, LANES))
            for i, place in self._lanes(code, index, count):
                buffer.at(i * (lane.width // 8)).store(self._read(code, place))
            return buffer.load(kind)

        def masked() -> Value:
            return self.address(code, offset).load_where(tail_mask(code, count), lane)

        return self._fastest(offset, count, whole, masked, by_lane)

    def store_bits(
        self,
        code: Code,
        index: Sequence[Index],
        count: Index,
        raw: Value,
        is_nontemporal: Value | bool = False,
    ) -> None:
        """Write the first `count` lanes, and no other byte.

        If `is_nontemporal`, whole aligned cache lines bypass the caches.
        """
        offset = self.offset(code, index)

        def whole() -> None:
            pairs = raw.view(I16)
            stored = raw if self.dtype.bits > 4 else (pairs | pairs.shift_in_zeros(4)).to(I8)
            address = self.address(code, offset)
            if is_nontemporal is False or raw.bits * LANES < 8 * CACHE_LINE:
                address.store(stored)
            else:
                is_line = (address.number % CACHE_LINE == 0) & is_nontemporal
                code.branch(
                    is_line, lambda: address.store_nontemporal(raw), lambda: address.store(raw)
                )

        def by_lane() -> None:
            buffer = code.stack(LANES * raw.bits // 8)
            buffer.store(raw)
            for i, place in self._lanes(code, index, count):
                self._write(code, place, buffer.at(i * (raw.bits // 8)).load(raw.element))

        def masked() -> None:
            self.address(code, offset).store_where(tail_mask(code, count), raw)

        self._fastest(offset, count, whole, masked, by_lane)

    def transpose_square(
        self,
        index: Sequence[Index],
        across: int,
        lines: Index,
        count: Index,
        out: Value,
        pitch: Index,
    ) -> None:
        """Store the bits of `lines` vectors, one after another along `across`, as columns."""
        code, lane = out.code, formats.storage(self.dtype)
        line_bytes = LANES * lane.width // 8
        square = code.stack(LANES * line_bytes)

        def staged() -> Value:
            for line in code.loop(0, code.min(lines, LANES)):
                bits = self.load_bits(code, moved(index, across, line), count)
                square.at(line * line_bytes).store(bits)
            return square

        if self.has_regular_squares(across):
            is_whole = code.min(lines, count) >= LANES
            start = code.branch(
                is_whole, lambda: self.address(code, self.offset(code, index)), staged
            )
            step = self.pitch(code, across)
            transpose(start, code.where(is_whole, step, line_bytes), out, pitch, lane)
        else:
            transpose(staged(), line_bytes, out, pitch, lane)

    def _fastest(
        self,
        offset: Value,
        count: Index,
        whole: Callable[[], R],
        masked: Callable[[], R],
        by_lane: Callable[[], R],
    ) -> R:
        """Emit the fastest ways of moving `count` lanes that the layout and the processor allow."""
        code, bits = offset.code, self.dtype.bits
        if self.access is not Access.CONTIGUOUS:
            return by_lane()
        is_full = code.index(count) >= LANES
        if bits == 4:
            return code.branch(is_full & (offset & 1 == 0), whole, by_lane)
        if isinstance(count, int):
            return whole() if count >= LANES else masked()
        some = masked if bits in code.isa.maskable else by_lane
        return some() if isinstance(count, Tail) else code.branch(is_full, whole, some)

    def _lanes(
        self, code: Code, index: Sequence[Index], count: Index
    ) -> Iterable[tuple[Value, Value]]:
        base = self.offset(code, [0 if d == self.along else i for d, i in enumerate(index)])
        for i in code.loop(0, code.min(count, LANES)):
            yield i, base + self.offset(code, moved(index, self.along, i), [self.along])

    def _read(self, code: Code, offset: Value) -> Value:
        raw = self.address(code, offset).load(formats.storage(self.dtype))
        return raw >> ((offset & 1) * 4).to(I8) & 0xF if self.dtype.bits == 4 else raw

    def _write(self, code: Code, offset: Value, raw: Value) -> None:
        address = self.address(code, offset)
        if self.dtype.bits == 4:
            shift = ((offset & 1) * 4).to(I8)
            raw = address.load(I8) & ~(code.constant(0xF, I8) << shift) | raw << shift
        address.store(raw)


@dataclass(frozen=True)
class Pinned(Tensor):
    """One line of a tensor along its vectors' axis. It ignores an index's other coordinates."""

    start: Value
    nibble: Index  # The half of its first byte in which a line of 4-bit elements starts.

    def offset(
        self, code: Code, index: Sequence[Index], axes: Iterable[int] | None = None
    ) -> Value:
        return super().offset(code, index, [self.along]) + (self.nibble if axes is None else 0)

    def _start(self, code: Code) -> Value:
        return self.start


class Fields(dict[str, int]):
    """The numbers that a step's routines read from their frames, by name."""

    def tensor(self, operand: Operand, along: int = -1, label: str = "") -> Tensor:
        """Record an operand's strides as fields, and return its compile-time part."""
        label, along, dims = label or operand.name, along % operand.desc.rank, []
        for d, axis in enumerate(operand.desc.axes):
            self[f"{label}.stride{d}"] = axis.stride if operand.varies(d) else 0
            dims.append(Dim(operand.group(d), axis.blocks) if operand.varies(d) else Dim(1, ()))
        return Tensor(
            operand.name, label, operand.dtype, tuple(dims), along, _access(operand, along)
        )

    def optional(self, operand: Operand | None, along: int = -1) -> Tensor | None:
        return self.tensor(operand, along) if operand else None

    def stages(self, stages: Iterable[Stage], along: int = -1) -> tuple[Stage, ...]:
        return self.without_sizes(tuple(stages), along, "stage")

    def without_sizes(self, part: T, along: int, path: str = "", *, is_aligned: bool = True) -> T:
        """A problem or its part, with a `Tensor` for each operand and a field for each Scalar.

        No size or number is then left in it, so problems that differ in those share routines.
        Without `is_aligned`, a vector may start at any index.
        """

        def convert(value: Any, path: str) -> Any:
            if isinstance(value, Operand):
                tensor = self.tensor(value, along)
                is_regular = is_aligned or tensor.dims[along] == Dim(1, ())
                return tensor if is_regular else replace(tensor, access=Access.SCATTERED)
            if isinstance(value, Scalar):
                self[path] = value.bits(DataType.f32)
                return path
            if isinstance(value, tuple):
                return tuple(convert(item, f"{path}{i}") for i, item in enumerate(value))
            if isinstance(value, Problem | Quantized | Stage):
                names = (field.name for field in dataclasses.fields(value))
                return replace(
                    value, **{n: convert(getattr(value, n), f"{path}.{n}") for n in names}
                )
            return value

        converted: T = convert(part, path)
        return converted


def _access(operand: Operand, along: int) -> Access:
    axis, group = operand.desc.axes[along], operand.group(along)
    if not operand.varies(along) or group % LANES == 0:
        return Access.UNIFORM
    size, stride = axis.blocks[0] if axis.blocks else (LANES, axis.stride)
    return Access.CONTIGUOUS if (group, stride, size % LANES) == (1, 1, 0) else Access.SCATTERED


def as_words(operand: Operand, axis: int) -> Operand | None:
    """The operand as 32-bit words, if each holds neighbours along `axis` and nothing else."""
    desc, count = operand.desc, 32 // operand.dtype.bits
    own = desc.axes[axis]
    first = own.blocks[0] if own.blocks else Factor(count, own.stride)
    if count == 1:
        return Operand(operand.name, desc.with_dtype(DataType.s32))
    if first.stride != 1 or first.size % count:
        return None
    axes = list(desc.axes)
    if own.blocks:
        rest = (Factor(first.size // count, count),) * (first.size > count)
        axes[axis] = Axis(own.stride, rest + own.blocks[1:])
    else:
        axes[axis] = Axis(count)
    if any(stride % count for a in axes for stride in (a.stride, *(f.stride for f in a.blocks))):
        return None
    axes = [
        Axis(a.stride // count, tuple(Factor(size, stride // count) for size, stride in a.blocks))
        for a in axes
    ]
    dims, padded = list(desc.dims), list(desc.padded_dims)
    dims[axis], padded[axis] = ceil_div(dims[axis], count), ceil_div(padded[axis], count)
    return Operand(operand.name, MemoryDesc.from_axes(dims, DataType.s32, axes, padded_dims=padded))


def moved(index: Sequence[Index], axis: int, distance: Index) -> list[Index]:
    result = list(index)
    result[axis] = result[axis] + distance
    return result


def unravel(flat: Value, extents: Sequence[Index]) -> list[Value]:
    """The coordinates of a flat row-major index. The first extent is not used."""
    coordinates = []
    for extent in reversed(extents[1:]):
        coordinates.append(flat % extent)
        flat = flat // extent
    return [flat, *reversed(coordinates)]


def row_index(code: Code, row: Value, rank: int) -> list[Value]:
    """The batch coordinates of a matmul's row, and its number within the matrix."""
    return unravel(row, [code.field(f"extent{d}") for d in range(rank - 1)])


def tail_mask(code: Code, count: Index) -> Value:
    """A mask of the first `count` lanes."""
    lanes = code.constants(range(LANES), formats.storage(DataType.s32))
    if isinstance(count, int):
        return code.constants([lane < count for lane in range(LANES)], integer(1))
    return lanes < (count if isinstance(count, Tail) else code.clamp(count, 0, LANES)).to(
        lanes.element
    )


def apply(stages: Iterable[Stage], x: Value, index: Sequence[Index], count: Index) -> Value:
    """Pass a vector through stages that came from `Fields.stages`."""

    def load(tensor: Any) -> Value:
        result: Value = tensor.load(x.code, index, count, x.element)
        return result

    result: Value = epilogue.apply(stages, VectorMath(x.code), x, load)
    return result


def transpose(src: Value, src_pitch: Index, dst: Value, dst_pitch: Index, element: Type) -> None:
    """Transpose LANES × LANES elements between two buffers, in squares of one register a row."""
    code, width = src.code, element.width // 8
    size = min(LANES, code.isa.lanes * 4 // width)
    for i in code.loop(0, LANES, size):
        for j in code.loop(0, LANES, size):
            start, end = src.at(i * src_pitch + j * width), dst.at(j * dst_pitch + i * width)
            rows = [start.at(r * src_pitch).load(vector(element, size)) for r in range(size)]
            for r, row in enumerate(_transposed(rows)):
                end.at(r * dst_pitch).store(row)


def _transposed(rows: list[Value]) -> list[Value]:
    """Transpose a square of registers, with one shuffle for each row in each round.

    The early rounds exchange whole 128-bit lanes, and the later ones interleave within them.
    """
    size = len(rows)
    inner = min(size, 128 // rows[0].bits)
    for distance in (d for d in (8, 4, 2, 1) if d < size):
        if distance < inner:
            low = [i // inner * inner + i % inner // 2 + i % 2 * size for i in range(size)]
        else:
            low = [i + size - distance if i & distance else i for i in range(size)]
        high = [lane + max(distance, inner // 2) for lane in low]
        for i in (i for i in range(size) if not i & distance):
            a, b = rows[i], rows[i + distance]
            rows[i], rows[i + distance] = a.shuffle(low, b), a.shuffle(high, b)
    return rows
