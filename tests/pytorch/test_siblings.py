"""Layers that read the same input run together, wherever that is the same computation."""

import copy
import functools
import logging
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from onedpy.torch import SCHEMES, QuantizedLinear, dequantize_, load_, siblings
from tests.pytorch.support import MLP, K, N, assert_near, float_type, quantized, tokens

pytestmark = pytest.mark.engines("cpu", "cuda")


def doubled(forward):
    @functools.wraps(forward)
    def wrapper(*args):
        return 2 * forward(*args)

    return wrapper


class Attention(nn.Module):
    def __init__(self, has_k_bias=True):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(K, K), nn.Linear(K, N, has_k_bias), nn.Linear(K, N)
        self.norm = nn.Tanh()

    def forward(self, x, scale=0.5):
        shape = *x.shape[:-1], K // N, N
        q = self.norm(self.q(x).view(shape)) * scale
        k, v = self.k(x).view(-1, N), self.v(x).flatten()
        return torch.cat([q.flatten(), k.flatten(), v])


class Rebinds(Attention):
    def forward(self, x):
        k = self.k(x)
        x = x * 2
        return k + self.v(x)


class Writes(Attention):
    def forward(self, x):
        return self.k(x) + x.mul_(2)[..., :N] + self.v(x)


class WritesAnAlias(Attention):
    def forward(self, x):
        alias = x.view(-1)
        k = self.k(x)
        alias += 1
        return k + self.v(x)


class WritesAnAliasOfAResult(Attention):
    def forward(self, x):
        q = self.q(x)
        x = (q, x)[0]
        k = self.k(x)
        q = q.add_(1)
        return k + self.v(x)


class PassesItOn(Attention):
    def forward(self, x):
        k = self.k(x)
        other = F.relu(x, True)
        return k + self.v(x) + other[..., :N]


class CallsAChildLikeAMethod(Attention):
    def __init__(self):
        super().__init__()
        self.squeeze = nn.ReLU(inplace=True)

    def forward(self, x):
        k, other = self.k(x), self.squeeze(x)
        return k + self.v(x) + other[..., :N]


class WritesThroughItself(Attention):
    def step(self, k):
        return self.state.add_(k.sum())[..., :N]

    def forward(self, x):
        self.state = x
        return self.step(self.k(x)) + self.v(x)


class HasOneLayerTwice(Attention):
    def __init__(self):
        super().__init__()
        self.v = self.k

    def forward(self, x):
        return self.k(x) + self.v(x)


class WritesAResult(Attention):
    def forward(self, x):
        return self.q(x).relu_()[..., :N] + self.v(x)


class GatesWithItsInput(Attention):
    def __init__(self):
        super().__init__()
        self.k = nn.Linear(K, K)

    def forward(self, x):
        return x.add_(self.q(x)) * self.k(x)


class NamesItsClass(Attention):
    def train(self, mode=True):
        return super(self.__class__, self).train(mode)


class Decorated(Attention):
    @torch.no_grad()
    @doubled
    def forward(self, x):
        return self.k(x) - self.v(x)


class Branches(Attention):
    def forward(self, x):
        k = self.k(x)
        return self.v(x) if self.training else k


class Inherits(Attention):
    def forward(self, x):
        self.__seen = self.k(x) - self.v(x)
        return super().forward(x) + self.__seen.sum()


class Functional(MLP):
    def forward(self, x):
        return self.down_proj(self.up_proj(x) * F.silu(self.gate_proj(x)))


@pytest.fixture
def joined(monkeypatch):
    """The number of layers in each joint call, and whether it was gated."""
    calls, run = [], siblings.run

    def record(layers, *args, is_gated=False):
        calls.append((len(layers), is_gated))
        return run(layers, *args, is_gated=is_gated)

    monkeypatch.setattr(siblings, "run", record)
    return calls


def model_of(module, device, scheme="w8a8"):
    return quantized(nn.Sequential(module).to(device, float_type(device)).eval(), scheme)


def apart(model, x):
    """The result of the module's own forward, which calls each layer by itself."""
    (module,) = model
    return getattr(module, "_plain_class", type(module)).forward(module, x)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("kind", "call"), [(Attention, (3, False)), (MLP, (2, True))])
def test_every_scheme_at_every_height(device, joined, scheme, kind, call):
    model = model_of(kind(), device, scheme)
    if kind is MLP:
        model[0].down_proj = nn.Identity()  # It would round the activations again.
    for shape in ((1,), (2, 5), (30,), (60,), (300,), (0,)):
        x = tokens(device, *shape, K)
        assert_near(model(x), apart(model, x))
    assert joined == [call] * 6


@pytest.mark.parametrize(
    "kind",
    [
        Rebinds,
        Writes,
        WritesAnAlias,
        WritesAnAliasOfAResult,
        PassesItOn,
        CallsAChildLikeAMethod,
        WritesThroughItself,
        HasOneLayerTwice,
        GatesWithItsInput,
        NamesItsClass,
        Branches,
    ],
)
def test_layers_stay_apart_unless_their_input_is_provably_the_same(device, joined, kind):
    model, x = model_of(kind(), device), tokens(device, 3, K)
    with torch.inference_mode():
        assert model(x.clone()).equal(apart(model, x.clone()))
    assert not joined and type(model[0]) is kind


