"""Pooling on an NVIDIA card, beside a copy of as many bytes and, in bf16, beside PyTorch.

    python -m benchmarks.pooling

Inputs rotate through enough copies to miss L2. Every result is checked against PyTorch's before it
is timed. docs/performance.md gives the method.
"""

import itertools
from functools import partial

import torch
import torch.nn.functional as F

import onedpy as od
from benchmarks.layers import COPY, copies, main, timed
from benchmarks.nvidia import peers
from benchmarks.nvidia.timing import device_us
from benchmarks.result import Result

STEM, HEAD = (64, 64, 112, 112), (64, 2048, 7, 7)  # ResNet-50 pools these.
FORMATS = {"nhwc": torch.channels_last, "nchw": torch.contiguous_format}
BF16, INT8 = torch.bfloat16, torch.int8
MAX_ERROR = 0.005
WORK = (  # Each has its algorithm, its input, its kernel, and the layouts and types to try.
    ("max", STEM, 3, FORMATS, (BF16, INT8)),
    ("max", STEM, 2, FORMATS, (BF16, INT8)),
    ("avg_include_padding", STEM, 3, ["nhwc"], (BF16, INT8)),
    ("avg_include_padding", HEAD, 7, ["nhwc"], (BF16,)),
)


def pooling(stream):
    for alg, shape, kernel, layouts, types in WORK:
        window = {"stride": 2, "padding": int(kernel == 3)}
        peer = partial(F.max_pool2d if alg == "max" else F.avg_pool2d, kernel_size=kernel, **window)
        for layout, dtype in itertools.product(layouts, types):
            x = torch.randint(-128, 128, shape, device="cuda", dtype=INT8)
            x = x.to(dtype, memory_format=FORMATS[layout])
            expected = peer(x.float()).round_() if dtype is INT8 else peer(x.float())
            args = {"src": x, "dst": torch.zeros_like(expected, dtype=dtype)}
            descs = (od.MemoryDesc(tensor.shape, dtype, layout) for tensor in args.values())
            options = {"kernel": kernel, "strides": window["stride"], "padding": window["padding"]}
            pd, every = od.pooling_pd(stream.engine, *descs, alg=alg, **options), copies(args)
            ours = timed(stream, pd, every, expected, MAX_ERROR)

            kind = f"{pd.desc('src').dtype} {layout}"
            name = f"{alg[:3]} pool, {kernel}×{kernel} of {shape[-1]}², {kind}"
            yield Result(name, COPY, ours, peers.copy(sum(t.nbytes for t in args.values()) // 2))
            if dtype is BF16:
                theirs = device_us([partial(peer, each["src"]) for each in every])
                yield Result(name, "PyTorch", ours, theirs)


if __name__ == "__main__":
    main(__doc__, pooling)
