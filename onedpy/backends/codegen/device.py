"""What a device needs in order to run generated kernels, and the step that launches one."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onedpy.primitives.plan import Addresses, Step
from onedpy.runtime.device import Device, Launch

MAX_BLOCKS = 1 << 22
"""Of one launch. HIP and OpenCL count all of a launch's threads in 32 bits."""


class KernelDevice(Device):
    """A device that compiles C."""

    dialect: str
    """The header that kernels/types.h describes."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._functions: dict[str, Any] = {}

    @abstractmethod
    def build(self, source: str, name: str) -> Any:
        """Compile and load a kernel, through the disk cache.

        Products and sums must not be contracted: results would then vary with a kernel's shape.
        """

    @abstractmethod
    def launcher(
        self,
        function: Any,
        blocks: int,
        threads: int,
        pointers: Sequence[int],
        sizes: Sequence[int],
    ) -> Launch:
        """A 1-D launch whose parameters are the pointers, then the sizes as 64-bit integers."""

    def function(self, source: str, name: str) -> Any:
        """Built once, and never unloaded: a graph may hold it."""
        if source not in self._functions:
            self._functions.setdefault(source, self.build(self.dialect + source, name))
        return self._functions[source]


@dataclass(frozen=True)
class Kernel(Step):
    """A generated kernel. Its last parameter is the number of the launch's first block."""

    device: KernelDevice
    name: str
    source: str
    blocks: int
    threads: int
    pointers: tuple[str, ...]
    sizes: tuple[int, ...]

    def prepare(self) -> None:
        self.device.function(self.source, self.name)

    def bind(self, addresses: Addresses) -> Launch:
        function = self.device.function(self.source, self.name)
        pointers = [addresses[name] for name in self.pointers]
        launches = [
            self.device.launcher(
                function,
                min(self.blocks - first, MAX_BLOCKS),
                self.threads,
                pointers,
                (*self.sizes, first),
            )
            for first in range(0, self.blocks, MAX_BLOCKS)
        ]
        if len(launches) == 1:
            return launches[0]
        return lambda native: [launch(native) for launch in launches]
