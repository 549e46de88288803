"""The compiled convolution on every instruction set, at shapes that take each of its paths.

Values are small integers and scales are powers of two, so every result must be exact.
"""

import sys
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import onedpy as od
from onedpy.jit.compiler import build
from tests.cpu.test_runtime import at_the_end_of_a_page


class Shape(NamedTuple):
    """The channels are those of one group, and `image` is what the window slides over."""

    inputs: int
    outputs: int
    image: tuple
    kernel: tuple
    strides: tuple = (1, 1)
    padding: tuple = ((0, 0), (0, 0))
    dilation: tuple = (1, 1)
    groups: int = 1
    batch: int = 2
    transposed: bool = False

    @property
    def spans(self):
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True)]

    @property
    def dims(self):
        each = zip(self.image, self.padding, self.spans, self.strides, strict=True)
        places = [(n + sum(pad) - span) // stride + 1 for n, pad, span, stride in each]
        src, dst = (places, self.image) if self.transposed else (self.image, places)
        inputs, outputs = self.inputs * self.groups, self.outputs * self.groups
        weights = outputs, self.inputs, *self.kernel
        return (self.batch, inputs, *src), weights, (self.batch, outputs, *dst)


SAME = ((1, 1), (1, 1))
SHAPES = {
    "several blocks of pixels and of K": Shape(68, 70, (9, 17), (3, 3), padding=SAME),
    "three channels": Shape(3, 64, (13, 20), (5, 7), (2, 2), ((2, 2), (3, 3))),
    "ragged channels, dilated": Shape(19, 5, (8, 9), (2, 3), (1, 2), ((3, 0), (2, -1)), (2, 2)),
    "windows wholly in the padding": Shape(16, 16, (2, 3), (1, 2), padding=((2, 1), (3, 4))),
    "pointwise, read in place": Shape(520, 130, (5, 16), (1, 1)),
    "pointwise with a stride": Shape(8, 33, (5, 6), (1, 1), (2, 2)),
    "groups that straddle panels": Shape(8, 24, (4, 5), (3, 3), padding=SAME, groups=5),
    "groups within one vector": Shape(4, 4, (5, 5), (3, 3), padding=SAME, groups=16, batch=1),
    "transposed": Shape(8, 17, (6, 7), (3, 2), padding=SAME, dilation=(1, 2), transposed=True),
}
PHASED = {
    "even phases": Shape(16, 70, (14, 28), (4, 4), (2, 2), SAME, transposed=True),
    "phases without taps": Shape(
        19, 20, (13, 9), (2, 3), (3, 4), ((1, 0), (0, 2)), (1, 2), groups=2, transposed=True
    ),
    "a stride beyond the image": Shape(4, 4, (3, 9), (3, 2), (5, 1), transposed=True),
}
OTHER_RANKS = {
    "1-D": Shape(1, 20, (300,), (40,), (3,), ((25, 30),), (1,)),
    "3-D": Shape(4, 9, (4, 5, 6), (2, 3, 3), (1, 2, 1), (*SAME, (0, 2)), (2, 1, 1)),
}


def convolved(shape, src, weights):
    """The sums by their definition. A deconvolution slides over src with zeros between pixels."""
    rank, strides = len(shape.image), shape.strides
    if shape.transposed:
        extents = [n + sum(pad) for n, pad in zip(shape.image, shape.padding, strict=True)]
        spread = np.zeros((*src.shape[:2], *extents))
        places = (slice(0, n * s, s) for n, s in zip(src.shape[2:], strides, strict=True))
        spread[..., *places] = src
        padding = [(span - 1, 0) for span in shape.spans]
        src, weights, strides = spread, np.flip(weights, range(2, 2 + rank)), [1] * rank
    else:
        padding = [(before, max(after, 0)) for before, after in shape.padding]
    padded = np.pad(src, [(0, 0), (0, 0), *padding])
    windows = sliding_window_view(padded, shape.spans, range(2, 2 + rank))
    windows = windows[..., *(slice(None, None, step) for step in (*strides, *shape.dilation))]
    windows = windows.reshape(len(src), shape.groups, shape.inputs, *windows.shape[2:])
    filters = weights.reshape(shape.groups, shape.outputs, *weights.shape[1:])
    pixel, tap = "xyz"[:rank], "uvw"[:rank]
    sums = np.einsum(f"ngi{pixel}{tap},goi{tap}->ngo{pixel}", windows, filters, optimize=True)
    sums = sums.reshape(len(src), -1, *sums.shape[3:])
    firsts = [before * shape.transposed for before, _ in shape.padding]
    kept = (slice(first, first + n) for first, n in zip(firsts, shape.dims[2][2:], strict=True))
    return sums[..., *kept]


@dataclass(frozen=True)
class Case:
    """`scales` and `zero_points` give masks. With `is_fused` there is a bias, a sum and a ReLU."""

    types: str
    layouts: tuple = ("any", "any", "any")
    scales: dict = field(default_factory=dict)
    zero_points: dict = field(default_factory=dict)
    zero_range: tuple = (0, 8)
    is_fused: bool = False

    def pd(self, cpu, shape, impl=None, dims=None):
        attr = od.Attr(
            {name: od.Scales(mask) for name, mask in self.scales.items()},
            {name: od.ZeroPoints(mask) for name, mask in self.zero_points.items()},
            [od.Sum(), od.Eltwise("relu")] * self.is_fused,
        )
        tensors = zip(dims or shape.dims, self.types.split(":"), self.layouts, strict=True)
        window = {name: getattr(shape, name) for name in ("strides", "padding", "dilation")}
        bias = od.MemoryDesc(shape.dims[1][:1], "f32") if self.is_fused else None
        describe = od.deconvolution_pd if shape.transposed else od.convolution_pd
        descs = (od.MemoryDesc(*tensor) for tensor in tensors)
        return describe(cpu, *descs, attr, bias_md=bias, groups=shape.groups, impl=impl, **window)

    def values(self, rng, name, desc):
        if name.endswith("scales"):
            return 2.0 ** rng.integers(-2, 2, desc.dims)
        if name.endswith("zero_points"):
            return rng.integers(*self.zero_range, desc.dims)
        is_full = desc.dtype.is_integer and desc.dtype.bits <= 8
        low, high = (desc.dtype.min, desc.dtype.max) if is_full else (-3, 3)
        return rng.integers(low, high, desc.dims, endpoint=True)

    def expected(self, shape, values):
        def real(name):
            centred = values[name] - values.get(f"{name}_zero_points", 0)
            return centred * values.get(f"{name}_scales", 1.0)

        result = convolved(shape, real("src"), real("weights"))
        if self.is_fused:
            bias = values["bias"].reshape(-1, *[1] * len(shape.image))
            result = np.maximum(result + bias + values["dst"], 0)
        result = result / values.get("dst_scales", 1) + values.get("dst_zero_points", 0)
        dtype = od.DataType.of(self.types.split(":")[2])
        return np.clip(np.rint(result), dtype.min, dtype.max) if dtype.is_integer else result

    def check(self, cpu, shape, impl, primitive=None, place=lambda memory: memory):
        pd, rng = self.pd(cpu, shape, impl), np.random.default_rng(0)
        values = {name: self.values(rng, name, pd.desc(name)) for name in pd.args}
        args = {name: place(od.Memory(pd.desc(name), cpu).write(v)) for name, v in values.items()}
        (primitive or pd.create()).execute(od.Stream(cpu), args)
        np.testing.assert_array_equal(args["dst"].numpy(), self.expected(shape, values), str(shape))


PLAIN = (None, None, None)
F32 = Case("f32:f32:f32", is_fused=True)
INT8 = Case("u8:s8:s32", zero_points={"src": 2}, zero_range=(0, 256))
ON_EACH_ISA = {
    "f32": F32,
    "zero points": INT8,
    "zero points beyond the type": replace(INT8, zero_range=(-5000, 5000)),
    "s8 × s4": Case("s8:s4:s32", zero_points={"weights": 1}),
}
ON_THE_BEST = {
    "requantised": Case(
        "s8:s8:u8", scales={"src": 0, "weights": 1, "dst": 2}, zero_points={"dst": 0}, is_fused=True
    ),
    "u8 × u8": Case("u8:u8:s32", zero_points={"src": 0, "weights": 0}, zero_range=(100, 300)),
    "fp8 × bf16, scaled within the sums": Case("f8_e4m3:bf16:f32", scales={"src": 2, "weights": 2}),
    "channels first": replace(F32, layouts=PLAIN),
    "int8, channels first": replace(INT8, layouts=PLAIN),
}


@pytest.mark.parametrize("name", ON_EACH_ISA)
def test_each_instruction_set(cpu, impl, name):
    for shape in SHAPES.values():
        ON_EACH_ISA[name].check(cpu, shape, impl)


@pytest.mark.parametrize("name", ON_THE_BEST)
def test_other_types_and_layouts(cpu, best, name):
    for shape in ("several blocks of pixels and of K", "groups that straddle panels"):
        ON_THE_BEST[name].check(cpu, SHAPES[shape], best)


@pytest.mark.parametrize("name", ["f32", "zero points beyond the type"])
@pytest.mark.parametrize("shapes", [PHASED, OTHER_RANKS], ids=["phases", "ranks"])
def test_phases_and_other_ranks(cpu, best, name, shapes):
    for shape in shapes.values():
        ON_EACH_ISA[name].check(cpu, shape, best)


@pytest.mark.parametrize("case", [*ON_EACH_ISA.values(), *ON_THE_BEST.values()])
def test_the_reference(cpu, case):
    for shape in (SHAPES | PHASED | OTHER_RANKS).values():
        case.check(cpu, shape, "cpu:ref")


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("name", ON_EACH_ISA)
def test_no_kernel_reaches_past_an_argument(cpu, impl, name):
    """It would end the process."""
    for shape in SHAPES.values():
        ON_EACH_ISA[name].check(cpu, shape, impl, place=at_the_end_of_a_page)


def test_threads_share_out_the_blocks_and_the_panels(cpu, best):
    od.set_num_threads(3)
    for shape in (*SHAPES.values(), *PHASED.values()):
        INT8.check(cpu, shape._replace(batch=5), best)


def test_a_new_batch_or_image_compiles_nothing_and_a_larger_one_books_no_less(cpu, best):
    shape = SHAPES["several blocks of pixels and of K"]
    src, weights, dst = shape.dims
    src, dst = ((od.RUNTIME, dims[1], od.RUNTIME, od.RUNTIME) for dims in (src, dst))
    primitive = F32.pd(cpu, shape, best, (src, weights, dst)).create()
    built, sizes = build.cache_info().misses, []
    for batch, *image in (1, 1, 1), (1, 1, 7), (2, 3, 7), (2, 9, 8), (3, 9, 40), (4, 9, 40):
        actual = shape._replace(batch=batch, image=tuple(image))
        F32.check(cpu, actual, best, primitive)
        sizes.append(F32.pd(cpu, actual, best).desc("scratchpad").size)
    assert build.cache_info().misses == built
    assert sizes == sorted(sizes)


def test_the_scratchpad_does_not_grow_with_the_images(cpu):
    shapes = (Shape(64, 64, (n, n), (3, 3), batch=n) for n in (200, 2000))
    assert len({INT8.pd(cpu, shape).desc("scratchpad").size for shape in shapes}) == 1


@pytest.mark.parametrize("kernel", [1, 3])
def test_an_image_beyond_2_to_the_31_elements(cpu, stream, best, kernel):
    """The pages between the pixels are never touched."""
    pitch = 2**30
    src = od.MemoryDesc((1, 4, 4), "u8", strides=(4 * pitch, 1, pitch))
    memory = np.zeros(src.size, np.uint8)
    for pixel in range(4):
        memory[pixel * pitch :][:4] = pixel + 1
    weights, dst = np.ones((1, 4, kernel), np.int8), np.zeros((1, 1, 5 - kernel), np.int32)
    descs = (od.MemoryDesc(array.shape, array.dtype) for array in (weights, dst))
    args = {"src": od.Memory(src, cpu, memory), "weights": weights, "dst": dst}
    od.convolution_pd(cpu, src, *descs, impl=best).create().execute(stream, args)
    assert dst.ravel().tolist() == {1: [4, 8, 12, 16], 3: [24, 36]}[kernel]


def test_the_longest_integer_sums_are_exact(cpu, stream, best):
    """src is as far from its zero point as it can be. One more term is left to the reference."""
    longest = (2**31 - 1) // (255 * 128)
    case, shape = Case("u8:s8:s32", zero_points={"src": 0}), Shape(longest, 2, (1, 1), (1, 1))
    pd = case.pd(cpu, shape)
    fills = {"src": 0, "src_zero_points": 255, "weights": -128, "dst": 0}
    args = {name: od.Memory(pd.desc(name), cpu) for name in fills}
    for name, fill in fills.items():
        args[name].write(np.full(pd.desc(name).dims, fill))
    pd.create().execute(stream, args)
    assert pd.impl == best and (args["dst"].numpy() == longest * 255 * 128).all()
    assert case.pd(cpu, shape._replace(inputs=longest + 1)).impl == "cpu:ref"


def test_a_nan_reaches_only_the_sums_that_read_it(cpu, stream, best):
    """A vector of three channels holds the next pixels too, and a panel the next groups."""
    for shape in (SHAPES["three channels"], SHAPES["groups within one vector"]):
        pd = replace(F32, is_fused=False).pd(cpu, shape, best)
        src, weights = (np.ones(dims) for dims in shape.dims[:2])
        src[0, -1, 2, 3] = weights[1, 0, -1, -1] = np.nan
        args = {name: od.Memory(pd.desc(name), cpu) for name in pd.args}
        args["src"].write(src)
        args["weights"].write(weights)
        pd.create().execute(stream, args)
        np.testing.assert_array_equal(args["dst"].numpy(), convolved(shape, src, weights))


def test_what_is_left_to_numpy(cpu, best):
    shape = SHAPES["several blocks of pixels and of K"]
    assert F32.pd(cpu, shape).impl == best
    for tensor, mask, reason in ("src", 1, "between pixels"), ("weights", 2, "within a filter"):
        case = Case("u8:s8:s32", zero_points={tensor: mask})
        assert reason in case.pd(cpu, shape).declined[best]
        case.check(cpu, shape, None)
