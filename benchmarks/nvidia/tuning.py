"""The cost model's choice against the tuner's, at shapes that the table does not have."""

from benchmarks.nvidia.layers import Run
from benchmarks.nvidia.schemes import FP8, W4A16, W8A8
from benchmarks.nvidia.timing import device_us
from benchmarks.result import Result, label
from onedpy.execution.tuning import contenders

LAYERS = [
    ("W8A8", W8A8, [(3, 5120, 2048), (24, 3072, 3072), (384, 2560, 5120), (1100, 1536, 3584)]),
    ("fp8", FP8, [(10, 2304, 6144), (72, 7168, 2048), (200, 3584, 3584), (768, 2048, 2816)]),
    ("W4A16", W4A16, [(2, 3584, 3584), (40, 2048, 7168), (96, 5120, 2560), (640, 3072, 2048)]),
]
CASES = [(name, layer, shape) for name, layer, shapes in LAYERS for shape in shapes]


def compilations(stream):
    """Of the tuner's candidates, for all shapes at once."""
    pds = (layer.pd(stream.engine, *shape) for _, layer, shape in CASES)
    return [program.prepare for pd in pds for program in contenders(pd.resolved)]


def results(stream):
    times = {}
    for name, layer, shape in CASES:
        run = Run(layer, stream, shape)
        primitives = [run.pd.create(tune) for tune in (False, True)]
        times[f"{name} at {label(shape)}"] = [device_us(run.calls(p)) for p in primitives]
    ranked = sorted(times, key=lambda case: times[case][0] / times[case][1])
    for rank, case in {"worst": ranked[-1], "median": ranked[len(ranked) // 2]}.items():
        name = f"untuned, {rank} of {len(ranked)} other shapes: {case}"
        yield Result(name, "`create(tune=True)`", *times[case], details=times)
