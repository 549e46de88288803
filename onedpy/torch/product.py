"""Running a layer: the activations' quantisation, and then the matmul."""

from __future__ import annotations

import threading
from functools import cache, lru_cache
from typing import Any, TypeAlias

import torch
from torch import Tensor

import onedpy as od
from onedpy.functional.frameworks import PYTORCH, torch_dtype
from onedpy.torch.packed import Packing

FEW_ROWS = 16
MAX_STAGES = 256
AS_DST = {f"src{suffix}": f"dst{suffix}" for suffix in ("", "_scales", "_zero_points")}
"""The matmul's arguments that the quantising reorder shares, and its names for them."""

Stage: TypeAlias = tuple[dict[str, Tensor], dict[str, od.Memory]]


class Product:
    """The primitives of every layer with this packing and these types, for any number of rows."""

    def __init__(
        self, packing: Packing, dtype: torch.dtype, bias: torch.dtype | None, is_gated: bool
    ) -> None:
        self._packing, self._dtype, self._is_gated = packing, dtype, is_gated
        pd = packing.matmul_pd(dtype, bias, is_gated)
        self._matmul, self._quantize, written = pd.create(), None, ["dst"]
        if packing.format.recipe.activations:
            self._quantize = packing.quantize_pd(dtype).create()
            written += ["src"] if "input_scale" in packing.names else ["src", "src_scales"]
        # Each has a row for each token, so its width and type are all that a call needs.
        descs = {name: pd.desc(name) for name in written}
        self._widths = {n: (d.dims[1], torch_dtype(d.dtype)) for n, d in descs.items()}

    def __call__(self, x: Tensor, packed: Tensor, bias: Tensor | None, up: Tensor | None) -> Tensor:
        constants: dict[str, Any] = self._packing.arguments(packed)
        if bias is not None:
            constants = constants | {"bias": _plain(bias)}
        rows = x.shape[:-1].numel()
        if x.is_cpu and rows <= FEW_ROWS:
            tensors, memories = _stage(self, x.shape, threading.get_ident())
            tensors["x"].copy_(x)
            if up is not None:
                tensors["post_op_1"].copy_(up)
            self._execute(memories | constants)
            return tensors["dst"].clone()
        tensors = self._allocate(x) | {"x": _plain(x)}
        if up is not None:
            tensors["post_op_1"] = _plain(up)
        with PYTORCH.current(self._packing.engine):
            self._execute(
                {name: t.view(rows, t.shape[-1]) for name, t in tensors.items()} | constants
            )
        return tensors["dst"]

    def stage(self, shape: torch.Size) -> Stage:
        """Tensors that stay in place, and their Memory.

        The host's allocator seldom repeats an address, and copying a few rows takes less time than
        binding a primitive to new ones.
        """
        with torch.inference_mode(False):
            x = torch.empty(shape, dtype=self._dtype, device="cpu")
            tensors = self._allocate(x) | {"x": x}
            if self._is_gated:
                tensors["post_op_1"] = torch.empty_like(tensors["dst"])
        matrices = {name: t.view(shape[:-1].numel(), t.shape[-1]) for name, t in tensors.items()}
        engine = self._packing.engine
        return tensors, {name: od.Memory.from_array(t, engine) for name, t in matrices.items()}

    def _allocate(self, x: Tensor) -> dict[str, Tensor]:
        tokens = x.shape[:-1]
        return {n: x.new_empty((*tokens, w), dtype=dtype) for n, (w, dtype) in self._widths.items()}

    def _execute(self, args: dict[str, Any]) -> None:
        """`args` are the matmul's, and "x"."""
        stream, x = PYTORCH.stream(self._packing.engine, keep_alive=False), args.pop("x")
        if self._quantize:
            quantized = {dst: args[src] for src, dst in AS_DST.items() if src in args}
            self._quantize.execute(stream, {"src": x, **quantized})
        else:
            args["src"] = x
        self._matmul.execute(stream, args)


product = cache(Product)


@lru_cache(MAX_STAGES)
def _stage(product: Product, shape: torch.Size, _thread: int) -> Stage:
    return product.stage(shape)


def _plain(tensor: Tensor) -> Tensor:
    return (tensor.detach() if tensor.requires_grad else tensor).contiguous()
