"""Prints the epilogue as the definitions that kernels/epilogue.cuh calls."""

from __future__ import annotations

from functools import cached_property

from onedpy.backends.codegen import printer
from onedpy.backends.codegen.printer import C_TYPES, CMath, Expr
from onedpy.backends.nvidia.hopper.arguments import Arguments
from onedpy.backends.nvidia.hopper.method import FP8, HALVES, Loop, Method
from onedpy.memory.dtypes import DataType
from onedpy.primitives import epilogue
from onedpy.primitives.epilogue import Activate, Correction
from onedpy.primitives.operand import Operand

OWN_COLUMNS = 8
PASS_ROWS = 16
"""Each thread has OWN_COLUMNS columns in one of every PASS_ROWS rows."""
SPARE_REGISTERS = 48
"""What the operands of a chunk may take, beside the sums."""
LONG_CHAIN = 8
"""Stages beyond which the chunk is kept small, to bound the code and the time to compile it."""
PACKABLE = (*HALVES, *FP8, DataType.s8, DataType.u8)


class FastMath(CMath):
    def __init__(self, ctype: str, logistic: str) -> None:
        super().__init__(ctype)
        self._logistic = logistic if ctype == "float" else "logistic"

    def logistic(self, x: Expr) -> Expr:
        return self.call(self._logistic, x)


class Loaded(Expr):
    """An operand's value, which many elements may be divided by."""

    def __rtruediv__(self, x: Expr) -> Expr:  # type: ignore[override]
        text = f"fast_divide({x}, {self})" if self.ctype == "float" else f"({x} / {self})"
        return Expr(text, self.ctype)


class Epilogue:
    """`Inputs` holds a thread's part of each operand, and `evaluate` takes one sum to its result."""

    def __init__(self, arguments: Arguments, method: Method) -> None:
        self._arguments = arguments
        self._method = method
        self._problem = problem = arguments.problem
        self._real = C_TYPES[problem.arithmetic]
        zeros = [t.zero_points for t in problem.inputs if method.loop is Loop.DIRECT]
        self._operands = [*filter(None, zeros), *epilogue.operands(problem.epilogue)]

    @cached_property
    def run(self) -> int:
        """How many neighbouring columns a thread stores at once."""
        dst = self._problem.dst.data
        runs = [
            n
            for n in (8, 4)
            if n * dst.dtype.bits <= 128 and self._arguments.alignment(dst) % n == 0
        ]
        return runs[0] if runs else 1

    @cached_property
    def chunk_registers(self) -> int:
        """What a thread needs for one row of the operands that change from chunk to chunk."""
        return sum(self._registers(o) for o in self._operands if self._arguments.spans(o, -2))

    @cached_property
    def tile_registers(self) -> int:
        return sum(map(self._registers, self._operands)) - self.chunk_registers

    def chunk_rows(self, most: int) -> int:
        passes = SPARE_REGISTERS // max(self.chunk_registers, 1)
        if len(self._problem.epilogue) > LONG_CHAIN:
            passes = 1
        return min(most, PASS_ROWS * (4 if passes >= 4 else 2 if passes >= 2 else 1))

    def source(self) -> str:
        arguments, dst = self._arguments, self._problem.dst.data
        members, fetches = [], {False: "", True: ""}
        for i, operand in enumerate(self._operands):
            by_row, by_column = arguments.spans(operand, -2), arguments.spans(operand, -1)
            flags = ", ".join(str(int(f)) for f in (by_row, by_column, self._in_runs(operand)))
            members.append(f"Held<{operand.dtype.bits}, {flags}> x{i};")
            offset = f"[&](u32 m, u32 n) {{ return u64({arguments.offset(operand, 'm', 'n')}); }}"
            fetches[by_row] += (
                f"  inputs.x{i}.fetch({arguments.pointer(operand)}, tile, row, pass, args.n, {offset});\n"
            )
        return f"""
typedef {self._real} Real;
struct Inputs {{ {" ".join(members)} }};
FUNCTION void fetch_for_tile(const Args& args, const Tile& tile, Inputs& inputs) {{
  const int batch = tile.batch, row = 0, pass = 0;
{fetches[False]}}}
FUNCTION void fetch_for_pass(const Args& args, const Tile& tile, u32 row, int pass, Inputs& inputs) {{
  const int batch = tile.batch;
{fetches[True]}}}
FUNCTION Real evaluate(const Args& args, const Inputs& inputs, int pass, int i, Sum sum,
                       i64 row_total, i64 column_total) {{
  Real x = {self._corrected()};
{self._statements()}
  return x;
}}
FUNCTION u8* dst_address(const Args& args, int batch, u32 m, u32 n) {{
  return {arguments.pointer(dst)} + u64({arguments.offset(dst, "m", "n")}) * DST_BYTES;
}}
FUNCTION u64 encode_dst(Real x) {{ return {printer.encode(Expr("x", self._real), dst.dtype)}; }}
FUNCTION u32 pack_dst(const Real* x) {{ return {self._packed(dst.dtype)}; }}
"""

    def _statements(self) -> str:
        """A gate that only rounding to 16 bits follows may use the cheaper logistic function."""
        stages, lines = self._problem.epilogue, []
        for i, stage in enumerate(stages, 1):
            is_gate = isinstance(stage, Activate) and stage.alg in ("gelu_tanh", "swish")
            is_rough = is_gate and i == len(stages) and self._problem.dst.dtype in HALVES
            math = FastMath(self._real, "rough_logistic" if is_rough else "fast_logistic")
            lines.append(printer.statements([stage], math, Expr("x", self._real), self._load))
        return "\n".join(lines)

    def _in_runs(self, operand: Operand) -> bool:
        is_aligned = self._arguments.alignment(operand) % self.run == 0
        return self.run > 1 and 8 <= operand.dtype.bits <= 32 and is_aligned

    def _registers(self, operand: Operand) -> int:
        columns = OWN_COLUMNS if self._arguments.spans(operand, -1) else 1
        bits = operand.dtype.bits
        return columns * (bits if self._in_runs(operand) else max(bits, 32)) // 32

    def _load(self, operand: Operand, ctype: str = "") -> Expr:
        code = f"inputs.x{self._operands.index(operand)}.at(pass, i)"
        value = printer.decode(code, operand.dtype, ctype or self._real)
        return Loaded(value.text, value.ctype)

    def _corrected(self) -> str:
        """The sum, less what the inputs' zero points add to it."""
        if not (self._method.column_totals or self._method.row_totals):
            return "sum"
        src, weights = self._problem.inputs
        totals = {src.data: "row_total", weights.data: "column_total"}
        correction = Correction(
            self._problem.k, src.data, weights.data, src.zero_points, weights.zero_points
        )

        def load(operand: Operand) -> Expr:
            return Expr(totals[operand], "i64") if operand in totals else self._load(operand, "i64")

        return str(correction.apply(Expr("i64(sum)", "i64"), load, Expr("i64(args.k)", "i64")))

    def _packed(self, dtype: DataType) -> str:
        if dtype in PACKABLE and self._real == "float":
            return f"pack_{dtype}(x)"
        shifts = enumerate(range(0, 32, dtype.bits))
        return " | ".join(f"encode_dst(x[{i}]) << {shift}" for i, shift in shifts)
