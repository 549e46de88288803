"""The step that copies some of an image's windows into the rows of a matrix."""

from __future__ import annotations

from typing import NamedTuple

from onedpy.backends.gpu.convolution.matrices import CHUNK_BITS
from onedpy.backends.gpu.device import KernelDevice
from onedpy.backends.gpu.portable.builder import THREADS, KernelBuilder
from onedpy.backends.gpu.portable.kernel import Kernel
from onedpy.backends.gpu.printer import Expr
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import ceil_div
from onedpy.primitives.filters import Convolution
from onedpy.primitives.geometry import Shape, Window
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Elementwise

THREAD_ROWS = 4
"""A thread copies the same chunk of so many rows, and so finds its taps only once."""


class ImageWindows(NamedTuple):
    """The windows of an image, one for each pixel of a result whose spatial dims are `outputs`."""

    image: Operand
    window: Window
    outputs: Shape
    groups: int = 1
    transposed: bool = False

    @classmethod
    def of(cls, problem: Convolution) -> ImageWindows:
        outputs = problem.dst.desc.dims[2:]
        return cls(problem.src.data, problem.window, outputs, problem.groups, problem.transposed)


def unfold(
    device: KernelDevice, source: ImageWindows, windows: Operand, first: int, rows: int
) -> Kernel:
    """Fill `windows`, [groups, ·, K], with so many rows, from the pixel `first` on."""
    image, window, outputs, groups, transposed = source
    channels, spatial = image.dims[1] // groups, range(len(window))
    builder = KernelBuilder(device, Elementwise(src=Quantized(image), dst=Quantized(windows)))
    chunk, unit = CHUNK_BITS // image.dtype.bits, _unit(image.desc, channels)
    group_stride, pitch, _ = (axis.stride // chunk for axis in windows.desc.axes)
    threads = groups * ceil_div(rows, THREAD_ROWS) * pitch

    def listed(key: str, values: tuple[int, ...]) -> str:
        return ", ".join(str(builder.size((key, d), value)) for d, value in enumerate(values))

    index = [Expr("image"), Expr("c"), *(Expr(f"at[{d}]") for d in spatial)]
    substitutions = {
        "threads": builder.size("threads", threads),
        "first": builder.size("first", first),
        "end": builder.size("end", first + rows),
        "group_stride": builder.size("group_stride", group_stride),
        "extents": listed("extent", image.dims[2:]),
        "outputs": listed("outputs", outputs),
        "src": builder.pointer(image),
        "offset": builder.offset(image, index),
        "dst": builder.pointer(windows),
        **{
            field: ", ".join(str(getattr(slide, field)) for slide in window)
            for field in ("taps", "stride", "dilation", "before")
        },
    }
    constants = {
        "CHUNK_BITS": CHUNK_BITS,
        "RANK": len(spatial),
        "TRANSPOSED": int(transposed),
        "GROUPS": groups,
        "CHANNELS": channels,
        "K": channels * window.taps,
        "PITCH": pitch,
        "BITS": image.dtype.bits,
        "UNIT": unit,
        "THREAD_ROWS": THREAD_ROWS,
    }
    return builder.kernel("unfold", ceil_div(threads, THREADS), constants, substitutions)


def _unit(desc: MemoryDesc, channels: int) -> int:
    """The most neighbouring channels that one aligned load can take, up to a chunk."""
    unit = CHUNK_BITS // desc.dtype.bits
    if channels == 1:
        return 1
    factors = [list(axis.factors(n)) for axis, n in zip(desc.axes, desc.dims, strict=True)]
    run, stride = factors[1].pop(0)
    sizes = run, channels, *(factor.stride for each in factors for factor in each)
    while unit > 1 and (stride != 1 or any(size % unit for size in sizes)):
        unit //= 2
    return unit
