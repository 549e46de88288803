"""Matmuls and reorders on cuBLASLt."""

from onedpy.backends.nvidia.cublaslt.matmul import CublasLtMatmul, ImmaMatmul
from onedpy.backends.nvidia.cublaslt.transform import TransformReorder

MATMULS = (ImmaMatmul, CublasLtMatmul)
REORDERS = (TransformReorder,)
