"""Which way a row kernel's vectors run, and how its rows are cut into blocks and tasks."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from onedpy.backends.cpu.kernels.tensor import LANES, Fields
from onedpy.backends.cpu.kernels.walk import MAX_BLOCK_ROWS, Walk, emit_rows
from onedpy.backends.cpu.steps import (
    NONTEMPORAL_BYTES,
    TASK_ELEMENTS,
    Parallel,
    by_stride,
    partition,
    tasks_share_no_byte,
    useful_threads,
)
from onedpy.execution.implementation import Step
from onedpy.jit.isa import Isa
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import ceil_div, round_up
from onedpy.primitives.operand import Operand
from onedpy.primitives.rows import Rows
from onedpy.symbolic import smallest

LENGTHWISE_ELEMENTS = 1 << 11  # A block of whole rows stays in the L1 cache.
ABREAST_ELEMENTS = 1 << 16  # A block of rows abreast is wide, and stays in the L2 cache.
ABREAST_ROWS = 128  # Its rows are a multiple of this, so it reads several cache lines in turn.


class Tiling:
    """The walk over a tensor's rows, its boxes, and the numbers that its kernel reads.

    `extents` has one more axis than the tensor, of extent 1, so that some axis is not a row's.
    """

    def __init__(
        self, isa: Isa, desc: MemoryDesc, axes: Sequence[int], *, may_be_abreast: bool = False
    ) -> None:
        self.extents, order = [*desc.dims, 1], (desc.rank, *by_stride(desc))
        across = [d for d in order if d not in axes][-1]
        own = [d for d in order if d in axes and desc.dims[d] > 1] or [*axes, desc.rank][:1]
        along = across if (may_be_abreast and order[-1] == across) or not axes else own[-1]
        self.walk = Walk(isa, order, tuple(own), across, along)
        self.is_abreast = along == across
        self.fields = Fields(length=math.prod(desc.dims[d] for d in axes))
        self.has_one_pass = False
        """Whether each element is read once, so that a block need not stay in the cache."""
        self.pieces: dict[int, int] = {}
        """The length of a box along an axis, if that is not the whole of a row."""

    @staticmethod
    def of_rows(isa: Isa, problem: Rows, src: Operand, others: Iterable[Operand]) -> Tiling:
        """With `batch_invariant`, the walk along a row is the one that a row alone would get."""
        tiling = Tiling(isa, src.desc, problem.axes, may_be_abreast=not problem.batch_invariant)
        tiling.merge((src, *others), apart=problem.axes if problem.batch_invariant else ())
        return tiling

    def merge(self, operands: Sequence[Operand], apart: Sequence[int]) -> None:
        """Join the axes that are one run in every operand: the inner one's index just goes on.

        The axes in `apart` are left as they are.
        """
        extents, axes = self.extents, self.walk.axes

        def is_one_run(operand: Operand, outer: int, inner: int) -> bool:
            strides = [operand.desc.axes[d].stride * operand.varies(d) for d in (outer, inner)]
            is_plain = all(
                operand.group(d) == 1 and not operand.desc.axes[d].blocks for d in (outer, inner)
            )
            return is_plain and strides[0] == strides[1] * extents[inner]

        order = [d for d in self.walk.order if extents[d] > 1]
        inner = order.pop() if order else 0
        for d in reversed(order):
            is_alike = (d in axes) == (inner in axes) and d not in apart
            if is_alike and all(is_one_run(o, d, inner) for o in operands):
                extents[d], extents[inner] = 1, extents[d] * extents[inner]
            else:
                inner = d
        self.walk = self.walk._replace(axes=tuple(d for d in axes if extents[d] > 1) or axes)

    @property
    def box(self) -> dict[int, int]:
        """A box's extents along the axes of a row."""
        return {d: self.extents[d] for d in self.walk.axes} | self.pieces

    @property
    def block_rows(self) -> int:
        length = math.prod(self.box.values())
        if not self.is_abreast:
            elements = TASK_ELEMENTS if self.has_one_pass else LENGTHWISE_ELEMENTS
            rows = ceil_div(elements, round_up(length, LANES))
        elif self.has_one_pass:
            rows = MAX_BLOCK_ROWS
        else:
            rows = round_up(ceil_div(ABREAST_ELEMENTS, length), ABREAST_ROWS)
        return smallest(rows, MAX_BLOCK_ROWS)

    @property
    def threads(self) -> int:
        return useful_threads(math.prod(self.extents), TASK_ELEMENTS)

    def bypasses_caches(self, dst: MemoryDesc) -> bool:
        """A reduction writes less than it reads, and a scatter less than the whole of dst."""
        written = smallest(dst.size, dst.dtype.nbytes(math.prod(self.extents)))
        return bool(written >= NONTEMPORAL_BYTES)

    def without_sizes(self, part: Any, *, is_aligned: bool = True) -> Any:
        return self.fields.without_sizes(part, self._axis(self.walk.along), is_aligned=is_aligned)

    def by_row(self, part: Any) -> Any:
        """As `without_sizes`, for the operands that have one element for each row."""
        return self.fields.without_sizes(
            part, self._axis(self.walk.across), is_aligned=self.is_abreast
        )

    def step(
        self,
        outputs: Iterable[Operand],
        kernel: Callable[..., None],
        *arguments: Hashable,
        in_order: bool = False,
        scratch: str | None = None,
    ) -> Step:
        box, rows, fields = self.box, self.block_rows, self.fields
        blocks = ceil_div(TASK_ELEMENTS, rows * math.prod(box.values()))
        tasks = partition(fields, self.extents, box | {self.walk.across: blocks * rows})
        fields |= {f"extent{d}": n for d, n in enumerate(self.extents)}
        descs = [output.desc for output in outputs]
        fields["block_rows"] = rows
        walk = self.walk._replace(is_nontemporal=self.bypasses_caches(descs[0]))
        is_serial = in_order or any(map(self._shares_bytes, descs))
        task: Any = emit_rows, walk, kernel, *arguments
        return Parallel(task, tasks, 1 if is_serial else self.threads, fields, scratch=scratch)

    def _axis(self, axis: int) -> int:
        """No operand has the extra axis, and a vector along it has one lane."""
        return axis % (len(self.extents) - 1)

    def _shares_bytes(self, desc: MemoryDesc) -> bool:
        """Whether two tasks might write to the halves of one byte."""
        is_across = desc.dtype.bits == 4 and by_stride(desc)[-1] != self.walk.along
        return is_across or not tasks_share_no_byte(desc)
