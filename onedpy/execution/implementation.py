"""The contract of an implementation: it declines a problem, or turns it into steps."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache, partial
from typing import Any, ClassVar, Generic, Self, TypeAlias, TypeVar

from onedpy.errors import InvalidArgument
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.operand import Operand
from onedpy.primitives.problem import Problem
from onedpy.runtime.device import Device, Work
from onedpy.runtime.launch import Address, Launch, PythonLaunch

Addresses: TypeAlias = Mapping[str, Address]
"""The address of each operand's first element, less any `desc.offset`, by the operand's name."""

DEFAULT_WORKSPACE = 32 << 20
KEPT_CLOSURES = 64

D = TypeVar("D", bound=Device)
P = TypeVar("P", bound=Problem)
T = TypeVar("T")


class Decline(Exception):
    """An implementation passes a problem over, and says why."""


def require(condition: object, reason: str) -> None:
    """Decline the problem, for this reason, unless the condition holds."""
    if not condition:
        raise Decline(reason)


class Step(ABC):
    """One piece of a primitive's work. It is cheap to make, and it never changes."""

    def prepare(self, *, wait: bool = True) -> None:  # noqa: B027
        """Compile what this step needs, and what its like would need for other runtime dims.

        Without `wait`, it need only start what takes long.
        """

    @abstractmethod
    def launches(self, addresses: Addresses) -> Sequence[Launch]:
        """Describe the step's launches, compiling whatever they still lack."""

    def joint_launches(self, siblings: Sequence[tuple[Step, Addresses]]) -> Sequence[Launch] | None:
        """One kernel's launch for several steps, of which this is the first, if that pays.

        The steps have the same "src", and none reads what another writes.
        """
        return None


class PythonStep(Step):
    """A step whose library can be called only from Python, with actual addresses."""

    @abstractmethod
    def closure(self, addresses: Mapping[str, int]) -> Work:
        """The function that enqueues the work. Many threads may call it at once."""

    def launches(self, addresses: Addresses) -> Sequence[Launch]:
        @lru_cache(KEPT_CLOSURES)
        def closure(*values: int) -> Work:
            return self.closure(dict(zip(addresses, values, strict=True)))

        return [PythonLaunch(lambda native, *at: closure(*at)(native), tuple(addresses.values()))]


@dataclass(frozen=True)
class Relocated(Step):
    """A step that finds some of its operands elsewhere, as one call of a batch does."""

    step: Step
    places: Mapping[str, tuple[str, int]]
    """For each such operand, the name of another address, and the bytes to add to that."""

    def prepare(self, *, wait: bool = True) -> None:
        self.step.prepare(wait=wait)

    def launches(self, addresses: Addresses) -> Sequence[Launch]:
        moved = {name: addresses[base] + shift for name, (base, shift) in self.places.items()}
        return self.step.launches({**addresses, **moved})


@dataclass(frozen=True)
class Standby(Step):
    """A step that is compiled with the others, and launches nothing."""

    step: Step

    def prepare(self, *, wait: bool = True) -> None:
        self.step.prepare(wait=wait)

    def launches(self, addresses: Addresses) -> Sequence[Launch]:
        return ()


class Rank(IntEnum):
    """Implementations are tried by rank, and within a rank in the order of the engine's list."""

    FIRST = 0
    SECOND = 1
    """It takes the problem, but a later implementation is known to be at least as fast."""
    LAST = 2
    """It is a last resort."""


