"""Whole checkpoints, as their formats' own packages write them.

Each writer takes a float model and a folder, and returns the model as that package would run it.
"""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers.integrations import finegrained_fp8

from tests.huggingface.models import edit_config
from tests.pytorch.support import example
from tests.support.owners import import_owner


def linear_layers(model):
    return {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear) and n != "lm_head"}


def write(model, folder, tensors, file="model.safetensors"):
    model.config.save_pretrained(folder)
    save_file({k: t.contiguous().clone() for k, t in tensors.items()}, folder / file)


@torch.no_grad()
def auto_gptq(model, folder, bits=4, group_size=64, desc_act=False, sym=True, dtype=torch.half):
    """The folder is as AutoGPTQ 0.7 leaves it, with its own names for both files."""
    kernels = import_owner("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    quantizer = import_owner("auto_gptq.quantization.quantizer").Quantizer()
    quantizer.configure(bits, perchannel=True, sym=sym)
    for name, linear in linear_layers(model).items():
        n, k = linear.weight.shape
        order = torch.randperm(k) if desc_act else torch.arange(k)
        g_idx = (order // (group_size if group_size > 0 else k)).int()
        scales, zeros = [], []
        for group in g_idx.unique():
            quantizer.find_params(linear.weight[:, g_idx == group], weight=True)
            linear.weight[:, g_idx == group] = quantizer.quantize(linear.weight[:, g_idx == group])
            scales.append(quantizer.scale)
            zeros.append(quantizer.zero)
        layer = kernels.QuantLinear(bits, group_size, k, n, bias=True)
        layer.pack(linear.to(dtype), torch.cat(scales, 1), torch.cat(zeros, 1), g_idx)
        model.set_submodule(name, layer)
    write(model, folder, model.state_dict(), f"gptq_model-{bits}bit-{group_size}g.safetensors")
    fields = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": sym}
    (folder / "quantize_config.json").write_text(json.dumps(fields))
    return model.float()


def gptq_in_transformers(model, folder, has_g_idx=True, version=1, **options):
    """The same layers, with the files and the fields that GPTQModel and optimum write."""
    model = auto_gptq(model, folder, **options)
    sidecar, (weights,) = folder / "quantize_config.json", folder.glob("*.safetensors")
    fields = json.loads(sidecar.read_text()) | {"quant_method": "gptq"}
    sidecar.unlink()
    weights.unlink()
    tensors = {k: t for k, t in model.state_dict().items() if has_g_idx or "g_idx" not in k}
    tensors |= {k: t.half() for k, t in tensors.items() if k.endswith("scales")}
    if version == 2:  # Each zero point is stored as it is, and no longer minus one.
        ones = {4: 0x11111111, 8: 0x01010101}[fields["bits"]]
        tensors |= {k: t + ones for k, t in tensors.items() if k.endswith("qzeros")}
        fields["checkpoint_format"] = "gptq_v2"
    write(model, folder, tensors)
    edit_config(folder, quantization_config=fields)
    return model


@torch.no_grad()
def auto_awq(model, folder, group_size=64):
    gemm = import_owner("awq.modules.linear.gemm")
    config = import_owner("awq.models._config").AwqConfig(q_group_size=group_size)
    packed = copy.deepcopy(model)
    for name, linear in linear_layers(model).items():
        groups = linear.weight.unflatten(1, (-1, group_size))
        low, high = groups.aminmax(dim=2, keepdim=True)
        scales = ((high - low).clamp(min=1e-5) / 15).half().float()
        zeros = (-low / scales).round().clamp(0, 15)
        groups.copy_((((groups / scales).round() + zeros).clamp(0, 15) - zeros) * scales)
        layer = gemm.WQLinear_GEMM.from_linear(
            linear, 4, group_size, scales=scales[..., 0].T, zeros=zeros[..., 0].T
        ).cpu()  # AutoAWQ packs on a GPU if there is one.
        packed.set_submodule(name, layer)
        scales = layer.scales.float()
        linear.weight.copy_(
            gemm.dequantize_gemm(layer.qweight, layer.qzeros, scales, 4, group_size).T
        )
    write(model, folder, packed.state_dict())
    edit_config(folder, quantization_config=config.to_transformers_dict() | {"version": "GEMM"})
    return model


@torch.no_grad()
def compressed_tensors(model, folder, groups, ignore=()):
    """Each group is a preset's name, its targets, and changes to the fields for its weights."""
    owner = pytest.importorskip("compressed_tensors")
    q = owner.quantization
    schemes = {}
    for index, (preset, targets, changes) in enumerate(groups):
        fields = q.preset_name_to_scheme(preset, targets).model_dump()
        fields["weights"] |= changes
        schemes[f"group_{index}"] = q.QuantizationScheme(**fields)
    config = q.QuantizationConfig(config_groups=schemes, ignore=["lm_head", *ignore])
    q.apply_quantization_config(model, config, show_progress=False)
    _calibrate(q, model)
    compressor = owner.compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return plain(folder)


def plain(folder):
    """A compressed-tensors folder, as transformers loads it with that package alone."""
    pytest.importorskip("compressed_tensors")
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values()) and "onedpy" not in type(model.hf_quantizer).__module__
    model.hf_quantizer.compressor.decompress_model(model)
    return model


def _calibrate(q, model):
    """Set every scale from the extremes of its values, as a compressor's observers do."""

    def observe(layer, name, values, args):
        global_scale = getattr(layer, f"{name}_global_scale", None)
        if global_scale is not None:
            global_scale.copy_(q.utils.generate_gparam(*values.aminmax()))
        if args.dynamic:
            return
        scale = getattr(layer, f"{name}_scale")
        if args.strategy == "block":
            rows, columns = args.block_structure
            values = nn.functional.pad(values, (0, 0, 0, -len(values) % rows))
            values = values.view(len(scale), rows, -1, columns).transpose(1, 2)
        ends = values.reshape(*scale.shape, -1).aminmax(dim=-1)
        scales, zero_points = q.utils.calculate_qparams(*ends, args, global_scale)
        scale.copy_(scales)
        getattr(layer, f"{name}_zero_point").copy_(zero_points)

    def observe_input(layer, inputs):
        if args := layer.quantization_scheme.input_activations:
            observe(layer, "input", inputs[0], args)

    layers = [module for module in model.modules() if hasattr(module, "quantization_scheme")]
    hooks = [layer.register_forward_pre_hook(observe_input) for layer in layers]
    for layer in layers:
        observe(layer, "weight", layer.weight, layer.quantization_scheme.weights)
    model(torch.arange(3, 35)[None])
    for hook in hooks:
        hook.remove()


@torch.no_grad()
def block_fp8(model, folder):
    """transformers' converters take whole blocks, so zeros fill the last ones for them."""
    fields = {"weight_block_size": [128, 128], "activation_scheme": "dynamic", "fmt": "e4m3"}
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(**fields, scale_fmt="float"))
    tensors = copy.deepcopy(model.state_dict())

    def round_input(linear, inputs):
        """transformers' kernels for this need a GPU."""
        if getattr(linear, "quantization_enabled", True):
            return example["SIMULATIONS"]["fp8_blockwise"][1](inputs[0][0])[None]
        return None

    for name, linear in linear_layers(model).items():
        n, k = linear.weight.shape
        padded = nn.functional.pad(linear.weight, (0, -k % 128, 0, -n % 128))
        packed = finegrained_fp8.Fp8Quantize(quantizer).convert({f"{name}.weight": padded})
        weight, scales = packed.values()
        tensors |= packed | {f"{name}.weight": weight[:n, :k]}
        rounded = finegrained_fp8.Fp8Dequantize(quantizer)._dequantize_one(weight, scales)
        linear.weight.copy_(rounded[:n, :k])
        linear.register_forward_pre_hook(round_input)
    write(model, folder, tensors)
    edit_config(folder, quantization_config={"quant_method": "fp8", **fields})
    return model


def gpt_oss(model, folder):
    """Random MXFP4 experts, and the model that transformers dequantises them into."""
    tensors = model.state_dict()
    for key in [key for key, tensor in tensors.items() if tensor.ndim == 3]:
        experts, k, n = tensors.pop(key).shape
        blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_blocks"] = blocks
        tensors[f"{key}_scales"] = torch.randint_like(blocks[..., 0], 118, 123)
    write(model, folder, tensors)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    dequantised = transformers.Mxfp4Config(dequantize=True)
    return type(model).from_pretrained(folder, quantization_config=dequantised).float()
