"""The CUDA engine: cuBLASLt, our own Hopper kernels, and the generated portable ones."""
