"""quantize_, load_ and dequantize_ on models of transformers."""

import copy

import pytest
import torch
import transformers
from torch import nn

import onedpy as od
from onedpy.torch import dequantize_, load_, siblings
from onedpy.transformers import from_pretrained
from tests.huggingface.models import MODELS, WIDTH, auto_class, logits, make, saved, tensors_in
from tests.pytorch.support import quantized
from tests.support.harness import run_python

pytestmark = pytest.mark.engines("cpu", "cuda")


@pytest.mark.slow
def test_from_pretrained_without_onedpy_raises_and_names_load(tmp_path):
    """A tied head is the hardest case, since transformers expects its weight to be absent."""
    model = quantized(make("llama"), filter=lambda name, _: name == "lm_head")
    assert logits(from_pretrained(saved(model, tmp_path))).equal(logits(model))
    code = f"""
        import sys, transformers
        try:
            transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
        except RuntimeError:
            print("refused", "onedpy" in sys.modules)
        """
    result = run_python(code)
    assert "refused False" in result.stdout and "use_onedpy_torch_load_" in result.stderr


@pytest.mark.parametrize("name", ["mixtral", "vit"])
def test_a_folder_in_transformers_original_names_comes_back(name, tmp_path):
    """Format 1 was always saved so, as a model is now if only a part was given to quantize_."""
    model = make(name)
    quantized(model.base_model)
    state = tensors_in(saved(model, tmp_path))
    assert state.keys() != model.state_dict().keys()
    with torch.device("meta"):
        filled = load_(make(name, "meta"), state)
    for loaded in (filled, from_pretrained(tmp_path, model_class=auto_class(name))):
        assert logits(loaded).equal(logits(model))


def test_a_dequantised_model_saves_as_a_float_one_does(tmp_path):
    make("mixtral").save_pretrained(tmp_path / "float")
    model = dequantize_(quantized(make("mixtral")))
    model.save_pretrained(tmp_path / "rounded")
    first, second = (tensors_in(tmp_path / n) for n in ("float", "rounded"))
    assert first.keys() == second.keys()
    loaded = auto_class("mixtral").from_pretrained(tmp_path / "rounded")
    assert logits(loaded).equal(logits(model))


def test_a_16_bit_t5_compiles_and_loads_in_its_type(device):
    model = quantized(make("t5", device)).bfloat16()
    with torch.device("meta"):
        loaded = make("t5", "meta")
    load_(loaded, model.state_dict())
    assert logits(loaded).equal(logits(model))
    block = loaded.encoder.block[0].layer[1]
    x = torch.randn(3, WIDTH, device=device).bfloat16()
    torch.compiler.reset()
    with torch.no_grad():
        assert torch.compile(block, fullgraph=True, backend="aot_eager")(x).equal(block(x))


def test_a_model_with_empty_weights_gets_its_ties():
    accelerate, model = pytest.importorskip("accelerate"), quantized(make("llama"))
    state = {name: t for name, t in model.state_dict().items() if name != "lm_head.weight"}
    with accelerate.init_empty_weights():
        loaded = auto_class("llama").from_config(model.config)
    load_(loaded, state)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert logits(loaded).equal(logits(model))


def test_an_mlp_with_a_clamp_is_not_fused():
    module = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    config = module.DeepseekV4Config(hidden_size=WIDTH, moe_intermediate_size=WIDTH)
    with pytest.raises(od.InvalidArgument, match="down_proj's input differs"):
        quantized(nn.Sequential(module.DeepseekV4MLP(config)), fuse=module.DeepseekV4MLP)


@pytest.mark.parametrize(
    ("name", "calls"),
    [("llama", [3, 2]), ("qwen2", [3, 2]), ("gemma2", [3, 2]), ("bert", [3]), ("vit", [3])],
)
def test_common_models_join_their_layers(device, monkeypatch, name, calls):
    model, joined, run = quantized(make(name, device)), [], siblings.run
    monkeypatch.setattr(siblings, "run", lambda *a, **k: joined.append(len(a[0])) or run(*a, **k))
    logits(model)
    assert joined == calls * 2


def test_cross_attention_joins_its_keys_and_values(device):
    layer = quantized(make("bart", device)).model.decoder.layers[0]
    assert "_plain_class" in vars(type(layer.encoder_attn))


def test_renaming_rules_leave_quantised_experts_alone(device):
    config = transformers.AutoConfig.for_model("phimoe", **MODELS["mixtral"][1])
    floats = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    model = quantized(copy.deepcopy(floats))
    assert logits(load_(floats, model.state_dict())).equal(logits(model))
