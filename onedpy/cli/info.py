"""`onedpy info`: what is installed and which engines work."""

import platform

import ml_dtypes
import numpy as np

import onedpy as od

_KINDS = ("cpu", "cuda", "hip", "sycl")


def run() -> int:
    print(f"onedpy {od.__version__}")
    print(
        f"Python {platform.python_version()}, NumPy {np.__version__}, "
        f"ml_dtypes {ml_dtypes.__version__}"
    )
    usable = od.engines()
    for kind in _KINDS:
        print()
        try:
            engines = [engine for engine in usable if engine.kind == kind] or [od.Engine(kind)]
        except od.BackendError as error:
            print(f"{kind}: not available\n  {error}")
            continue
        for engine in engines:
            print(f"{kind}:{engine.index} {engine.name}, with the {engine.kernel_family} kernels")
        for library, version in engines[0].versions().items():
            print(f"  {library} {version}")
    return 0