@pytest.mark.parametrize(
    ("module", "calls"),
    [
        (Inherits, [(2, False)]),
        (Decorated, [(2, False)]),
        (lambda: MLP(F.silu), [(2, True)]),
        (Functional, [(2, True)]),
        (lambda: MLP(nn.GELU()), [(2, False)]),
        (lambda: Attention(has_k_bias=False), [(3, False)]),
    ],
)
def test_other_spellings(device, joined, module, calls):
    model, x = model_of(module(), device, "w8a16"), tokens(device, 3, K)
    assert_near(model(x), apart(model, x))
    assert joined == calls


def test_the_input_is_quantised_once(device, caplog, monkeypatch):
    monkeypatch.setenv("ONEDPY_VERBOSE", "1")
    model = model_of(Attention(), device, "fp8_rowwise")
    caplog.clear()
    with caplog.at_level(logging.INFO, "onedpy"):
        model.half()(tokens(device, 7, K).half())
    runs = [line.split(",")[2] for line in caplog.messages if ",exec," in line]
    assert runs == ["reorder", "matmul", "matmul", "matmul"]


@pytest.mark.engines("cuda")
@pytest.mark.parametrize(
    ("scheme", "kernels"), [("w4a16", ["matmul"]), ("w8a8", ["quantize", "matmul"])]
)
def test_few_rows_take_one_matmul(device, scheme, kernels):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("only our tensor-core kernels share a launch")
    model, x = model_of(Attention(), device, scheme), tokens(device, 2, K)
    model(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        model(x)
        torch.cuda.synchronize()
    assert [e.name for e in profile.events() if e.name in ("quantize", "matmul")] == kernels


def test_layers_in_different_schemes(device, joined):
    model = nn.Sequential(Attention()).to(device, float_type(device))
    for name, scheme in (("0.q", "w8a8"), ("0.k", "w4a16"), ("0.v", "fp8_blockwise")):
        quantized(model, scheme, filter=lambda other, _, name=name: other == name)
    x = tokens(device, 3, K)
    assert model(x).equal(apart(model, x))
    assert joined == [(3, False)]


@pytest.mark.parametrize("member", ["gate_proj", "up_proj", "act_fn"])
def test_later_hooks_and_replacements_are_honoured(device, member):
    model, x = model_of(MLP(), device, "w8a16"), tokens(device, 3, K)
    before, original = model(x), getattr(model[0], member)
    with original.register_forward_hook(lambda module, args, output: -output):
        assert_near(model(x), apart(model, x))
    setattr(model[0], member, nn.Sequential(original, nn.Tanh()))
    assert_near(model(x), apart(model, x))
    setattr(model[0], member, original)
    assert model(x).equal(before)


def test_a_patch_of_the_layers_class_is_honoured(device, monkeypatch):
    model = model_of(Attention(), device)
    monkeypatch.setattr(QuantizedLinear, "forward", lambda self, x: x.new_zeros(self.out_features))
    assert not model(tokens(device, K)).any()


def test_a_replacement_may_return_its_input(device):
    model, x = model_of(WritesAResult(), device), tokens(device, 3, K)
    model[0].q = nn.Identity()
    assert model(x.clone()).equal(apart(model, x.clone()))


def test_a_bound_forward_outlives_the_overlay(device):
    model, x = model_of(MLP(), device), tokens(device, 3, K)
    forward = model[0].forward
    assert dequantize_(model)(x).equal(forward(x))


def test_each_class_has_its_own_limit_of_graphs(device):
    torch.compiler.reset()
    for kind in (Attention, MLP, Functional):
        (module,) = model_of(kind(), device, "w8a16")
        module.compile(fullgraph=True, dynamic=False, backend="eager")
        for rows in range(1, 5):
            assert module(tokens(device, rows, K)).isfinite().all()


def test_a_later_patch_of_the_class_is_honoured(device, monkeypatch):
    model = model_of(MLP(), device)
    monkeypatch.setattr(MLP, "forward", lambda self, x: "patched")
    assert model(None) == "patched"


def test_the_module_keeps_its_names_and_copies(device, joined):
    floats = nn.Sequential(Attention()).to(device, float_type(device))
    model, x = quantized(copy.deepcopy(floats)), tokens(device, 3, K)
    assert isinstance(model[0], Attention) and type(model[0]).__name__ == "Attention"
    assert floats.state_dict().keys() <= model.state_dict().keys()
    expected = model(x)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for other in (*copies, load_(floats, model.state_dict())):
        assert other(x).equal(expected)
    assert len(joined) == 4
    assert type(dequantize_(model)[0]) is Attention


@pytest.mark.parametrize("kind", [Attention, MLP])
def test_tracers_autocast_and_autograd(device, kind):
    model, x = model_of(kind(), device, "w8a16"), tokens(device, 3, K)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert compiled(x).equal(model(x))
    assert torch.export.export(model, (x,)).module()(x).equal(model(x))
    with warnings.catch_warnings(action="ignore"):
        assert torch.jit.trace(model, x)(x).equal(model(x))
        assert_near(torch.vmap(model)(x[None])[0], model(x))
    with torch.autocast(device.type, torch.float16):
        assert_near(model(x), apart(model, x), 2e-3)
        assert model(x).dtype == torch.float16
    for function in (model, compiled):
        with pytest.raises(RuntimeError, match="no backward pass"):
            function(x.clone().requires_grad_()).sum().backward()


@pytest.mark.slow
def test_inductor_compiles_joint_calls(device):
    model = quantized(nn.Sequential(MLP(), Attention()).to(device), "w8a16")
    x = torch.randn(3, K, device=device)
    torch.compiler.reset()
    with torch.no_grad():
        assert_near(torch.compile(model, fullgraph=True)(x), model(x))
