"""Rewrites docs/performance.md's figures and the README's from one saved run. It needs no GPU."""

import argparse
import json
import re
from pathlib import Path

from benchmarks.result import Result

ROOT = Path(__file__).parents[2]
BEGIN, END = "<!-- benchmarks.nvidia.report -->", "<!-- end -->"
CHART_ROW_SHAPES = 4  # rows with fewer shapes than this are left to the table

# The README's rows: a label, a peer, and a pattern for the "name, shape / peer" of their results.
HEADLINES = (
    (
        "A token of eager `generate()`, Llama-3-8B's shape, w8a8 and w4a16",
        "the bf16 model",
        r"a token of `generate",
    ),
    ("The host's time for a layer", "`nn.Linear`", r"^a layer of"),
    (
        "int8 + scales + bias + GELU, M = 1 to 8192",
        "cuBLASLt's bare int8 GEMM, best algorithm",
        r"^W8A8 \+ scales.* / bare cuBLASLt s8 → s32$",
    ),
    (
        "fp8 row-wise + bias + GELU, accurate sums",
        "cuBLASLt's bare per-tensor fp8",
        r"^fp8 row-wise.* / bare cuBLASLt",
    ),
    ("4-bit weights, M ≤ 16", "bf16 `F.linear`", r"^(W4A16|MXFP4).*, 16?×.* / bare bf16"),
    ("4-bit weights, M = 1 to 8192", "Humming", r"^(W4A16|MXFP4).* / Humming"),
    ("4-bit weights, M = 1 to 4096", "the fastest of vLLM's kernels that ran", r"^W4A16, symm"),
    ("col32 reorders, dynamic quantisation", "a device copy", r" / a device copy"),
)


def _results(run):
    return [Result(*fields) for fields in run["results"]]


def _split(run):
    """For each list of shapes, the results by row and shape; and the results at other shapes.

    A row goes to the list that has the most of its shapes.
    """
    rows, grids, rest = {}, [{} for _ in run["shapes"]], []
    for result in _results(run):
        if any(result.shape in shapes for shapes in run["shapes"]):
            rows.setdefault((result.name, result.peer), {})[result.shape] = result
        else:
            rest.append(result)
    for row, cells in rows.items():
        counts = [len(cells.keys() & shapes) for shapes in run["shapes"]]
        best = counts.index(max(counts))
        grids[best][row] = {s: cells.pop(s) for s in run["shapes"][best] if s in cells}
        rest += cells.values()
    return grids, rest


def _absences(run):
    shapes = {}
    for result in _results(run):
        for peer, outcome in (result.details or {}).items():
            if isinstance(outcome, str):
                shapes.setdefault((result.name, peer, outcome), []).append(result.shape)
    return [[name, peer, ", ".join(at), why] for (name, peer, why), at in shapes.items()]


def _table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _grid_table(grid, shapes):
    layers = [
        [*row, *(cells[s].cell if s in cells else "" for s in shapes)]
        for row, cells in grid.items()
    ]
    return _table(["Layer, at M×N×K", "Peer", *shapes], layers)


def tables(run):
    grids, rest = _split(run)
    others = [[", ".join(filter(None, (r.name, r.shape))), r.peer, r.cell] for r in rest]
    parts = [
        f"{run['card']}.",
        "A cell is **onedpy's time over the peer's**, then both in µs. † ran on cuBLASLt.",
        *map(_grid_table, grids, run["shapes"]),
        _table(["Work", "Peer", "Time"], others),
    ]
    if absences := _absences(run):
        parts.append(_table(["Layer", "Peer that gave no time", "At", "Why"], absences))
    return "\n\n".join(parts)


def headlines(run):
    timed = {f"{r.name}, {r.shape} / {r.peer}": r.ratio for r in _results(run) if r.peer_us}
    rows = []
    for work, peer, pattern in HEADLINES:
        ratios = [ratio for text, ratio in timed.items() if re.search(pattern, text)]
        if not ratios:
            raise SystemExit(f"the run is not a whole one: it has nothing for '{work}'")
        ends = dict.fromkeys(f"{end(ratios):.2f}" for end in (min, max))
        rows.append([work, peer, " to ".join(ends)])
    return _table(["Work", "Peer", "Time"], rows)


def rewrite(page, figures):
    block = f"{BEGIN}\n{figures}\n{END}"
    text = re.sub(f"{BEGIN}.*?{END}", lambda _: block, page.read_text("utf-8"), flags=re.DOTALL)
    page.write_text(text, "utf-8")


def chart(run, path):
    import matplotlib.pyplot as plt

    (first, *_), shapes = _split(run)[0], run["shapes"][0]
    grid = {
        row: timed
        for row, cells in first.items()
        if len(timed := {s: r for s, r in cells.items() if r.peer_us}) >= CHART_ROW_SHAPES
    }
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "onedpy", "font.size": 9}):
        figure, axes = plt.subplots(figsize=(10, 6), layout="constrained")
        axes.set_prop_cycle(plt.cycler(marker=["o", "s"]) * plt.rcParams["axes.prop_cycle"])
        for (name, peer), cells in grid.items():
            places = [shapes.index(shape) for shape in cells]
            legend = f"{name} / {peer}".replace("`", "")
            axes.plot(places, [result.ratio for result in cells.values()], label=legend)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(range(len(shapes)), shapes, fontsize=8)
        axes.set(xlabel="M×N×K", ylabel="onedpy's time over the peer's (lower is faster)")
        axes.set_ylim(bottom=0)
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="what `python -m benchmarks.nvidia --save` wrote")
    run = json.loads(parser.parse_args().run.read_text("utf-8"))
    rewrite(ROOT / "README.md", headlines(run))
    rewrite(ROOT / "docs/performance.md", tables(run))
    chart(run, ROOT / "docs/performance.svg")


if __name__ == "__main__":
    main()
