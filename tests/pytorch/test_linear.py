"""One layer: its values, and its life in eager, compiled and captured code."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import onedpy as od
from onedpy.torch import SCHEMES, QuantizedLinear, quantize_, set_accumulation
from tests.pytorch.support import (
    MLP,
    K,
    N,
    act_order_layer,
    assert_near,
    bits_per_weight,
    float_type,
    layer_of,
    simulated,
    tokens,
)

pytestmark = pytest.mark.engines("cpu", "cuda")

ONE_OF_EACH_KIND = ("w8a8", "w4a16")


def reference(linear, scheme, x):
    """On the CPU, since PyTorch's CUDA kernels divide by a number through its reciprocal."""
    with torch.no_grad():
        return simulated(copy.deepcopy(linear).cpu(), scheme, x.device)(x.cpu().float())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_matches_its_simulation(device, scheme):
    linear = nn.Linear(K, N).to(device, float_type(device))
    layer = QuantizedLinear.from_float(linear, scheme)
    for shape in ((K,), (1, K), (2, 35, K)):
        x = tokens(device, *shape)
        got = layer(x)
        assert (got.dtype, got.device) == (x.dtype, x.device)
        assert_near(got, reference(linear, scheme, x))
    assert layer(tokens(device, 0, K)).shape == (0, N)
    assert not list(layer.parameters())
    assert layer.packed.nbytes <= K * N * bits_per_weight(scheme) / 8


@pytest.mark.engines("cpu")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_odd_sizes_transposed_weights_and_zero_rows(device, scheme):
    linear = nn.Linear(131, 13, bias=False)
    linear.weight.data = linear.weight.data.T.contiguous().T
    linear.weight.data[3] = 0
    x = torch.randn(5, 131) * torch.tensor([[1], [0], [1e-3], [1e3], [1]])
    got = QuantizedLinear.from_float(linear, scheme)(x)
    assert not got[1].any() and not got[:, 3].any()
    for row, expected in zip(got, reference(linear, scheme, x), strict=True):
        assert_near(row, expected)


@pytest.mark.parametrize("scheme", ONE_OF_EACH_KIND)
def test_the_gate_is_fused(device, scheme):
    linear = nn.Linear(K, N).to(device, float_type(device))
    x, up = tokens(device, 7, K), tokens(device, N, 7).T
    expected = F.silu(reference(linear, scheme, x)) * up.cpu()
    assert_near(QuantizedLinear.from_float(linear, scheme)(x, up), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.bfloat16])
def test_casting_a_layer_leaves_its_scales(device, dtype):
    linear = nn.Linear(K, N, bias=False)
    layer = QuantizedLinear.from_float(linear, "w4a16").to(device, dtype)
    x = torch.randn(3, K).to(device, dtype)
    assert layer.state_dict()["scales"].dtype == torch.bfloat16
    assert_near(layer(x), reference(linear, "w4a16", x))


def test_an_f16_layer_gets_f16_scales():
    linear, x = nn.Linear(K, N).half(), torch.randn(3, K).half()
    layer = QuantizedLinear.from_float(linear, "w4a16")
    assert layer.state_dict()["scales"].dtype == torch.float16
    assert_near(layer(x), linear(x), 1 / 12)  # an even rounding to 16 levels is off by 1/15


def test_views_give_what_their_copies_do(device):
    layer, x = layer_of("w8a8", device), tokens(device, K + 1, K + 1)
    for view in (x[1:, 1:], x.T[:5, :K], x[0, 1:].expand(3, K), x.flatten()[1 : K + 1]):
        assert layer(view).equal(layer(view.clone(memory_format=torch.contiguous_format)))


def test_a_result_outlives_the_next_call(device):
    layer, x = layer_of("w8a8", device), tokens(device, 3, K)
    first = layer(x)
    kept = first.clone()
    layer(-x)
    assert first.equal(kept)


def test_a_dropped_layer_frees_its_weights(device):
    layer = layer_of("w4a16", device)
    layer(tokens(device, 1, K))
    storage = weakref.ref(layer.packed.untyped_storage())
    del layer
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize("scheme", SCHEMES)
def test_opcheck(device, scheme):
    layer = layer_of(scheme, device)
    for up in (None, tokens(device, 2, 3, N)):
        arguments = tokens(device, 2, 3, K), layer.packed, layer.bias, up, layer._key
        torch.library.opcheck(torch.ops.onedpy.linear, arguments)


def test_one_compiled_graph_serves_every_batch(device):
    model = nn.Sequential(MLP()).to(device, float_type(device))
    quantize_(model, "w8a8", fuse=MLP, progress=False)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    x = tokens(device, 5, K)
    assert compiled(x).equal(model(x))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (2, 33, 300):
            x = tokens(device, rows, K)
            assert compiled(x).equal(model(x))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_backward_is_refused(device, is_compiled):
    layer = layer_of("w8a8", device)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if is_compiled else layer
    x = tokens(device, 3, K).requires_grad_()
    y = run(x)
    assert y.equal(layer(x.detach()))
    with pytest.raises(RuntimeError, match="no backward pass"):
        y.sum().backward()


