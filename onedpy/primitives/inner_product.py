"""Inner product: a fully connected layer, which may sum over an image's pixels too."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from onedpy.concurrency import cached_property
from onedpy.errors import InvalidArgument, Unimplemented
from onedpy.execution.descriptor import PrimitiveDesc, describe
from onedpy.memory.desc import MemoryDesc
from onedpy.memory.layout import RUNTIME, Axis, Tag
from onedpy.primitives.attr import Attr
from onedpy.primitives.checks import MAX_DIM, check_factors
from onedpy.primitives.composite import InnerProduct, order_of_terms
from onedpy.primitives.epilogue import affine, hoist_scales
from onedpy.primitives.matmul import MatmulOperation
from onedpy.primitives.operand import Operand, mapped
from onedpy.primitives.operation import Descs, Dims
from onedpy.primitives.problem import Problem
from onedpy.primitives.views import NoView, View, merge
from onedpy.runtime.engine import Engine


class InnerProductOperation(MatmulOperation):
    """It is a matmul by the transposed weights, if both inputs hold their terms in one order."""

    name = "inner_product"

    def check(self, dims: Dims) -> None:
        src, weights, dst = dims["src"], dims["weights"], dims["dst"]
        shapes = f"src {src}, weights {weights} and dst {dst}"
        if len(src) < 2 or src[1:] != weights[1:] or dst != (src[0], weights[0]):
            raise InvalidArgument(
                f"{shapes} must be [N, IC, *spatial], [OC, IC, *spatial] and [N, OC]"
            )
        if len(src) > 2 and RUNTIME in weights:
            raise InvalidArgument(f"{shapes}: with spatial dims, only N may be RUNTIME")
        if max(*dst, math.prod(src[1:])) > MAX_DIM:
            raise InvalidArgument(f"{shapes}: N, OC and the terms of a sum must be below 2**31")
        check_factors(self.name, self.tensors, self.attr.accumulation)

    def tied_dims(self) -> Iterator[list[tuple[str, int]]]:
        yield [("src", 0), ("dst", 0)]
        yield [("src", 1), ("weights", 1)]
        yield [("weights", 0), ("dst", 1)]

    def span(self, name: str, dims: Dims) -> tuple[int, ...]:
        is_vector = name == "bias" and dict(self.given)[name].rank == 1
        return dims["dst"][is_vector:]

    def operand(self, name: str, descs: Descs) -> Operand | None:
        found = super().operand(name, descs)
        if found and name == "bias":
            return Operand(name, found.desc.with_rank(2))
        if not (found and name.startswith(("src", "weights")) and self._flatten):
            return found
        matrix = self._flatten(found)
        return matrix.mT if name.startswith("weights") else matrix

    def user_desc(self, name: str, desc: MemoryDesc) -> MemoryDesc:
        if name == "bias":
            return MemoryDesc(self.arguments[name].dims, desc.dtype)
        return desc.mT if name.startswith("weights") and self._flatten else desc

    def lower(self, descs: Descs) -> Problem:
        if self._flatten:
            return super().lower(descs)
        summed = range(1, descs["src"].rank)
        src, by_src = hoist_scales(self.quantized("src", descs), summed, [0, None])
        weights, by_weights = hoist_scales(self.quantized("weights", descs), summed, [None, 0])
        bias = affine(None, self.operand("bias", descs))
        fields = self.src_to_dst(descs, *by_src, *by_weights, *bias)
        fields["src"] = src
        return InnerProduct(**fields, weights=weights, attr=self.attr)

    @cached_property
    def _flatten(self) -> View | None:
        """The view that makes a matrix of every operand of src and the weights, if one does."""
        descs = self.arguments
        if descs["src"].rank == 2:
            return lambda operand: operand
        names = (name for name in descs if name.startswith(("src", "weights")))
        operands = tuple(MatmulOperation.operand(self, name, descs) for name in names)
        with contextlib.suppress(NoView):
            view = merge(order_of_terms(Operand("weights", descs["weights"])), descs["src"].dims)
            mapped(operands, view)
            return view
        return None


def inner_product_pd(
    engine: Engine,
    src_md: MemoryDesc,
    w_md: MemoryDesc,
    dst_md: MemoryDesc,
    attr: Attr | None = None,
    *,
    bias_md: MemoryDesc | None = None,
    impl: str | None = None,
) -> PrimitiveDesc:
    """Describe dst[n, oc] = post_ops(Σ src[n] × weights[oc] + bias[oc]), a fully connected layer.

    Args:
        engine: The engine to run on.
        src_md: "src", [N, IC, *spatial], of a float type or an integer type of 8 or 4 bits. With
            spatial dims, only N may be RUNTIME, and "any" follows the weights or has channels last.
        w_md: "weights", [OC, IC, *spatial], of such a type. They are fastest in the layout that
            "any" gives. If they hold a sum's terms in another order than src, src is copied first.
        dst_md: "dst", [N, OC], of any type.
        attr: Scales and zero points of "src", "weights" and "dst", post-ops, and modes. A mask of 1
            gives each of the weights' OC a scale.
        bias_md: "bias", [OC], or any dims that broadcast against dst. It is not scaled.
        impl: Try only the implementations whose name contains this text. They are the matmul's,
            unless src is copied.

    Raises:
        InvalidArgument: The dims, types or attributes do not fit together.
        Unimplemented: No implementation that `impl` allows takes the problem.

    >>> import numpy as np, onedpy as od
    >>> engine, y = od.Engine("cpu"), np.empty((1, 2), "f4")
    >>> x, w = np.float32([[[1, 2]]]), np.float32([[[1, 1]], [[10, 100]]])
    >>> layer = od.inner_product_pd(engine, *(od.MemoryDesc(a.shape, "f32") for a in (x, w, y)))
    >>> layer.create().execute(od.Stream(engine), {"src": x, "weights": w, "dst": y})
    >>> y.tolist()
    [[3.0, 210.0]]
    """
    operation = InnerProductOperation(attr, src=src_md, weights=w_md, dst=dst_md, bias=bias_md)
    if operation.arguments["src"].rank > 2 and (src_md.is_any or w_md.is_any):
        operation = _with_common_order(engine, operation, impl)
    return describe(engine, operation, impl)


def _with_common_order(
    engine: Engine, operation: InnerProductOperation, impl: str | None
) -> InnerProductOperation:
    """Resolve "any" in inputs that have spatial dims, so that both can be taken as matrices."""
    descs = dict(operation.given)
    src, weights = descs["src"], descs["weights"]
    model = next((d for d in (weights, src) if not d.is_any and RUNTIME not in d.dims[1:]), None)
    channels_last = [*range(2, src.rank), 1]
    order = order_of_terms(Operand("", model)) if model else channels_last
    matrices = {}
    for name, desc in (("src", src), ("weights", weights)):
        matrices[name] = MemoryDesc(
            (desc.dims[0], math.prod(desc.dims[1:])), desc.dtype, "any" if desc.is_any else None
        )
        if desc.is_any:
            descs[name] = MemoryDesc(desc.dims, desc.dtype, Tag.plain([0, *order]))
    if weights.is_any:
        # Scales that vary along a spatial dim have no counterpart in two dims.
        with contextlib.suppress(InvalidArgument, Unimplemented):
            flat = InnerProductOperation(operation.attr, **descs | matrices)
            packed = describe(engine, flat, impl).desc("weights")
            # Copying src into another order costs less than packing the weights at every call.
            orders = [order] if impl else [order, channels_last]
            found = (_unflattened(packed, weights.dims, each) for each in orders)
            descs["weights"] = next(filter(None, found), descs["weights"])
    return InnerProductOperation(operation.attr, **descs)


def _unflattened(matrix: MemoryDesc, dims: tuple[int, ...], order: list[int]) -> MemoryDesc | None:
    """A layout of [OC, terms] as one of `dims`, if the innermost dim is whole blocks of terms."""
    *outer, inner = sorted(order, key=lambda d: dims[d] != 1)
    rows, terms = matrix.axes
    if dims[inner] % terms.block:
        return None
    axes, stride = {0: rows, inner: terms}, terms.stride * (dims[inner] // terms.block)
    for d in reversed(outer):
        axes[d], stride = Axis(stride), stride * dims[d]
    return MemoryDesc.from_axes(dims, matrix.dtype, [axes[d] for d in range(len(dims))])
