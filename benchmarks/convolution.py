"""Convolutions on an NVIDIA card, beside cuDNN's, and a whole int8 ResNet-50 beside PyTorch's bf16.

    python -m benchmarks.convolution

Images have their channels last, and rotate through enough copies to miss L2. Every result is
checked against PyTorch's before it is timed. docs/performance.md gives the method.
"""

import runpy
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import onedpy as od
from benchmarks.layers import copies, main
from benchmarks.nvidia.timing import device_us
from benchmarks.result import Result

BATCH, RESNET_BATCHES = 64, (1, 64)
LAYERS = (  # Each has its input and output channels, its image's size, its kernel and its stride.
    (3, 64, 224, 7, 2),
    (64, 64, 56, 3, 1),
    (256, 256, 14, 3, 1),
    (512, 512, 7, 3, 1),
    (256, 64, 56, 1, 1),
)
MAX_ERROR = 0.02
MIN_COSINE = 0.98
CUDNN = "cuDNN's bare bf16"
RELU = [od.Eltwise("relu")]


def last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def desc(tensor):
    return od.MemoryDesc(tensor.shape, tensor.dtype, "nhwc")


def fused(stream, x, weights, bias, window, scales=None, impl=None):
    """The calls of one convolution with bias and ReLU, which with `scales` is requantised to u8."""
    expected = F.conv2d(x.float(), weights.float(), None, window["strides"], window["padding"])
    args = {"src": x, "bias": bias}
    if scales is not None:
        expected *= scales
        args |= {"weights_scales": scales.view(-1, 1, 1, 1)}
    expected = (expected + bias.view(-1, 1, 1)).relu()
    if scales is not None:
        args |= {"dst_scales": expected.max().view(1) / 255}
    args["dst"] = last(expected.to(torch.bfloat16 if scales is None else torch.uint8))
    attr = od.Attr(
        None if scales is None else {"weights": od.Scales(axes=0), "dst": od.Scales()},
        post_ops=RELU,
    )
    descs = desc(x), od.MemoryDesc(weights.shape, weights.dtype, "any"), desc(args["dst"])
    bias_md = od.MemoryDesc(bias.shape, bias.dtype)
    pd = od.convolution_pd(stream.engine, *descs, attr, bias_md=bias_md, **window, impl=impl)
    packed = od.reorder(od.Memory.from_array(weights, stream.engine), pd.desc("weights"))
    torch.cuda.synchronize()

    every = [each | {"weights": packed} for each in copies(args)]
    calls = [partial(pd.create().execute, stream, each) for each in every]
    every[0]["dst"].zero_()
    calls[0]()
    got = every[0]["dst"].float() * args.get("dst_scales", 1)
    if not (error := ((got - expected).norm() / expected.norm()).item()) < MAX_ERROR:
        raise AssertionError(f"{pd} is off by {error:.2g}")
    return pd.impl, calls


def layers(stream, impl=None):
    for inputs, outputs, size, kernel, stride in LAYERS:
        name = f"{inputs}→{outputs}, {size}², {kernel}×{kernel}" + f", stride {stride}" * (
            stride > 1
        )
        window = {"strides": stride, "padding": kernel // 2}
        x = last(torch.randn(BATCH, inputs, size, size, device="cuda").bfloat16())
        weights = last(torch.randn(outputs, inputs, kernel, kernel, device="cuda").bfloat16())
        bias = torch.randn(outputs, device="cuda")
        bare = partial(F.conv2d, weight=weights, stride=stride, padding=kernel // 2)
        theirs = device_us([partial(bare, each["x"]) for each in copies({"x": x})])

        used, calls = fused(stream, x, weights, bias.bfloat16(), window, impl=impl)
        yield Result(f"{name}: bf16 + bias + ReLU", CUDNN, device_us(calls), theirs, impl=used)
        x, weights = (x.abs() * 50).clamp(max=255).byte(), (weights * 25).clamp(-127, 127).char()
        scales = (1 + torch.rand(outputs, 1, 1, device="cuda")) / 1000
        used, calls = fused(stream, x, weights, bias, window, scales, impl)
        yield Result(f"{name}: int8, requantised", CUDNN, device_us(calls), theirs, impl=used)


def ampere(stream):
    """The same layers on the kernels for the other cards."""
    return layers(stream, "sm80")


def resnet(stream):
    """examples/resnet.py's network with random weights, beside the same model compiled."""
    from transformers import ResNetConfig, ResNetForImageClassification

    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "resnet.py"))
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000)).cuda().eval()
    for batch in RESNET_BATCHES:
        images = last(torch.randn(batch, 3, 224, 224, device="cuda"))
        expected = model.float()(images).logits
        ranges = example["calibrate"](model, images)
        network = example["QuantizedResNet"](stream, model, ranges, tuple(images.shape))
        network.images.write(images.cpu().numpy())
        network.recording.replay(stream)
        stream.wait()
        logits = torch.from_numpy(network.logits.numpy()).cuda()
        if not (cosine := torch.cosine_similarity(logits, expected).min().item()) > MIN_COSINE:
            raise AssertionError(f"the logits have a cosine of only {cosine:.3f}")
        ours = device_us([partial(run, stream, network.work)])

        model.to(torch.bfloat16, memory_format=torch.channels_last)
        with torch._inductor.config.patch(freezing=True):  # That folds the batch norms, as we do.
            torch.compiler.reset()
            theirs = device_us([partial(torch.compile(model, dynamic=False), images.bfloat16())])
        yield Result(f"ResNet-50 in int8, batch {batch}", "bf16 PyTorch, compiled", ours, theirs)


def run(stream, work):
    for primitive, args in work:
        primitive.execute(stream, args)


if __name__ == "__main__":
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    main(__doc__, layers, ampere, resnet)
