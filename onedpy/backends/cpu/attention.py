"""Attention on the CPU."""

from onedpy.backends.cpu import reference_rows
from onedpy.backends.cpu.reference import Reference

IMPLEMENTATIONS = (Reference.of(reference_rows.attention),)
