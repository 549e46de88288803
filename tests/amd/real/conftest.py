"""These tests need ROCm's libraries and headers under ROCM_PATH, and g++. They need no card."""

import os
from pathlib import Path

import pytest

HIP = ["lib/libamdhip64.so", "lib/libhiprtc.so"]
LIBRARIES = [
    *(f"lib/lib{name}.so" for name in ("rocblas", "MIOpen", "hipblaslt")),
    *(f"include/{name}/{name}.h" for name in ("rocblas", "miopen", "hipblaslt")),
    "include/hip/hip_runtime_api.h",
]


def _root_with(files):
    root = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    if missing := [name for name in files if not (root / name).exists()]:
        pytest.skip(f"needs ROCm's own libraries and headers: ROCM_PATH has no {missing[0]}")
    return root


@pytest.fixture(scope="session")
def hip():
    """The runtime and hipRTC alone."""
    if "DOUBLE_COMPILER" in os.environ:
        pytest.skip("needs ROCm's own libraries and headers: ROCM_PATH has the doubles")
    return _root_with(HIP)


@pytest.fixture(scope="session")
def rocm(hip):
    return _root_with(LIBRARIES)


@pytest.fixture(scope="session")
def compiler(rocm):
    """The command that compiles C++ against the real headers."""
    return ["g++", "-std=c++17", "-w", "-D__HIP_PLATFORM_AMD__", f"-I{rocm}/include"]
