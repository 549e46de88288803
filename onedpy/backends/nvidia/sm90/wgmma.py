"""Prints the wgmma instructions of a tiling. Inline PTX names each register, so C++ cannot."""

from __future__ import annotations

from onedpy.backends.gpu.gemm.mainloop import HALVES, MainloopKind, WeightsOrder
from onedpy.backends.gpu.gemm.tiling import Tiling
from onedpy.backends.nvidia.sm90 import registers
from onedpy.memory.dtypes import DataType


def definitions(tiling: Tiling) -> str:
    """An overload of `wgmma` for each height that a tile can have."""
    step, most = tiling.arch.block_m_step, registers.mma_rows(tiling)
    heights = range(step, tiling.block_m + 1, step) if tiling.variable_m else [tiling.block_m]
    mma_heights = sorted({rows // 2 if rows > most else rows for rows in heights})
    return "".join(_wgmma(tiling, rows) for rows in mma_heights)


def half_product(name: str, half: DataType, n: int, *, is_second: bool) -> str:
    """One of attention's two products. The second has A in registers, and B transposed."""
    flags = ", 1, 1, 1" if is_second else ", 1, 1, 0, 0"
    return _function(f"{name}(float* d", n, f"k16.f32.{half}.{half}", flags, is_second)


def _wgmma(tiling: Tiling, rows: int) -> str:
    mainloop = tiling.mainloop
    is_integer, is_mixed = mainloop.src.is_integer, mainloop.kind is MainloopKind.MIXED_INPUT
    types = [mainloop.mma_weights, mainloop.src]
    a_type, b_type = (t.removeprefix("f8_") for t in (types[::-1] if tiling.blockwise else types))
    # Floats take a sign for A and B. 16-bit ones also take a transpose flag for each descriptor.
    flags = "" if is_integer else ", 1, 1"
    if mainloop.src in HALVES:
        flags += ", 0" if is_mixed else f", {int(mainloop.order is WeightsOrder.N_MAJOR)}, 0"
    suffix = f"k{mainloop.mma_k}.{'s32' if is_integer else 'f32'}.{a_type}.{b_type}"
    a_in_registers = is_mixed or registers.holds_weights(tiling)
    return _function(f"wgmma(Rows<{rows}>, PartialAccum* d", rows, suffix, flags, a_in_registers)


def _function(start: str, n: int, suffix: str, flags: str, a_in_registers: bool) -> str:
    """`start` is the function's name, and its parameters up to the accumulators `d`."""
    count, constraint = registers.accumulators(n), "r" if ".s32." in suffix else "f"
    d = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+{constraint}"(d[{i}])' for i in range(count))
    a, a_parameter, a_inputs = f"%{count + 2}", "u64 a", '"l"(a)'
    if a_in_registers:
        a = "{" + ", ".join(f"%{count + 2 + i}" for i in range(4)) + "}"
        a_parameter, a_inputs = "const u32 (&a)[4]", ", ".join(f'"r"(a[{i}])' for i in range(4))
    return f"""
FUNCTION void {start}, {a_parameter}, u64 b, bool accumulate) {{
  asm volatile("{{ .reg .pred scale_d; setp.ne.u32 scale_d, %{count + 1}, 0;"
      "wgmma.mma_async.sync.aligned.m64n{n}{suffix} "
      "{{{d}}}, {a}, %{count}, scale_d{flags}; }}"
      : {outputs} : "l"(b), "r"(u32(accumulate)), {a_inputs});
}}"""
