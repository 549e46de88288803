"""Turns an engine's matmul into one that gathers its rows before and combines them after."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

from onedpy.execution.implementation import (
    Implementation,
    Rank,
    Relocated,
    Step,
    dispatch,
    schedule,
)
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.scratchpad import Scratchpad
from onedpy.primitives.indexing import Gather, RoutedMatmul
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Matmul
from onedpy.runtime.device import Device


class GatheringMatmul(ABC):
    """A matmul implementation that can follow `Matmul.src_rows` itself."""

    @abstractmethod
    def can_gather(self) -> bool:
        """Whether it can for its declared problem, in which src has nothing else for each row."""


class Routed(Implementation[Device, RoutedMatmul]):
    """`of` derives a class for each matmul implementation, under that one's name."""

    matmul_class: ClassVar[type[Implementation[Any, Matmul]]]

    @classmethod
    def of(cls, kinds: Iterable[type[Implementation[Any, Matmul]]]) -> tuple[type[Routed], ...]:
        def derive(kind: type[Implementation[Any, Matmul]]) -> type[Routed]:
            traits = {n: getattr(kind, n) for n in ("name", "is_generic", "runs_in_python")}
            return type(f"Routed{kind.__name__}", (cls,), {"matmul_class": kind, **traits})

        return tuple(map(derive, kinds))

    def __init__(self, device: Device, declared: RoutedMatmul) -> None:
        super().__init__(device, declared)
        self.matmul = matmul = self.matmul_class(device, declared.matmul)
        self._delegates = (
            len(declared.gathered) == 1
            and isinstance(matmul, GatheringMatmul)
            and matmul.can_gather()
        )

    def layout(self, operand: Operand) -> MemoryDesc:
        is_matmuls = operand in self.declared.matmul.operands
        return self.matmul.layout(operand) if is_matmuls else super().layout(operand)

    def small_sizes(self) -> Sequence[int]:
        return self.matmul.small_sizes()

    def rank(self, problem: RoutedMatmul) -> Rank:
        return self.matmul.rank(problem.matmul)

    def schedule(self, problem: RoutedMatmul, scratch: Scratchpad) -> Sequence[Step]:
        matmul, src_rows, steps = problem.matmul, problem.src_rows, []
        in_scratch: dict[str, tuple[str, int]] = {}

        def book(name: str) -> Operand:
            desc = next(operand.desc for operand in matmul.operands if operand.name == name)
            booked = Operand.book(scratch, name, desc)
            in_scratch[name] = booked.name, 0
            return booked

        if self._delegates:
            src = replace(matmul.src, data=problem.src.data)
            matmul = replace(matmul, src=src, src_rows=src_rows)
        elif src_rows:
            for source in problem.gathered:
                rows = Quantized(book(source.name))
                gather = Gather(
                    src=Quantized(replace(source, groups=())), dst=rows, indices=src_rows
                )
                steps += dispatch(self.device, gather, scratch.nested(source.name))
        last: list[Step] = []
        if combine := problem.combine:
            combine = replace(combine, src=Quantized(book(combine.src.data.name)))
            last = dispatch(self.device, combine, scratch.nested("combine"))
        for step in schedule(self.matmul, matmul, scratch.nested("matmul")):
            steps.append(Relocated(step, in_scratch) if in_scratch else step)
        return steps + last

    def variants(self, problem: RoutedMatmul) -> Iterable[Self]:
        for matmul in self.matmul.variants(problem.matmul):
            variant = copy.copy(self)
            variant.matmul, variant.variant = matmul, matmul.variant
            yield variant
