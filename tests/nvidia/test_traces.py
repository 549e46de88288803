"""Traces of the CUDA engine's plans equal those plans, word for word. No GPU is needed."""

import zlib

import pytest

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")

from onedpy.backends.nvidia import driver
from onedpy.execution import shapes
from onedpy.execution.primitive import Primitive
from onedpy.runtime.launch import NativeFunction
from tests.nvidia.cards import CARDS, PLANNER
from tests.nvidia.cases import BLOCKED, BLOCKS, EXPERTS, LAYERS, W4A16, W8A8
from tests.support import Attention, Convolution, LayerNorm, Matmul, Param, Reorder, Softmax

EXTENTS = (*range(1, 70, 3), *range(70, 5000, 131), 100_000)
CONVOLUTION = Convolution("u8:s8:bf16", "acdb:any:acdb", bias="f32", padding=1)
ROWS = Reorder("bf16:s8", scales={"dst": Param(0, dynamic=True)}, runtime="a")


@pytest.fixture(autouse=True)
def traces(monkeypatch):
    monkeypatch.setattr(driver, "native", lambda name: NativeFunction(zlib.crc32(name.encode())))
    made, trace = [], shapes._trace
    monkeypatch.setattr(shapes, "_trace", lambda *args: made.append(1) or trace(*args))
    return made


def binding(primitive, case, shape):
    engine = primitive.engine
    pd, actual = case.pd(engine, shape), case.tensors(shape)
    given = {name: actual[name].desc() for name in case.MAIN if actual[name].layout != "any"}
    signatures = []
    for name in pd.args:
        desc = pd.desc(name, **given)
        strides, blocks = zip(*desc.axes, strict=True)
        kind = desc.dtype, engine.device.dlpack_device, True, 1, blocks, 0
        signatures.append((desc.dims, strides, desc.padded_dims, kind))
    found = primitive._find_binding(pd.args, (0,) * len(pd.args), signatures)
    return found.executable.image, found.executable.scratch_size, found.hazards, found.nbytes


@pytest.mark.parametrize(
    ("case", "shape", "most_traces"),
    [
        (W8A8.but(runtime="M"), "{}x4096:4096x4096", 16),
        (W4A16.but(runtime="M"), "{}x4096:4096x14336", 16),
        (BLOCKS.but(runtime="M"), "{}x1024:1024x1024", 16),
        (EXPERTS.but(runtime="M"), "{}x160:5x160x77", 32),
        (LAYERS["dynamic_rows"].but(runtime="M"), "{}x256:256x512", 32),
        (ROWS, "{}x4096", 8),
        (Matmul("s8:s8:f32", "abc:acb:abc", runtime="N"), "8x4x128:8x128x{}", 32),
        (Matmul("bf16:bf16:f32", runtime="K"), "4x{0}:{0}x64", 32),
        (Matmul("f32:f32:f32", runtime="K"), "4x{0}:{0}x64", 8),
        (Attention("bf16:bf16:bf16:bf16", runtime="K"), "1x32x1x128:8x{}", 12),
        (Attention("bf16:bf16:bf16:bf16", runtime="QK", causal=True), "1x32x{0}x128:8x{0}", 20),
        (Attention("f32:f32:f32:f32", runtime="K"), "1x32x1x128:8x{}", 8),
        (LayerNorm("bf16:bf16", runtime="a"), "{}x4096", 4),
        (CONVOLUTION.but(runtime="N"), "{}x64x14x14:128x64x3x3", 24),
        (CONVOLUTION.but(runtime="NI"), "2x3x9x{}:64x3x3x3", 32),
        (Softmax("bf16:bf16", runtime="a"), "{}x128256", 4),
    ],
)
def test_every_shape_gets_what_planning_would_give(traces, case, shape, most_traces):
    assert_traces_agree(PLANNER, case, shape)
    assert 0 < len(traces) <= most_traces


@pytest.mark.parametrize(
    ("case", "shape", "most_traces"),
    [
        (W4A16.but(runtime="M"), "{}x4096:4096x14336", 16),
        (BLOCKED["onednn"].but(runtime="M"), "{}x512:512x512", 32),
        (EXPERTS.but(runtime="M"), "{}x160:5x160x77", 32),
        (Matmul("bf16:bf16:f32", runtime="K"), "4x{0}:{0}x64", 32),
        (Attention("bf16:bf16:bf16:bf16", runtime="QK", causal=True), "1x32x{0}x128:8x{0}", 20),
    ],
)
def test_so_does_every_shape_on_an_a100(traces, case, shape, most_traces):
    assert_traces_agree(CARDS["a100"], case, shape)
    assert 0 < len(traces) <= most_traces


def assert_traces_agree(engine, case, shape):
    case = case.but(options={"scratchpad": "library"})
    resolved = case.pd(engine, shape.format(1)).resolved
    seasoned = Primitive(engine, resolved)
    for extent in EXTENTS:
        fresh = binding(Primitive(engine, resolved), case, shape.format(extent))
        assert binding(seasoned, case, shape.format(extent)) == fresh, extent
