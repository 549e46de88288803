"""Classifies photographs with a ResNet in int8, on onedpy's primitives alone, as one recording.

    python examples/resnet.py [photograph ...]

PyTorch's float model gives the weights, the range of each activation, and the logits to compare
with. It fails unless the two agree on every top class, with a cosine of at least 0.98.
Needs PyTorch, transformers and scikit-image: pip install ".[examples]"
"""

import argparse
import sys
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import skimage
import torch
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, ResNetForImageClassification

import onedpy as od

MODEL = "microsoft/resnet-50"
MIN_COSINE = 0.98
PHOTOGRAPHS = "chelsea", "coffee", "rocket", "camera"
CALIBRATION = "astronaut", "hubble_deep_field", "immunohistochemistry", "coins", "brick", "grass"
RELU = od.Eltwise("relu")

Ranges = dict[torch.nn.Module, float]
"""The largest magnitude in each module's output."""


@torch.no_grad()
def calibrate(model: torch.nn.Module, images: torch.Tensor) -> Ranges:
    ranges = {model: images.abs().max().item()}  # The whole model stands for its input.

    def record(module: torch.nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor):
            ranges[module] = output.abs().max().item()

    hooks = [module.register_forward_hook(record) for module in model.modules()]
    model(images)
    for hook in hooks:
        hook.remove()
    return ranges


@torch.no_grad()
def folded(layer: Any) -> tuple[np.ndarray, np.ndarray]:
    """The weights and the bias of a convolution together with the batch norm that follows it."""
    norm = layer.normalization
    factors = norm.weight / (norm.running_var + norm.eps).sqrt()
    weights = layer.convolution.weight * factors[:, None, None, None]
    return weights.cpu().numpy(), (norm.bias - norm.running_mean * factors).cpu().numpy()


class Activation(NamedTuple):
    """Integers, and the scale that gives their real values."""

    memory: od.Memory
    scale: float


