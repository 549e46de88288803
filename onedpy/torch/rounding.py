"""Round-to-nearest quantisation of a float weight into a scheme's tensors, and its inverse."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import onedpy as od
from onedpy.functional.frameworks import PYTORCH
from onedpy.torch import shards
from onedpy.torch.stored import LARGEST_NIBBLE, Format, Stored

MIDDLE_NIBBLE = 8
"""The zero point of symmetric 4-bit weights."""
LARGEST_NVFP4 = 6 * 448
"""The largest e2m1 value times the largest e4m3 scale."""


def quantize(weight: Tensor, format: Format) -> Stored:
    """Round a float weight, [N, K] or [experts, N, K], to the nearest values of the scheme."""
    weight, specs = weight.detach(), format.tensors()
    tensors = {
        name: torch.zeros(specs[name][0], dtype=specs[name][1], device=weight.device)
        for name in format.required()
    }
    stored = Stored(format, tensors)
    if weight.is_meta:
        return stored
    if not format.stack:
        _round_into(stored, weight, is_symmetric=False)
        return stored
    # Experts are symmetric, since transformers cannot load others from a compressed-tensors file.
    for expert, matrix in zip(shards.unstacked(stored), weight, strict=True):
        _round_into(expert, matrix, is_symmetric=True)
    return stored


def dequantize(stored: Stored, dtype: torch.dtype) -> Tensor:
    """The float weight that the tensors stand for, with its inputs in their natural order."""
    format, tensors = stored.format, stored.tensors
    weight = torch.empty(format.shape, dtype=dtype, device=stored.device)
    if weight.is_meta or not weight.numel():
        return weight
    engine, grid = PYTORCH.engine(weight), _grid(format)
    args = {"src": tensors["qweight"], "src_scales": tensors["scales"]}
    zero_points, post_ops = {}, []
    if (points := tensors.get("zero_points")) is not None:
        zero_points["src"] = od.ZeroPoints(**grid, dtype=od.DataType.of(points.dtype))
        args["src_zero_points"] = points
    if (factor := tensors.get("global_scale")) is not None:
        post_ops.append(od.Binary("mul", od.MemoryDesc((*factor.shape, 1), "f32")))
        args["post_op_0"] = factor
    attr = od.Attr({"src": od.Scales(**grid, dtype=format.scale_dtype)}, zero_points, post_ops)
    pd = od.reorder_pd(engine, format.qweight_desc.mT, od.MemoryDesc(weight.shape, dtype), attr)
    _execute(pd, engine, args, dst=weight)
    if (order := tensors.get("input_order")) is not None:
        return weight.gather(-1, order.argsort().unsqueeze(-2).expand_as(weight))
    return weight


def _round_into(stored: Stored, weight: Tensor, *, is_symmetric: bool) -> None:
    """Fill one matrix's tensors."""
    format, tensors = stored.format, stored.tensors
    engine, grid = PYTORCH.engine(weight), _grid(format)
    args = {"dst": tensors["qweight"], "dst_scales": tensors["scales"]}
    is_dynamic = format.recipe.weights not in ("u4", "s4")
    scales = {"dst": od.Scales(**grid, dtype=format.scale_dtype, dynamic=is_dynamic)}
    zero_points = {}
    if not is_dynamic:
        _choose_ranges(stored, weight, is_symmetric=is_symmetric or "zero_points" not in tensors)
    if "zero_points" in tensors:
        zero_points["dst"] = od.ZeroPoints(**grid, dtype="u8")
        args["dst_zero_points"] = tensors["zero_points"]
    if "global_scale" in tensors:
        tensors["global_scale"].copy_(_global_scale(weight))
        scales["src"], args["src_scales"] = od.Scales(), tensors["global_scale"].reciprocal()
    src = od.Memory.from_array(weight, engine).desc
    pd = od.reorder_pd(engine, src, format.qweight_desc.mT, od.Attr(scales, zero_points))
    _execute(pd, engine, args, src=weight)


def _grid(format: Format) -> dict[str, Any]:
    """How the scales and zero points lie over a weight."""
    rank = len(format.shape)
    if format.group_size is None:
        return {"axes": tuple(range(rank - 1))}
    return {"axes": tuple(range(rank)), "groups": (format.recipe.group_rows, format.group_size)}


def _execute(
    pd: od.PrimitiveDesc, engine: od.Engine, stored: dict[str, Tensor], **floats: Tensor
) -> None:
    args = {name: od.Memory(pd.desc(name), engine, tensor) for name, tensor in stored.items()}
    pd.create().execute(PYTORCH.stream(engine, keep_alive=False), {**args, **floats})


def _choose_ranges(stored: Stored, weight: Tensor, *, is_symmetric: bool) -> None:
    """Set each group's scale, and any zero point, which map its values and 0 onto 4 bits."""
    scales, zero_points = stored.tensors["scales"], stored.tensors.get("zero_points")
    group_size = min(stored.format.group_size or weight.shape[1], weight.shape[1])
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % group_size))
    low, high = padded.reshape(len(weight), -1, group_size).aminmax(dim=2)
    low, high = low.float().clamp(max=0), high.float().clamp(min=0)
    if is_symmetric:  # Each end may be half a step beyond the last code, and round no worse.
        step = torch.maximum(-low / (MIDDLE_NIBBLE + 0.5), high / (MIDDLE_NIBBLE - 0.5))
    else:
        step = (high - low) / LARGEST_NIBBLE
    least = max(od.DataType.of(scales.dtype).tiny, torch.finfo(torch.float32).tiny)
    scales.copy_(step.clamp(least, torch.finfo(scales.dtype).max))
    if zero_points is None:
        return
    if is_symmetric:
        zero_points.fill_(MIDDLE_NIBBLE)
    else:
        zero_points.copy_((-low / scales).round().clamp(max=LARGEST_NIBBLE))


def _global_scale(weight: Tensor) -> Tensor:
    """A power of two, so that a checkpoint which holds its reciprocal loses nothing."""
    low, high = weight.aminmax()
    least = torch.maximum(-low, high).float() / LARGEST_NVFP4
    return least.clamp(min=torch.finfo(torch.float32).tiny).log2().ceil().exp2()
