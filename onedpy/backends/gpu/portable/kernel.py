"""The step that launches a portable kernel."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from onedpy.backends.gpu.arguments import KernelArguments
from onedpy.backends.gpu.device import KernelDevice, KernelSource
from onedpy.execution.implementation import Addresses, Step
from onedpy.runtime.launch import Launch

MAX_BLOCKS = 1 << 22
"""The most blocks of one launch. HIP and OpenCL count all of a launch's threads in 32 bits."""


@dataclass(frozen=True)
class Kernel(Step):
    """A generated kernel. Its last parameter is the number of the launch's first block."""

    device: KernelDevice
    source: KernelSource
    blocks: int
    threads: int
    arguments: KernelArguments

    def prepare(self, *, wait: bool = True) -> None:
        if wait:
            self.device.function(self.source)

    def needing(self, **resources: Any) -> Kernel:
        """The same kernel, with these fields of its KernelSource."""
        return replace(self, source=self.source._replace(**resources))

    def for_each_nibble(self) -> list[Kernel]:
        """This kernel, whose size "nibble" is 0, and the same with 1 for the bytes' high halves."""
        high = copy.copy(self.arguments)
        high.sizes = self.arguments.sizes | {"nibble": 1}
        return [self, replace(self, arguments=high)]

    def launches(self, addresses: Addresses) -> Sequence[Launch]:
        function, pointers = self.device.function(self.source), self.arguments.pointers(addresses)
        launches, first = [], 0
        while first < self.blocks:
            blocks, numbers = (
                min(self.blocks - first, MAX_BLOCKS),
                [*self.arguments.numbers(), first],
            )
            launches.append(self.device.launch(function, blocks, self.threads, pointers, numbers))
            first += MAX_BLOCKS
        return launches
