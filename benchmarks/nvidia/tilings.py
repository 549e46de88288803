"""Times every tiling of a family of kernels on random problems, for `benchmarks.nvidia.fit`."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from tqdm import tqdm

import onedpy as od
from benchmarks.nvidia.layers import Run
from benchmarks.nvidia.problems import FAMILIES, LAYERS, problems, save, timings_file
from benchmarks.nvidia.timing import device_us
from onedpy.backends.gpu.gemm.planner import candidates
from onedpy.execution.primitive import Primitive
from onedpy.execution.resolved import ResolvedOperation

GRAPH_US, REPLAYS = 400, 3
SLOW = 3
"""A tiling that one call shows to be this many times slower than the best is timed no further."""


def variants(pd):
    """The resolved operation in each of its tilings."""
    operation, ours, descs = pd.resolved.operation, pd.resolved.implementation, pd.resolved.descs
    tilings = candidates(ours.mainloop)
    return {t: ResolvedOperation(operation, ours.with_tiling(t), descs) for t in tilings}


def times(family, layer, stream, shape):
    """The µs of each tiling, by its name."""
    run = Run(layer, stream, shape, impl=family)
    calls = {str(t): run.calls(Primitive(stream.engine, v)) for t, v in variants(run.pd).items()}
    rough = {name: device_us(each[:2], 1, 1) for name, each in calls.items()}
    limit = SLOW * min(rough.values())
    return {
        name: round(us if us > limit else device_us(calls[name], GRAPH_US, REPLAYS), 2)
        for name, us in rough.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("file", type=Path, nargs="?", help="the file to write")
    options, engine = parser.parse_args(), od.Engine("cuda")
    family, path = options.family, options.file or timings_file(options.family)
    pds = (layer.pd(engine, *shape, family) for _, layer, shape in problems())
    with ThreadPoolExecutor() as pool:
        list(pool.map(ResolvedOperation.prepare, (v for pd in pds for v in variants(pd).values())))
    timings = {name: {} for name in LAYERS}
    with torch.cuda.stream(torch.cuda.Stream()):
        stream = od.Stream(engine, torch.cuda.current_stream())
        for name, layer, shape in tqdm(list(problems())):
            timings[name][shape] = times(family, layer, stream, shape)
    save(path, engine, timings)


if __name__ == "__main__":
    main()
