"""Our own matmul kernels for Hopper. docs/hopper.md describes them."""

from onedpy.backends.nvidia.hopper.plan import HopperMatmul, SecondChoice

MATMULS = (HopperMatmul,)
AFTER_CUBLASLT = (SecondChoice,)
