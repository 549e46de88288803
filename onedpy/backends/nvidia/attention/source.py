"""What the source of the attention kernels shares."""

from __future__ import annotations

from functools import cache

from onedpy.backends.nvidia.gemm.source import cuh

SNIPPETS = "define_find_tile", "finish_scores", "store_sums"
"""These files hold statements, which take the place of their `$name` within a kernel."""


@cache
def template(*parts: str) -> str:
    """A kernel's parts, after the headers that every one has."""
    text = "\n".join((cuh("gemm", "ptx"), cuh("attention", "halves"), *parts))
    for name in SNIPPETS:
        text = text.replace(f"${name}", cuh("attention", name))
    return text