def test_a_call_that_ran_without_gradients_still_refuses_them(device):
    layer, x = layer_of("w8a8", device), tokens(device, 3, K).requires_grad_()
    with torch.no_grad():
        layer(x), layer(x)
    with pytest.raises(RuntimeError, match="no backward pass"):
        layer(x).sum().backward()


def test_a_tangent_is_refused(device):
    layer, x, up = layer_of("w8a8", device), tokens(device, 3, K), tokens(device, 3, N)
    with pytest.raises(RuntimeError, match="no forward-mode"):
        torch.func.jvp(layer, (x,), (x,))
    expected = layer(x, up)
    with forward_ad.dual_level():
        assert layer(x, up).equal(expected)
        with pytest.raises(RuntimeError, match="no forward-mode"):
            layer(x, forward_ad.make_dual(up, up))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_autocast_gives_what_it_gives_a_float_layer(device, dtype, is_compiled):
    model, x = nn.Sequential(MLP()).to(device), torch.randn(3, K, device=device)
    fused = quantize_(copy.deepcopy(model), "w8a16", fuse=MLP, progress=False)
    torch.compiler.reset()
    run = torch.compile(fused, fullgraph=True, backend="aot_eager") if is_compiled else fused
    assert run(x).dtype == torch.float32
    with torch.autocast(device.type, dtype):
        got, expected = run(x), model(x)
    assert got.dtype == expected.dtype == dtype
    assert_near(got, expected, 0.02)
    assert run(x).dtype == torch.float32


def test_inference_mode(device):
    with torch.inference_mode():
        layer, x = layer_of("w8a8", device), tokens(device, 3, K)
        expected = layer(x)
    assert layer(x.clone()).equal(expected)


@pytest.mark.engines("cuda")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_graph_follows_its_input_and_loaded_weights(device, scheme):
    layer, other, x = layer_of(scheme, device), layer_of(scheme, device), tokens(device, 4, K)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # with no warm-up
        y = layer(x)
    for source in (layer, other):
        x.copy_(tokens(device, 4, K))
        layer.load_state_dict(source.state_dict())
        graph.replay()
        assert y.equal(source(x))


@pytest.mark.engines("cuda")
def test_compiled_cuda_graphs(device):
    layer = layer_of("w8a8", device)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = tokens(device, 4, K)
        assert compiled(x).equal(layer(x))


@pytest.mark.engines("cuda")
def test_a_layer_runs_on_the_current_stream(device):
    layer, values = layer_of("w8a8", device), tokens(device, 4, K)
    expected, x = layer(values), torch.zeros_like(values)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.copy_(values)
        assert layer(x).equal(expected)


def test_a_layer_keeps_its_accumulation_mode(device, monkeypatch):
    asked, describe = [], od.matmul_pd
    monkeypatch.setattr(od, "matmul_pd", lambda *a, **k: asked.append(a[4]) or describe(*a, **k))
    linear = nn.Linear(K, 3 * N + 8).to(device, float_type(device))
    layer, x = QuantizedLinear.from_float(linear, "fp8_rowwise"), tokens(device, 5, K)
    strict, state = layer(x), copy.deepcopy(layer.state_dict())
    assert not asked[-1].is_relaxed
    set_accumulation(nn.Sequential(layer), "relaxed")
    assert_near(layer(x), strict)
    assert asked[-1].is_relaxed
    layer.load_state_dict(state)
    for same in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert "relaxed" in same._key and "relaxed" in repr(same)
        assert same(x).equal(layer(x))
    assert layer.state_dict()["format"].equal(state["format"])
    set_accumulation(layer, "strict")
    assert layer(x).equal(strict)


@pytest.mark.parametrize(
    ("mode", "reason"), [("fast", "mode must be"), ("relaxed", "no quantised")]
)
def test_an_accumulation_mode_is_not_ignored(mode, reason):
    with pytest.raises(od.InvalidArgument, match=reason):
        set_accumulation(nn.Linear(4, 4), mode)


def test_bad_inputs(device):
    layer, x = layer_of("w8a8", device), tokens(device, 3, K)
    for arguments, text in [
        ((x[:, 1:],), f"with {K} features"),
        ((x.int(),), "expected floats"),
        ((x, tokens(device, 1, N)), "up is"),
        ((x, tokens(device, 3, N).double()), "up is"),
        ((x.to("meta"),), "the input is on meta"),
    ]:
        with pytest.raises(od.InvalidArgument, match=text):
            layer(*arguments)


def test_an_act_order_layer_checks_its_input_and_compiles(device):
    layer, x = act_order_layer(device), tokens(device, 3, K)
    for wrong in (x[0, 0], x[:, 1:], x.repeat(1, 2)):
        with pytest.raises(od.InvalidArgument, match=f"with {K} features"):
            layer(wrong)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert compiled(x).equal(layer(x))


def test_weights_packed_for_another_device_are_refused(device):
    """As when a library moves a module's buffers itself."""
    layer, elsewhere = layer_of("w4a16", device), layer_of("w4a16").to("meta")
    elsewhere.packed, elsewhere.bias = layer.packed, layer.bias
    with pytest.raises(od.InvalidArgument, match=r"move layers with \.to"):
        elsewhere(tokens(device, 1, K))
