"""Layouts and epilogues printed as C, and the portable kernels that end every GPU's lists."""
