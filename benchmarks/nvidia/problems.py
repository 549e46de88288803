"""The random problems to which the cost model is fitted, and their timings' file."""

import json
import math
import random
from dataclasses import replace
from pathlib import Path

from benchmarks.nvidia import schemes
from benchmarks.nvidia.layers import Layer

FAMILIES = "sm90", "sm80"
SHAPES_PER_LAYER = 24
ROWS, COLUMNS, DEPTHS = (1, 4096), (1024, 16384), (1024, 12288)
EXPERTS, EXPERT_ROWS, EXPERT_SIDES = 32, (4, 16384), (768, 3072)
MAX_PRODUCTS = 1 << 36
ALIGNMENT = 128


def timings_file(family):
    return Path(__file__).with_name(f"tilings_{family}.json")


def routed(layer):
    """The same layer as experts, whose weights have scales of their own."""

    def stacked(parameters):
        of_weights = {t: p for t, p in parameters.items() if t == "weights"}
        return parameters | {
            t: type(p)(7 if p.groups else 5, groups=p.groups, dtype=p.dtype)
            for t, p in of_weights.items()
        }

    parameters = {kind: stacked(getattr(layer, kind)) for kind in ("scales", "zero_points")}
    return replace(layer, **parameters, experts=EXPERTS)


LAYERS = {
    "w8a8": schemes.W8A8,
    "bf16": schemes.SWIGLU,
    "fp8": schemes.BARE_FP8,
    "fp8 blocks": schemes.FP8_BLOCKS,
    "int8 groups": Layer(schemes.W8A8.types, schemes.FP8_BLOCKS.scales | schemes.SYMMETRIC.scales),
    "w8a16": schemes.W8A16,
    "w4a16": schemes.W4A16,
    "mxfp4": schemes.MXFP4,
    "w4a8": schemes.W4A8,
    "w4a8 fp8": schemes.W4A8_FP8,
    "w4a8 columns": Layer(schemes.W4A8.types, schemes.ROW_AND_COLUMN),
    "w8a8 experts": routed(schemes.BARE_W8A8),
    "fp8 blocks experts": routed(schemes.FP8_BLOCKS),
    "w4a16 experts": routed(schemes.W4A16),
}


def problems():
    """Each layer's name, the layer, and an M, N and K. Their logarithms are evenly spread."""
    rng = random.Random(0)

    def draw(limits, step=1, at=None):
        low, high = map(math.log, limits)
        fraction = rng.random() if at is None else at
        return max(round(math.exp(low + fraction * (high - low)) / step), 1) * step

    for name, layer in LAYERS.items():
        heights, *sides = (ROWS, COLUMNS, DEPTHS)
        if layer.experts:
            heights, *sides = (EXPERT_ROWS, EXPERT_SIDES, EXPERT_SIDES)
        for i in range(SHAPES_PER_LAYER):
            m = draw(heights, at=(i + rng.random()) / SHAPES_PER_LAYER)
            while m * math.prod(n_and_k := [draw(s, ALIGNMENT) for s in sides]) > MAX_PRODUCTS:
                pass
            yield name, layer, (m, *n_and_k)


def save(path, engine, timings):
    """`timings` has, by layer and then by shape, the µs of each tiling. A shape takes one line."""
    lines = [{"card": engine.name, "multiprocessors": engine.device.multiprocessors}]
    for name, by_shape in timings.items():
        lines.append({"layer": name, "tilings": list(next(iter(by_shape.values())))})
        lines += [[shape, list(times.values())] for shape, times in by_shape.items()]
    path.write_text("[\n" + ",\n".join(map(json.dumps, lines)) + "\n]\n", "utf-8")


def load(path):
    """The card's multiprocessors, and each problem's layer, shape, and µs by tiling."""
    (card, *lines), found = json.loads(path.read_text("utf-8")), []
    for line in lines:
        if isinstance(line, dict):
            heading = line
        else:
            times = dict(zip(heading["tilings"], line[1], strict=True))
            found.append((heading["layer"], tuple(line[0]), times))
    return card["multiprocessors"], found
