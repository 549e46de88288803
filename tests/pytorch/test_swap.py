"""quantize_ and dequantize_: which layers they replace, and what they refuse."""

import copy
import functools
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import prune

import onedpy as od
from onedpy.torch import SCHEMES, GatedMLP, QuantizedLinear, dequantize_, load_, quantize_, summary
from tests.pytorch.support import (
    MLP,
    K,
    N,
    act_order_layer,
    assert_near,
    assert_same_state,
    float_type,
    layer_of,
    quantized,
    simulated,
    tokens,
)

pytestmark = pytest.mark.engines("cpu", "cuda")


def kinds(model):
    return [type(child) for child in model]


def test_the_filter_sees_names_and_layers(capsys):
    model = nn.Sequential(nn.Linear(K, N), nn.ReLU(), nn.Linear(N, K), nn.Linear(K, N)).eval()
    result = quantize_(model, "w8a8", filter=lambda name, m: name != "0" and m.in_features == K)
    assert result is model
    assert kinds(model) == [nn.Linear, nn.ReLU, nn.Linear, QuantizedLinear]
    assert not model[3].training
    assert "1/1" in capsys.readouterr().err


def test_a_shared_layer_stays_shared():
    model = nn.Sequential(*[nn.Linear(K, N)] * 2)
    quantize_(model, "w8a8", progress=False)
    assert isinstance(model[0], QuantizedLinear) and model[0] is model[1]


def test_fusing_changes_neither_values_nor_names():
    model, x = nn.Sequential(MLP()), torch.randn(9, K)
    expected = simulated(model, "w4a16")(x)
    unfused = quantize_(nn.Sequential(MLP()), "w4a16", progress=False)
    quantize_(model, "w4a16", fuse=MLP, progress=False)
    assert kinds(model) == [GatedMLP]
    assert_near(model(x), expected)
    unfused.load_state_dict(model.state_dict())
    assert_near(unfused(x), expected)


@pytest.mark.parametrize("make_gate", [act_order_layer, lambda: wrapped(layer_of("w4a16", "cpu"))])
def test_a_gate_that_shares_no_launch_still_applies_silu_itself(monkeypatch, make_gate):
    gate, up, x = make_gate(), layer_of("w4a16", "cpu"), torch.randn(9, K)
    expected = nn.functional.silu(gate(x)) * up(x)
    monkeypatch.delattr(nn.functional, "silu")
    assert_near(GatedMLP(gate, up, nn.Identity())(x), expected)


def wrapped(layer):
    """The layer with a `forward` of its own, as accelerate leaves it."""
    layer.forward = functools.partial(type(layer).forward, layer)
    return layer


def test_a_float_gate_is_not_fused():
    model = nn.Sequential(MLP())
    quantize_(model, "w8a8", fuse=MLP, filter=lambda name, _: "gate" not in name, progress=False)
    assert kinds(model) == [MLP]


@pytest.mark.parametrize(("size", "groups"), [(32, K // 32), (np.int64(100), 3), (2**30, 1)])
def test_group_size(size, groups):
    model, x = nn.Sequential(nn.Linear(K, N)), torch.randn(9, K)
    expected = model(x)
    quantize_(model, "w4a16", group_size=size, progress=False)
    assert model.state_dict()["0.scales"].shape == (N, groups)
    assert_near(model(x), expected, 1 / 12)  # an even rounding to 16 levels is off by 1/15


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"scheme": "int8"}, "not one of w8a8"),
        ({"scheme": "w8a8", "group_size": 64}, "has no group_size"),
        ({"scheme": "w4a16", "group_size": 0}, "positive"),
        ({"scheme": "w4a16", "group_size": True}, "positive"),
        ({"scheme": "w4a16", "group_size": -1}, "at least the number of inputs"),
        ({"scheme": "w8a8", "fuse": MLP, "filter": lambda name, _: name != "2"}, "1: .*SiLU"),
        ({"scheme": "w8a8", "fuse": nn.Sequential}, "3: .* must hold gate_proj"),
        ({"scheme": "w8a8", "fuse": True}, "fuse must be"),
        ({"scheme": "w8a8", "filter": "head"}, "filter must be"),
        ({"scheme": "w8a8"}, "2: weight must be finite"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(options, text):
    model = nn.Sequential(nn.Linear(K, N), MLP(nn.GELU()), nn.Linear(K, N), nn.Sequential())
    if "finite" in text:
        model[2].weight.data[1, 1] = torch.nan
    if "gate_proj" in text:
        model[1] = nn.ReLU()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(od.InvalidArgument, match=text):
        quantize_(model, **options)
    assert_same_state(model.state_dict(), before)


def test_a_lone_layer_cannot_be_swapped_in_place():
    with pytest.raises(od.InvalidArgument, match="from_float"):
        quantize_(nn.Linear(K, N), "w8a8")


def test_a_lone_mlp_cannot_be_fused_in_place():
    model = MLP()
    with pytest.raises(od.InvalidArgument, match="GatedMLP"):
        quantize_(model, "w8a8", fuse=MLP)
    assert type(model.gate_proj) is nn.Linear


def test_quantising_nothing_is_an_error():
    for model, options, text in [
        (nn.Sequential(nn.ReLU()), {}, "no float linear layer"),
        (quantized(nn.Sequential(MLP())), {}, "no float linear layer"),
        (nn.Sequential(MLP()), {"filter": lambda *_: False}, r"the filter \(3\)"),
        (nn.ModuleDict({"lm_head": nn.Linear(K, N)}), {}, r"output head \(1\)"),
    ]:
        with pytest.raises(od.InvalidArgument, match=f"nothing to quantise: .*{text}"):
            quantized(model, **options)


def language_model():
    experts = nn.ModuleDict({"gate": nn.Linear(K, 4), "experts": nn.ModuleList([MLP()])})
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(N, K),
            "gate": nn.Linear(K, N),  # It has no experts beside it.
            "moe": experts,
            "decoder": nn.Linear(K, N, bias=False),
            "lm_head": nn.Linear(K, N),
        }
    )
    model.decoder.weight = model.embed.weight
    return model


