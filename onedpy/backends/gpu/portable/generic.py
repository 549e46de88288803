"""What the generated implementations share: a way into any dst."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TypeVar

from onedpy.backends.gpu.device import KernelDevice
from onedpy.execution.implementation import Implementation, Step, dispatch
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.problem import Problem

P = TypeVar("P", bound=Problem)


class Generated(Implementation[KernelDevice, P]):
    """A reorder follows the kernels if they cannot write dst themselves."""

    name = "generic"
    family = "portable"
    is_generic = True

    def writes_dst(self, problem: P) -> bool:
        """Whether the kernels write this dst. By default they store whole bytes, and no padding."""
        dst = problem.dst.desc
        return dst.dtype.bits >= 8 and not (dst.is_padded or problem.dynamic)

    @abstractmethod
    def kernels(self, problem: P, scratch: Scratchpad) -> Sequence[Step]:
        """The steps for a dst that they write, and that is not empty."""

    def schedule(self, problem: P, scratch: Scratchpad) -> Sequence[Step]:
        last: list[Step] = []
        if not self.writes_dst(problem):
            problem, rest = problem.through_rows(scratch)
            last = dispatch(self.device, rest, scratch.nested("dst"))
        return last if problem.dst.desc.is_empty else [*self.kernels(problem, scratch), *last]
