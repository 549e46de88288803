"""A router's softmax and top-k run in one kernel, wherever that is the same computation."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from onedpy.torch import dequantize_, routing
from tests.huggingface.models import WIDTH, experts_of, make
from tests.pytorch.support import assert_near, quantized

pytestmark = pytest.mark.engines("cpu", "cuda")


@pytest.fixture
def fused(monkeypatch):
    calls, top_k = [], routing.top_k
    monkeypatch.setattr(routing, "top_k", lambda *args: calls.append(args[2]) or top_k(*args))
    return calls


def routers(name, device, **changes):
    """A block after quantisation, its router, and a copy of that from before."""
    block = make(name, device, num_hidden_layers=2, **changes).model.layers[1].mlp
    router = getattr(block, "router", None) or block.gate
    router.weight.data.normal_(std=0.2)
    before = copy.deepcopy(router)
    return quantized(block), router, before


def assert_same_routing(got, expected):
    assert [t.dtype for t in got] == [t.dtype for t in expected]
    assert got[0].equal(expected[0]) and got[2].equal(expected[2])
    assert_near(got[1], expected[1])


@pytest.mark.parametrize(
    ("name", "changes", "calls"),
    [
        ("qwen3_moe", {"norm_topk_prob": True}, ["top"]),
        ("qwen3_moe", {"norm_topk_prob": False}, ["all"]),
        ("mixtral", {}, ["top"]),
        ("gpt_oss", {"num_experts_per_tok": 2}, ["top"]),
        ("deepseek_v3", {}, []),
    ],
)
@torch.no_grad()
def test_routers_give_what_they_gave(device, fused, name, changes, calls):
    block, router, before = routers(name, device, **changes)
    x = torch.randn(9, WIDTH, device=device)
    assert_same_routing(router(x), before(x))
    assert fused == calls
    assert_same_routing(pickle.loads(pickle.dumps(router))(x), before(x))
    dequantize_(block)
    assert type(router) is type(before)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("rows", [0, 1, 300])
@torch.no_grad()
def test_routers_in_bf16(device, fused, name, rows):
    """Logits tie, and may round either way, so the choices are judged by the router's own."""
    _, router, before = routers(name, device, norm_topk_prob=True, num_experts_per_tok=2)
    x = torch.randn(rows, WIDTH, device=device).bfloat16()
    logits, weights, indices = router.bfloat16()(x)
    assert_near(logits, before.bfloat16()(x)[0])
    assert logits.gather(1, indices).equal(logits.topk(2).values)
    assert_near(weights, logits.topk(2).values.float().softmax(1))
    assert fused == ["top"]


def test_other_settings_and_gradients_are_left_to_the_router(device, fused):
    _, router, before = routers("qwen3_moe", device)
    x = torch.randn(9, WIDTH, device=device)
    assert router(x)[1].requires_grad
    for name, value in (("top_k", 3), ("norm_topk_prob", not router.norm_topk_prob)):
        changed = [copy.deepcopy(module) for module in (router, before)]
        for module in changed:
            setattr(module, name, value)
        with torch.no_grad():
            assert_same_routing(*(module(x) for module in changed))
    assert not fused


class Router(nn.Module):
    top_k, temperature, keeps_logits = 2, 1.0, False

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(4, WIDTH)), nn.Parameter(torch.randn(4))

    def forward(self, x):
        logits = nn.functional.linear(x.to(self.weight.dtype), self.weight, self.bias)
        if self.keeps_logits:
            self.last = logits
        values, indices = logits.topk(self.top_k)
        return logits, (values / self.temperature).softmax(-1), indices


@pytest.mark.parametrize(
    ("change", "dtype", "calls"),
    [
        (lambda router: prune.identity(router, "bias"), torch.float32, ["top"]),
        (lambda router: setattr(router, "temperature", 3.0), torch.float32, []),
        (lambda router: None, torch.bfloat16, []),
    ],
)
@torch.no_grad()
def test_a_router_of_ones_own(device, fused, change, dtype, calls):
    block = quantized(nn.ModuleList([Router().to(device), experts_of("mixtral", device)]).eval())
    x = torch.randn(9, WIDTH, device=device, dtype=dtype)
    change(block[0])
    assert_same_routing(block[0](x), Router.forward(block[0], x))
    assert fused == calls


def test_a_router_with_side_effects_is_left_alone():
    block = nn.ModuleList([Router(), experts_of("mixtral")]).eval()
    block[0].keeps_logits = True
    assert type(quantized(block)[0]) is Router
