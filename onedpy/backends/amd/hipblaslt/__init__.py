"""Matmul on hipBLASLt: fused epilogues, fp8 and MX."""
