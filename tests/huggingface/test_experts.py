"""Quantised experts, against the same sum taken one expert at a time."""

import copy
import io

import pytest
import torch
from torch import nn

import onedpy as od
from onedpy.torch import SCHEMES, QuantizedExperts, dequantize_, summary
from tests.huggingface.models import WIDTH, experts_of, logits, make, routing
from tests.pytorch.support import assert_near, assert_same_state, example, float_type, quantized

pytestmark = pytest.mark.engines("cpu", "cuda")

GATES = {
    "qwen3_moe": lambda both: nn.functional.silu(both[:, :WIDTH]) * both[:, WIDTH:],
    "gpt_oss": lambda both: gpt_oss_gate(both[:, 0::2], both[:, 1::2]),
}


def gpt_oss_gate(gate, up, limit=0.2):
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + 1) * gate * torch.sigmoid(1.702 * gate)


def expected_sum(name, experts, scheme, x, index, weights):
    """In f32, from the rounded weights, with each input rounded as the scheme does."""
    (floats,) = dequantize_(nn.Sequential(copy.deepcopy(experts))).float()
    _, round_input = example["SIMULATIONS"][scheme]

    def project(member, expert, rows):
        weight, bias = getattr(floats, member)[expert], getattr(floats, f"{member}_bias", None)
        product = round_input(rows) @ (weight if floats.is_transposed else weight.T)
        return product if bias is None else product + bias[expert]

    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in index[index < len(floats.down_proj)].unique():
        tokens, slots = (index == expert).nonzero(as_tuple=True)
        middle = GATES[name](project("gate_up_proj", expert, x[tokens].float()))
        terms = project("down_proj", expert, middle) * weights[tokens, slots, None]
        total.index_add_(0, tokens, terms)
    return total


def tolerance(scheme, device):
    """In bf16 an activation may round to a neighbouring code before the down projection."""
    if float_type(device) == torch.float32:
        return 1e-3 if "a8" in scheme or scheme.startswith("fp8_") else 1e-5
    return 2**-4 if "fp8" in scheme else 2**-6


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", GATES)
def test_every_scheme(device, name, scheme):
    floats = experts_of(name, device)
    (experts,) = quantized(nn.Sequential(copy.deepcopy(floats)), scheme)
    assert isinstance(experts, QuantizedExperts) and isinstance(experts, type(floats))
    for tokens in (1, 37):
        arguments = routing(device, tokens)
        got = experts(*arguments)
        assert_near(got, expected_sum(name, experts, scheme, *arguments), tolerance(scheme, device))
        assert_near(got, floats(*arguments), 0.25 if "4" in scheme else 0.08)
        assert experts(*arguments).equal(got)


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8", "nvfp4"])
@pytest.mark.parametrize("tokens", [0, 3, 300])
def test_512_experts_with_empty_ones_and_other_ranks(device, scheme, tokens):
    (experts,) = quantized(nn.Sequential(experts_of("qwen3_moe", device, 512)), scheme)
    x, index, weights = routing(device, tokens, 512, top_k=8)
    index[:, 0], index[::2, 1], index[:1] = 511, 512, 600
    weights[index >= 512] = torch.nan  # Whatever another rank's slot holds, it adds nothing.
    got = experts(x, index, weights)
    expected = expected_sum("qwen3_moe", experts, scheme, x, index, weights)
    assert_near(got, expected, tolerance(scheme, device))
    assert not got[:1].any()


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8"])
def test_a_nan_stays_in_its_token(device, scheme):
    (experts,) = quantized(nn.Sequential(experts_of("gpt_oss", device)), scheme)
    x, index, weights = routing(device, 5)
    x[2, 7] = torch.nan
    assert experts(x, index, weights).isnan().any(1).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("name", GATES)
def test_one_compiled_graph_takes_any_routing(device, name):
    (experts,) = quantized(nn.Sequential(experts_of(name, device)), "w4a16")
    torch.compiler.reset()
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*routing(device, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        arguments = routing(device, 9)
        assert_near(compiled(*arguments), experts(*arguments))


def test_an_exported_program_takes_any_number_of_tokens(device):
    (experts,) = quantized(nn.Sequential(experts_of("qwen3_moe", device)))
    shapes = [{0: torch.export.Dim("tokens")}] * 3
    program = torch.export.export(experts, routing(device, 5), dynamic_shapes=shapes).module()
    arguments = routing(device, 9)
    assert program(*arguments).equal(experts(*arguments))


@pytest.mark.slow
@torch.no_grad()
def test_inductor_compiles_a_whole_block(device):
    block = quantized(make("qwen3_moe", device).model.layers[0].mlp, "w8a8")
    x = torch.randn(2, 5, WIDTH, device=device)
    torch.compiler.reset()
    assert_near(torch.compile(block, fullgraph=True)(x), block(x))


@pytest.mark.engines("cuda")
@pytest.mark.parametrize("scheme", ["w4a16", "fp8_blockwise", "nvfp4"])
def test_a_cuda_graph_follows_new_routing(device, scheme):
    (experts,) = quantized(nn.Sequential(experts_of("gpt_oss", device)), scheme)
    arguments, graph = routing(device, 9), torch.cuda.CUDAGraph()
    experts(*arguments)
    with torch.cuda.graph(graph):
        result = experts(*arguments)
    for old, new in zip(arguments, routing(device, 9), strict=True):
        old.copy_(new)
    graph.replay()
    assert result.equal(experts(*arguments))


def test_copies_and_pickles(device):
    (experts,) = quantized(nn.Sequential(experts_of("gpt_oss", device)), "nvfp4")
    arguments, file = routing(device, 5), io.BytesIO()
    torch.save(experts, file)
    file.seek(0)
    for other in (copy.deepcopy(experts), torch.load(file, "cpu", weights_only=False)):
        assert_same_state(other.state_dict(), experts.state_dict())
        assert other.to(device)(*arguments).equal(experts(*arguments))


def test_bad_routing_is_refused(device):
    (experts,) = quantized(nn.Sequential(experts_of("qwen3_moe", device)))
    x, index, weights = routing(device, 5)
    for bad in ((x[1:], index, weights), (x, weights, weights), (x, index, weights[:, :1])):
        with pytest.raises(od.InvalidArgument, match="experts take"):
            experts(*bad)
    with pytest.raises(od.InvalidArgument, match="the input is"):
        experts(x[:, 1:], index, weights)


def test_a_filter_may_leave_the_experts_in_float(device):
    model = make("mixtral", device)
    expected = logits(model)
    quantized(model, filter=lambda name, layer: "experts" not in name and layer.in_features > 1)
    assert summary(model).fraction < 0.5
    assert summary(quantized(model)).fraction > 0.9
    assert_near(logits(model), expected, 0.03)
