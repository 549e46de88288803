"""The arrays of one call: where they are, whose stream they use, and what kind the result is."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import onedpy as od
from onedpy.functional.frameworks import framework_of

LEGACY_STREAM = 1
"""DLPack's name for CUDA's stream 0."""


class Arguments:
    """A primitive's `args` and their descriptors. The first array leads: dst, if it is one.

    It is a context, within which the leader's device is current.
    """

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given
        for value in given.values():
            if framework := framework_of(value):
                self._framework, self.engine = framework, framework.engine(value)
                break
        else:
            kinds = ", ".join(f"{name} is {type(value).__name__}" for name, value in given.items())
            raise od.InvalidArgument(f"expected a NumPy, PyTorch or CuPy array, but {kinds}")
        self._current = self._framework.current(self.engine)
        self._has_strangers = False
        self.values: dict[str, Any] = {}
        self.descs: dict[str, od.MemoryDesc] = {}

    def __enter__(self) -> Arguments:
        self._current.__enter__()
        try:
            for name, value in self._given.items():
                try:
                    self.values[name], self.descs[name] = self._adopt(name, value)
                except od.InvalidArgument as error:
                    raise od.InvalidArgument(f"{name}: {error}") from None
        except BaseException:
            self.__exit__(None, None, None)
            raise
        return self

    def __exit__(self, *raised: Any) -> None:
        self._current.__exit__(*raised)

    def execute(self, primitive: od.Primitive, outputs: Mapping[str, od.MemoryDesc]) -> list[Any]:
        """Enqueue the primitive, and return its outputs. Those not given are allocated."""
        for name, desc in outputs.items():
            if name not in self.values:
                self.values[name] = self._framework.empty(desc, self.engine)
        # The leader's pool reuses memory in its stream's order. Nothing else knows of that stream.
        stream = self._framework.stream(self.engine, keep_alive=self._has_strangers)
        primitive.execute(stream, self.values)
        if framework := framework_of(out := self._given.get("dst")):
            framework.update(out, self.values["dst"])
        return [self._given.get(name, self.values[name]) for name in outputs]

    def _adopt(self, name: str, value: Any) -> tuple[Any, od.MemoryDesc]:
        is_parameter = name.endswith(("_scales", "_zero_points"))
        if is_parameter and isinstance(value, numbers.Real):
            return value, od.MemoryDesc([1], "f32" if name.endswith("_scales") else "s32")
        framework = framework_of(value)
        if framework:
            if (engine := framework.engine(value)) is not self.engine:
                raise od.InvalidArgument(
                    f"it is on {engine}, but other arrays are on {self.engine}"
                )
            if name == "dst" and not getattr(getattr(value, "flags", None), "writeable", True):
                raise od.InvalidArgument("it is read-only, but is to be written")
            value = framework.shareable(value, row_major=is_parameter)
        if framework is not self._framework:
            self._has_strangers = True
            self._wait_for(value)
        if framework and (desc := framework.desc(value)).dtype.bits >= 8:
            return value, desc
        if not isinstance(value, od.Memory):
            if name == "dst":
                raise od.InvalidArgument(
                    "it must be a Memory, or a NumPy, PyTorch or CuPy array of 8 bits or more"
                )
            value = od.Memory.from_array(value, self.engine)
        return value, value.desc

    def _wait_for(self, array: Any) -> None:
        """Told our stream, a DLPack producer makes it wait for its own."""
        native = self._framework.native_stream(self.engine)
        if native is None or isinstance(array, od.Memory) or not hasattr(array, "__dlpack__"):
            return
        if native == 0 and self.engine.kind == "cuda":
            native = LEGACY_STREAM
        try:
            array.__dlpack__(stream=native)
        except BufferError as error:
            raise od.InvalidArgument(f"it cannot be shared through DLPack: {error}") from error