class Implementation(ABC, Generic[D, P]):
    """One way to run a kind of problem, applied to the problem that a user has declared.

    The constructor raises Decline unless the problem is of its kind. `declared` may hold "any"
    layouts and runtime dims, while the methods are given problems in which everything is known.
    """

    name: ClassVar[str]
    """What follows the engine's kind in `pd.impl`."""
    family: ClassVar[str] = ""
    """What `Engine.kernel_family` calls it and its like, if that is not its name."""
    is_generic: ClassVar[bool] = False
    """Only a generic implementation meets empty inputs, and tensors that start within a byte."""
    runs_in_python: ClassVar[bool] = False
    """Whether Python does the work itself, which a recording avoids if it can."""
    variant = ""
    """Tells apart what `variants` gives, in the same way in every process."""

    def __init__(self, device: D, declared: P) -> None:
        self.device = device
        self.declared = declared

    def layout(self, operand: Operand) -> MemoryDesc:
        """The layout for an operand that was declared as "any"."""
        return MemoryDesc(operand.dims, operand.dtype)

    def small_sizes(self) -> Sequence[int]:
        """Values of the runtime dims that between them need all of a specialist's kernels.

        An implementation that gives any is a specialist in small shapes. It is never the chosen
        one, but is offered each shape ahead of that, and gets those for which it has the first rank
        and books no more scratch than that would.
        """
        return ()

    def rank(self, problem: P) -> Rank:
        """Its rank for a problem that it has scheduled."""
        return Rank.FIRST

    @abstractmethod
    def schedule(self, problem: P, scratch: Scratchpad) -> Sequence[Step]:
        """Book scratch and list the steps, without compiling.

        With runtime dims it is called for many shapes, and must book no less for a larger one. It
        may raise Decline, and then another implementation takes that shape. The sizes may be
        symbols, which onedpy/symbolic.py describes.
        """

    def variants(self, problem: P) -> Iterable[Self]:
        """Other tilings or algorithms with the same layouts, for the tuner to time."""
        return ()


def schedule(implementation: Implementation[Any, P], problem: P, scratch: Scratchpad) -> list[Step]:
    """The implementation's steps. It is spared degenerate cases, and books nothing if it fails."""
    if all(operand.desc.is_empty for operand in problem.outputs):
        return []
    if not implementation.is_generic:
        for operand in problem.operands:
            require(not operand.desc.is_empty, f"{operand.name} is empty")
            require(not operand.desc.offset, f"{operand.name} starts within a byte")
    booked = len(scratch.bookings)
    try:
        return list(implementation.schedule(problem, scratch))
    except Decline:
        scratch.rewind(booked)
        raise


def by_rank(candidates: Iterable[tuple[Rank, T]]) -> Iterator[T]:
    """The candidates in order of rank. Those that follow one of the first rank are not yet made."""
    postponed = []
    for rank, candidate in candidates:
        if rank is Rank.FIRST:
            yield candidate
        else:
            postponed.append((rank, candidate))
    yield from (candidate for _, candidate in sorted(postponed, key=lambda pair: pair[0]))


def dispatch(
    device: Device, problem: Problem, scratch: Scratchpad, *, avoids_python: bool = False
) -> list[Step]:
    """The steps of the best implementation that takes a problem in which everything is known.

    This is how one implementation nests another: pass `scratch.nested(name)`. With
    `avoids_python`, no implementation that runs in Python is tried but the generic one.
    """
    booked = len(scratch.bookings)

    def candidates() -> Iterator[tuple[Rank, Callable[[], list[Step]]]]:
        for kind in device.implementations(problem.kind):
            if avoids_python and kind.runs_in_python and not kind.is_generic:
                continue
            try:
                implementation = kind(device, problem)
                steps = schedule(implementation, problem, scratch)
            except Decline:
                continue
            if (rank := implementation.rank(problem)) is Rank.FIRST:
                yield rank, steps.copy
            else:
                scratch.rewind(booked)
                yield rank, partial(schedule, implementation, problem, scratch)

    for steps in by_rank(candidates()):
        return steps()
    raise Decline(f"{device.kind} has no implementation of a nested {problem.kind}")


def generic(device: Device, problem: P) -> Implementation[Any, P]:
    """The implementation that takes every problem of this kind."""
    kind = next(kind for kind in device.implementations(problem.kind) if kind.is_generic)
    implementation: Implementation[Any, P] = kind(device, problem)
    return implementation


def max_workspace() -> int:
    """The most bytes that a vendor library may have as its workspace."""
    text = os.environ.get("ONEDPY_MAX_WORKSPACE") or str(DEFAULT_WORKSPACE)
    if not text.isdecimal():
        raise InvalidArgument(f"ONEDPY_MAX_WORKSPACE must be a number of bytes, not {text!r}")
    return int(text)
