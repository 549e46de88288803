"""GEMM planning for any BLAS: a library lists its modes and makes one call, and this does the rest.

mode      what a library can multiply, and which of its modes are exact enough for a problem
gemm      one column-major call, and how descriptors look to it
fusion    the prefixes of an epilogue that fit a BLAS call
batch     batches of any rank, as rows, one strided batch and a few calls
staging   copies into scratch, for what the library cannot use in place
planner   BlasMatmul, the plan that libraries subclass
"""
