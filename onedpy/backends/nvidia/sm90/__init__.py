"""The kernels for Hopper, built on wgmma and TMA."""
