"""The CUDA engine: our own tensor-core kernels, cuBLASLt, and the generated portable kernels."""
