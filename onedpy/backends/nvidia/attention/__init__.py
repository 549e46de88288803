"""Attention on the matrix units: the kernel for a few queries, and what those for many share."""
