"""What the compiled implementations share: an instruction set, and a step that runs on the pool."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar

from onedpy.concurrency import SETUP
from onedpy.execution.implementation import Addresses, Implementation, Step, require
from onedpy.jit import isa
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.dtypes import DataType
from onedpy.memory.layout import ceil_div
from onedpy.primitives.problem import Arithmetic, Problem
from onedpy.runtime import threads
from onedpy.runtime.device import Device
from onedpy.runtime.launch import Block, Launch, Word
from onedpy.symbolic import smallest

if TYPE_CHECKING:
    from onedpy.backends.cpu.pool import Pool
    from onedpy.jit.compiler import Routine

Recipe: TypeAlias = tuple[Callable[..., Any], *tuple[Hashable, ...]]
"""An emitter and its arguments."""

P = TypeVar("P", bound=Problem)

TASK_ELEMENTS = 1 << 15
NONTEMPORAL_BYTES = 32 << 20  # A dst this large would leave the caches before anyone read it.


class Compiled(Implementation[Device, P]):
    isa: ClassVar[isa.Isa]

    def __init__(self, device: Device, problem: P) -> None:
        super().__init__(device, problem)
        require(self.isa in isa.available(), "this processor does not have its instructions")
        # Where the arithmetic is f32, scales, masks and their like may be f64, and are rounded.
        writes_f64 = any(output.dtype is DataType.f64 for output in problem.outputs)
        is_double = problem.arithmetic is Arithmetic.DOUBLE or writes_f64
        require(not is_double, "f64 is left to NumPy")

    @classmethod
    def for_each_isa(cls) -> tuple[type[Any], ...]:
        return tuple(type(cls.__name__, (cls,), {"isa": i, "name": i.name}) for i in isa.KNOWN)


def useful_threads(work: int, work_per_thread: int) -> int:
    """The most threads that a step can use.

    Scratch is booked for all of them, so the thread count may be changed later.
    """
    most = max(threads.processors(), threads.get_num_threads())
    return smallest(ceil_div(work, work_per_thread), most)


def partition(fields: dict[str, int], extents: Sequence[int], box: Mapping[int, int]) -> int:
    """Cut the extents into boxes, of 1 along the axes that `box` omits, and count them."""
    for d, extent in enumerate(extents):
        fields[f"box{d}"] = box.get(d, 1)
        fields[f"boxes{d}"] = ceil_div(extent, box.get(d, 1))
    return math.prod(fields[f"boxes{d}"] for d in range(len(extents)))


def by_stride(desc: MemoryDesc) -> list[int]:
    """The axes by decreasing stride. Those of extent 1 come first."""

    def stride(axis: int) -> float:
        factors = desc.axes[axis].factors(desc.padded_dims[axis])
        return factors[0].stride if factors and factors[0].stride else math.inf

    return sorted(range(desc.rank), key=stride, reverse=True)


def tasks_share_no_byte(desc: MemoryDesc) -> bool:
    """Whether tasks, which begin at even indices, never write the two halves of one byte."""
    odd_blocks = [factor for axis in desc.axes for factor in axis.blocks if factor.size % 2]
    odd_strides = [factor for factor in desc.factors if factor.stride % 2 and factor.stride > 1]
    return desc.dtype.bits > 4 or not (odd_blocks or odd_strides)


@dataclass(frozen=True)
class Parallel(Step):
    """Runs the routine `task` once for each of `tasks`, on at most `threads` threads."""

    task: Recipe
    tasks: int
    threads: int
    fields: Mapping[str, int]
    callees: Mapping[str, Recipe] = field(default_factory=dict)
    scratch: str | None = None

    def prepare(self, *, wait: bool = True) -> None:
        self._routines()

    def launches(self, addresses: Addresses) -> Sequence[Launch]:
        pool, task, callees = self._routines()
        values: dict[str, Word] = {**addresses, **self.fields}
        if self.scratch:
            values["scratch"] = addresses[self.scratch]
        frames = Block(_frames(task, callees, values))
        return [pool.launch(frames.at(), self.tasks, self.threads, owner=(task, callees))]

    def _routines(self) -> tuple[Pool, Routine, dict[str, Routine]]:
        with SETUP:  # These are imported here, since LLVM takes longer to load than all of onedpy.
            from onedpy.backends.cpu.pool import pool
            from onedpy.jit.compiler import build

            callees = {name: build(*recipe) for name, recipe in self.callees.items()}
            return pool(), build(*self.task), callees


def _frames(
    routine: Routine, callees: Mapping[str, Routine], values: Mapping[str, Word]
) -> list[Word]:
    """A routine's frame, and then the frames of those that it calls.

    The field for a callee holds the distance in bytes to that one's frame.
    """
    words: list[Word] = [routine.address, *[0] * len(routine.fields)]
    for index, name in enumerate(routine.fields, 1):
        if name in callees:
            words[index] = 8 * len(words)
            words += _frames(callees[name], callees, values)
        else:
            words[index] = values[name]
    return words
