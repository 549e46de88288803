"""The row kernels, at sizes that cross each block, piece, segment, chunk and task."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

import onedpy as od
from onedpy.backends.cpu import tiling
from onedpy.backends.cpu.reference import Evaluate
from tests.support import (
    Binary,
    Gaps,
    LayerNorm,
    Param,
    Reduction,
    Rotary,
    Scatter,
    Side,
    Softmax,
    Sum,
    Trial,
    check_parts,
)
from tests.support.routing import MD, run

BOTH = (0, 1)


def verify(engine, impl, case, *shapes, **options):
    """Run just one instruction set, on more threads than the tasks divide by."""
    od.set_num_threads(3)
    for shape in shapes:
        trial = Trial(engine, case, shape, **options)
        trial.run(trial.pd(impl))


CASES = {
    "softmax of short rows, and of long ones in dst": (Softmax("f32:f32"), "3001x21", "5x8219"),
    "softmax whose post-op reads dst": (Softmax("f32:f32", post_ops=[Sum()]), "5x8219"),
    "softmax abreast": (Softmax("bf16:f32", axis=1), "2x21x1100", "2x700x300"),
    "softmax over merged axes": (Softmax("f32:f32", axis=1, log=True), "3x21x37x35"),
    "norm abreast": (LayerNorm("f32:f32", "ba:ba", gamma="f32", residual="f32"), "300x333"),
    "norm with more groups than lanes": (
        LayerNorm("bf16:s8", scales={"dst": Param(BOTH, "f32", (1, 32), dynamic=True)}),
        "130x570",
    ),
    "norm whose rows share bytes": (LayerNorm("f32:s4", scales={"dst": Param()}), "3001x33"),
    "pieces of an outer axis": (Reduction("f32:f32", (Gaps("abc", 1), None)), "70x2x1001:1x2x1"),
    "pieces abreast": (Reduction("bf16:f32", alg="mean"), "777x1100:1x1100", "600x3x40:1x3x40"),
    "pieces of integers": (Reduction("s8:s32"), "2x70001:2x1"),
    "blocks that start within a group": (
        Reduction("f32:f32", "ab:Ab16a", scales={"dst": Param(BOTH, "f32", (16, 1))}),
        "48x3001:48x1",
    ),
    "axes that a post-op keeps apart": (
        Reduction("f32:f32", alg="max", post_ops=[Binary("add", Param(1))]),
        "40x50x19:40x50x1",
    ),
    "rotary whose halves start within a group": (
        Rotary("s8:bf16:f32", scales={"src": Param(BOTH, "f32", (1, 16))}),
        "700x64:700x20",
    ),
    "interleaved rotary": (Rotary("f16:f16:f16", interleaved=True), "700x64:700x29"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_edges_of_the_walks(cpu, impl, name):
    verify(cpu, impl, *CASES[name])


@pytest.mark.parametrize("shift", [0, 1])
def test_stores_that_bypass_the_caches(cpu, impl, monkeypatch, shift):
    monkeypatch.setattr(tiling, "NONTEMPORAL_BYTES", 1)
    verify(cpu, impl, LayerNorm("f32:f32", rms=True, residual="f32"), "41x2051", shift=shift)
    verify(cpu, impl, Softmax("f32:f32"), "41x2052", shift=shift)


def test_a_batch_of_one_merges_no_axes_of_an_invariant_sum(cpu):
    case = Reduction("f32:f32", runtime="b", options={"batch_invariant": True})
    part = dict.fromkeys(("src", "dst"), np.s_[:, :1])
    check_parts(cpu, case, "37x3x50:1x3x1", {"37x1x50:1x1x1": part})


def test_a_scatter_in_order_is_not_shared_between_threads(cpu, best):
    case = Scatter("f32:f32", indices=Side("a", "s32"), options={"deterministic": True})
    verify(cpu, best, case, "4000x64:5")


@pytest.mark.parametrize(("n", "k"), [(257, 257), (140001, 1), (140001, 40)])
def test_top_k_across_chunks(cpu, impl, n, k):
    rng = np.random.default_rng(n)
    values = np.stack([rng.integers(-50, 50, n), np.arange(n), np.full(n, -(2**31))])
    top = MD((3, k), "s32")
    got = run(od.top_k_pd(cpu, MD((3, n), "s32"), top, top, impl=impl), src=values)
    np.testing.assert_array_equal(got["indices"], np.argsort(-values, kind="stable")[:, :k])
    np.testing.assert_array_equal(got["dst"], -np.sort(-values)[:, :k])


def before_a_forbidden_page(dims, dtype):
    """An array of ones, after whose last byte any access faults."""
    pages, size = mmap.mmap(-1, 2 * mmap.PAGESIZE), np.prod(dims) * np.dtype(dtype).itemsize
    both = np.frombuffer(pages, np.uint8)
    second = ctypes.c_void_p(both.ctypes.data + mmap.PAGESIZE)
    assert not ctypes.CDLL(None).mprotect(second, mmap.PAGESIZE, 0)
    array = both[mmap.PAGESIZE - size : mmap.PAGESIZE].view(dtype).reshape(dims)
    array[...] = 1
    return array


@pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_tail_touches_nothing_past_its_tensor(cpu, impl, stream, dtype):
    x, cos, sin = (before_a_forbidden_page(dims, dtype) for dims in ((3, 22), (3, 11), (3, 11)))
    desc, table = MD(x.shape, dtype), MD(cos.shape, dtype)
    rotary = od.rotary_pd(cpu, desc, table, desc, interleaved=True, impl=impl).create()
    rotary.execute(stream, {"src": x, "cos": cos, "sin": sin, "dst": x})
    assert x.tolist() == [[0, 2] * 11] * 3
    norm = od.layer_norm_pd(cpu, desc, desc, eps=0, impl=impl).create()
    norm.execute(stream, {"src": x, "dst": x})
    assert x.tolist() == [[-1, 1] * 11] * 3


def test_a_recorded_token_never_returns_to_python(cpu, stream, monkeypatch):
    row, table, index = MD((1, 8), "f32"), MD((5, 4), "f32"), MD((1,), "s32")
    per_row = od.Attr({"dst": od.Scales(1, dynamic=True)})
    pds = [
        od.gather_pd(cpu, MD((5, 8), "f32"), index, row),
        od.layer_norm_pd(cpu, row, row, rms=True),
        od.rotary_pd(cpu, row, table, row, positions_md=index),
        od.scatter_pd(cpu, row, index, MD((5, 8), "f32")),
        od.scatter_pd(cpu, row, index, MD((5, 8), "s8"), per_row),
        od.top_k_pd(cpu, row, MD((1, 1), "f32"), MD((1, 1), "s32")),
    ]
    assert {pd.impl for pd in pds[:4]} == {"cpu:small"}
    calls = [(pd.create(), {n: od.Memory(pd.desc(n), cpu) for n in pd.args}) for pd in pds]
    calls[-1][1]["src"].write(np.eye(8)[[6]])
    monkeypatch.setattr(Evaluate, "closure", lambda *_: pytest.fail("NumPy ran"))
    with stream.capture() as recording:
        for primitive, args in calls:
            primitive.execute(stream, args)
    recording.replay(stream)
    assert calls[-1][1]["indices"].numpy() == 6


@pytest.mark.parametrize("layout", ["ab", "ba"])
@pytest.mark.parametrize("kind", ["softmax", "sum"])
def test_scratch_grows_with_the_dims(cpu, best, kind, layout):
    src, attr = MD((od.RUNTIME, od.RUNTIME), "f32", layout), od.Attr(scratchpad="user")
    if kind == "softmax":
        pd = od.softmax_pd(cpu, src, src, attr, impl=best)
    else:
        pd = od.reduction_pd(cpu, src, MD((od.RUNTIME, 1), "f32"), attr, alg="sum", impl=best)
    extents = 1, 2, 17, 129, 513, 2048, 2049, 70000
    sizes = [
        [pd.desc("scratchpad", src=MD((m, n), "f32", layout)).size for n in extents]
        for m in extents
    ]
    assert (np.diff(sizes, axis=0) >= 0).all() and (np.diff(sizes, axis=1) >= 0).all()
