"""Integer weights as checkpoints hold them: unsigned codes of 4 or 8 bits, packed into int32."""

from __future__ import annotations

import torch
from torch import Tensor

import onedpy as od
from onedpy.torch.schemes import scheme_named
from onedpy.torch.stored import Format, Stored

WORD_BITS = 32


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // WORD_BITS)


def unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row as bytes, from each word's lowest bits up."""
    data = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    if bits == 4:
        data = torch.stack([data & 0xF, data >> 4], -1).flatten(1)
    return data[:, :count]


def packed(codes: Tensor, bits: int) -> Tensor:
    """The inverse of `unpacked`."""
    data = torch.nn.functional.pad(codes, (0, -codes.shape[1] % (WORD_BITS // bits)))
    data = _pairs(data) if bits == 4 else data
    return data.flatten().contiguous().view(torch.int32).view(len(codes), -1)


def layer(
    scheme: str,
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    group_size: int,
    g_idx: Tensor | None = None,
) -> Stored:
    """A layer whose weights are `scales × (codes − zero_points)`.

    Args:
        scheme: One that has integer weights of the codes' width.
        codes: uint8 [N, K].
        scales: Floats [N, groups].
        zero_points: uint8, shaped like the scales. By default they are the middle code.
        group_size: How many inputs share a scale.
        g_idx: Each input's group, if the inputs are not in their groups' order.
    """
    (n, k), recipe = codes.shape, scheme_named(scheme)
    middle, tensors = middle_code(scheme), {}
    if g_idx is not None:
        groups, order = g_idx.to(codes.device).sort(stable=True)
        positions = torch.arange(k, device=codes.device)
        if not group_size or (groups != positions // group_size).any():
            raise od.InvalidArgument(
                "g_idx must give each group but the last equally many features"
            )
        if not order.equal(positions):
            codes, tensors["input_order"] = codes[:, order], order.int()

    if recipe.weights == "u4":
        usual = torch.full_like(scales, middle, dtype=torch.uint8)
        tensors["zero_points"] = usual if zero_points is None else zero_points
    else:  # Flipping the top bit of a code subtracts the middle code, in two's complement.
        codes = codes ^ middle
        if zero_points is not None and (zero_points != middle).any():
            if recipe.zero_points == "never":
                raise od.InvalidArgument(f"{scheme} has no zero points: weights must be symmetric")
            tensors["zero_points"] = (zero_points ^ middle).view(torch.int8)
    tensors["qweight"] = codes.view(torch.int8) if recipe.weights == "s8" else _pairs(codes)

    is_grouped = recipe.group_size or group_size < k or "zero_points" in tensors
    if not is_grouped or scales.dtype == torch.float64:
        scales = scales.float()
    scale_dtype = od.DataType.of(scales.dtype).value
    format = Format(scheme, k, n, group_size if is_grouped else None, scale_dtype)
    return Stored(format, {"scales": scales} | tensors)


def codes_of(stored: Stored) -> Tensor:
    """The codes from which `layer` would make this layer."""
    bits = od.DataType.of(stored.format.recipe.weights).bits
    return unpacked(stored.tensors["qweight"], bits, stored.format.in_features) ^ _flip(stored)


def zero_points_of(stored: Stored) -> Tensor | None:
    """Likewise its zero points, or None if they are all the middle code."""
    if (zero_points := stored.tensors.get("zero_points")) is None:
        return None
    zero_points = zero_points.view(torch.uint8) ^ _flip(stored)
    return None if (zero_points == middle_code(stored.format.scheme)).all() else zero_points


def middle_code(scheme: str) -> int:
    return 1 << od.DataType.of(scheme_named(scheme).weights).bits - 1


def _flip(stored: Stored) -> int:
    return 0 if stored.format.recipe.weights == "u4" else middle_code(stored.format.scheme)


def _pairs(codes: Tensor) -> Tensor:
    """Each row's 4-bit codes, two in a byte."""
    even = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2))
    return even[:, 0::2] | even[:, 1::2] << 4
