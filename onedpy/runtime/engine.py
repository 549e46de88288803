"""Engines: the devices that primitives run on."""

from __future__ import annotations

import importlib
from typing import Any

from onedpy.concurrency import SETUP, after_fork
from onedpy.errors import BackendError, InvalidArgument
from onedpy.memory.layout import whole_numbers
from onedpy.runtime.device import Device

# Each kind's module, whose `open_device(index)` makes a Device, and the extra that it needs.
BACKENDS = {
    "cuda": ("onedpy.backends.nvidia.implementations", "cuda"),
    "hip": ("onedpy.backends.amd.implementations", "rocm"),
    "sycl": ("onedpy.backends.sycl.implementations", "sycl"),
    "cpu": ("onedpy.backends.cpu.implementations", ""),
}
_DEFAULT_ORDER = ("cuda", "hip", "cpu")

_engines: dict[tuple[str, int], Engine] = {}


class Engine:
    """A device that primitives run on.

    Args:
        kind: "cpu", "cuda", "hip" or "sycl". By default, the first usable of cuda, hip and cpu.
        index: Which device of that kind.

    Raises:
        BackendError: The device, its driver or a package is missing, and the message says which.
            Or the engine is not the CPU, and was opened before this process was forked.

    Engines of one kind and index are the same object.

    >>> import onedpy as od
    >>> od.Engine("cpu")
    Engine('cpu', 0)
    """

    device: Device

    def __new__(cls, kind: str | None = None, index: int = 0) -> Engine:
        (index,) = whole_numbers("index", [index])
        if kind is None:
            for candidate in _DEFAULT_ORDER:
                if engine := _if_usable(candidate, index):
                    return engine
            raise BackendError(f"no usable engine has index {index}: see `onedpy info`")
        if not isinstance(kind, str) or kind not in BACKENDS:
            raise InvalidArgument(f"engine kind {kind!r} is not one of {', '.join(BACKENDS)}")
        with SETUP:
            if (kind, index) not in _engines:
                engine = super().__new__(cls)
                engine.device = _open(kind, index)
                _engines[kind, index] = engine
            _engines[kind, index].device.require_own_process()
            return _engines[kind, index]

    @property
    def kind(self) -> str:
        """The kind of device: "cpu", "cuda", "hip" or "sycl"."""
        return self.device.kind

    @property
    def index(self) -> int:
        """The device's number among those of its kind."""
        return self.device.index

    @property
    def name(self) -> str:
        """The name of the processor or the card."""
        return self.device.name

    @property
    def kernel_family(self) -> str:
        """Which of onedpy's own matmul kernels the device gets, beside any vendor's library.

        An NVIDIA card's family is named after an architecture, as "sm90" is, and a CPU's after its
        best instruction set, such as "amx" or "avx2". "portable" kernels use no matrix units.
        """
        return self.device.kernel_family

    def versions(self) -> dict[str, str]:
        """The versions of the driver and the libraries behind this engine, by their names."""
        return self.device.versions()

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.kind, self.index)

    def __repr__(self) -> str:
        return f"Engine({self.kind!r}, {self.index})"


def engines() -> list[Engine]:
    """Open every usable engine, and list them. `onedpy info` says why the others are unusable."""
    found = []
    for kind in BACKENDS:
        index = 0
        while engine := _if_usable(kind, index):
            found.append(engine)
            index += 1
    return found


@after_fork
def _disown_devices() -> None:
    """A driver's threads and locks stay with the parent, so using it in a child would hang."""
    for engine in _engines.values():
        engine.device.is_inherited = not engine.device.is_synchronous


def _if_usable(kind: str, index: int) -> Engine | None:
    try:
        return Engine(kind, index)
    except BackendError:
        return None


def _open(kind: str, index: int) -> Device:
    module, extra = BACKENDS[kind]
    try:
        device: Device = importlib.import_module(module).open_device(index)
    except ImportError as error:
        hint = f'; from onedpy\'s folder, run: pip install ".[{extra}]"' if extra else ""
        raise BackendError(f"the {kind} engine lacks a package ({error}){hint}") from error
    return device
