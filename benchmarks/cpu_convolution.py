"""ResNet-50's convolutions on the CPU engine, beside oneDNN, timed in turns.

    LD_LIBRARY_PATH=/tmp/onednn/lib python -m benchmarks.cpu_convolution --isa avx2 --batch 1

benchmarks/cpu.py says how to install oneDNN. Every layer has a bias and ReLU, and its images are
channels last. In int8 it is u8 × s8 → u8, with a scale for each output channel. Each side packs its
own weights. A total weighs each layer by the times that the network has it.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

import onedpy as od
from benchmarks.cpu import ONEDNN_ISA, check_agreement, engine, executor, random, start
from benchmarks.forms import one_round

TYPES = {"f32": ("f32", "f32", "f32"), "int8": ("u8", "s8", "u8")}
STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))  # Each has a width, and a number of bottlenecks.
EXPANSION = 4


class Layer(NamedTuple):
    image: int
    inputs: int
    outputs: int
    kernel: int = 1
    stride: int = 1

    def __str__(self):
        window = f"{self.kernel}×{self.kernel}" + f"/{self.stride}" * (self.stride > 1)
        return f"{self.image}², {self.inputs} → {self.outputs}, {window}"


def resnet_50():
    """The convolutions of version 1.5, which has its strides in the 3×3 ones."""
    yield Layer(224, 3, 64, 7, 2)
    image, channels = 56, 64
    for stage, (width, bottlenecks) in enumerate(STAGES):
        for number in range(bottlenecks):
            stride = 2 if stage and not number else 1
            if not number:
                yield Layer(image, channels, width * EXPANSION, 1, stride)
            yield Layer(image, channels, width)
            yield Layer(image, width, width, 3, stride)
            image, channels = image // stride, width * EXPANSION
            yield Layer(image, width, channels)


def convolution(peer, isa, layer, types, batch):
    """Returns dst, onedpy's function, oneDNN's, and the name of oneDNN's implementation."""
    image, inputs, outputs, kernel, stride = layer
    shapes = (
        (batch, inputs, image, image),
        (outputs, inputs, kernel, kernel),
        (batch, outputs, image // stride, image // stride),
    )
    descs = (od.MemoryDesc(dims, dtype, "any") for dims, dtype in zip(shapes, types, strict=True))
    scales = {"src": od.Scales(), "weights": od.Scales(axes=0), "dst": od.Scales()}
    attr = od.Attr(scales if types[0] == "u8" else {}, post_ops=[od.Eltwise("relu")])
    window = {"strides": stride, "padding": kernel // 2}
    bias = od.MemoryDesc((outputs,), "f32")
    pd = od.convolution_pd(engine, *descs, attr, bias_md=bias, impl=isa, **window)

    args = {name: random(pd.desc(name)) for name in pd.args}
    if attr.scales:  # This spreads the results over dst's range.
        args["dst_scales"].write(np.full((1, 1, 1, 1), 10 * kernel * inputs**0.5))
    plain = od.Memory(od.MemoryDesc(shapes[1], "f32"), engine).write(args["weights"].numpy())
    name, theirs = peer.convolution(args, attr, plain, *window.values())
    return args["dst"], executor(pd, args), theirs, name


def main():
    options, peer, clock = start(__doc__, ONEDNN_ISA, batch=1)
    print("| Layer | Count | onedpy, µs | oneDNN, µs | Speed | oneDNN ran |\n" + "|---" * 6 + "|")
    for kind, types in TYPES.items():
        totals = np.zeros(2)
        for layer, count in Counter(resnet_50()).items():
            if options.match not in f"{kind} {layer}":
                continue
            dst, *runs, name = convolution(peer, options.isa, layer, types, options.batch)
            check_agreement(dst, runs[0], {name: runs[1]})
            rounds = [[one_round(run, clock) for run in runs] for _ in range(options.rounds)]
            times = np.min(rounds, axis=0) * 1e6
            totals += count * times
            print(f"| {kind} {layer} | {count} | {cells(*times)} | {name} |", flush=True)
        if totals.any():
            print(f"| {kind}, in all | | {cells(*totals)} | |")


def cells(ours, theirs):
    return f"{ours:,.0f} | {theirs:,.0f} | {theirs / ours:.2f}×"


if __name__ == "__main__":
    main()
