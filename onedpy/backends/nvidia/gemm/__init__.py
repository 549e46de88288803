"""What the two families of GEMM kernels share. docs/nvidia.md describes them."""