def test_heads_ties_and_routers_stay_unless_a_filter_asks(capsys):
    model = quantize_(language_model(), "w8a8")
    found = summary(model)
    assert {row.name: row.reason for row in found.rows if not row.scheme} == {
        "embed": "embedding",
        "moe.gate": "router",
        "decoder": "tied weight",
        "lm_head": "output head",
    }
    assert found.headline in capsys.readouterr().err and "tied weight" in str(found)
    left, total = (sum(p.numel() for p in m.parameters()) for m in (model, language_model()))
    assert found.fraction == pytest.approx(1 - (left - 4) / total)  # 4 layers, 1 parameter each
    assert found.bytes == sum(t.nbytes for t in (*model.parameters(), *model.buffers()))

    quantized(model, filter=lambda *_: True)
    assert [row.name for row in summary(model).rows if not row.scheme] == ["embed"]


class Renamed(nn.Linear):
    pass


class ByHand(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Clamped(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(max=1e6)


class Standardised(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight - self.weight.mean(1, True), self.bias)


class Optional(nn.Linear):
    def forward(self, x, residual=0):
        return super().forward(x) + residual


class Helpful(nn.Linear):
    def width(self):
        return self.out_features


def test_a_subclass_is_quantised_only_if_it_does_the_same(device):
    classes = [Renamed, ByHand, Clamped, Standardised, Optional, Helpful, nn.Linear]
    model = nn.Sequential(*(kind(K, N) for kind in classes)).to(device, float_type(device))
    model[-1].forward = lambda x: x
    assert kinds(quantized(model)) == [QuantizedLinear] * 2 + classes[2:]
    assert summary(model).rows[2].reason == "Clamped computes something else"
    with pytest.raises(od.InvalidArgument, match="Clamped computes something else"):
        QuantizedLinear.from_float(model[2], "w8a8")
    assert kinds(dequantize_(model)) == classes


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: prune.l1_unstructured(prune.l1_unstructured(m, "bias", 0.5), "weight", 0.5),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
    ],
)
def test_a_computed_weight_is_quantised_as_it_was_loaded(wrap):
    source, model = (nn.Sequential(wrap(nn.Linear(K, N))).eval() for _ in range(2))
    model.load_state_dict(source.state_dict())
    x = torch.randn(3, K)
    assert_near(quantized(model)(x), source(x), 0.01)
    loaded = load_(nn.Sequential(wrap(nn.Linear(K, N))), model.state_dict())
    assert loaded(x).equal(model(x))
    assert dequantize_(model).state_dict().keys() == {"0.weight", "0.bias"}


def test_hooks_and_attributes_follow_their_module():
    model, x, loads = nn.Sequential(MLP()), torch.randn(3, K), []
    plain = copy.deepcopy(model)
    mlp = model[0]
    handles = [
        mlp.register_forward_hook(lambda _, __, y: y + 1),
        mlp.gate_proj.register_forward_hook(lambda _, __, y: -y),
        mlp.up_proj.register_forward_pre_hook(lambda m, xs: xs[0] * m.factor),
    ]
    mlp.up_proj.register_buffer("factor", torch.tensor(3.0))
    mlp.down_proj.register_load_state_dict_pre_hook(lambda module, *_: loads.append(module))
    mlp.width, expected = N, model(x)
    del mlp
    quantized(model, fuse=MLP)
    assert kinds(model) == [GatedMLP] and model[0].width == N
    assert_near(model(x), expected, 0.01)
    model.load_state_dict(model.state_dict())
    assert loads == [model[0].down_proj]
    assert_near(dequantize_(model)(x), expected, 0.01)
    for handle in handles:
        handle.remove()
    assert_near(model(x), plain(x), 0.01)


