"""Convolution as a GEMM, on any GPU engine's matmul."""
