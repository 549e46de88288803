"""These tests need ROCm's libraries and headers under ROCM_PATH, and g++. They need no card."""

import os
from pathlib import Path

import pytest

NEEDED = [
    *(f"lib/lib{name}.so" for name in ("amdhip64", "hiprtc", "rocblas", "MIOpen", "hipblaslt")),
    *(f"include/{name}/{name}.h" for name in ("rocblas", "miopen", "hipblaslt")),
    "include/hip/hip_runtime_api.h",
]


@pytest.fixture(scope="session")
def rocm():
    root = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    if missing := [name for name in NEEDED if not (root / name).exists()]:
        pytest.skip(f"needs ROCm's own libraries and headers: ROCM_PATH has no {missing[0]}")
    return root


@pytest.fixture(scope="session")
def compiler(rocm):
    """The command that compiles C++ against the real headers."""
    return ["g++", "-std=c++17", "-w", "-D__HIP_PLATFORM_AMD__", f"-I{rocm}/include"]