class QuantizedResNet:
    """Write `images`, replay `recording`, and read `logits`.

    Each convolution is one primitive with its scales, bias, residual, ReLU and requantisation.
    Activations have their channels last, and are u8 after a ReLU. Weights are s8, with a scale
    for each channel, in the layout that the primitive chooses.
    """

    def __init__(
        self, stream: od.Stream, model: Any, ranges: Ranges, dims: tuple[int, ...]
    ) -> None:
        self.stream, self.engine, self.ranges = stream, stream.engine, ranges
        self.work: list[tuple[od.Primitive, dict[str, Any]]] = []
        self.images = self.image(dims, "f32")

        x = Activation(self.image(dims, "s8"), ranges[model] / 127)
        attr = od.Attr({"dst": od.Scales()})
        quantize = od.reorder_pd(self.engine, self.images.desc, x.memory.desc, attr)
        self.add(quantize, src=self.images, dst=x.memory, dst_scales=x.scale)
        stem = model.resnet.embedder.embedder
        x = self.max_pool(self.convolve(stem, x, ranges[stem]))
        for stage in model.resnet.encoder.stages:
            for block in stage.layers:
                x = self.residual_block(block, x)
        self.logits = self.classify(model.classifier[-1], self.average(model.resnet.pooler, x))

        with stream.capture() as self.recording:  # Nothing runs yet.
            for primitive, args in self.work:
                primitive.execute(stream, args)

    def image(self, dims: tuple[int, ...], dtype: str) -> od.Memory:
        return od.Memory(od.MemoryDesc(dims, dtype, "nhwc"), self.engine)

    def add(self, pd: od.PrimitiveDesc, **args: Any) -> None:
        """Append a primitive. Numbers and arrays among its arguments move to the device now."""
        for name, value in args.items():
            if not isinstance(value, od.Memory):
                desc = pd.desc(name)
                args[name] = od.Memory(desc, self.engine).write(np.reshape(value, desc.dims))
        self.work.append((pd.create(), args))

    def quantized_weights(self, pd: od.PrimitiveDesc, weights: np.ndarray) -> dict[str, od.Memory]:
        """One reorder rounds the weights, finds their scales, and packs them as `pd` wants them."""
        plain = od.Memory.from_array(weights, self.engine)
        packed, scales = (od.Memory(pd.desc(n), self.engine) for n in ("weights", "weights_scales"))
        attr = od.Attr({"dst": od.Scales(axes=0, dynamic=True)})
        pack = od.reorder_pd(self.engine, plain.desc, packed.desc, attr).create()
        pack.execute(self.stream, {"src": plain, "dst": packed, "dst_scales": scales})
        return {"weights": packed, "weights_scales": scales}

    def residual_block(self, block: Any, x: Activation) -> Activation:
        shortcut, (*inner, last) = x, block.layer
        if not isinstance(block.shortcut, torch.nn.Identity):
            shortcut = self.convolve(block.shortcut, x, self.ranges[block.shortcut], relu=False)
        for layer in inner:
            x = self.convolve(layer, x, self.ranges[layer])
        return self.convolve(last, x, self.ranges[block], residual=shortcut)

    def convolve(
        self,
        layer: Any,
        x: Activation,
        largest: float,
        *,
        relu: bool = True,
        residual: Activation | None = None,
    ) -> Activation:
        """`largest` is the real value of the result's largest integer."""
        (weights, bias), conv, src = folded(layer), layer.convolution, x.memory
        window = zip(src.shape[2:], conv.kernel_size, conv.stride, conv.padding, strict=True)
        dims = src.shape[0], len(weights), *((n + 2 * p - k) // s + 1 for n, k, s, p in window)
        desc = od.MemoryDesc(dims, "u8" if relu else "s8", "nhwc")
        # Both activations' scales go into the weights, so the kernel has none to divide by.
        scale = largest / desc.dtype.max
        weights = weights * (x.scale / scale)
        post_ops, dst = [RELU] * relu, od.Memory(desc, self.engine, residual and residual.memory)
        if residual:  # dst takes its place, and a sum reads it just before it is overwritten.
            post_ops.insert(0, od.Sum(residual.scale / scale, dtype=residual.memory.desc.dtype))
        pd = od.convolution_pd(
            self.engine,
            src.desc,
            od.MemoryDesc(weights.shape, "s8", "any"),
            desc,
            od.Attr({"weights": od.Scales(axes=0)}, post_ops=post_ops),
            bias_md=od.MemoryDesc(bias.shape, "f32"),
            strides=conv.stride,
            padding=conv.padding,
        )
        self.add(pd, src=src, dst=dst, bias=bias / scale, **self.quantized_weights(pd, weights))
        return Activation(dst, scale)

    def max_pool(self, x: Activation) -> Activation:
        batch, channels, *size = x.memory.shape
        dst = self.image((batch, channels, *((n + 1) // 2 for n in size)), "u8")
        window = {"kernel": 3, "strides": 2, "padding": 1}
        pd = od.pooling_pd(self.engine, x.memory.desc, dst.desc, alg="max", **window)
        self.add(pd, src=x.memory, dst=dst)
        return Activation(dst, x.scale)

    def average(self, pooler: Any, x: Activation) -> Activation:
        batch, channels, *size = x.memory.shape
        dst, scale = self.image((batch, channels, 1, 1), "u8"), self.ranges[pooler] / 255
        attr, alg = od.Attr(dict.fromkeys(("src", "dst"), od.Scales())), "avg_include_padding"
        pd = od.pooling_pd(self.engine, x.memory.desc, dst.desc, attr, alg=alg, kernel=size)
        self.add(pd, src=x.memory, src_scales=x.scale, dst=dst, dst_scales=scale)
        return Activation(dst, scale)

    def classify(self, linear: torch.nn.Linear, x: Activation) -> od.Memory:
        weights, bias = (p.detach().cpu().numpy() for p in (linear.weight, linear.bias))
        weights, src = weights[:, :, None, None], x.memory
        logits = od.Memory(od.MemoryDesc((src.shape[0], len(bias)), "f32"), self.engine)
        pd = od.inner_product_pd(
            self.engine,
            src.desc,
            od.MemoryDesc(weights.shape, "s8", "any"),
            logits.desc,
            od.Attr({"src": od.Scales(), "weights": od.Scales(axes=0)}),
            bias_md=od.MemoryDesc(bias.shape, "f32"),
        )
        constants = self.quantized_weights(pd, weights)
        self.add(pd, src=src, src_scales=x.scale, dst=logits, bias=bias, **constants)
        return logits


def sample(name: str) -> Image.Image:
    """One of the photographs that come with scikit-image."""
    return Image.fromarray(getattr(skimage.data, name)())


def photograph(path: str) -> Image.Image:
    try:
        picture = ImageOps.exif_transpose(Image.open(path))
    except OSError as error:
        raise OSError(f"{path} cannot be read: {error}") from error
    # Pillow would clip 16-bit greys to 8 bits, rather than scale them.
    return picture.point(lambda grey: grey / 257) if picture.mode.startswith("I") else picture


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", nargs="*", help="by default, four of scikit-image's")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--engine", choices=["cpu", "cuda", "hip", "sycl"])
    options = parser.parse_args()

    try:
        given = {path: photograph(path) for path in options.photographs}
        stream = od.Stream(od.Engine(options.engine))
    except (OSError, od.Error) as error:
        parser.error(str(error))
    photographs = given or {name: sample(name) for name in PHOTOGRAPHS}
    model = ResNetForImageClassification.from_pretrained(options.model, dtype=torch.float32).eval()
    processor = AutoImageProcessor.from_pretrained(options.model)

    def batch(pictures: Any) -> torch.Tensor:
        return processor([p.convert("RGB") for p in pictures], return_tensors="pt").pixel_values

    images = batch(photographs.values())
    ranges = calibrate(model, batch(map(sample, CALIBRATION)))
    network = QuantizedResNet(stream, model, ranges, tuple(images.shape))
    network.images.write(images.numpy())
    network.recording.replay(stream)
    stream.wait()
    logits = torch.from_numpy(network.logits.numpy())
    with torch.no_grad():
        expected = model(images).logits

    print(f"{stream.engine.kind}: {stream.engine.name}")
    for impl, count in Counter(primitive.impl for primitive, _ in network.work).items():
        print(f"{count:>3} × {impl}")
    passed = True
    for name, ours, theirs in zip(photographs, logits, expected, strict=True):
        cosine = torch.cosine_similarity(ours, theirs, 0).item()
        found, wanted = (model.config.id2label[x.argmax().item()] for x in (ours, theirs))
        print(f"{cosine:.4f}  {name}: {found}" + f" (in f32: {wanted})" * (found != wanted))
        passed &= found == wanted and cosine >= MIN_COSINE
    print(f"int8 {'agrees' if passed else 'does not agree'} with the float model")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
