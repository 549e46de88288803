"""Times onedpy and its peers in one process, checks every result, and prints the ratios."""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import onedpy as od
from benchmarks import calls
from benchmarks.nvidia import fused, matmuls, others, report, rows, tuning
from benchmarks.result import label

COMPILING_THREADS = 2 * os.cpu_count()  # some only wait for a peer's import or its file locks


class Task(NamedTuple):
    group: str
    name: str
    results: Callable  # these two take a stream
    compilations: Callable = lambda _stream: ()


def by_row(group, module, table):
    return [
        Task(group, row.name, partial(module.results, row), partial(module.compilations, row))
        for row in table
    ]


TASKS = [
    *by_row("matmul", matmuls, rows.ROWS),
    *by_row("fused", fused, fused.ROWS),
    *by_row("runtime", matmuls, rows.RUNTIME_ROWS),
    Task("tuning", "", tuning.results, tuning.compilations),
    Task("neighbours", "", others.between_neighbours),
    Task("reorder", "", others.reorders),
    Task("host", "", others.host_times),
    Task("calls", "", lambda _stream: calls.results("cuda")),
    Task("create", "", others.creation),
    Task("model", "", others.whole_model),
]


def select(texts):
    return [t for t in TASKS if any(x.lower() in f"{t.group} {t.name}".lower() for x in texts)]


def compile_all(stream, tasks):
    """Compiling takes longer than timing does, so it is done first and on every core."""
    on_stream, begun = partial(torch.cuda.set_stream, torch.cuda.current_stream()), set()
    with ThreadPoolExecutor(COMPILING_THREADS, initializer=on_stream) as pool:
        for job in (job for task in tasks for job in task.compilations(stream)):
            if job not in begun:
                begun.add(job)
                pool.submit(job)  # what fails here fails again, and is reported, when it is timed


def measure(stream, tasks):
    start = time.perf_counter()
    compile_all(stream, tasks)
    for task in tasks:
        print(f"{time.perf_counter() - start:5.1f} s  {task.group} {task.name}", file=sys.stderr)
        yield from task.results(stream)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    groups = ", ".join(dict.fromkeys(task.group for task in TASKS))
    parser.add_argument(
        "--only",
        nargs="+",
        default=[""],
        metavar="TEXT",
        help=f"a group ({groups}), part of a row's name, or both, as in 'fused W4A16'",
    )
    parser.add_argument("--save", type=Path, help="a JSON file, for benchmarks.nvidia.report")
    options = parser.parse_args()
    if not (tasks := select(options.only)):
        parser.error(f"--only matches no row, and none of {groups}")
    engine = od.Engine("cuda")
    versions = engine.versions() | {"PyTorch": torch.__version__} | fused.versions()
    card = ", ".join([engine.name, *(f"{name} {version}" for name, version in versions.items())])
    tables = [[label(shape) for shape in shapes] for shapes in (rows.SHAPES, rows.SERVING)]
    run = {"card": card, "shapes": tables, "results": []}
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            stream = od.Stream(engine, torch.cuda.current_stream())
            for result in measure(stream, tasks):
                run["results"].append(result)
    finally:  # a failed check keeps what came before it
        print(report.tables(run))
        if options.save:
            options.save.write_text(json.dumps(run), "utf-8")


if __name__ == "__main__":
    main()
