"""A tensor of a problem, and the masks that say which of its dims another tensor shares."""

import math
from dataclasses import dataclass, replace

import onedpy as od
from onedpy.cli.bench.grammar import Dims
from onedpy.cli.reference.formats import Format

_EVERY_DIM = -1
_MASKS = {
    **dict.fromkeys(("common", "host_scalar"), 0),
    **dict.fromkeys(("per_tensor", "mx", "dynamic_fp"), _EVERY_DIM),
    "per_oc": 0b10,
    "per_ocic": 0b11,
}


@dataclass(frozen=True)
class Tensor:
    dims: Dims
    format: Format
    tag: str = "abx"
    strides: Dims | None = None
    runtime: int = 0
    """The mask of the dims that are given only at execution."""

    @classmethod
    def from_flags(
        cls, dims: Dims, format_: Format, tag: str, strides: Dims | None = None, runtime: int = 0
    ) -> "Tensor":
        """As in benchdnn, strides replace a default tag, and runtime dims make `any` row-major."""
        if strides and tag not in ("any", "abx", "undef"):
            raise od.InvalidArgument(f"a tensor has both the tag {tag} and --strides; give one")
        runtime &= (1 << len(dims)) - 1
        return cls(dims, format_, "abx" if runtime and tag == "any" else tag, strides, runtime)

    @property
    def elements(self) -> int:
        return math.prod(self.dims)

    @property
    def is_any(self) -> bool:
        """Whether the implementation chooses the layout."""
        return self.tag == "any" and not self.strides

    def transposed(self) -> "Tensor":
        """The same bytes, with the last two dims swapped."""
        desc = self.desc().mT
        return replace(self, dims=desc.dims, tag=self.tag if self.is_any else str(desc.tag))

    def desc(self, *, at_creation: bool = False) -> od.MemoryDesc:
        hidden = self.runtime if at_creation else 0
        dims = tuple(od.RUNTIME if hidden >> d & 1 else n for d, n in enumerate(self.dims))
        if self.strides:
            return od.MemoryDesc(dims, self.format.name, strides=self.strides)
        return od.MemoryDesc(dims, self.format.name, self.tag)


def mask_of(policy: str, rank: int) -> int:
    """The mask that one of benchdnn's policies stands for, where the channels are dim 1."""
    if policy in _MASKS:
        mask = _MASKS[policy]
    elif policy.isdigit():
        mask = int(policy)
    else:
        mask = sum(1 << int(digit) for digit in set(policy.removeprefix("per_dim_")))
    return mask & (1 << rank) - 1


def with_rank(dims: Dims, rank: int) -> Dims:
    """Unlike NumPy, benchdnn gives a tensor of lower rank its missing dims at the end."""
    return dims + (1,) * (rank - len(dims))


def masked(dims: Dims, mask: int) -> Dims:
    """`dims`, with 1 in place of each that is not in the mask."""
    return tuple(n if mask >> d & 1 else 1 for d, n in enumerate(dims))
