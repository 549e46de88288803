"""Fits the cost model to the timings of `benchmarks.nvidia.tilings`. It needs no GPU.

It prints the constants for the family's `architecture.py`. Every third shape is held out of the
fit, and a choice is judged by its measured time over that of the fastest of all the tilings.
"""

import argparse
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.special import softmax

import onedpy as od
from benchmarks.nvidia.problems import LAYERS, load, timings_file
from onedpy.backends.gpu.gemm.architecture import CostParameters, MmaCost
from onedpy.backends.gpu.gemm.cost import cycles
from onedpy.backends.gpu.gemm.mainloop import select_mainloop
from onedpy.backends.gpu.gemm.planner import Planner
from onedpy.backends.gpu.gemm.tiling import GemmShape
from onedpy.backends.nvidia.sm80.architecture import FITTED
from onedpy.backends.nvidia.sm90.architecture import H100

ARCHITECTURES = {"sm90": H100, "sm80": FITTED}
CYCLES_PER_US = 1755
HELD_OUT = 3
CONTENDER = 1.6
"""Only tilings within this factor of the fastest are fitted."""
LEVEL_WEIGHT = 0.3
"""An error that all of a problem's tilings share changes no choice, so it counts for less."""
REGRET_WEIGHT = 8
"""A wrong choice counts for this much more than a wrong time."""
PRIOR_WEIGHT = 0.01
"""Holds a constant that the timings say little about near its present value."""
TYPICAL_ERROR = 0.03
EVALUATIONS = 25


class Problem(NamedTuple):
    layer: str
    shape: GemmShape
    times: dict
    """The µs of each tiling, by its name."""

    def contenders(self):
        limit = CONTENDER * min(self.times.values())
        return {name: us for name, us in self.times.items() if us <= limit}

    def regret(self, errors):
        """How much slower than the best the choice is, if near ties are chosen by chance."""
        times = np.array([*self.contenders().values()])
        measured = np.log(times / times.min())
        return softmax(-(measured + errors) / TYPICAL_ERROR) @ measured


class Model:
    """The cost model with some constants."""

    def __init__(self, mainloops, costs, sms):
        arch, self.sms = replace(next(iter(mainloops.values())).arch, costs=costs), sms
        self.tilings = {
            layer: {str(t): t for t in arch.tilings(replace(mainloop, arch=arch))}
            for layer, mainloop in mainloops.items()
        }

    def errors(self, problem):
        """The logarithm of the predicted over the measured time, for each contender."""
        tilings = self.tilings[problem.layer]
        ratios = [
            cycles(tilings[name], problem.shape, self.sms) / (us * CYCLES_PER_US)
            for name, us in problem.contenders().items()
        ]
        return np.log(ratios)

    def loss(self, problem):
        """The measured time of the planner's choice, over the fastest."""
        tilings = tuple(map(self.tilings[problem.layer].get, problem.times))
        chosen = Planner(tilings, self.sms).best(problem.shape)
        return problem.times[str(chosen)] / min(problem.times.values())


def mainloop_of(arch, layer):
    pd = layer.pd(od.Engine("cpu"), 256, 256, 256)
    return select_mainloop(arch, pd.resolved.nominal_problem)


def flattened(costs):
    mma, *others = asdict(costs).values()
    return np.array([*(x for cost in mma.values() for x in cost), *others])


def unflattened(values, like):
    values, (_, *names) = iter(map(float, values)), asdict(like)
    mma = {name: MmaCost(*(next(values) for _ in MmaCost._fields)) for name in like.mma}
    return CostParameters(mma=mma, **dict(zip(names, values, strict=True)))


def fit(costs, problems, mainloops, sms):
    """The unknowns are the logarithms of the constants' changes, which keeps them positive."""
    start = flattened(costs)

    def residuals(changes):
        model = Model(mainloops, unflattened(start * np.exp(changes), costs), sms)
        found = [PRIOR_WEIGHT * changes]
        for problem in problems:
            errors = model.errors(problem)
            found.append([REGRET_WEIGHT * problem.regret(errors)])
            errors[np.isinf(errors)] = 0  # The model rules such a tiling out.
            found.append(errors - (1 - LEVEL_WEIGHT) * errors.mean())
        return np.concatenate(found)

    options = {"loss": "soft_l1", "f_scale": TYPICAL_ERROR, "max_nfev": EVALUATIONS}
    changes = least_squares(residuals, np.zeros(len(start)), **options).x
    return unflattened((f"{value:.3g}" for value in start * np.exp(changes)), costs)


def report(title, model, problems):
    losses = 100 * np.array([model.loss(problem) for problem in problems]) - 100
    errors = np.concatenate([model.errors(problem) for problem in problems])
    worst = problems[losses.argmax()]
    print(
        f"{title}, {len(problems)} problems: the choice is {losses.mean():.1f}% slower than the "
        f"best on average, {np.percentile(losses, 95):.1f}% at the 95th percentile, and "
        f"{losses.max():.1f}% at worst ({worst.layer}, {worst.shape[:3]}). "
        f"A time is off by {100 * np.median(abs(errors)):.1f}% at the median."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("family", choices=ARCHITECTURES)
    parser.add_argument("file", type=Path, nargs="?", help="the timings")
    options = parser.parse_args()
    arch = ARCHITECTURES[options.family]
    sms, timings = load(options.file or timings_file(options.family))
    mainloops = {name: mainloop_of(arch, layer) for name, layer in LAYERS.items()}
    problems = [
        Problem(name, GemmShape(*dims, LAYERS[name].experts or 1, bool(LAYERS[name].experts)), us)
        for name, dims, us in timings
    ]
    held_out = problems[1::HELD_OUT]
    fitted = [problem for problem in problems if problem not in held_out]
    report("The present constants, held out", Model(mainloops, arch.costs, sms), held_out)
    costs = fit(arch.costs, fitted, mainloops, sms)
    report("The new constants, fitted", Model(mainloops, costs, sms), fitted)
    report("The new constants, held out", Model(mainloops, costs, sms), held_out)
    print(costs)


if __name__ == "__main__":
    main()
