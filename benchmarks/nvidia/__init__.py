"""onedpy against its peers on an NVIDIA card: `python -m benchmarks.nvidia`. It needs PyTorch."""
