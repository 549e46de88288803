"""The functions around a transformer's matmuls, as operators of PyTorch's."""

import itertools

import numpy as np
import pytest

import onedpy as od

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

pytestmark = pytest.mark.engines("cpu", "cuda")

HEADS, SIZE, LENGTH = 2, 16, 12
WIDTH = HEADS * SIZE
SEEDS = itertools.count()


class Block(torch.nn.Module):
    """Calls every function, and appends to the caches that it is given."""

    def forward(self, ids, table, cache, scales):
        positions = torch.arange(ids.shape[0], device=ids.device)
        x, sums = od.rms_norm(od.gather(table, ids), table[0], eps=0.25, residual=table[ids])
        query = x.view(1, -1, HEADS, SIZE).transpose(1, 2)
        query = od.rotary(query, table[:, :8].cos(), table[:, :8].sin(), positions)
        od.scatter(cache, positions, query, scales=scales, dynamic=True)
        mask, lengths = table[0, :LENGTH] > -1, positions[-1:] + 1
        options = {"key_lengths": lengths, "scales": {"key": scales, "value": scales}}
        mixed = od.attention(query, cache, cache, mask, window=3, softcap=2.5, **options)
        x = od.binary(mixed.transpose(1, 2).view(-1, WIDTH), sums, "add")
        od.softmax(od.eltwise(x, "relu", 0.125, post_ops=[("mul", 3)]), out=x)
        ranks = *od.top_k(od.log_softmax(x), 2), od.argmax(x, -1), od.reduce(x, "norm", p=3)
        return *od.layer_norm(x, dtype=torch.int8, axes=0), *ranks


def inputs(device, tokens):
    torch.manual_seed(next(SEEDS))
    ids = torch.randint(LENGTH, (tokens,), device=device)
    cache = torch.zeros(1, HEADS, LENGTH, SIZE, dtype=torch.int8, device=device)
    return ids, torch.randn(LENGTH, WIDTH, device=device), cache, cache[..., :1].float()


def export(*args):
    shapes = [{0: torch.export.Dim("tokens", max=LENGTH)}, None, None, None]
    return torch.export.export(Block(), args, dynamic_shapes=shapes).run_decompositions({}).module()


TRACERS = {
    "compile": lambda *_: torch.compile(Block(), fullgraph=True, backend="aot_eager"),
    "dynamic": lambda *_: torch.compile(Block(), fullgraph=True, backend="eager", dynamic=True),
    "make_fx": lambda *args: make_fx(Block(), tracing_mode="symbolic")(*args),
    "export": export,
}


def assert_runs_as_block(run, args):
    copies = [tensor.clone() for tensor in args]
    torch.testing.assert_close([*run(*args), *args], [*Block()(*copies), *copies], rtol=0, atol=0)
    assert args[2].any()


@pytest.mark.parametrize("trace", TRACERS.values(), ids=list(TRACERS))
def test_a_traced_block_computes_and_writes_what_the_eager_one_does(device, trace):
    torch.compiler.reset()
    traced = trace(*inputs(device, 5))
    for tokens in (5, 7):
        assert_runs_as_block(traced, inputs(device, tokens))


def test_every_call_passes_opcheck(device):
    calls = []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "onedpy":
                calls.append((target, tuple(map(list, args[:-1])) + args[-1:]))
            return super().call_function(target, args, kwargs)

    Recorder(make_fx(Block())(*inputs(device, 5))).run(*inputs(device, 5))
    assert [target.__name__ for target, _ in calls].count("call_.default") == 1
    assert len(calls) == 13
    for target, args in calls:
        torch.library.opcheck(target, args)


@pytest.mark.engines("cuda")
def test_a_cuda_graph_reads_its_inputs_anew(device):
    held, graph = inputs(device, 5), torch.cuda.CUDAGraph()
    Block()(*held)
    with torch.cuda.graph(graph):
        results = Block()(*held)
    for tensor, new in zip(held, inputs(device, 5), strict=True):
        tensor.copy_(new)
    assert_runs_as_block(lambda *_: graph.replay() or results, held)


def test_pythons_and_numpys_numbers_are_traced(device):
    def append(cache, row, position):
        return od.softmax(od.scatter(cache, position, row), axis)

    torch.compiler.reset()
    cache, row, axis = torch.zeros(4, 2, device=device), torch.ones(1, 2, device=device), 0
    compiled = torch.compile(append, fullgraph=True, backend="aot_eager")
    for position in (0, 2, 3):
        compiled(cache, row, position)
    assert cache[:, 0].tolist() == [1, 0, 1, 1]
    axis = np.int64(0)
    traced = make_fx(lambda cache: append(cache, row, 1))(cache.clone())
    assert traced(cache).eq(0.25).all()


def test_gradients_are_never_dropped(device):
    x, cache = torch.ones(2, 2, device=device), torch.ones(2, 2, device=device)
    weight, rows = torch.nn.Parameter(x[0].clone()), torch.arange(2, device=device)
    with pytest.raises(od.InvalidArgument, match="no gradients"):
        od.rms_norm(x, weight)
    for _ in range(3):  # A repeated call takes a shorter path.
        loss = (weight * cache).sum()
        od.scatter(cache, rows, x)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()


def test_a_repeated_call_still_notices_an_overlap(device):
    whole, rows = torch.zeros(8, 64, device=device), torch.arange(2, device=device)
    for _ in range(2):
        od.scatter(whole[:4], rows, whole[4:6])
    with pytest.raises(od.InvalidArgument, match="overlaps"):
        od.scatter(whole[:4], rows, whole[2:4])
