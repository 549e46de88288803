"""CUDA C++ to CUBIN, through the disk cache. It needs no GPU.

Never PTX: pip's NVRTC is often newer than the driver that would have to compile it.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import resources
from typing import Any

from cuda.bindings import nvrtc

from onedpy.errors import BackendError, InvalidArgument
from onedpy.runtime.cache import cached


def _dialect() -> str:
    """The switch is part of every source, so the disk cache keeps both kinds of kernel apart."""
    switch = os.environ.get("ONEDPY_EARLY_TRIGGER") or "1"
    if switch not in ("0", "1"):
        raise InvalidArgument(f"ONEDPY_EARLY_TRIGGER must be 0 or 1, not {switch!r}")
    header = resources.files(__package__).joinpath("dialect.cuh").read_text("utf-8")
    return f"#define EARLY_TRIGGER {switch}\n{header}"


DIALECT = _dialect()
NO_FMA = ("--fmad=false",)
# Every kernel leaves helpers unused, and the warnings about them would bury an error.
ALWAYS = "--std=c++17", "-default-device", "--disable-warnings"


def require_cuda_13(library: str, major: int) -> None:
    """NVIDIA's bindings use whichever release of a library the process has loaded already."""
    if major < 13:
        raise BackendError(
            f"this process has loaded {library} {major}, and onedpy needs 13. A CUDA 12 build of "
            "PyTorch brings that one: install a CUDA 13 build of PyTorch 2.11 or later, and run "
            'pip install ".[cuda]"'
        )


@cache
def version() -> str:
    try:
        major, minor = _check(nvrtc.nvrtcVersion())
    except RuntimeError as error:
        raise BackendError(f'NVRTC does not load ({error}): pip install ".[cuda]"') from error
    require_cuda_13("NVRTC", major)
    return f"{major}.{minor}"


def architecture(capability: tuple[int, int]) -> str:
    """Hopper's matrix instructions need the target that is for that chip alone."""
    return "sm_{}{}".format(*capability) + "a" * (capability == (9, 0))


def cubin(
    source: str, arch: str, options: Sequence[str] = (), headers: Mapping[str, str] | None = None
) -> bytes:
    """`headers` maps the names that the source includes to their text."""
    options = (f"--gpu-architecture={arch}", *ALWAYS, *options)
    headers = dict(headers or {})
    key = source, options, headers, version()
    return cached("cubin", key, lambda: _compile(source, options, headers))


def _compile(source: str, options: Sequence[str], headers: Mapping[str, str]) -> bytes:
    texts, names = [text.encode() for text in headers.values()], [n.encode() for n in headers]
    program = _check(
        nvrtc.nvrtcCreateProgram(source.encode(), b"onedpy.cu", len(headers), texts, names)
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status:
            log = bytes(_check(nvrtc.nvrtcGetProgramLogSize(program)))
            _check(nvrtc.nvrtcGetProgramLog(program, log))
            raise BackendError(f"NVRTC: {status.name}\n{log[:-1].decode()}")
        image = bytes(_check(nvrtc.nvrtcGetCUBINSize(program)))
        _check(nvrtc.nvrtcGetCUBIN(program, image))
        return image
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise BackendError(f"NVRTC: {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]
