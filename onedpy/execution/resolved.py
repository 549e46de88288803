"""An operation together with the implementation that takes it, and the layouts that this chose."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, MutableMapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from onedpy.concurrency import cached_property
from onedpy.errors import InvalidArgument, Unimplemented
from onedpy.execution.implementation import (
    Decline,
    Implementation,
    Rank,
    Step,
    by_rank,
    dispatch,
    require,
    schedule,
)
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.operation import Descs, Operation
from onedpy.runtime.device import Device

NOMINAL_DIM = 256
"""Stands in for a runtime dim while an implementation is chosen and compiled."""
SECOND = "_second"
"""Ends the name of an implementation that has the second rank."""


class Schedule(NamedTuple):
    """The steps and the scratch for one shape."""

    steps: Sequence[Step]
    scratch: Scratchpad


class ResolvedOperation:
    """Raises Decline unless the implementation takes the operation, at nominal runtime dims.

    `descs` has every argument's descriptor. By default the implementation resolves "any".
    `specialists` are the implementations that get the first try at each runtime shape.
    """

    def __init__(
        self,
        operation: Operation,
        implementation: Implementation[Any, Any],
        descs: Descs | None = None,
        specialists: Sequence[Implementation[Any, Any]] = (),
    ) -> None:
        self.operation = operation
        self.implementation = implementation
        self.specialists = specialists
        self.device: Device = implementation.device
        self.descs = descs or operation.with_layouts(implementation.layout)
        self.is_runtime = any(desc.is_runtime for desc in self.descs.values())
        self.nominal_descs = self._nominal_descs()
        self.nominal_problem = operation.lower(self.nominal_descs)
        scratch = Scratchpad()
        self.nominal = Schedule(schedule(implementation, self.nominal_problem, scratch), scratch)
        self.rank = implementation.rank(self.nominal_problem)
        self.is_prepared = False

    @cached_property
    def name(self) -> str:
        """What `pd.impl` gives."""
        return f"{self.device.kind}:{self.implementation.name}{SECOND * (self.rank is Rank.SECOND)}"

    @cached_property
    def args(self) -> tuple[str, ...]:
        """The keys that an execution needs."""
        scratchpad = ("scratchpad",) if self.operation.attr.scratchpad == "user" else ()
        return (*self.descs, *scratchpad)

    def prepare(self, *, wait: bool = True) -> None:
        """Compile the kernels. Without `wait`, those that take long are only started."""
        if not self.is_prepared:
            for step in chain(self.nominal.steps, self._small_steps()):
                step.prepare(wait=wait)
            self.is_prepared = wait

    def schedule(self, descs: Descs) -> Schedule:
        """The steps for the arguments' actual descriptors."""
        if not self.is_runtime:
            return self.nominal
        self.operation.check_outputs(descs)
        problem, scratch = self.operation.lower(descs), Scratchpad()
        try:
            steps = schedule(self.implementation, problem, scratch)
        except Decline:
            steps = dispatch(self.device, problem, scratch)
        for specialist in self.specialists:
            with contextlib.suppress(Decline):
                own = Scratchpad()
                special = schedule(specialist, problem, own)
                require(specialist.rank(problem) is Rank.FIRST, "it is slower at this shape")
                require(own.size <= scratch.size, "a larger shape could book less scratch")
                return Schedule(special, own)
        return Schedule(steps, scratch)

    def _small_steps(self) -> Iterator[Step]:
        for extent in (size for each in self.specialists for size in each.small_sizes()):
            with contextlib.suppress(InvalidArgument):
                yield from self.schedule(self.operation.actual_descs(self.descs, {}, extent)).steps

    def _nominal_descs(self) -> Descs:
        # Many runtime dims together may pass the limit on size. One may also have to suit a fixed
        # dim, as the rows of a top-k must cover k, and a query's heads be a multiple of the key's.
        fixed = (dim for desc in self.descs.values() for dim in desc.dims if dim > 1)
        for extent in chain((NOMINAL_DIM, NOMINAL_DIM // 4, NOMINAL_DIM // 16, 4, 1), fixed):
            with contextlib.suppress(InvalidArgument):
                return self.operation.actual_descs(self.descs, {}, extent)
        return self.operation.actual_descs(self.descs, {}, 1)


def candidates(
    device: Device,
    operation: Operation,
    wanted: str,
    declined: MutableMapping[str, str],
    descs: Descs | None = None,
) -> Iterator[ResolvedOperation]:
    """The implementations that take an operation and whose name contains `wanted`, best first.

    `declined` gains the reason of each one that is passed over. With `descs`, all keep to those.
    """
    problem = operation.lower(descs or operation.arguments)

    def accepted() -> Iterator[tuple[Rank, ResolvedOperation]]:
        specialists: list[Implementation[Any, Any]] = []
        for kind in device.implementations(problem.kind):
            name, unwanted = f"{device.kind}:{kind.name}", f"its name does not contain {wanted!r}"
            try:
                require(wanted in name + SECOND, unwanted)
                implementation = kind(device, problem)
                if implementation.small_sizes():
                    specialists.append(implementation)
                    raise Decline("it takes only the small shapes, ahead of the next one")
                resolved = ResolvedOperation(operation, implementation, descs, specialists)
                require(wanted in resolved.name, unwanted)
            except Decline as reason:
                declined[name] = str(reason)
                continue
            specialists = []
            if resolved.rank is Rank.SECOND:
                declined[name] = "a vendor's library is at least as fast at this problem"
            yield resolved.rank, resolved

    return by_rank(accepted())


def resolve(device: Device, operation: Operation) -> ResolvedOperation:
    """The best implementation of an operation."""
    declined: dict[str, str] = {}
    if resolved := next(candidates(device, operation, "", declined), None):
        return resolved
    raise unimplemented(operation, declined)


def unimplemented(operation: Operation, declined: MutableMapping[str, str]) -> Unimplemented:
    lines = "".join(f"\n  {name}: {reason}" for name, reason in declined.items())
    return Unimplemented(f"no implementation takes this {operation.name}:{lines}")
