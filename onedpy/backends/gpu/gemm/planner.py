"""Picks a tiling for a shape, by the cost model."""

from __future__ import annotations

from functools import cache, lru_cache

from onedpy.backends.gpu.gemm.cost import cycles
from onedpy.backends.gpu.gemm.mainloop import Mainloop
from onedpy.backends.gpu.gemm.tiling import GemmShape, Tiling
from onedpy.memory.layout import RUNTIME, round_up
from onedpy.symbolic import recomputed

SAMPLED_M = (8192, 4096, 1, *(base << power for power in range(3, 11) for base in (2, 3)))
"""A primitive with a runtime M precompiles a good tiling for each of these values."""
FEW_ROUTED_ROWS = (2, 8, 32)
PRECOMPILE_GAIN = 1.03
"""A tiling is precompiled only if it is this much faster than all that are already chosen."""
M_BUCKETS = ((2, 1), (64, 8), (256, 32))
"""Each pair is a limit and a step: an M up to that limit is rounded up to that step."""
BUCKET = 64
"""N, K and any larger M are rounded up to a multiple of this."""


@cache
def candidates(mainloop: Mainloop) -> tuple[Tiling, ...]:
    """Every tiling that the architecture has for a mainloop, and that fits its shared memory."""
    return tuple(tiling for tiling in mainloop.arch.tilings(mainloop) if tiling.fits)


class Planner:
    """Chooses among some tilings for a GPU with `sms` SMs, and remembers its choices."""

    def __init__(self, tilings: tuple[Tiling, ...], sms: int) -> None:
        self.tilings, self.sms = tilings, sms
        # A symbolic trace calls this again for each shape, so it guards only on the choice.
        self._best = recomputed(lru_cache(4096)(self._find_best))

    def best(self, shape: GemmShape) -> Tiling:
        return self.tilings[self._best(_bucket(shape))[0]]

    def least_cycles(self, shape: GemmShape) -> float:
        return self._best(_bucket(shape))[1]

    def ranked(self, shape: GemmShape) -> list[Tiling]:
        """All the tilings, fastest first."""
        bucket = _bucket(shape)
        return sorted(self.tilings, key=lambda tiling: cycles(tiling, bucket, self.sms))

    def for_runtime_m(self, shape: GemmShape) -> Planner:
        """A planner with only a few of the tilings, of which one is nearly the best for any M."""
        return _for_runtime_m(self, _bucket(shape)._replace(m=RUNTIME))

    def _find_best(self, shape: GemmShape) -> tuple[int, float]:
        """The index of the fastest tiling, and its time."""
        times = [cycles(tiling, shape, self.sms) for tiling in self.tilings]
        return times.index(min(times)), min(times)


_shared_planner = lru_cache(256)(Planner)


@lru_cache(256)
def planner_for(mainloop: Mainloop, sms: int, may_reassociate: bool) -> Planner:
    """The planner over all candidates, or over those that add floats in the same order."""
    allowed = (t for t in candidates(mainloop) if may_reassociate or t.is_batch_invariant)
    return _shared_planner(tuple(allowed), sms)


@lru_cache(1024)
def _for_runtime_m(planner: Planner, shape: GemmShape) -> Planner:
    chosen: list[Tiling] = []
    sampled: tuple[int, ...] = SAMPLED_M
    if shape.is_grouped:  # What counts is each expert's rows, which may be far fewer than one.
        sampled = (*(m * shape.batches for m in SAMPLED_M), *FEW_ROUTED_ROWS)
    for sample in (shape._replace(m=m) for m in sampled):
        best = planner.best(sample)
        good_enough = cycles(best, sample, planner.sms) * PRECOMPILE_GAIN
        if all(cycles(tiling, sample, planner.sms) > good_enough for tiling in chosen):
            chosen.append(best)
    return _shared_planner(tuple(chosen), planner.sms)


def _bucket(shape: GemmShape) -> GemmShape:
    """The shape rounded up to where tiles end, so that the cost model sees few distinct shapes."""
    m, n, k, batches, is_grouped = shape
    step = next((step for limit, step in M_BUCKETS if m <= limit), BUCKET)
    m = m if is_grouped else round_up(m, step)
    return GemmShape(m, round_up(n, BUCKET), round_up(k, BUCKET), batches, is_grouped)
