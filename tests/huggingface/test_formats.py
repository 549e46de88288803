"""Configurations that onedpy cannot honour, and checkpoints that are damaged."""

import copy
import json

import pytest
import torch
from safetensors.torch import save_file

import onedpy as od
from onedpy.transformers import formats, from_pretrained
from tests.huggingface.models import edit_config, logits, make, saved, tensors_in
from tests.pytorch.support import quantized

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = {"quant_method": "awq", "bits": 4, "version": "gemm"}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
TOKEN = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}


def compressed(weights=(), inputs=(), group=(), **fields):
    parts = {"weights": INT8 | dict(weights), "input_activations": TOKEN | dict(inputs)}
    groups = {"group_0": {"targets": ["Linear"], **parts, **dict(group)}}
    config = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    return config | {"config_groups": groups} | fields


@pytest.mark.parametrize(
    ("config", "field"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method"),
        ({"load_in_4bit": True}, "quant_method"),
        (GPTQ | {"bits": 3}, "bits"),
        (GPTQ | {"group_size": 0}, "group_size"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"dynamic": {"+:.*up_proj": {"bits": 2}}}, "up_proj.bits"),
        (AWQ | {"version": "GEMV"}, "version"),
        (AWQ | {"backend": "llm-awq"}, "backend"),
        (FP8 | {"weight_block_size": [64, 64]}, "weight_block_size"),
        (FP8 | {"fmt": "e5m2"}, "fmt"),
        (FP8 | {"activation_scheme": "static"}, "activation_scheme"),
        (compressed(kv_cache_scheme=INT8), "kv_cache_scheme"),
        (compressed(transform_config={"config_groups": {"R1": {}}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config.format"),
        (compressed(format="marlin-24"), "format"),
        (compressed(config_groups={}), "config_groups"),
        (compressed({"num_bits": 2}), "group_0.weights.num_bits"),
        (compressed({"symmetric": False}), "weights.symmetric"),
        (compressed(inputs={"num_bits": 4}), "input_activations.num_bits"),
        (compressed(group={"output_activations": INT8}), "output_activations"),
    ],
)
def test_a_field_is_refused_by_name_before_any_weight_is_read(config, field, tmp_path):
    make("llama", "meta").config.save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=config)
    with pytest.raises(od.InvalidArgument, match=rf"quantization_config\.\S*{field} is "):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "GPTQ", "wbits": 4, "format": "GPTQ_V2", "dynamic": None},
        {"quant_method": "AWQ", "w_bit": 4, "q_group_size": 128, "version": "GEMM"},
        {"quant_method": "fp8"},
        compressed(
            {"type": "INT", "strategy": "CHANNEL"}, kv_cache_scheme=None, sparsity_config={}
        ),
        compressed(config_groups={"W8A8": ["Linear"]}),
    ],
)
def test_case_spelling_and_absent_fields_are_taken_as_their_owners_take_them(config):
    assert type(formats.parse(config)) is formats.FORMATS[config["quant_method"].lower()]


@pytest.mark.parametrize("name", ["qwen2", "gpt2", "mixtral"])
def test_a_layer_that_lacks_any_tensor_is_refused(name, tmp_path):
    folder = saved(quantized(make(name), "w4a16", group_size=32), tmp_path)
    tensors = copy.deepcopy(tensors_in(folder))
    layer = {"qwen2": "1.mlp.up_proj", "gpt2": "1.mlp.c_fc", "mixtral": "1.block_sparse_moe"}[name]
    needed = ("packed", "scale", "scales", "zero_point", "zero_points", "qweight", "format")
    keys = [key for key in tensors if layer in key and key.endswith(needed)]
    assert len(keys) >= 3
    for key in keys[:4]:
        save_file({k: t for k, t in tensors.items() if k != key}, folder / "model.safetensors")
        with pytest.raises(od.InvalidArgument, match=r"\.1\.mlp.*(needs|has either)"):
            from_pretrained(folder)


def test_fp8_activations_are_static_only_if_the_configuration_says_so():
    tensors = {"weight": torch.ones(8, 32).to(torch.float8_e4m3fn), "weight_scale": torch.ones(1)}
    dynamic, static = (
        formats.parse({"quant_method": "fp8", "activation_scheme": name})
        for name in ("dynamic", "static")
    )
    with_scale = tensors | {"input_scale": torch.ones(1)}
    assert "input_scale" not in dynamic.read(with_scale, ()).tensors
    assert "input_scale" in static.read(with_scale, ()).tensors
    with pytest.raises(od.InvalidArgument, match="needs input_scale"):
        static.read(tensors, ())


def test_a_missing_expert_is_refused(tmp_path):
    folder = saved(quantized(make("mixtral")), tmp_path)
    tensors = {k: t.clone() for k, t in tensors_in(folder).items() if "experts.2." not in k}
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(od.InvalidArgument, match=r"experts.*shape \(3, 64, 64\)"):
        from_pretrained(folder)


def test_a_configuration_beside_the_models_may_have_a_byte_order_mark(tmp_path):
    model = quantized(make("qwen2"), "w8a8")
    config = json.loads((saved(model, tmp_path) / "config.json").read_text())["quantization_config"]
    edit_config(tmp_path, quantization_config=None)
    sidecar = tmp_path / "quantize_config.json"
    sidecar.write_text(json.dumps(config), "utf-8-sig")
    assert logits(from_pretrained(tmp_path)).equal(logits(model))
    sidecar.write_text(json.dumps(config)[:-1])
    with pytest.raises(od.InvalidArgument, match=r"quantize_config\.json is no JSON object"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(("group_size", "is_large"), [(32, False), (31, True)])
def test_saving_says_when_repeated_scales_make_a_file_large(group_size, is_large, tmp_path, caplog):
    saved(quantized(make("qwen2"), "w4a16", group_size=group_size), tmp_path)
    assert ("a scale for each 1 of its inputs" in caplog.text) == is_large
