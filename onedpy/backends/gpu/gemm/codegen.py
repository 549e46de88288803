"""Prints the parts of a GEMM kernel that depend on the problem: its epilogue and scale loads.

The kernel supplies the types and helpers that they name, such as `Tile`, `Coord` and `Fragment`.
"""

from __future__ import annotations

from functools import partial

from onedpy.backends.gpu import printer
from onedpy.backends.gpu.gemm.access import AccessPatterns
from onedpy.backends.gpu.gemm.arguments import Accessor, GemmArguments
from onedpy.backends.gpu.gemm.epilogue import Epilogue
from onedpy.backends.gpu.gemm.mainloop import FP8, HALVES
from onedpy.backends.gpu.printer import C_TYPES, CMath, Expr
from onedpy.memory.dtypes import DataType
from onedpy.primitives.epilogue import Correction, EltwiseStage
from onedpy.primitives.operand import Operand
from onedpy.primitives.problem import Unfolding

PACKED_CONVERSIONS = (*HALVES, *FP8, DataType.s8, DataType.u8)
"""The types for which the kernel has a `pack_<type>`, which converts a register's worth at once."""
NEUTRAL_VALUES = {"SrcScales": 1, "SrcZeros": 0, "WeightsScales": 1, "WeightsZeros": 0}
"""What the mainloop reads for each of its operands if the problem has none."""
SCALE_VECTOR = 8
"""The neighbouring columns whose scales are loaded at once, if their layout allows."""


class FastMath(CMath):
    """The epilogue's maths, with one of the kernel's own logistic functions for floats."""

    def __init__(self, ctype: str, arguments: GemmArguments, logistic: str) -> None:
        super().__init__(ctype, arguments.scalar)
        self._logistic = logistic if ctype == "float" else "logistic"

    def logistic(self, x: Expr) -> Expr:
        return self.call(self._logistic, x)


class OperandValue(Expr):
    """An operand's value. Many elements may be divided by it, so division uses its reciprocal."""

    def __rtruediv__(self, x: Expr) -> Expr:
        text = f"fast_divide({x}, {self})" if self.ctype == "float" else f"({x} / {self})"
        return Expr(text, self.ctype)


