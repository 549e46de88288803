"""Batch norm and group norm on an NVIDIA card, beside a copy of as many bytes and PyTorch.

    python -m benchmarks.image_norms

Tensors are bf16, and inputs rotate through enough copies to miss L2. Every result is checked
against PyTorch's before it is timed. docs/performance.md gives the method.
"""

from functools import partial

import torch
import torch.nn.functional as F

import onedpy as od
from benchmarks.layers import COPY, copies, desc, main, random, timed
from benchmarks.nvidia import peers
from benchmarks.nvidia.timing import device_us
from benchmarks.pooling import FORMATS
from benchmarks.result import Result, label

RESNET = (64, 256, 56, 56)
DIFFUSION = (16, 320, 64, 64), (32, 128, 128, 128), (2, 512, 256, 256)
GROUPS = 32
SILU = od.Attr(post_ops=[od.Eltwise("silu")])


def works(engine, image, vectors):
    """For each norm of this image: its name, its descriptor, and PyTorch's function."""
    mean, variance, gamma, beta = vectors.values()
    given = {"gamma_md": desc(gamma), "beta_md": desc(beta)}
    if image.dims == RESNET:
        pd = od.batch_norm_pd(engine, image, image, stats_md=desc(mean), **given)
        yield "batch norm", pd, lambda x: F.batch_norm(x, mean, variance, gamma, beta)
        return
    describe = partial(od.group_norm_pd, engine, image, image, groups=GROUPS, **given)
    yield "group norm", describe(), lambda x: F.group_norm(x, GROUPS, gamma, beta)
    yield (
        "group norm + SiLU",
        describe(SILU),
        lambda x: F.silu(F.group_norm(x, GROUPS, gamma, beta)),
    )


def image_norms(stream):
    for shape in (RESNET, *DIFFUSION):
        x = random(shape) + random(*shape[:2], 1, 1)
        vectors = {name: random(shape[1]).abs() for name in ("mean", "variance", "gamma", "beta")}
        copy = peers.copy(x.nbytes)
        for layout, order in FORMATS.items():
            x = x.contiguous(memory_format=order)
            image = od.MemoryDesc(shape, x.dtype, layout)
            for work, pd, peer in works(stream.engine, image, vectors):
                args = {"src": x, "dst": torch.zeros_like(x)} | vectors
                every = copies({name: args[name] for name in pd.args})
                ours, name = timed(stream, pd, every, peer(x)), f"{work}, {label(shape)} {layout}"
                yield Result(name, COPY, ours, copy)
                if not pd.attr.post_ops:
                    theirs = device_us([partial(peer, each["src"]) for each in every])
                    yield Result(name, "PyTorch", ours, theirs)


if __name__ == "__main__":
    main(__doc__, image_norms)
