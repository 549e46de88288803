"""peft's adapters on quantised models."""

import copy
import pickle

import pytest
import torch
from torch import nn

import onedpy as od
from onedpy.torch import QuantizedLinear, dequantize_, load_
from tests.huggingface.models import logits, make, saved
from tests.pytorch.support import assert_near, quantized
from tests.support.harness import run_python

peft = pytest.importorskip("peft")
pytestmark = [
    pytest.mark.engines("cpu", "cuda"),
    pytest.mark.filterwarnings(
        "ignore:fan_in_fan_out", "ignore:.*target_parameters", "ignore:Unsupported layer"
    ),
]


def lora(*targets, **options):
    return peft.LoraConfig(target_modules=list(targets), **options)


def trained(floats, config):
    """A copy of the model with an adapter whose weights are far from their first values."""
    adapted = peft.get_peft_model(copy.deepcopy(floats), config).eval()
    for parameter in adapted.parameters():
        parameter.data += torch.randn_like(parameter) / 10 * parameter.requires_grad
    return adapted


@pytest.mark.parametrize(("name", "target"), [("llama", "gate_proj"), ("gpt2", "c_attn")])
@pytest.mark.parametrize("use_dora", [False, True])
def test_lora_runs_and_merges_only_in_float(device, name, target, use_dora):
    config = peft.LoraConfig(target_modules=[target], init_lora_weights=False, use_dora=use_dora)
    model = peft.get_peft_model(make(name, device), config).eval()
    expected = logits(model)
    quantized(model)
    kinds = {n.partition(target)[2]: type(m) for n, m in model.named_modules()}
    assert (kinds[".base_layer"], kinds[".lora_A.default"]) == (QuantizedLinear, nn.Linear)
    got = logits(model)
    assert_near(got, expected, 0.03)
    for safe_merge in (False, True):
        with pytest.raises(od.InvalidArgument, match="dequantize_"):
            model.merge_adapter(safe_merge=safe_merge)
    assert logits(model).equal(got)
    assert_near(logits(dequantize_(model).merge_and_unload()), got, 1e-4)


@pytest.mark.parametrize(
    ("name", "config", "layer"),
    [
        ("llama", lora("q_proj", modules_to_save=["o_proj"]), "o_proj"),
        ("llama", lora("q_proj", target_parameters=["o_proj.weight"]), "o_proj"),
        ("llama", lora(target_parameters=["o_proj.weight"]), "o_proj"),
        ("llama", peft.LNTuningConfig(target_modules=["o_proj"]), "o_proj"),
        ("gpt2", lora("c_attn", modules_to_save=["c_fc"]), "c_fc"),
        ("qwen3_moe", lora("q_proj", "down_proj"), "experts"),
    ],
)
def test_an_adapter_that_needs_a_float_weight_is_applied_or_refused(
    device, name, config, layer, tmp_path
):
    floats = make(name, device)
    adapted = trained(floats, copy.deepcopy(config))
    expected, folder = logits(adapted), str(saved(adapted, tmp_path))
    assert_near(logits(quantized(adapted)), expected, 0.03)

    model = pickle.loads(pickle.dumps(quantized(copy.deepcopy(floats))))
    before, keys = logits(model), list(model.state_dict())
    for load in (peft.PeftModel.from_pretrained, type(model).load_adapter):
        with pytest.raises(od.InvalidArgument, match=rf"change the quantised \S+{layer}: add the"):
            load(model, folder)
        assert logits(model).equal(before)
        assert list(model.state_dict()) == keys
    assert_near(logits(peft.PeftModel.from_pretrained(dequantize_(model), folder)), expected, 0.03)
    quantized(floats, filter=lambda name, _: layer not in name)
    assert_near(logits(peft.PeftModel.from_pretrained(floats, folder)), expected, 0.03)


def test_load_adapter_changes_experts_that_a_filter_left_in_float(device, tmp_path):
    floats = make("qwen3_moe", device)
    adapted = trained(floats, lora("q_proj", "down_proj"))
    quantized(floats, filter=lambda name, _: "self_attn" in name)
    floats.load_adapter(str(saved(adapted, tmp_path)))
    assert_near(logits(floats), logits(adapted), 0.03)