def gated(self, x, middle=lambda gate, up: nn.functional.silu(gate) * up):
    return self.down_proj(middle(self.gate_proj(x), self.up_proj(x)))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: gated(self, x, lambda g, u: self.act_fn(g.clamp(max=3e4)) * u),
        lambda self, x: gated(self, x, lambda g, u: self.act_fn(g) * u.clamp(min=-7)),
        lambda self, x: gated(self, x, lambda g, u: self.act_fn(u) * g),
        lambda self, x: gated(self, x) + x,
        lambda self, x: gated(self, x * 1.01),
        lambda self, x: (gated(self, x), None),
        lambda self, x, mask=None: gated(self, x),
    ],
)
def test_fusing_what_computes_something_else_is_refused(device, forward):
    model = nn.Sequential(type("Other", (MLP,), {"forward": forward})()).to(device)
    with pytest.raises(od.InvalidArgument, match="0: to be fused it must"):
        quantized(model, fuse=MLP)
    assert type(model[0].gate_proj) is nn.Linear


@pytest.mark.parametrize("scheme", SCHEMES)
def test_dequantising_gives_the_rounded_weights(device, scheme):
    model = nn.Sequential(MLP()).to(device, float_type(device))
    rounded = simulated(copy.deepcopy(model).cpu(), scheme).state_dict()
    assert kinds(dequantize_(quantized(model, scheme, fuse=MLP))) == [MLP]
    assert model.state_dict().keys() == rounded.keys()
    for name, parameter in model.named_parameters():
        assert (parameter.dtype, parameter.device) == (float_type(device), device)
        assert_near(parameter, rounded[name])
    model(tokens(device, 3, K)).sum().backward()
    assert model[0].up_proj.weight.grad.any()


def test_a_model_still_has_a_parameter_that_tells_its_type_and_device(device):
    model = quantized(nn.Sequential(MLP())).to(device, torch.float16)
    with torch.device("meta"):
        swapped_in, assigned = nn.Sequential(MLP()), quantized(nn.Sequential(MLP()))
    load_(swapped_in, model.state_dict())
    assigned.load_state_dict(model.state_dict(), assign=True)
    for each in (model, swapped_in, assigned, copy.deepcopy(model)):
        assert {(p.dtype, p.device) for p in each.parameters()} == {(torch.float16, device)}


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_a_quantised_model_can_be_offloaded(device, offload_buffers):
    accelerate = pytest.importorskip("accelerate")
    model, x = quantized(nn.Sequential(MLP()).to(device)), torch.randn(3, K, device=device)
    expected = MLP.forward(model[0], x)  # Offloaded layers run one by one.
    accelerate.cpu_offload(model, device, offload_buffers)
    assert model(x).equal(expected) and model(x).equal(expected)


def assert_refused(model, text):
    with pytest.raises(od.InvalidArgument, match=text):
        quantized(model)
    assert not any(isinstance(module, QuantizedLinear) for module in model.modules())


def test_weights_with_no_values_are_refused():
    assert_refused(nn.Sequential(nn.Linear(K, N), nn.LazyLinear(N)), "1: weight is not initial")
    model = nn.Sequential(nn.Linear(K, N), nn.Linear(N, K))
    model[1].weight.untyped_storage().resize_(0)
    assert_refused(model, "1: weight has no storage")


def test_a_model_is_sharded_only_after_it_is_quantised(tmp_path, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        model = nn.Sequential(MLP())
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (1,)))
        assert_refused(model, "sharded by FSDP")
        assert_refused(model[0], "weight is a DTensor")

        model, x = quantized(nn.Sequential(MLP(), nn.LayerNorm(K))), torch.randn(3, K)
        expected = model(x)
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (1,)))
        model.load_state_dict(model.state_dict())
        assert model(x).equal(expected)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("where", ["cpu", "disk"])
def test_an_offloaded_model_is_refused(where, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, x = nn.Sequential(MLP(), MLP()), torch.randn(3, K)
    expected = model(x)
    if where == "cpu":
        accelerate.cpu_offload(model, torch.device("cpu"))
    else:
        accelerate.dispatch_model(model, {"0": "cpu", "1": "disk"}, offload_dir=tmp_path)
    assert_refused(model, "offloaded")
    assert model(x).equal(expected)


def test_accelerates_device_hooks_follow_their_layer(device):
    hooks = pytest.importorskip("accelerate.hooks")
    model, x = nn.Sequential(nn.Linear(K, N)), torch.randn(3, K)
    expected = model(x)
    hooks.add_hook_to_module(model[0], hooks.AlignDevicesHook(device))
    assert kinds(quantized(model)) == [QuantizedLinear]
    assert model[0]._old_forward.__self__ is model[0]
    assert_near(model(x), expected, 0.01)
