"""Implementations that have no kernels, and hand their work to any engine's other ones."""