class EpiloguePrinter:
    """Prints `Operands`, a thread's fragment of each operand, and `evaluate`, the epilogue."""

    def __init__(self, epilogue: Epilogue, arguments: GemmArguments) -> None:
        self._epilogue = epilogue
        self._arguments = arguments
        self._problem = epilogue.problem
        self._real = C_TYPES[epilogue.problem.arithmetic]

    def source(self) -> str:
        epilogue, dst = self._epilogue, self._arguments.dst
        members = []
        tile_loads: list[str] = []
        row_loads: list[str] = []
        prefetches: list[str] = []
        for i, accessor in enumerate(self._arguments.epilogue_operands):
            operand = accessor.operand
            by_row, by_column = (epilogue.patterns.varies(operand, axis) for axis in (-2, -1))
            flags = by_row, by_column, epilogue.is_vectorized(operand)
            parameters = ", ".join(str(int(value)) for value in (operand.dtype.bits, *flags))
            members.append(f"Fragment<{parameters}> x{i};")
            offset = f"[&](u32 m, u32 n) {{ return u64({accessor.offset('m', 'n')}); }}"
            (row_loads if by_row else tile_loads).append(
                f"  operands.x{i}.load({accessor.pointer}, tile, row, pass, args.n, {offset});\n"
            )
            if all(flags) and self._problem.has_pixels:
                place = f"u64({accessor.offset('m', 'n')}) * {operand.dtype.bits // 8}"
                prefetches.append(f"  PREFETCH({accessor.pointer} + {place});\n")
        dtype = dst.operand.dtype
        return f"""
typedef {self._real} Real;
struct Operands {{ {" ".join(members)} }};
FUNCTION void load_tile_operands(const Args& args, const Tile& tile, Operands& operands) {{
  const int batch = tile.batch, row = 0, pass = 0;
{"".join(tile_loads)}}}
FUNCTION void load_row_operands(const Args& args, const Tile& tile, u32 row, int pass,
                                Operands& operands) {{
  const int batch = tile.batch;
{"".join(row_loads)}}}
FUNCTION void prefetch_row_operands(const Args& args, int batch, u32 m, u32 n) {{
{"".join(prefetches)}}}
FUNCTION Real evaluate(const Args& args, const Operands& operands, int pass, int i, Accum accum,
                       Accum row_sum, Accum column_sum) {{
  Real x = {self._corrected_accumulator()};
{self._statements()}
  return x;
}}
FUNCTION u8* dst_address(const Args& args, int batch, u32 m, u32 n) {{
  return {dst.pointer} + u64({dst.offset("m", "n")}) * DST_BYTES;
}}
FUNCTION u64 encode_dst(Real x) {{ return {printer.encode(Expr("x", self._real), dtype)}; }}
FUNCTION u32 pack_dst(const Real* x) {{ return {self._packed_word(dtype)}; }}
{self._dynamic_scales()}"""

    def _dynamic_scales(self) -> str:
        if not (scales := self._arguments.dynamic_scales):
            return ""
        rule, math = self._problem.dynamic_range, CMath("float", self._arguments.scalar)
        (magnitude,) = rule.magnitudes(math, Expr("x", "float"))
        scale, dtype = rule.scale(math, [Expr("amax", "float")]), scales.operand.dtype
        return f"""
#define DST_GROUP_N {scales.operand.group(-1)}
#define DST_SCALE_BYTES {dtype.bits // 8}
FUNCTION float magnitude(float x) {{ return {magnitude}; }}
FUNCTION u32 encode_scale(float amax) {{ return {printer.encode(scale, dtype)}; }}
FUNCTION float decode_scale(u32 code) {{ return {printer.decode("code", dtype, "float")}; }}
FUNCTION u8* scale_address(const Args& args, int batch, u32 m, u32 n) {{
  return {scales.pointer} + u64({scales.offset("m", "n")}) * DST_SCALE_BYTES;
}}
"""

    def _statements(self) -> str:
        """The stages. A final GELU or swish that is rounded to 16 bits may be approximate."""
        stages, lines = self._epilogue.stages, []
        for i, stage in enumerate(stages, 1):
            # The approximation's error in swish is proportional to 1 / alpha.
            tolerates = isinstance(stage, EltwiseStage) and (
                stage.alg == "gelu_tanh" or (stage.alg == "swish" and abs(stage.alpha) >= 1)
            )
            is_approximate = tolerates and i == len(stages) and self._problem.dst.dtype in HALVES
            logistic = "approx_logistic" if is_approximate else "fast_logistic"
            math = FastMath(self._real, self._arguments, logistic)
            lines.append(printer.statements([stage], math, Expr("x", self._real), self._load))
        return "\n".join(lines)

    def _load(self, operand: Operand, ctype: str = "") -> Expr:
        code = f"operands.x{self._epilogue.operands.index(operand)}.at(pass, i)"
        value = printer.decode(code, operand.dtype, ctype or self._real)
        return OperandValue(value.text, value.ctype)

    def _corrected_accumulator(self) -> str:
        """The accumulator, less what the inputs' zero points add to it."""
        x, given = self._corrected_by_own_sums(), self._problem.correction
        if not given:
            return x
        return str(given.apply(Expr(f"i64({x})", "i64"), partial(self._load, ctype="i64"), given.k))

    def _corrected_by_own_sums(self) -> str:
        mainloop = self._epilogue.mainloop
        if not (mainloop.column_sums or mainloop.row_sums):
            return "accum"
        src, weights = self._problem.inputs
        sums = {src.data: "row_sum", weights.data: "column_sum"}
        correction = Correction(
            self._problem.k, src.data, weights.data, src.zero_points, weights.zero_points
        )
        # If the result fits 32 bits, the terms that lead to it may wrap around.
        result, ctype = ("int", "u32") if self._problem.centred_fits_s32 else ("i64", "i64")

        def load(operand: Operand) -> Expr:
            if operand in sums:
                return Expr(f"{ctype}({sums[operand]})", ctype)
            return self._load(operand, ctype)

        x, k = Expr(f"{ctype}(accum)", ctype), Expr(f"{ctype}(args.k)", ctype)
        return f"{result}({correction.apply(x, load, k)})"

    def _packed_word(self, dtype: DataType) -> str:
        if dtype in PACKED_CONVERSIONS and self._real == "float":
            return f"pack_{dtype}(x)"
        shifts = enumerate(range(0, 32, dtype.bits))
        return " | ".join(f"encode_dst(x[{i}]) << {shift}" for i, shift in shifts)


