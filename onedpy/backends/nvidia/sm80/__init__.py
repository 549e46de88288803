"""The kernels for every other card from compute capability 8.0 on: mma.sync fed by cp.async."""
