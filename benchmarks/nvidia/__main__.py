"""Times onedpy and its peers in one process, checks every result, and prints the ratios."""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import onedpy as od
from benchmarks.nvidia import others, report
from benchmarks.nvidia.layers import Run
from benchmarks.nvidia.rows import ROWS, SHAPES
from benchmarks.nvidia.timing import device_us


def label(shape):
    return "×".join(map(str, shape))


def matmuls(stream, rows):
    with ThreadPoolExecutor() as pool:  # compiling takes longer than timing does
        pds = {row.layer.pd(stream.engine, *shape) for row in rows for shape in row.shapes}
        list(pool.map(lambda pd: pd.create(), pds))
    ours = {}
    for row in rows:
        for shape in row.shapes:
            pd = row.layer.pd(stream.engine, *shape)
            if pd not in ours:
                ours[pd] = device_us(Run(row.layer, stream, shape).calls())
            yield report.Result(
                row.name, row.peer_name, ours[pd], row.peer(*shape), label(shape), pd.impl
            )


def measure(stream, only):
    yield from matmuls(stream, [row for row in ROWS if only in row.name])
    if not only:
        yield from others.tuning(stream)
        yield from others.reorders(stream)
        yield from others.host_times(stream)
        yield from others.creation()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="just the matmuls whose name has this text")
    parser.add_argument("--save", type=Path, help="a JSON file, for benchmarks.nvidia.report")
    options = parser.parse_args()
    engine = od.Engine("cuda")
    versions = engine.versions() | {"PyTorch": torch.__version__}
    card = ", ".join([engine.name, *(f"{name} {version}" for name, version in versions.items())])
    run = {"card": card, "shapes": [label(shape) for shape in SHAPES], "results": []}
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            stream = od.Stream(engine, torch.cuda.current_stream())
            for result in measure(stream, options.only):
                run["results"].append(result)
    finally:  # a failed check keeps what came before it
        print(report.tables(run))
        if options.save:
            options.save.write_text(json.dumps(run), "utf-8")


if __name__ == "__main__":
    main()
