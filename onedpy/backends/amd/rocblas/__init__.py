"""Matmul on rocBLAS, with bias and activation by MIOpen."""
