"""The functions under PyTorch's tracers, and on tensors that are not what they seem."""

import itertools
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import onedpy as od

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

pytestmark = pytest.mark.engines("cpu", "cuda")


@pytest.fixture
def randn(device):
    return lambda *shape: torch.randn(*shape, device=device)


class Layer(torch.nn.Module):
    def forward(self, x, w):
        data, scales, zero_points = od.quantize(x + 1, "u8", axes=0)
        y = od.matmul(
            data,
            od.reorder(w, "ba", dtype=torch.bfloat16),
            bias=0.5,
            scales={"src": scales, "weights": 0.25},
            zero_points={"src": zero_points},
            post_ops=[od.Eltwise("relu", 0.1), ("mul", w[0])],
            dtype="f32",
        )
        od.matmul(od.dequantize(data, scales, zero_points), w, post_ops=[od.Sum(0.5)], out=y)
        return y * 2


def export(x, w):
    rows = {"x": {0: torch.export.Dim("rows")}, "w": None}
    return torch.export.export(Layer(), (x, w), dynamic_shapes=rows).module()


TRACERS = {
    "compile": lambda x, w: torch.compile(Layer(), fullgraph=True, backend="aot_eager"),
    "make_fx": lambda x, w: make_fx(Layer())(x, w),
    "make_fx symbolic": lambda x, w: make_fx(Layer(), tracing_mode="symbolic")(x, w),
    "make_fx pre_dispatch": lambda x, w: make_fx(Layer(), pre_dispatch=True)(x, w),
    "export": export,
    "jit": lambda x, w: torch.jit.trace(Layer(), (x, w)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("trace", TRACERS.values(), ids=list(TRACERS))
def test_a_traced_function_computes_what_the_eager_one_does(randn, trace):
    torch.compiler.reset()
    traced = trace(randn(5, 32), randn(32, 16))
    for rows in (5, 7, 9):
        x, w = randn(rows, 32), randn(32, 16)
        assert traced(x, w).equal(Layer()(x, w))


def test_what_cannot_be_an_operator_breaks_the_graph_or_is_refused(randn, engine):
    def round_trip(x):
        return od.dequantize(*od.quantize(x, "s4")) + 1

    def execute(x):
        desc, y = od.MemoryDesc(x.shape, "f32"), torch.empty_like(x)
        od.reorder_pd(engine, desc, desc).create().execute(od.Stream(engine), {"src": x, "dst": y})
        return y

    x = randn(4, 32)
    assert torch.compile(round_trip, backend="aot_eager")(x).equal(round_trip(x))
    for function in (round_trip, execute):
        with pytest.raises(od.InvalidArgument, match="trace"):
            make_fx(function)(x)


def test_another_thread_may_import_during_a_compilation(randn, monkeypatch):
    def attend(x, lengths):
        return od.softmax(od.attention(x, x, x, x[0, 0, :, 0] > 0, key_lengths=lengths))

    def round_trip(x):
        """After the graph's break, it is traced with a `Memory` for its first argument."""
        return od.dequantize(*od.quantize(x, "s4"))

    def import_more():
        for number in itertools.count():
            if done.wait(0.002):
                return
            monkeypatch.setitem(sys.modules, f"imported_meanwhile_{number}", types.ModuleType(""))

    x, done = randn(1, 2, 4, 8), threading.Event()
    lengths = torch.tensor([3], device=x.device)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(import_more)
        try:
            got = torch.compile(attend, backend="eager", fullgraph=True)(x, lengths)
            broken = torch.compile(round_trip, backend="eager")(x)
        finally:
            done.set()
    assert got.equal(attend(x, lengths))
    assert broken.equal(round_trip(x))


def test_a_tangent_is_never_dropped(randn):
    x = randn(4, 4)
    od.matmul(x, x)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(od.InvalidArgument, match="tangent"):
        od.matmul(torch.autograd.forward_ad.make_dual(x, x), x)
    with pytest.raises(od.InvalidArgument):
        torch.func.jvp(lambda a: od.matmul(a, x), (x,), (x,))


LOOKALIKES = {
    "other values": lambda x: x + 1,
    "transposed": lambda x: x.T,
    "misaligned": lambda x: torch.cat([x[0, :1], x.flatten()])[1:].view(x.shape),
    "lazily negated": lambda x: x._neg_view(),
    "broadcast": lambda x: x[:1].expand(x.shape),
    "another type": lambda x: x.half(),
    "a parameter": torch.nn.Parameter,
}


@pytest.mark.parametrize("change", LOOKALIKES.values(), ids=list(LOOKALIKES))
@torch.no_grad()
def test_a_repeated_call_notices_what_differs_in_a_tensor_of_the_same_shape(randn, change):
    x, w = randn(16, 16).mul(4).round(), randn(16, 16).mul(4).round()
    for a in (x, x, change(x), change(x), x):
        assert od.matmul(a, w).equal((a.double() @ w.double()).float())


def test_a_call_that_ran_without_gradients_is_refused_with_them(randn):
    x = randn(4, 4).requires_grad_()
    with torch.no_grad():
        od.matmul(x, x), od.matmul(x, x)
    with pytest.raises(od.InvalidArgument, match="gradients"):
        od.matmul(x, x)


@pytest.mark.parametrize("kept_bytes", [0, 300])
def test_a_tensor_whose_storage_is_gone_is_refused(randn, engine, kept_bytes):
    whole, x = randn(3, 8, 8), randn(8, 8)
    freed, memory = whole[1], od.Memory.from_array(whole[1], engine)
    od.matmul(freed, x), od.matmul(memory, x)
    transposed = freed.T
    whole.untyped_storage().resize_(kept_bytes)
    for call in (
        lambda: od.matmul(freed, x),
        lambda: od.matmul(x, x, out=freed),
        lambda: od.dequantize(x, transposed),
        lambda: od.matmul(memory, x),
        lambda: od.Memory.from_array(freed, engine),
        memory.numpy,
    ):
        with pytest.raises(od.InvalidArgument, match="storage"):
            call()


def test_a_memory_follows_its_tensor_when_the_storage_moves(cpu):
    w = torch.ones(2, 512, 512)
    memory = od.Memory.from_array(w[1], cpu)
    part = od.Memory(memory.desc.submemory((1, 512), (3, 0)), cpu, memory)
    assert (od.reorder(memory).numpy() == 1).all()
    w.share_memory_()[1] = 2
    assert (od.reorder(memory).numpy() == 2).all()
    od.reorder(torch.full((1, 512), 7.0), out=part)
    assert (w[1, 3] == 7).all()


def test_autograd_learns_of_a_write_by_a_primitive(cpu):
    x, saved = torch.ones(4, requires_grad=True), torch.ones(4)
    y, desc = (x * saved).sum(), od.MemoryDesc((4,), "f32")
    copy = od.reorder_pd(cpu, desc, desc).create()
    copy.execute(od.Stream(cpu), {"src": torch.zeros(4), "dst": saved})
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.backward()
