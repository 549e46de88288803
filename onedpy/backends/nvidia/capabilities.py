"""The compute capabilities at which NVIDIA's cards gained what we use."""

AMPERE, ADA, HOPPER, BLACKWELL = (8, 0), (8, 9), (9, 0), (10, 0)
SERVER_BLACKWELL_MAJORS = 10, 11
"""These have tcgen05, and mma.sync reaches only a fraction of its rate."""
GEFORCE_BLACKWELL_MAJOR = 12
"""This has mma.sync at the full rate, and forms of it that apply MX and NVFP4 scales."""
