"""What the source of Hopper's attention kernels shares."""

from __future__ import annotations

from functools import cache
from importlib import resources

from onedpy.backends.nvidia.sm90.source import hopper_source

WARPGROUPS = 2
"""The prefill kernel's consumers. kernels/ptx.cuh numbers its barriers by it."""


@cache
def template(name: str, instructions: str = "") -> str:
    """A kernel after its headers, and after any instructions that were printed for it."""
    halves, kernel = (
        resources.files(__package__).joinpath(f"{file}.cuh").read_text("utf-8")
        for file in ("halves", name)
    )
    warpgroups = f"constexpr int WARPGROUPS = {WARPGROUPS};"
    return "\n".join((warpgroups, hopper_source("ptx"), halves, instructions, kernel))
