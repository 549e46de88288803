"""Fills in a kernel's template, collecting its parameters on the way.

Dims and outer strides are parameters, so source depends on a problem's structure and not on its
size: its types, blocks and groups, and which dims are broadcast or contiguous.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib import resources
from string import Template
from typing import Any

from onedpy.backends.gpu import printer
from onedpy.backends.gpu.arguments import KernelArguments, Spelling
from onedpy.backends.gpu.device import KernelDevice, KernelSource
from onedpy.backends.gpu.portable.kernel import Kernel
from onedpy.backends.gpu.printer import C_TYPES, CMath, Expr
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.primitives import epilogue
from onedpy.primitives.epilogue import Load
from onedpy.primitives.operand import Operand
from onedpy.primitives.problem import Problem
from onedpy.symbolic import largest

THREADS = 256
WARP = 32
ZERO = Expr("0")
INDEX32_LIMIT = 2**31
"""Below this limit, indices and offsets are 32 bits wide, which makes division much cheaper."""
SPELLING = Spelling(pointer="p{}", size="(index_t)n{}", scalar="s{}")


@cache
def kernel_source(name: str) -> str:
    return (
        resources.files("onedpy.backends.gpu.portable").joinpath("kernels", name).read_text("utf-8")
    )


def variables(prefix: str, count: int) -> list[Expr]:
    return [Expr(f"{prefix}{d}") for d in range(count)]


def declare(names: Iterable[Expr], values: Iterable[object]) -> str:
    return "\n".join(f"const index_t {n} = {v};" for n, v in zip(names, values, strict=True))


def dims_by_stride(desc: MemoryDesc) -> list[int]:
    """The dims longer than 1, by rising stride."""
    longer = (d for d in reversed(range(desc.rank)) if desc.padded_dims[d] > 1)
    return sorted(longer, key=lambda d: desc.axes[d].stride)


def power_of_two_for(count: int, most: int) -> int:
    """The least power of two that covers `count`, up to `most`."""
    return next((n for n in (1 << p for p in range(most.bit_length())) if count <= n), most)


class KernelBuilder:
    """Builds one kernel for one problem.

    In the source, the value in flight is the variable x, of the C type `real`. A *code* is an
    element's stored bits.
    """

    def __init__(self, device: KernelDevice, problem: Problem) -> None:
        self.device = device
        self.problem = problem
        self.is_copy = problem.is_copy
        """Whether elements only move, in which case they are never decoded."""
        self.real = C_TYPES[problem.arithmetic]
        if self.is_copy:
            self.real = printer.code_type(problem.dst.dtype)
        self.x = Expr("x", self.real)
        self.arguments = KernelArguments(SPELLING)
        self.pointer, self.size = self.arguments.pointer, self.arguments.size
        self.math: Any = CMath(self.real, self.arguments.scalar)
        self.index32_limit = INDEX32_LIMIT

    def offset(self, operand: Operand, index: Sequence[Expr]) -> Expr:
        """The offset of the operand's element at `index`, which may be in its padding."""
        desc = operand.desc
        offset: Any = desc.offset
        for d, (i, axis) in enumerate(zip(index, desc.axes, strict=True)):
            if desc.padded_dims[d] == 1:
                continue
            if axis.stride > 1:
                stride: Any = self.size((operand.name, desc, d), axis.stride)
                axis = axis._replace(stride=stride)
            offset = offset + axis.offset(i)
        return Expr(str(offset))

    def broadcast_offset(self, operand: Operand, index: Sequence[Expr]) -> Expr:
        """The offset of the operand's element for `index`, allowing for groups and broadcasting."""
        at = [i // operand.group(d) if operand.varies(d) else ZERO for d, i in enumerate(index)]
        return self.offset(operand, at)

    def load_code(self, operand: Operand, index: Sequence[Expr]) -> str:
        pointer, offset = self.pointer(operand), self.broadcast_offset(operand, index)
        return f"load_{operand.dtype.bits}({pointer}, {offset})"

    def load_index(self, indices: Operand, index: Sequence[Expr]) -> Expr:
        return printer.decode(self.load_code(indices, index), indices.dtype, "i64")

    def value(self, code: str, dtype: DataType, ctype: str = "") -> Expr:
        if self.is_copy:
            return Expr(f"(real){code}", self.real)
        return printer.decode(code, dtype, ctype or self.real)

    def loader(self, index: Sequence[Expr], ctype: str = "") -> Load:
        return lambda operand: self.value(self.load_code(operand, index), operand.dtype, ctype)

    def store(self, operand: Operand) -> dict[str, str]:
        """The macro STORE(offset, code), which writes one of the operand's elements."""
        return {"STORE(i, code)": f"store_{operand.dtype.bits}({self.pointer(operand)}, i, code)"}

    def store_code(self, operand: Operand, index: Sequence[Expr], code: str) -> str:
        """The statement that writes the bits `code` to the operand's element at `index`."""
        place = f"{self.pointer(operand)}, {self.offset(operand, index)}"
        return f"store_{operand.dtype.bits}({place}, {code});"

    def code(self, dtype: DataType | None = None) -> str:
        """The expression that encodes x in this type, or else in dst's."""
        return "x" if self.is_copy else printer.encode(self.x, dtype or self.problem.dst.dtype)

    def stages(self, stages: Iterable[epilogue.Stage], load: Load) -> str:
        return printer.statements(stages, self.math, self.x, load)

    def unravel(self, key: str, extents: Mapping[int, int], rank: int) -> tuple[str, list[Expr]]:
        """Statements that split the flat index t into coordinates, and those coordinates.

        `extents` lists the dims, fastest first. A dim that it omits gets the coordinate 0.
        """
        index = [ZERO] * rank
        lines = []
        dims = list(extents)
        for d in dims:
            index[d] = Expr(f"{key}{d}")
            if d == dims[-1]:
                lines.append(f"const index_t {index[d]} = t;")
            else:
                extent = self.size((key, d), extents[d])
                lines.append(f"const index_t {index[d]} = t % {extent}; t /= {extent};")
        return "\n".join(lines), index

    def locate_row(self, desc: MemoryDesc) -> tuple[str, list[Expr]]:
        """`unravel` for the dims before the last, so that neighbours are near in this layout."""
        outer = (d for d in dims_by_stride(desc) if d < desc.rank - 1)
        return self.unravel("row", {d: desc.dims[d] for d in outer}, desc.rank - 1)

    def within(self, key: str, index: Sequence[Expr], extents: Sequence[int]) -> str:
        pairs = enumerate(zip(index, extents, strict=True))
        return " && ".join(f"{i} < {self.size((key, d), n)}" for d, (i, n) in pairs)

    def valid_rows(self) -> str:
        """The expression for the number of rows that the experts cover, or 0 without experts."""
        offsets = self.problem.offsets
        if not offsets:
            return "0"
        experts = self.size("experts", offsets.dims[0])
        rows = self.size("rows", self.problem.dst.desc.dims[-2])
        return f"last_expert_end({self.pointer(offsets)}, {experts}, {rows})"

    def is_valid_row(self, index: Sequence[Expr]) -> str:
        return f"{index[-2]} < valid_rows" if self.problem.offsets else "true"

    def kernel(
        self,
        name: str,
        blocks: int,
        constants: Mapping[str, object],
        substitutions: Mapping[str, object],
        headers: Sequence[str] = (),
        threads: int = THREADS,
        template: str = "",
    ) -> Kernel:
        """The step that runs `template`, or else kernels/<name>.c, with each `$name` filled in."""
        arguments, operands = self.arguments, self.arguments.operands.values()
        reach = largest(
            blocks * threads, 0, *arguments.sizes.values(), *(o.desc.span for o in operands)
        )
        parameters = [f"GLOBAL u8* p{i}" for i in range(len(operands))]
        parameters += [f"SIZE n{i}" for i in range(len(arguments.sizes))]
        parameters += [f"i64 s{i}" for i in range(len(arguments.scalars))]
        uses_double = self.real == "double" or any(o.dtype is DataType.f64 for o in operands)
        constants = {"THREADS": threads, "USES_DOUBLE": int(uses_double), **constants}
        common = {
            "parameters": ", ".join([*parameters, "SIZE first_block"]),
            "first_block": "(index_t)first_block",
        }
        source = [
            *(f"#define {key} {value}" for key, value in constants.items()),
            f"typedef {'u32' if reach < self.index32_limit else 'u64'} index_t;",
            f"typedef {self.real} real;",
            *map(kernel_source, ("types.h", "access.h", *headers)),
            Template(template or kernel_source(f"{name}.c")).substitute(
                ChainMap(common, substitutions)  # type: ignore[arg-type]
            ),
        ]
        text = self.device.dialect + "\n".join(source)
        return Kernel(self.device, KernelSource(name, text), blocks, threads, arguments)
