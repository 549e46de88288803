"""The HIP engine: generated kernels through hipRTC, rocBLAS with MIOpen, and hipBLASLt."""
