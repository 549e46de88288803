"""The instruction sets that kernels are compiled for, and which of them this processor has."""

from __future__ import annotations

import platform
from dataclasses import dataclass
from functools import cache

import numpy as np

from onedpy.concurrency import SETUP


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int  # The 32-bit lanes in a vector register.
    registers: int
    dot_length: int  # The integer products that one instruction adds into each lane.
    cpu: str = ""  # LLVM's name for the target, or empty for the architecture's baseline.
    features: tuple[str, ...] = ()
    maskable: tuple[int, ...] = ()  # The bits of the lanes that a load or a store can skip.


_X86_64_V3 = ("avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_X86_64_V4 = (*_X86_64_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_IS_ARM = platform.machine().lower() in ("aarch64", "arm64")

AVX512 = Isa("avx512_vnni", 16, 32, 4, "x86-64-v4", (*_X86_64_V4, "avx512vnni"), (8, 16, 32, 64))
AVX2 = Isa("avx2", 8, 16, 2, "x86-64-v3", _X86_64_V3, (32, 64))
PORTABLE = Isa("portable", 4, 16 if _IS_X86 else 32, 2)
NEON_DOT = Isa("neon_dot", 4, 32, 4, features=("neon", "dotprod"))
KNOWN = (AVX512, AVX2, PORTABLE) if _IS_X86 else (NEON_DOT, PORTABLE) if _IS_ARM else (PORTABLE,)


@cache
def available() -> tuple[Isa, ...]:
    """The instruction sets that this processor has, fastest first."""
    if _IS_ARM:  # LLVM does not report the dot-product instructions on every system.
        simd = np.show_config(mode="dicts")["SIMD Extensions"]
        return KNOWN if "ASIMDDP" in (*simd["baseline"], *simd.get("found", ())) else (PORTABLE,)
    return tuple(isa for isa in KNOWN if all(map(host_has, isa.features)))


@cache
def host_has(feature: str) -> bool:
    with SETUP:
        from llvmlite import binding

        return bool(binding.get_host_cpu_features().get(feature))
