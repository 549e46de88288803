"""benchdnn's problem descriptors, such as g2mb2ic16ih8oc16kh3ph1_n"name"."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onedpy as od
from onedpy.cli.bench import grammar
from onedpy.cli.bench.grammar import Dims
from onedpy.cli.reference.windows import Axis

WINDOW = "ioksdp"
"""The input, output, kernel, stride, dilation and padding, of which each spatial dim has one."""

_SPATIAL = "dhw"
_DEFAULTS = {"s": 1, "d": 0, "p": 0}
_ENTRY = re.compile(r"_*([a-z]+)(-?[0-9.]+(?:e[-+]?[0-9]+)?)_*")


@dataclass(frozen=True)
class Descriptor:
    values: Mapping[str, Any]
    """The entries that are not spatial, such as "ic"."""
    spatial: Sequence[Mapping[str, int]]
    """The entries of each spatial dim, outermost first, without the dim's letter."""

    def dims(self, side: str, batch: int = 0) -> Dims:
        """The input's dims for the side "i", or the output's for "o". `batch` is --mb."""
        channels = self.values.get(f"{side}c", self.values["ic"])
        return batch or self.values["mb"], channels, *(dim[side] for dim in self.spatial)

    def axes(self, *, transposed: bool = False) -> list[Axis]:
        """The window along each dim. An omitted output or padding is derived from the other."""
        return [_axis(dim, transposed=transposed) for dim in self.spatial]


def parse(
    text: str,
    example: str,
    *,
    required: Collection[str] = ("ic",),
    optional: Mapping[str, float | None] | None = None,
    spatial: str = "i",
) -> tuple[Descriptor]:
    """Read a driver's descriptor, whose entries may come in any order.

    `optional` has the defaults of more entries, of which those with a float default take floats.
    `spatial` has the first letters of the entries of a spatial dim.
    """
    defaults = {"mb": 2, **(optional or {})}
    known = [*required, *defaults, *(kind + dim for kind in spatial for dim in _SPATIAL)]
    body, given = text.partition("n")[0], dict[str, Any]()
    if not body or _ENTRY.sub("", body):
        raise ValueError(f"expected a flag, or a problem such as {example}")
    for key, value in _ENTRY.findall(body):
        if key not in known:
            raise ValueError(f"'{key}' is not one of {', '.join(known)}")
        is_float = isinstance(defaults.get(key), float)
        given[key] = grammar.number(value) if is_float else grammar.count(value)
    dims = [{k: given.pop(k + d) for k in spatial if k + d in given} for d in _SPATIAL]
    if missing := [key for key in required if key not in given]:
        raise ValueError(f"{missing[0]} is missing, which a problem such as {example} has")
    return (Descriptor(defaults | given, _spatial_dims(dims, spatial)),)


def _spatial_dims(dims: list[dict[str, int]], kinds: str) -> list[dict[str, int]]:
    """A depth or a height alone stands for a cube or a square."""
    present = [d for d, dim in enumerate(dims) if any(_DEFAULTS.get(k) != dim[k] for k in dim)]
    if not present:
        return []
    if len(present) == 1:
        dims = [dims[present[0]]] * len(dims)
    needed = "ik" if kinds == WINDOW else kinds
    for letter, dim in list(zip(_SPATIAL, dims, strict=True))[present[0] :]:
        if missing := [kind for kind in needed if kind not in dim]:
            raise ValueError(f"{missing[0]}{letter} is missing")
        if 0 in (dim.get("k"), dim.get("s")):
            raise ValueError(f"k{letter} and s{letter} must be above 0")
    return dims[present[0] :]


def _axis(given: Mapping[str, int], *, transposed: bool) -> Axis:
    dim = _DEFAULTS | dict(given)
    stride, dilation = dim["s"], dim["d"] + 1
    span = (dim["k"] - 1) * dilation + 1
    if "o" not in dim and transposed:
        dim["o"] = (dim["i"] - 1) * stride + span - 2 * dim["p"]
    elif "o" not in dim:
        dim["o"] = (dim["i"] + 2 * dim["p"] - span) // stride + 1
    extent, places = (dim["o"], dim["i"]) if transposed else (dim["i"], dim["o"])
    if min(extent, places) < 1:
        raise od.InvalidArgument(f"an input of {dim['i']} pixels has an output of {dim['o']}")
    if "p" not in given and "o" in given:
        dim["p"] = max((places - 1) * stride + span - extent, 0) // 2
    return Axis(extent, places, dim["k"], stride, dilation, dim["p"])


def window_options(axes: Sequence[Axis]) -> dict[str, Any]:
    """A window as onedpy's keywords. The padding after the image is what the last place needs."""
    ends = ((a.places - 1) * a.stride + (a.taps - 1) * a.dilation + 1 - a.before for a in axes)
    return {
        "strides": [axis.stride for axis in axes],
        "dilation": [axis.dilation for axis in axes],
        "padding": [(a.before, end - a.extent) for a, end in zip(axes, ends, strict=True)],
    }
