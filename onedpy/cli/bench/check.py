"""--mode=C: run a primitive once and judge everything that it wrote."""

from collections.abc import Callable

import numpy as np

import onedpy as od
from onedpy.cli.bench.bounds import Bounds
from onedpy.cli.bench.fill import Values
from onedpy.cli.bench.formats import Array
from onedpy.cli.bench.problem import Problem
from onedpy.cli.bench.reference import Reference

_POISON = 0xFF  # NaN in most float types
_MOST_GUARDED_BYTES = 1 << 27  # some lists stride a few megabytes over gigabytes
_TRUSTED_SHARE = {"matmul": 0.1, "reorder": 0.2}  # of results that must be defined and not zero
_FEWEST_TO_MISTRUST = 10


class Mismatch(Exception):
    """The primitive wrote something wrong."""


def poison(memory: od.Memory) -> None:
    """Fill an output with bytes that show if it is read, or left unwritten."""
    if memory.desc.size <= _MOST_GUARDED_BYTES:
        memory.write_bytes(np.full(memory.desc.size, _POISON, np.uint8))


def check(
    problem: Problem,
    inputs: dict[str, Values],
    outputs: dict[str, od.Memory],
    execute: Callable[[], None],
) -> bool:
    """Raise Mismatch, or return whether the results were varied enough to prove something."""
    dst, tensor = outputs["dst"], problem.tensors["dst"]
    has_spare_cells = tensor.elements * tensor.format.bits <= dst.desc.size * 8 - 8
    guarded = has_spare_cells and dst.desc.size <= _MOST_GUARDED_BYTES
    before = dst.read_bytes() if guarded else None
    execute()
    if not tensor.elements:
        return True

    results = {name: memory.numpy().astype(np.float64) for name, memory in outputs.items()}
    with np.errstate(all="ignore"):
        for name, bounds in Reference(problem, inputs).outputs(results):
            _compare(name, results[name], bounds)
    if before is not None:
        _check_spare_cells(dst, before, tensor.format.bits)
    telling = float(np.mean((results["dst"] != 0) & ~bounds.free))
    return tensor.elements < _FEWEST_TO_MISTRUST or telling >= _TRUSTED_SHARE[problem.case.driver]


def _compare(name: str, result: Array, bounds: Bounds) -> None:
    wrong = bounds.excludes(result)
    if wrong.any():
        first = np.unravel_index(wrong.argmax(), wrong.shape)
        low, high = bounds.low[first], bounds.high[first]
        expected = f"{low:.9g} to {high:.9g}" if low < high else f"{low:.9g}"
        raise Mismatch(
            f"{wrong.sum()} of {wrong.size} wrong; {name}{[int(i) for i in first]} "
            f"is {result[first]:.9g}, expected {expected}"
        )


def _cells(data: Array, bits: int) -> Array:
    return np.stack([data & 0xF, data >> 4]) if bits == 4 else data.view(f"u{bits // 8}")


def _check_spare_cells(dst: od.Memory, before: Array, bits: int) -> None:
    """Padding must be zero, and the gaps between strides as they were."""
    desc = dst.desc
    marked = od.Memory(desc, od.Engine("cpu")).write(np.ones(desc.dims, np.float32))
    spare = _cells(marked.read_bytes(), bits) == 0
    after = _cells(dst.read_bytes(), bits)[spare]
    if desc.padded_dims != desc.dims:
        if after.any():
            raise Mismatch("dst's padding is not zero")
    elif not np.array_equal(after, _cells(before, bits)[spare]):
        raise Mismatch("the gaps between dst's strides were written")
