"""The CPU engine: compiled microkernels, and the NumPy reference."""
