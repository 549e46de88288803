"""What a device needs in order to run generated kernels, and its cache of those."""

from __future__ import annotations

import contextlib
import threading
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from typing import Any, NamedTuple

from onedpy.errors import BackendError
from onedpy.runtime.device import Device
from onedpy.runtime.launch import Address, Launch, Word
from onedpy.runtime.threads import get_num_threads

_STORE = resources.files(__package__).joinpath("store.c").read_text("utf-8")


class KernelSource(NamedTuple):
    """A whole translation unit, with one kernel in it."""

    name: str
    text: str
    may_contract: bool = False
    """Whether products and sums may be fused, which makes results vary with a kernel's shape."""
    shared_bytes: int = 0
    """The dynamic shared memory that its launches ask for."""
    cluster: int = 1
    """The blocks of a cluster, if they may be more than the 8 that need no permission."""


class KernelDevice(Device):
    """A device that compiles C."""

    dialect: str
    """The header that portable/kernels/types.h describes."""
    arrivals = ""
    """The header by which a block waits for earlier ones, if the device starts blocks in order."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._functions: dict[KernelSource, Any] = {}
        self._loading = threading.RLock()
        self._started: set[KernelSource] = set()
        self._spare_threads = threading.Semaphore(max(get_num_threads() - 1, 1))

    @property
    def max_cluster(self) -> int:
        """The most blocks that can form a cluster, and read one another's shared memory."""
        return 1

    @abstractmethod
    def compile(self, source: KernelSource) -> bytes:
        """The binary, through the disk cache. Many threads may compile at once."""

    @abstractmethod
    def load(self, binary: bytes, source: KernelSource) -> Any:
        """The function in a binary."""

    @abstractmethod
    def launch(
        self,
        function: Any,
        blocks: int,
        threads: int,
        pointers: Sequence[Word],
        numbers: Sequence[Word],
    ) -> Launch:
        """A 1-D launch whose parameters are the pointers and then the numbers, of 64 bits each."""

    def function(self, source: KernelSource) -> Any:
        """A kernel, which is loaded once and never unloaded, since a graph may hold it."""
        if source not in self._functions:
            binary = self.compile(source)
            with self._loading:
                if source not in self._functions:
                    self._functions[source] = self.load(binary, source)
        return self._functions[source]

    def prepare(self, sources: Iterable[KernelSource], *, wait: bool) -> None:
        """Compile kernels side by side: now, or else in the background."""
        missing = [source for source in sources if source not in self._functions]
        if wait:
            with ThreadPoolExecutor() as pool:
                list(pool.map(self.function, missing))
            return
        for source in missing:
            if source not in self._started:
                self._started.add(source)
                threading.Thread(target=self._compile_ahead, args=[source], daemon=False).start()

    def _compile_ahead(self, source: KernelSource) -> None:
        """An exit waits only for what has begun. An error is raised when the kernel is needed."""
        with self._spare_threads, contextlib.suppress(BackendError):
            if threading.main_thread().is_alive():
                self.compile(source)

    def store(self, dst: Address, slot: Address) -> Sequence[Launch]:
        text = f"#define THREADS 1\n{self.dialect}{_STORE}"
        return [self.launch(self.function(KernelSource("store", text)), 1, 1, [dst], [slot])]
