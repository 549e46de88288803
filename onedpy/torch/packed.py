"""A layer's weights as its device's kernels want them, in one buffer."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

import onedpy as od
from onedpy.functional.frameworks import PYTORCH
from onedpy.torch.stored import Format, Stored

ALIGNMENT = 256
KEPT_PACKINGS = 256
ARGUMENTS = {
    "qweight": "weights",
    "scales": "weights_scales",
    "zero_points": "weights_zero_points",
    "global_scale": "src_scales",
    "input_scale": "src_scales",
    "input_zero_point": "src_zero_points",
}
"""The matmul's name for each stored tensor that is packed.

A global scale passes for the activations' scale, which applies before the bias as it must.
"""
LOOKUP = {
    "qweight": "src",
    "scales": "src_scales",
    "zero_points": "src_zero_points",
    "global_scale": "post_op_0",
}
"""Likewise their names in the gather of an embedding."""


class Packing:
    """Where each tensor lies in the buffer, for one format on one device.

    The weights' layout is the one chosen for bf16 activations, whatever the layer is given later.
    `key` stands for all this in a custom op's arguments, which must be plain values.
    """

    def __init__(
        self, format: Format, names: tuple[str, ...], device: torch.device, accumulation: str
    ) -> None:
        self.format, self.names, self.device = format, names, device
        self._accumulation = "strict"  # That mode chooses the layouts, which all modes share.
        self._recipe = recipe = format.recipe
        self._plain = dict(self._plain_descs())
        self._descs = self._plain
        if device.type != "meta":
            self.engine = engine_on(device)
            weights = od.MemoryDesc(format.qweight_desc.dims, recipe.weights, "any")
            self._descs = {"qweight": weights}
            pd = self.matmul_pd(torch.bfloat16)
            self._descs = {name: pd.desc(ARGUMENTS[name]) for name in names}
            if self.has_row_scales:
                self._descs["global_scale"] = self._plain["global_scale"]
        self._offsets, self.size = {}, 0
        for name, desc in self._descs.items():
            self._offsets[name] = self.size
            self.size += desc.size + -desc.size % ALIGNMENT
        self._accumulation = accumulation
        modes = [] if accumulation == "strict" else [accumulation]
        self.key = json.dumps([format.fields(), names, repr(self._descs["qweight"]), *modes])

    @staticmethod
    def of(stored: Stored, accumulation: str = "strict") -> Packing:
        names = tuple(name for name in ARGUMENTS if name in stored.tensors)
        return _packing(stored.format, names, stored.device, accumulation)

    @staticmethod
    @lru_cache(KEPT_PACKINGS)
    def find(key: str, device: torch.device) -> Packing:
        fields, names, layout, *modes = json.loads(key)
        packing = _packing(Format(**fields), tuple(names), device, modes[0] if modes else "strict")
        if packing.key != key:
            raise od.InvalidArgument(
                f"the weights were packed as {layout}, which is not how {device} wants them: "
                f"move layers with .to(), and save them with state_dict()"
            )
        return packing

    def with_accumulation(self, accumulation: str) -> Packing:
        """The packing of the same buffer, for matmuls that accumulate in another mode."""
        return _packing(self.format, self.names, self.device, accumulation)

    def pack(self, stored: Stored) -> Tensor:
        packed = torch.zeros(self.size, dtype=torch.uint8, device=self.device)
        if not packed.is_meta:
            for name in self.names:
                plain = stored.tensors[name].detach().to(self.device).contiguous()
                self._copy(self._plain_memory(name, plain), self._section(name, packed))
        return packed

    def unpack(self, packed: Tensor) -> dict[str, Tensor]:
        tensors = {
            name: torch.zeros(shape, dtype=dtype, device=self.device)
            for name, (shape, dtype) in self.format.tensors().items()
            if name in self.names
        }
        if not packed.is_meta:
            for name, plain in tensors.items():
                self._copy(self._section(name, packed), self._plain_memory(name, plain))
        return tensors

    def sections(self) -> dict[str, tuple[od.MemoryDesc, int]]:
        """Each packed tensor's descriptor and its offset in the buffer, by its stored name."""
        return {name: (self._descs[name], self._offsets[name]) for name in self.names}

    @property
    def has_row_scales(self) -> bool:
        """Whether the matmul takes its expert's global scale with each row of the activations."""
        return self._recipe.has_global_scale and bool(self.format.stack)

    @property
    def input_quantisation(self) -> tuple[object, ...] | None:
        """What is equal among layers that quantise an input alike, or None for a static scale."""
        is_static = "input_scale" in self.names
        return None if is_static else (self._recipe.activations, self._activation_group_size)

    @property
    def _activation_group_size(self) -> int | None:
        """The CPU scales each group's integer sum anyway, so src's groups cost little."""
        if self._recipe.activations == "s8" and self.device.type == "cpu":
            return self.format.group_size
        return self._recipe.activation_group_size

    def check(self, packed: Tensor) -> None:
        if (packed.dtype, packed.shape) != (torch.uint8, (self.size,)):
            raise od.InvalidArgument(
                f"packed is {packed.dtype} of shape {tuple(packed.shape)}, not {self.size} bytes"
            )

    def quantize_pd(self, dtype: torch.dtype, *, is_gated: bool = False) -> od.PrimitiveDesc:
        """Of the activations or, if `is_gated`, of their silu times another tensor."""
        dims = od.RUNTIME, self.format.in_features
        src, dst = od.MemoryDesc(dims, dtype), od.MemoryDesc(dims, self._recipe.activations)
        return od.reorder_pd(
            self.engine, src, dst, od.Attr(*self._src_attr("dst"), _gate(src) * is_gated)
        )

    @property
    def hides_nan(self) -> bool:
        """Whether the activations become integers by a static scale, which turns NaN into 0."""
        return "input_scale" in self.names and self._recipe.activations == "s8"

    def nan_check_pd(self, dtype: torch.dtype) -> od.PrimitiveDesc:
        """A reorder whose scale for each row is 1, or NaN if the row is not all finite.

        It quantises the activations times 0. With `hides_nan`, those scales are the operand of the
        matmul's last post-op.
        """
        src, dst = (od.MemoryDesc((od.RUNTIME, self.format.in_features), t) for t in (dtype, "s8"))
        scales, times_zero = od.Scales(1, dynamic=True), od.Eltwise("linear", 0, 0)
        return od.reorder_pd(self.engine, src, dst, od.Attr({"dst": scales}, post_ops=[times_zero]))

    def matmul_pd(
        self,
        dtype: torch.dtype,
        bias: torch.dtype | None = None,
        *,
        is_gated: bool = False,
        gathers: bool = False,
    ) -> od.PrimitiveDesc:
        weights, stack, recipe = self._descs["qweight"], self.format.stack, self._recipe
        k, n = weights.dims[-2:]
        groups = (self.format.group_size, recipe.group_rows) if self.format.group_size else None
        axes = tuple(axis for axis in range(weights.rank) if groups or axis != len(stack))
        scales, zero_points = self._src_attr("src")
        scales["weights"] = od.Scales(axes=axes, groups=groups, dtype=self.format.scale_dtype)
        if "zero_points" in self.names:
            zero_points["weights"] = od.ZeroPoints(axes=axes, groups=groups, dtype=recipe.weights)
        dst = od.MemoryDesc((od.RUNTIME, n), dtype)
        post_ops = _gate(dst) * is_gated
        if self.hides_nan:
            post_ops.append(od.Binary("mul", od.MemoryDesc((od.RUNTIME, 1), "f32")))
        describe: Any = od.grouped_matmul_pd if stack else od.matmul_pd
        routing = {"src_rows_md": od.MemoryDesc((od.RUNTIME,), "s32")} if gathers else {}
        return describe(  # type: ignore[no-any-return]
            self.engine,
            od.MemoryDesc((od.RUNTIME, k), recipe.activations or dtype),
            weights,
            dst,
            od.Attr(scales, zero_points, post_ops, accumulation=self._accumulation),
            bias_md=None if bias is None else od.MemoryDesc((*(stack or [1]), n), bias),
            **routing,
        )

    def lookup_pd(self, ids: torch.dtype, dtype: torch.dtype) -> od.PrimitiveDesc:
        """The gather of some of the weight's rows, with the arguments that LOOKUP names."""
        format, descs = self.format, {n: d.mT for n, d in self._descs.items() if n in LOOKUP}
        groups = (self._recipe.group_rows, format.group_size) if format.group_size else None
        grid: dict[str, Any] = {"axes": (0, 1) if groups else (0,), "groups": groups}
        grid["layout"] = "ba"
        scales = {"src": od.Scales(**grid, dtype=format.scale_dtype)}
        zero_points = {}
        if "zero_points" in descs:
            zero_points["src"] = od.ZeroPoints(**grid, dtype=self._recipe.weights)
        post_ops = [od.Binary("mul", descs["global_scale"])] if "global_scale" in descs else []
        return od.gather_pd(
            self.engine,
            descs["qweight"],
            od.MemoryDesc((od.RUNTIME,), ids),
            od.MemoryDesc((od.RUNTIME, format.in_features), dtype),
            od.Attr(scales, zero_points, post_ops),
        )

    def _section(self, name: str, packed: Tensor) -> od.Memory:
        self.check(packed)
        return od.Memory(self._descs[name], self.engine, packed[self._offsets[name] :])

    def _plain_memory(self, name: str, tensor: Tensor) -> od.Memory:
        return od.Memory(self._plain[name], self.engine, tensor)

    def _copy(self, src: od.Memory, dst: od.Memory) -> None:
        stream = PYTORCH.stream(self.engine, keep_alive=False)
        od.reorder_pd(self.engine, src.desc, dst.desc).create().execute(
            stream, {"src": src, "dst": dst}
        )

    def _plain_descs(self) -> Iterator[tuple[str, od.MemoryDesc]]:
        """The stored tensors, which are [N, K], as a matmul sees them."""
        yield "qweight", self.format.qweight_desc
        for name in self.names[1:]:
            shape, dtype = self.format.tensors()[name]
            desc = od.MemoryDesc(shape, self.format.scale_dtype if name == "scales" else dtype)
            yield name, desc.with_rank(max(desc.rank, 2)).mT

    def _src_attr(self, tensor: str) -> tuple[dict[str, od.Scales], dict[str, od.ZeroPoints]]:
        """The activations' scales and zero points, where they are "src" or "dst"."""
        if self._recipe.has_global_scale:
            return {tensor: od.Scales(axes=(0,) if self.has_row_scales else ())}, {}
        if not self._recipe.activations:
            return {}, {}
        if "input_scale" in self.names:
            zero_points = {tensor: od.ZeroPoints()} if "input_zero_point" in self.names else {}
            return {tensor: od.Scales()}, zero_points
        size = self._activation_group_size
        groups = (1, size) if size else None
        return {tensor: od.Scales(3 if groups else 1, groups=groups, dynamic=tensor == "dst")}, {}


def _gate(up: od.MemoryDesc) -> list[Any]:
    return [od.Eltwise("swish"), od.Binary("mul", up)]


def engine_on(device: torch.device) -> od.Engine:
    return PYTORCH.engine(torch.empty(0, device=device))


def format_of(key: str) -> Format:
    """The format in a packing's key. A tracer needs it, and has no device to find a packing for."""
    return Format(**json.loads(key)[0])


_packing = lru_cache(KEPT_PACKINGS)(Packing)
