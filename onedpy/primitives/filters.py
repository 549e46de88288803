"""The lowered problem of a convolution, and of its adjoint."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from onedpy.primitives.attr import Attr
from onedpy.primitives.geometry import Window
from onedpy.primitives.operand import Quantized
from onedpy.primitives.problem import Problem


@dataclass(frozen=True, kw_only=True)
class Convolution(Problem):
    """dst = epilogue(Σ dequantised src × dequantised weights), over a window of a group's inputs.

    src is [N, IC, *spatial], the weights are [OC, IC / groups, *kernel], and dst is
    [N, OC, *spatial]. A tap outside src adds nothing, whatever src's zero points. Scales that are
    the same for every term of a sum are the first stages, so `src.scales` and `weights.scales` are
    those that are not.
    """

    kind: ClassVar[str] = "convolution"

    weights: Quantized
    window: Window
    groups: int = 1
    transposed: bool = False
    """Whether it is a deconvolution, in which the window slides over dst.

    Tap k of src's pixel i then adds to dst's pixel i × stride − before + k × dilation.
    """
    attr: Attr = field(default_factory=Attr)
    """Only its modes matter here: its scales, zero points and post-ops are already lowered."""

    @property
    def inputs(self) -> tuple[Quantized, ...]:
        return self.src, self.weights

    @property
    def group_inputs(self) -> int:
        """The channels of src in one group."""
        return self.weights.desc.dims[1]

    @property
    def group_outputs(self) -> int:
        """The channels of dst in one group."""
        return self.weights.desc.dims[0] // self.groups

    @property
    def k(self) -> int:
        """The most terms of one sum."""
        return self.window.taps * self.group_inputs

    @property
    def is_depthwise(self) -> bool:
        """Whether there are several groups, each of which reads one channel."""
        return self.groups > 1 and self.group_inputs == 1

    @property
    def skips_taps(self) -> bool:
        """Whether some sums may have fewer terms than `k`."""
        if self.transposed:
            return not self.window.is_pointwise
        return self.window.reads_padding(self.src.desc.dims[2:])

    @property
    def is_integer(self) -> bool:
        """Whether the sums are of integers, and so must be exact."""
        return all(t.is_integer for t in self.inputs)
