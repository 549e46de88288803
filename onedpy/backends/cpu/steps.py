"""What the compiled plans share: their instruction set, and a step that runs on the pool."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar

from onedpy.backends.cpu import isa
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import ceil_div
from onedpy.primitives.plan import Addresses, Plan, Step, require
from onedpy.primitives.problem import Problem
from onedpy.runtime import threads
from onedpy.runtime.device import Device, Launch

if TYPE_CHECKING:
    from onedpy.backends.cpu.jit.compiler import Frames

Recipe: TypeAlias = tuple[Callable[..., Any], *tuple[Hashable, ...]]
"""An emitter and its arguments."""

P = TypeVar("P", bound=Problem)


class Compiled(Plan[Device, P]):
    isa: ClassVar[isa.Isa]

    def __init__(self, device: Device, problem: P) -> None:
        super().__init__(device, problem)
        require(self.isa in isa.available(), "this processor does not have its instructions")
        require(all(o.dtype is not DataType.f64 for o in problem.operands), "f64 is left to NumPy")

    @classmethod
    def for_each_isa(cls) -> tuple[type[Any], ...]:
        return tuple(type(cls.__name__, (cls,), {"isa": i, "name": i.name}) for i in isa.KNOWN)


def seats_for(work: int, work_per_thread: int) -> int:
    """How many threads a step can use: it books for them all, so the count may change later."""
    return min(
        ceil_div(work, work_per_thread), max(threads.processors(), threads.get_num_threads())
    )


@dataclass
class Parallel(Step):
    """Runs a routine once for each task."""

    task: Recipe
    tasks: int
    seats: int
    fields: Mapping[str, int]
    callees: Mapping[str, Recipe] = field(default_factory=dict)
    scratch: str | None = None
    _frames: Frames = field(init=False)

    def prepare(self) -> None:
        # Imported here, because loading LLVM takes longer than importing the rest of the library.
        from onedpy.backends.cpu.jit.compiler import Frames, build
        from onedpy.backends.cpu.jit.pool import pool

        callees = {name: build(*recipe) for name, recipe in self.callees.items()}
        self._frames = Frames(build(*self.task), {**self.fields, **callees})
        self._run = pool().run

    def bind(self, addresses: Addresses) -> Launch:
        if self.scratch:
            addresses = {**addresses, "scratch": addresses[self.scratch]}
        words, seats = self._frames.fill(addresses), min(self.seats, self.tasks)
        return lambda _: self._run(words, self.tasks, min(seats, threads.get_num_threads()))