def test_a_refusal_keeps_the_earlier_adapter(device, tmp_path):
    floats = make("llama", device)
    first = saved(trained(floats, lora("q_proj")), tmp_path / "first")
    second = saved(trained(floats, lora("q_proj", modules_to_save=["o_proj"])), tmp_path / "second")
    model = peft.PeftModel.from_pretrained(quantized(floats), str(first))
    before = logits(model)
    with pytest.raises(od.InvalidArgument, match="adapter cannot change"):
        model.load_adapter(str(second), "second")
    assert list(model.peft_config) == ["default"]
    assert logits(model).equal(before)


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "olora"},
        {"modules_to_save": ["up_proj"], "layer_replication": [[0, 1], [0, 2]]},
    ],
)
def test_a_refusal_restores_the_float_layers_and_the_configuration(device, options):
    model = quantized(make("llama", device), filter=lambda name, _: "mlp" in name)
    before, config = logits(model), model.config.to_dict()
    with pytest.raises(od.InvalidArgument, match="before quantize_"):
        peft.get_peft_model(model, lora("v_proj", "down_proj", **options))
    assert logits(model).equal(before)
    assert model.config.to_dict() == config


def test_layers_with_quantised_experts_are_replicated(device):
    floats, config = make("qwen3_moe", device), lora("q_proj", layer_replication=[[0, 1], [0, 1]])
    model = peft.get_peft_model(quantized(copy.deepcopy(floats)), copy.deepcopy(config))
    assert_near(logits(model), logits(peft.get_peft_model(floats, config)), 0.03)


def test_a_file_with_a_replaced_layer_quantised_opens(device):
    floats = trained(make("llama", device), lora("q_proj", modules_to_save=["o_proj"]))
    model = quantized(copy.deepcopy(floats), filter=lambda name, _: "original_module" in name)
    load_(floats, model.state_dict())
    with floats.disable_adapter(), model.disable_adapter():
        assert logits(floats).equal(logits(model))


def test_a_compiled_function_may_build_a_module_with_a_model():
    class Owner(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = nn.ReLU()

    relu = torch.compile(lambda x: Owner().model(x), fullgraph=True, backend="eager")
    assert relu(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("target", ["c_attn", "attn.c_proj"])
def test_a_transposed_layer_takes_an_adapter_as_in_float(device, target, use_dora, tmp_path):
    floats = make("gpt2", device)
    adapted = trained(floats, lora(target, use_dora=use_dora))
    model = peft.PeftModel.from_pretrained(quantized(floats), str(saved(adapted, tmp_path)))
    got = logits(model)
    assert_near(got, logits(quantized(adapted)), 1e-4)
    assert_near(logits(dequantize_(model).merge_and_unload()), got, 0.03)


def test_t5_does_not_cast_its_activations_to_the_stored_type(device):
    model = quantized(trained(make("t5", device), lora("wo")), "w4a16")
    assert_near(logits(model), logits(dequantize_(copy.deepcopy(model))), 0.03)


def test_a_head_that_one_adapter_replaces_takes_another(device, tmp_path):
    floats = make("llama", device, tie_word_embeddings=False)
    first, second = (trained(floats, lora("q_proj", modules_to_save=["lm_head"])) for _ in range(2))
    quantized(first).load_adapter(str(saved(second, tmp_path)), "second")
    first.set_adapter("second")
    assert_near(logits(first), logits(second), 0.03)


def test_an_adapter_replaces_the_router_of_quantised_experts(device, tmp_path):
    floats = make("qwen3_moe", device)
    adapted = trained(floats, lora("q_proj", modules_to_save=["gate"]))
    model = peft.PeftModel.from_pretrained(quantized(floats), str(saved(adapted, tmp_path)))
    assert_near(logits(model), logits(quantized(adapted)), 1e-4)


def test_a_refused_unmerge_changes_nothing(device):
    model = trained(make("llama", device), lora("v_proj"))
    model.merge_adapter()
    before = logits(quantized(model))
    with pytest.raises(od.InvalidArgument, match="dequantize_"):
        model.unmerge_adapter()
    assert logits(model).equal(before)
    dequantize_(model).unmerge_adapter()
    assert_near(logits(model), before, 0.03)


@pytest.mark.slow
def test_peft_may_be_imported_after_quantising():
    code = """
        import torch, onedpy.torch
        layers = torch.nn.ModuleDict({name: torch.nn.Linear(64, 64) for name in ("first", "last")})
        onedpy.torch.quantize_(layers, "w8a16", filter=lambda *_: True, progress=False)
        import peft
        config = peft.LoraConfig(target_modules=["first"], modules_to_save=["last"])
        try:
            peft.get_peft_model(layers, config)
        except onedpy.InvalidArgument as error:
            print(error)
    """
    assert "cannot change the quantised last" in run_python(code).stdout
