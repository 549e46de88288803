"""The stored format: saving, loading, moving and copying."""

import copy
import io
import json

import pytest
import torch
from torch import nn

from onedpy.torch import SCHEMES, QuantizedLinear, quantize_
from tests.pytorch.support import (
    MLP,
    K,
    N,
    assert_near,
    assert_same_state,
    layer_of,
    saved_layers,
    tokens,
)

safetensors = pytest.importorskip("safetensors.torch")

pytestmark = pytest.mark.engines("cpu", "cuda")

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def header(state):
    return json.loads(bytes(state["format"].tolist()))


def documented_weight(state):
    """The [N, K] weight, read as docs/pytorch.md says."""
    fields = header(state)
    scheme, k, n = fields["scheme"], fields["in_features"], fields["out_features"]
    codes, scales = state["qweight"].cpu(), state["scales"].cpu().float()
    if codes.dtype == torch.uint8:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)[:, :k]
    if scheme == "mxfp4":
        codes, scales = FP4[codes.long()], torch.exp2(scales - 127)
    rows = torch.arange(n)[:, None] // (128 if scheme == "fp8_blockwise" else 1)
    columns = torch.arange(k) // (fields["group_size"] or k)
    zero_points = state["zero_points"].cpu()[rows, columns] if "zero_points" in state else 0
    return (codes.float() - zero_points) * scales[rows, columns]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_saved_on_one_device_loads_on_the_cpu(device, scheme, tmp_path):
    layer, loaded = layer_of(scheme, device), layer_of(scheme).to(tokens(device, 1).dtype)
    safetensors.save_file(layer.state_dict(), tmp_path / "layer")
    state = safetensors.load_file(tmp_path / "layer")
    loaded.load_state_dict(state)
    assert_same_state(loaded.state_dict(), layer.state_dict())
    assert header(state)["version"] == 1
    # One-hot tokens survive quantisation, and read the weight out.
    weight = loaded.float()(torch.eye(K)) - loaded.bias
    assert_near(weight.T, documented_weight(state))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_moving_and_copying(device, scheme):
    layer, x = layer_of(scheme, device), tokens(device, 3, K)
    expected, file = layer(x), io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    pickled = torch.load(file, map_location="cpu", weights_only=False)
    for other in (copy.deepcopy(layer), copy.deepcopy(layer).cpu(), pickled):
        assert other.to(device).packed.data_ptr() != layer.packed.data_ptr()
        assert other(x).equal(expected)


@pytest.mark.engines("cpu")
def test_version_1_still_loads(device):
    """The file is never rewritten."""
    saved = saved_layers("format_1")
    assert saved.keys() == {*SCHEMES, "act_order", "static"}
    for state in saved.values():
        x, expected, fields = state.pop("x"), state.pop("y"), header(state)
        layer = layer_of(fields["scheme"], k=fields["in_features"], n=fields["out_features"])
        layer.load_state_dict(state)
        assert_near(layer(x), expected)
        assert_same_state(layer.state_dict(), state)


@pytest.mark.parametrize("assign", [False, True])
def test_loading_needs_no_float_weights(device, assign):
    model = quantize_(nn.Sequential(MLP()), "w4a16", group_size=64, progress=False).to(device)
    with torch.device("meta"):
        loaded = quantize_(nn.Sequential(MLP()), "w4a16", progress=False)
        assert loaded(torch.empty(2, K)).shape == (2, K)
    if not assign:
        loaded.to_empty(device=device)
    loaded.load_state_dict(model.state_dict(), assign=assign)
    assert_same_state(loaded.state_dict(), model.state_dict())
    assert loaded[0].up_proj.packed.equal(model[0].up_proj.packed)


def test_shared_memory_moves_the_buffer():
    layer, x = layer_of("w4a16"), torch.randn(2, K)
    expected = layer(x)
    assert layer.share_memory().packed.is_shared()
    assert layer(x).equal(expected)


def with_header(**changes):
    def edit(state):
        text = json.dumps(header(state) | changes)
        state["format"] = torch.tensor(list(text.encode()), dtype=torch.uint8)

    return edit


@pytest.mark.parametrize(
    ("edit", "text"),
    [
        (with_header(version=2), "has version 2"),
        (with_header(scheme="mxfp4", group_size=32, scale_dtype="e8m0"), "expected .'w4a16'"),
        (with_header(scale_dtype="f32"), "no scales of"),
        (with_header(colour="red"), "not a layer's header"),
        (lambda s: s.update(format=torch.ones(3)), "not a layer's header"),
        (lambda s: s.pop("format"), "without a format"),
        (lambda s: s.pop("zero_points"), "needs zero_points"),
        (lambda s: s.update(scales=s["scales"].float()), "expected torch.bfloat16"),
        (lambda s: s.update(qweight=s["qweight"][1:]), f"uint8 of shape .{N}, {K // 2}"),
        (lambda s: s["zero_points"].fill_(16), "at most 15"),
        (lambda s: s["scales"].fill_(torch.inf), "finite"),
        (lambda s: s.update(input_order=torch.ones(K).int()), "each input feature once"),
        (lambda s: s.update(input_scale=torch.ones(1)), "takes no input_scale"),
    ],
)
def test_a_bad_state_changes_nothing(edit, text):
    layer, state = layer_of("w4a16"), layer_of("w4a16").state_dict()
    before = copy.deepcopy(layer.state_dict())
    edit(state)
    with pytest.raises(RuntimeError, match=text):
        layer.load_state_dict(state)
    assert_same_state(layer.state_dict(), before)


def test_a_float_state_does_not_load():
    linear = nn.Linear(K, N)
    layer = QuantizedLinear.from_float(linear, "w8a8")
    missing, unexpected = layer.load_state_dict(linear.state_dict(), strict=False)
    assert (missing, unexpected) == (["format", "qweight", "scales"], ["weight"])
