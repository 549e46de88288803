"""One kernel's source: constants, generated definitions, and the files of kernels/."""

from __future__ import annotations

from functools import cache, cached_property
from importlib import resources

from onedpy.backends.codegen import printer
from onedpy.backends.codegen.builder import kernel_source
from onedpy.backends.nvidia import nvrtc
from onedpy.backends.nvidia.hopper.arguments import Arguments
from onedpy.backends.nvidia.hopper.epilogue import Epilogue
from onedpy.backends.nvidia.hopper.method import HALVES, MMA_BYTES, Loop, Method
from onedpy.backends.nvidia.hopper.tensor_map import Matrices
from onedpy.backends.nvidia.hopper.tiling import MAX_PANEL_GROUPS, Tiling
from onedpy.memory.dtypes import DataType
from onedpy.primitives.operand import Operand
from onedpy.primitives.problem import Matmul

ARCH = "sm_90a"
LOOP_REGISTERS = 28
"""Roughly what a main loop needs beside its sums."""


@cache
def _file(name: str) -> str:
    folder = resources.files("onedpy.backends.nvidia")
    return folder.joinpath("kernels", f"{name}.cuh").read_text("utf-8")


class Source:
    """The source for a problem whose operands the kernel can read as they are, in any tiling."""

    def __init__(self, problem: Matmul, declared: Matmul, method: Method) -> None:
        self.problem = problem
        self.method = method
        self.src = Matrices.of_src(problem.src.desc)
        self.weights = Matrices.of_weights(problem.weights.desc, method)
        self.arguments = Arguments(problem, declared)
        self._epilogue = Epilogue(self.arguments, method)
        # Printing these is what hands out the slots of `Args`.
        self._definitions = self._locators(), self._parameters(), self._epilogue.source()

    def text(self, tiling: Tiling) -> str:
        locators, parameters, epilogue = self._definitions
        constants = self._constants | self._geometry(tiling)
        return "\n".join(
            [
                f"// {tiling} {' '.join(self.options)}",
                *(f"#define {name} {int(value)}" for name, value in constants.items()),
                f'#define HALF "{self.method.src}"',
                nvrtc.DIALECT,
                "typedef u64 index_t;",
                *map(kernel_source, ("types.h", "access.h")),
                _file("ptx"),
                self.arguments.declaration(),
                locators,
                _mma(self.method, tiling.mma_rows),
                *map(_file, ("tiles", "ring", "sums", "operands")),
                parameters,
                _file("widen") if self.method.loop is Loop.PACKED else "",
                _file(f"multiply_{self.method.loop}"),
                epilogue,
                *map(_file, ("epilogue", "matmul")),
            ]
        )

    @property
    def options(self) -> tuple[str, ...]:
        """Tilings could differ in the products and sums that the compiler chooses to contract."""
        return ("--fmad=false",) if self.problem.attr.batch_invariant else ()

    @cached_property
    def _constants(self) -> dict[str, int]:
        problem, method = self.problem, self.method
        src_scales, scales = problem.src.scales, problem.weights.scales
        return {
            "USES_DOUBLE": True,
            "GROUPED": bool(problem.offsets),
            "PACKED": method.loop is Loop.PACKED,
            "SCALED": bool(method.group),
            "SRC_BYTES": method.src.bits // 8,
            "SRC_SIGNED": method.src is DataType.s8,
            "BF16": method.src is DataType.bf16,
            "WEIGHT_BITS": method.weights.bits,
            "WEIGHTS_INTEGER": method.weights.is_integer,
            "WEIGHTS_SIGNED": method.weights.is_integer and method.weights.min < 0,
            "WEIGHTS_E4M3": method.weights is DataType.f8_e4m3,
            "COLUMN_SCALES": method.column_scales,
            "COLUMN_TOTALS": method.column_totals,
            "ROW_TOTALS": method.row_totals,
            "SRC_SCALES_K_MAJOR": bool(src_scales and self.arguments.is_contiguous(src_scales)),
            "PAIRWISE": self._widens_pairwise(),
            "LONG_SCALES": bool(scales and scales.dtype.digits > method.src.digits),
            "DST_BYTES": problem.dst.dtype.bits // 8,
            "RUN": self._epilogue.run,
        }

    def _geometry(self, tiling: Tiling) -> dict[str, int]:
        method, epilogue = self.method, self._epilogue
        chunk_rows = epilogue.chunk_rows(tiling.chunk_rows)
        # The registers that the main loop leaves free, once the epilogue's operands are loaded.
        spare = tiling.registers - LOOP_REGISTERS - tiling.rows // 2
        spare -= epilogue.registers(chunk_rows)
        if method.loop is Loop.PROMOTED:
            spare -= tiling.mma_rows // 2
        if method.loop is Loop.PACKED:  # a stage's widened weights, and the next panel
            spare -= 16 * tiling.atoms + MAX_PANEL_GROUPS
        kept_chunks = min(spare // (chunk_rows // 2), tiling.rows // chunk_rows - 1)
        overlaps = method.loop is Loop.DIRECT and tiling.split == 1 and kept_chunks > 0
        return {
            "THREADS": tiling.threads,
            "RESIDENT": tiling.resident,
            "WARPGROUPS": tiling.warpgroups,
            "SHARE": tiling.share,
            "SPLIT": tiling.split,
            "CLUSTERED": tiling.share * tiling.split > 1,
            "TILE_ROWS": tiling.rows,
            "MMA_ROWS": tiling.mma_rows,
            "CHUNK_ROWS": chunk_rows,
            "BY_WARP": tiling.by_warp,
            "ATOMS": tiling.atoms,
            "STAGES": tiling.stages,
            "GROUP_K": tiling.group_k,
            "PANEL_STEPS": tiling.panel_steps,
            "DESK_BYTES": tiling.desk_bytes,
            "SHARED_BYTES": tiling.shared_bytes,
            "FETCH_EARLY": spare >= LOOP_REGISTERS // 2,
            "OVERLAPPED_CHUNKS": kept_chunks + 1 if overlaps else 0,
        }

    def _widens_pairwise(self) -> bool:
        """Whether 4-bit weights come out the same when widened in src's own type."""
        weights, half = self.problem.weights, self.method.src
        scales, zeros = weights.scales, weights.zero_points
        if half is DataType.f16:  # it has the digits for 8-bit zero points, but not every range
            fits = not scales or (scales.dtype.max <= half.max)
            return weights.dtype.bits == 4 and fits and (not zeros or zeros.dtype.bits <= 8)
        return weights.dtype.bits == 4 and (not zeros or zeros.dtype.bits == 4)

    def _locators(self) -> str:
        """Where each batch's matrices are, for the producer."""
        arguments, lines = self.arguments, []
        for name, matrices in (("src", self.src), ("weights", self.weights)):
            terms = [
                f"{i} * u32({arguments.number((name, 'plane', d), matrices.planes_apart[d])})"
                for d, i in arguments.batch_index().items()
            ]
            plane = " + ".join(terms) or "0"
            lines.append(
                f"FUNCTION int {name}_plane(const Args& args, int batch) {{ return {plane}; }}"
            )
        if offsets := self.problem.offsets:
            pointer = arguments.pointer(offsets)
            lines.append(f"FUNCTION const u8* offsets(const Args& args) {{ return {pointer}; }}")
        return "\n".join(lines)

    def _parameters(self) -> str:
        """The scales and zero points that the main loop applies."""
        src, weights = self.problem.inputs
        if self.method.loop is Loop.DIRECT:
            return ""
        weight = printer.decode("code", self.method.weights, "float")
        return "\n".join(
            [
                self._parameter("src_scale", src.scales, 1),
                self._parameter("weights_scale", weights.scales, 1),
                self._parameter("weights_zero", weights.zero_points, 0),
                f"FUNCTION float decode_weight(u32 code) {{ return {weight}; }}",
            ]
        )

    def _parameter(self, name: str, operand: Operand | None, default: int) -> str:
        """In steps, so that a kernel need not wait for a load when it starts it."""
        offset, fetched, value = "0", "0", str(default)
        if operand:
            offset = str(self.arguments.offset(operand, "at.row", "at.column"))
            pointer, bits = self.arguments.pointer(operand), operand.dtype.bits
            fetched, code = f"load_{bits}({pointer}, i)", "bits"
            if bits == 4:
                fetched, code = f"load_8({pointer}, i / 2)", "bits >> i % 2 * 4 & 15"
            value = str(printer.decode(code, operand.dtype, "float"))
        locate = f"const int batch = at.batch; const u64 i = {offset};"
        return f"""
FUNCTION u32 fetch_{name}(const Args& args, Place at) {{ {locate} return {fetched}; }}
FUNCTION float {name}(const Args& args, Place at, u32 bits) {{ {locate} return {value}; }}"""


def _mma(method: Method, rows: int) -> str:
    """One wgmma. Inline PTX must name each register, so it cannot be a template."""
    count = rows // 2
    is_integer, is_packed = method.src.is_integer, method.loop is Loop.PACKED
    partial, kind, ptx_sum = ("int", "r", "s32") if is_integer else ("float", "f", "f32")
    a, b = (
        t.removeprefix("f8_") for t in (method.src if is_packed else method.weights, method.src)
    )
    shape = f"m64n{rows}k{MMA_BYTES * 8 // method.src.bits}"
    sums = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+{kind}"(d[{i}])' for i in range(count))
    weights, parameter, inputs = f"%{count + 2}", "u64 a", '"l"(a)'
    if is_packed:
        weights = "{" + ", ".join(f"%{count + 2 + i}" for i in range(4)) + "}"
        parameter, inputs = "const u32 (&a)[4]", ", ".join(f'"r"(a[{i}])' for i in range(4))
    # Floats take two signs, and 16-bit ones a flag for each operand that could be transposed.
    flags = "" if is_integer else ", 1, 1" + ", 0" * (method.src in HALVES) * (2 - is_packed)
    return f"""
typedef {partial} Partial;
typedef {"float" if method.loop is Loop.PROMOTED else partial} Sum;
FUNCTION void mma(Partial (&d)[{count}], {parameter}, u64 b, bool add) {{
  asm volatile("{{ .reg .pred add; setp.ne.u32 add, %{count + 1}, 0;"
      "wgmma.mma_async.sync.aligned.{shape}.{ptx_sum}.{a}.{b} "
      "{{{sums}}}, {weights}, %{count}, add{flags}; }}"
      : {outputs} : "l"(b), "r"(u32(add)), {inputs});
}}"""
