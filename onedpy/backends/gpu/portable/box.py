"""A *box* is the tile of elements that one thread loads and stores with whole vectors.

As in Triton's linear layouts, an index is taken apart into bits. In a layout, some (dim, bit) pairs
have the strides 1, 2, 4 and so on, and together they make a vector. A box is a set of such pairs
that includes both src's vector and dst's.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from onedpy.backends.gpu.portable.builder import KernelBuilder, declare, variables
from onedpy.backends.gpu.printer import Expr
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import ceil_div
from onedpy.primitives import epilogue
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Elementwise

VECTOR_BITS = 128
LINE_BYTES = 128
RUN_BYTES = 512
"""Neighbouring threads cover this much contiguous memory, in both src and dst."""


class IndexBit(NamedTuple):
    """One bit of the index along one dim."""

    dim: int
    position: int


def bit_strides(desc: MemoryDesc, reach: float = RUN_BYTES) -> list[tuple[int, IndexBit | None]]:
    """The stride of each index bit, in rising order.

    The rest of a dim, if it cannot be split into bits, has None for its bit. Nor is its outermost
    factor split beyond a stride of `reach` bytes, so the result does not depend on the dim's size.
    """

    def of_dim(d: int) -> Iterator[tuple[int, IndexBit | None]]:
        factors = desc.axes[d].factors(desc.padded_dims[d])
        place, is_binary = 0, True
        for position, (size, stride) in enumerate(factors, 1):
            is_last = position == len(factors)
            while is_binary and size > 1 and (not is_last or desc.dtype.nbytes(stride) < reach):
                if 2 << place > desc.dims[d] or (not is_last and size % 2):
                    break
                yield stride, IndexBit(d, place)
                size, stride, place = ceil_div(size, 2), 2 * stride, place + 1
            if size > 1:
                is_binary = False
                yield stride, None

    every = (digit for d in range(desc.rank) for digit in of_dim(d) if digit[0])
    return sorted(every, key=lambda digit: digit[0])


def vector(desc: MemoryDesc) -> list[IndexBit]:
    """The bits of the longest run of elements that is contiguous and aligned everywhere."""
    bits: list[IndexBit] = []
    rest = bit_strides(desc)
    while rest and desc.dtype.bits << len(bits) < VECTOR_BITS:
        stride, bit = rest.pop(0)
        is_aligned = all(s % (2 * stride) == 0 for s in (desc.offset, *(s for s, _ in rest)))
        if bit is None or stride != 1 << len(bits) or not is_aligned:
            break
        bits.append(bit)
    return bits


def run_bits(dim: int, dtype: DataType, *lengths: int) -> list[IndexBit]:
    """The bits of the longest run along a dim that divides these lengths and fits a vector."""
    places = range((VECTOR_BITS // max(dtype.bits, 8)).bit_length() - 1)
    return [IndexBit(dim, p) for p in places if all(n % (2 << p) == 0 for n in lengths)]


def move_bits(variable: str, moves: Mapping[int, int]) -> Expr:
    """An expression that moves each bit `of` of `variable` to the position `moves[of]`."""
    runs: list[list[int]] = []
    for of, to in sorted(moves.items()):
        if runs and (of, to) == (runs[-1][0] + runs[-1][2], runs[-1][1] + runs[-1][2]):
            runs[-1][2] += 1
        else:
            runs.append([of, to, 1])
    terms = [f"({variable} >> {of} & {(1 << n) - 1}) << {to}" for of, to, n in runs]
    return Expr(f"({' | '.join(terms) or 0})")


def displace(origin: Sequence[Expr], variable: str, bits: Sequence[IndexBit]) -> list[Expr]:
    """The index `origin` plus an offset, whose index bit `bits[j]` is bit j of `variable`."""
    moved = list(origin)
    for d in {bit.dim for bit in bits}:
        moves = {j: bit.position for j, bit in enumerate(bits) if bit.dim == d}
        moved[d] = origin[d] + move_bits(variable, moves)
    return moved


def compute(builder: KernelBuilder, problem: Elementwise, code: Callable[[Operand], str]) -> str:
    """Statements that declare x, and take it from src through the stages."""

    def load(operand: Operand, ctype: str = "") -> Expr:
        return builder.value(code(operand), operand.dtype, ctype)

    if correction := problem.correction:
        k = Expr(f"(i64){builder.size('k', correction.k)}", "i64")
        first = correction.apply(load(problem.src.data, "i64"), lambda o: load(o, "i64"), k)
    else:
        first = load(problem.src.data)
    stages = epilogue.dequantization(problem.src) + problem.stages
    return f"real x = (real){first};\n{builder.stages(stages, load)}"


class Box:
    """Prints the loads and stores of a box that lies wholly inside the tensor, at `origin`."""

    def __init__(
        self,
        builder: KernelBuilder,
        problem: Elementwise,
        bits: Sequence[IndexBit],
        origin: Sequence[Expr],
        streamed: Collection[Operand] = (),
    ) -> None:
        """The `streamed` operands are moved by the functions of `KernelDevice.arrivals`."""
        self.streamed = streamed
        self.builder = builder
        self.problem = problem
        self.bits = list(bits)
        self.origin = origin
        self.size = 1 << len(bits)
        self.index = variables("i", len(origin))
        """The index of the box's element e, which `locate_element` declares."""

    def locate_element(self) -> str:
        return declare(self.index, displace(self.origin, "e", self.bits))

    def vector(self, operand: Operand) -> list[IndexBit] | None:
        """The part of the operand's vector that is in the box; None if that is not whole bytes."""
        bits = vector(operand.desc) if set(operand.groups) <= {1} else []
        while not set(bits) <= set(self.bits):
            bits.pop()
        return bits if operand.dtype.bits << len(bits) >= 8 else None

    def load(self) -> str:
        """Statements that fill `values`."""
        return self._update(partial(compute, self.builder, self.problem))

    def load_codes(self, operand: Operand, words: str) -> str:
        """Statements that fill `words` with the operand's bits, if it has a vector in the box."""
        count = ceil_div(self.size * operand.dtype.bits, 32)
        zeros = f"UNROLL for (int w = 0; w < {count}; w++) {words}[w] = 0;\n"
        return zeros + self._vectors("load", operand, words)

    def apply(self, stages: Sequence[epilogue.Stage]) -> str:
        """Statements that take `values` through these stages."""

        def body(code: Callable[[Operand], str]) -> str:
            value = self.builder.value
            lines = self.builder.stages(stages, lambda o: value(code(o), o.dtype))
            return f"real x = values[e];\n{lines}"

        return self._update(body)

    def prefetch(self, operand: Operand) -> str:
        """A statement that starts to bring the operand's part of the box into the cache."""
        offset = self.builder.broadcast_offset(operand, self.origin)
        pointer, bits = self.builder.pointer(operand), operand.dtype.bits
        return f"PREFETCH({pointer} + (u64){offset} * {bits} / 8);"

    def _update(self, body: Callable[[Callable[[Operand], str]], str]) -> str:
        """`body` declares each element's x, given a function from an operand to its code."""
        words: dict[Operand, str] = {}

        def code(operand: Operand) -> str:
            if not self.vector(operand):
                return self.builder.load_code(operand, self.index)
            name = words.setdefault(operand, f"in{len(words)}")
            return f"get_bits({name}, {self._bit_offset(operand)}, {operand.dtype.bits})"

        each = self.each(body(code), "values[e] = x;")
        loads = (
            self._words(operand, name) + self._vectors("load", operand, name)
            for operand, name in words.items()
        )
        return "".join(loads) + each

    def store(self, dst: Quantized, stages: tuple[epilogue.Stage, ...] = ()) -> str:
        """Statements that take `values` through these stages, and quantise them into dst."""
        builder, place = self.builder, self._bit_offset(dst.data)
        each = self.each(
            "real x = values[e];",
            builder.stages(stages + epilogue.quantization(dst), builder.loader(self.index)),
            f"put_bits(out, {place}, {dst.dtype.bits}, {builder.code(dst.dtype)});",
        )
        return self._words(dst.data, "out") + each + self._vectors("store", dst.data, "out")

    def each(self, *lines: str) -> str:
        """A loop that runs these statements for each element e."""
        body = "\n".join((self.locate_element(), *lines))
        return f"UNROLL for (int e = 0; e < {self.size}; e++) {{\n{body}\n}}\n"

    def _order(self, operand: Operand) -> tuple[list[IndexBit], list[IndexBit]]:
        """The bits within one of the operand's vectors, and those that choose the vector."""
        inner = self.vector(operand) or []
        return inner, [bit for bit in self.bits if bit not in inner]

    def _bit_offset(self, operand: Operand) -> Expr:
        """Where the bits of element e start, in the words that hold the operand's vectors."""
        inner, outer = self._order(operand)
        moves = {self.bits.index(bit): j for j, bit in enumerate(inner + outer)}
        return move_bits("e", moves) * operand.dtype.bits

    def _words(self, operand: Operand, name: str) -> str:
        return f"u32 {name}[{ceil_div(self.size * operand.dtype.bits, 32)}] = {{0}};\n"

    def _vectors(self, verb: str, operand: Operand, words: str) -> str:
        inner, outer = self._order(operand)
        bits = operand.dtype.bits << len(inner)
        offset = self.builder.broadcast_offset(operand, displace(self.origin, "v", outer))
        where = f"{self.builder.pointer(operand)}, {offset // (1 << len(inner))}"
        function = f"{verb}_{'streaming' if operand in self.streamed else 'vector'}"
        return (
            f"UNROLL for (int v = 0; v < {1 << len(outer)}; v++) "
            f"{function}({words}, v * {bits}, {bits}, {where});\n"
        )
