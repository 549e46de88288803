"""The libraries of Intel's wheels, which lie outside every search path."""

from __future__ import annotations

import os
from importlib import metadata

from onedpy.errors import BackendError


def library(package: str, pattern: str) -> str:
    """Raises ImportError if the package is not installed."""
    for file in metadata.files(package) or ():
        if file.match(pattern):
            return os.path.realpath(file.locate())
    raise BackendError(f"the package {package} holds no {pattern}: the sycl engine needs Linux")


def offer_cpu_driver() -> None:
    """Name the wheel's driver to OpenCL's loader, which reads the variable once, when it starts.

    The drivers that the system registers, such as a GPU's, are still loaded.
    """
    os.environ.setdefault("OCL_ICD_FILENAMES", library("intel-opencl-rt", "libintelocl.so"))
