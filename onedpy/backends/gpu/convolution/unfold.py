"""The step that copies some of an image's windows into the rows of a matrix."""

from __future__ import annotations

from onedpy.backends.gpu.convolution.lowering import CHUNK_BITS
from onedpy.backends.gpu.device import KernelDevice
from onedpy.backends.gpu.portable.builder import THREADS, KernelBuilder
from onedpy.backends.gpu.portable.kernel import Kernel
from onedpy.backends.gpu.printer import Expr
from onedpy.memory.layout import ceil_div
from onedpy.primitives.filters import Convolution
from onedpy.primitives.operand import Operand, Quantized
from onedpy.primitives.problem import Elementwise

THREAD_ROWS = 4
"""A thread copies the same chunk of so many rows, and so finds its taps only once."""


def unfold(
    device: KernelDevice, problem: Convolution, windows: Operand, first: int, rows: int
) -> Kernel:
    """Fill `windows`, [groups, ·, K], with those of `rows` pixels, from the pixel `first` on."""
    image, spatial = problem.src.data, range(len(problem.window))
    builder = KernelBuilder(device, Elementwise(src=Quantized(image), dst=Quantized(windows)))
    chunk, unit = CHUNK_BITS // image.dtype.bits, _unit(problem)
    group_stride, pitch, _ = (axis.stride // chunk for axis in windows.desc.axes)
    threads = problem.groups * ceil_div(rows, THREAD_ROWS) * pitch

    def listed(key: str, values: tuple[int, ...]) -> str:
        return ", ".join(str(builder.size((key, d), value)) for d, value in enumerate(values))

    index = [Expr("image"), Expr("c"), *(Expr(f"at[{d}]") for d in spatial)]
    substitutions = {
        "threads": builder.size("threads", threads),
        "first": builder.size("first", first),
        "end": builder.size("end", first + rows),
        "group_stride": builder.size("group_stride", group_stride),
        "extents": listed("extent", image.dims[2:]),
        "outputs": listed("outputs", problem.dst.desc.dims[2:]),
        "src": builder.pointer(image),
        "offset": builder.offset(image, index),
        "dst": builder.pointer(windows),
        **{
            field: ", ".join(str(getattr(slide, field)) for slide in problem.window)
            for field in ("taps", "stride", "dilation", "before")
        },
    }
    constants = {
        "RANK": len(spatial),
        "TRANSPOSED": int(problem.transposed),
        "GROUPS": problem.groups,
        "CHANNELS": problem.group_inputs,
        "K": problem.k,
        "PITCH": pitch,
        "BITS": image.dtype.bits,
        "UNIT": unit,
        "THREAD_ROWS": THREAD_ROWS,
    }
    return builder.kernel("unfold", ceil_div(threads, THREADS), constants, substitutions)


def _unit(problem: Convolution) -> int:
    """The most neighbouring channels that one aligned load can take, up to a chunk."""
    desc, unit = problem.src.desc, CHUNK_BITS // problem.src.dtype.bits
    if problem.group_inputs == 1:
        return 1
    factors = [list(axis.factors(n)) for axis, n in zip(desc.axes, desc.dims, strict=True)]
    run, stride = factors[1].pop(0)
    sizes = run, problem.group_inputs, *(factor.stride for each in factors for factor in each)
    while unit > 1 and (stride != 1 or any(size % unit for size in sizes)):
        unit //= 2
    return unit
