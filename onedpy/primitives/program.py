"""A plan with its layouts settled, and its schedule for each shape that it meets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from onedpy.errors import InvalidArgument
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.operation import Descs, Operation
from onedpy.primitives.plan import Decline, Plan, Step, dispatch, schedule
from onedpy.primitives.problem import Problem

NOMINAL_DIM = 256
"""Stands in for a runtime dim while an implementation is chosen and compiled."""
MAX_SHAPES = 1024

K = TypeVar("K")
V = TypeVar("V")


def remember(table: dict[K, V], key: K, value: V, capacity: int) -> V:
    """Store in a bounded table, whose look-ups stay those of a plain dict, and need no lock."""
    if len(table) >= capacity:
        table.clear()
    table[key] = value
    return value


@dataclass
class Schedule:
    """The steps and the scratch for one shape."""

    steps: Sequence[Step]
    scratch: Scratchpad
    is_prepared: bool = False

    def prepare(self) -> Schedule:
        if not self.is_prepared:
            for step in self.steps:
                step.prepare()
            self.is_prepared = True
        return self


class Program:
    """Raises Decline unless the plan takes the operation, at nominal runtime dims."""

    def __init__(self, operation: Operation, plan: Plan[Any, Any], descs: Descs) -> None:
        self.operation = operation
        self.plan = plan
        self.descs = descs
        """Every argument's descriptor, with "any" resolved."""
        self._schedules: dict[tuple[MemoryDesc, ...], Schedule] = {}
        scratch = Scratchpad()
        self.nominal = Schedule(schedule(plan, self.nominal_problem, scratch), scratch)

    @classmethod
    def of(cls, operation: Operation, plan: Plan[Any, Any]) -> Program:
        descs = dict(operation.arguments)
        for name, desc in operation.arguments.items():
            if desc.is_any and (operand := operation.operand(name, operation.arguments)):
                descs[name] = operation.declare(name, plan.layout(operand))
        return cls(operation, plan, descs)

    @property
    def impl(self) -> str:
        return f"{self.plan.device.kind}:{self.plan.name}"

    @cached_property
    def args(self) -> tuple[str, ...]:
        scratchpad = ("scratchpad",) if self.operation.attr.scratchpad == "user" else ()
        return (*self.descs, *scratchpad)

    @cached_property
    def is_runtime(self) -> bool:
        return any(desc.is_runtime for desc in self.descs.values())

    @cached_property
    def nominal_descs(self) -> Descs:
        extent = NOMINAL_DIM
        while True:
            try:
                return self.operation.bind(self.descs, {}, extent)
            except InvalidArgument:  # many runtime dims together passed the limit on size
                if not (extent := extent // 4):
                    raise

    @property
    def nominal_problem(self) -> Problem:
        return self.operation.lower(self.nominal_descs)

    def schedule(self, descs: Descs) -> Schedule:
        """For the arguments' actual descriptors."""
        if not self.is_runtime:
            return self.nominal
        key = tuple(descs.values())
        if found := self._schedules.get(key):
            return found
        check_outputs(self.operation, descs)
        problem, scratch = self.operation.lower(descs), Scratchpad()
        try:
            steps = schedule(self.plan, problem, scratch)
        except Decline:
            steps = dispatch(self.plan.device, problem, scratch)
        return remember(self._schedules, key, Schedule(steps, scratch), MAX_SHAPES)


def check_outputs(operation: Operation, descs: Descs) -> None:
    for name in operation.outputs:
        if descs[name].is_concrete and descs[name].overlaps_itself:
            raise InvalidArgument(f"{name} is {descs[name]}: its elements must not overlap")