def batch_functions(arguments: GemmArguments) -> str:
    """The functions that locate the matrices of a batch, and the experts' rows."""
    lines = [
        f"FUNCTION int {name}_batch_offset(const Args& args, int batch) {{ return {offset}; }}"
        for name, offset in arguments.batch_offsets.items()
    ]
    if pointer := arguments.expert_offsets:
        lines.append(f"FUNCTION const u8* expert_offsets(const Args& args) {{ return {pointer}; }}")
    if gather := arguments.gather:
        lines.append(f"""
FUNCTION const u8* src_base(const Args& args) {{ return {gather.pointer}; }}
FUNCTION u64 src_token(const Args& args, u64 row) {{ return {gather.token}; }}
FUNCTION const u8* src_row_or_null(const Args& args, u64 row) {{
  const u64 token = src_token(args, row);
  return token < {gather.tokens} ? src_base(args) + token * {gather.pitch} : nullptr;
}}""")
    return "\n".join(lines)


def image_type(unfolding: Unfolding, arguments: GemmArguments) -> str:
    """The type through which an implicit GEMM finds its image's and its window's sizes."""
    image, window, channels = unfolding
    functions = "\n".join(
        f"  FUNCTION u32 {name}(const Args& args, int d = 0) {{"
        f" const u32 each[] = {{{', '.join(map(str, sizes))}}}; return each[d]; }}"
        for name, sizes in arguments.image.items()
    )
    taps = "".join(f"d == {d} ? {n} : " for d, n in enumerate(window.kernel))
    return f"""
#define IMAGE_RANK {len(window)}
struct Image {{
  static constexpr int RANK = IMAGE_RANK, TAP_BYTES = {image.dtype.nbytes(channels)};
  FUNCTION constexpr int taps(int d) {{ return {taps}1; }}
{functions}
}};"""


def scale_operands(epilogue: Epilogue, arguments: GemmArguments) -> str:
    """The types through which the mainloop reads scales and zero points that vary along K."""
    weight = printer.decode("code", epilogue.mainloop.weights, "float")
    operands = arguments.mainloop_operands
    types = (_operand_type(name, operands.get(name), epilogue.patterns) for name in NEUTRAL_VALUES)
    return "\n".join([*types, f"FUNCTION float decode_weight(u32 code) {{ return {weight}; }}"])


def _operand_type(name: str, accessor: Accessor | None, patterns: AccessPatterns) -> str:
    bits, alignment, pointer, offset, value = 0, 1, "nullptr", "0", str(NEUTRAL_VALUES[name])
    if accessor:
        operand, pointer = accessor.operand, accessor.pointer
        is_rounded = operand.dtype is DataType.f64  # The kernel makes an f32 of it as it loads.
        loaded = DataType.f32 if is_rounded else operand.dtype
        bits, value = operand.dtype.bits, str(printer.decode("code", loaded, "float"))
        offset = str(accessor.offset("at.row", "at.column"))
        is_aligned = patterns.alignment(operand) % SCALE_VECTOR == 0
        if name.startswith("Weights") and is_aligned and not is_rounded:
            alignment = SCALE_VECTOR
    return f"""
struct {name} {{
  static constexpr int BITS = {bits}, ALIGNMENT = {alignment};
  FUNCTION const u8* base(const Args& args) {{ return {pointer}; }}
  FUNCTION u64 index(const Args& args, Coord at) {{ const int batch = at.batch; return {offset}; }}
  FUNCTION float decode(u32 code) {{ return {value}; }}
}};"""
