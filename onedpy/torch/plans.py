"""The chain that runs some layers on one input: its quantisation, the matmuls and a gate."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import torch

import onedpy as od
from onedpy.execution.binding import Bound
from onedpy.execution.resolved import ResolvedOperation
from onedpy.runtime.launch import Address
from onedpy.torch.chain import Arguments, Chain, Execution, Planner, with_rows
from onedpy.torch.packed import ARGUMENTS, Packing

AS_DST = {f"src{suffix}": f"dst{suffix}" for suffix in ("", "_scales", "_zero_points")}
"""The matmul's arguments that the quantising reorder shares, and its names for them."""
UP = "post_op_1"
"""A gated primitive's name for the factor that follows its activation."""
NAN_CHECK = "nan_check"
"""Stands for the operand of a matmul's last post-op, if its packing `hides_nan`."""


class Layer(NamedTuple):
    packing: Packing
    bias: torch.dtype | None


class Gate(Enum):
    """Where silu(gate) × up is computed, if anywhere."""

    NONE = auto()
    GIVEN = auto()
    """The gate is the layer's output, and `up` is an operand."""
    SECOND_LAYER = auto()
    """The gate is the first layer's output, and `up` is the second one's."""
    INPUT = auto()
    """The gate is x, `up` is an operand, and the layers quantise the product."""

    @property
    def is_on_output(self) -> bool:
        return self in (Gate.GIVEN, Gate.SECOND_LAYER)


class LayersPlanner(Planner):
    """Its sizes are the rows of x and of the results, which differ if it `gathers` for experts."""

    def __init__(
        self, layers: tuple[Layer, ...], dtype: torch.dtype, gate: Gate, gathers: bool
    ) -> None:
        self._layers, self._dtype, self._gate, self._gathers = layers, dtype, gate, gathers
        first, numbered = layers[0].packing, list(enumerate(layers))
        self._engine = first.engine
        slots = [
            "x",
            *(f"packed{i}" for i, _ in numbered),
            *(f"bias{i}" for i, layer in numbered if layer.bias is not None),
            *["up"] * (gate in (Gate.GIVEN, Gate.INPUT)),
            *["offsets"] * len(first.format.stack),
            *["src_rows"] * gathers,
            *(f"src_scales{i}" for i, layer in numbered if layer.packing.has_row_scales),
            *(f"dst{i}" for i, _ in numbered[: 1 if gate.is_on_output else None]),
        ]
        super().__init__(self._engine, slots)
        self._matmul = cache(self._describe_matmul)
        for i, _ in numbered:
            self._matmul(i, is_gated=i == 0 and gate.is_on_output).prepare(wait=False)

    def fill(self, chain: Chain, sizes: Sequence[int]) -> None:
        (tokens, rows), gate, first = sizes, self._gate, self._layers[0].packing.format
        x = Bound(od.MemoryDesc((tokens, first.in_features), self._dtype), Address("x"))
        own = [self._own_arguments(i, rows) for i in range(len(self._layers))]
        up = Bound(own[0]["dst"].desc, Address("up"))
        if gate is Gate.SECOND_LAYER:
            up = own[1]["dst"] = chain.temporary(self._result_desc(1, rows))
        src_rows = Bound(od.MemoryDesc((rows,), "s32"), Address("src_rows"))

        is_joint = self._can_gather_in_kernel() and chain.add_jointly(
            self._executions([a | {"src": x, "src_rows": src_rows} for a in own], gathers=True)
        )
        if not is_joint:
            inputs = self._add_inputs(chain, x, own, src_rows if self._gathers else None)
            own = [arguments | added for arguments, added in zip(own, inputs, strict=True)]
            is_shared = len(own) > 1 and all(added is inputs[0] for added in inputs)
            is_joint = is_shared and chain.add_jointly(self._executions(own))
        if not is_joint:
            for i in reversed(range(len(own))):  # A gate needs the second layer's output.
                is_gated = i == 0 and gate.is_on_output
                arguments = own[i] | {UP: up} if is_gated else own[i]
                chain.add(*_execution(self._matmul(i, is_gated=is_gated), arguments))
        elif gate is Gate.SECOND_LAYER:
            y = own[0]["dst"]
            chain.add(self._swiglu(), {"src": y, "post_op_0": up, "dst": y})

    def _can_gather_in_kernel(self) -> bool:
        """Scales that each row has for itself would have to be gathered too."""
        packings = (layer.packing for layer in self._layers)
        has_scales = any(p.format.recipe.activations or p.has_row_scales for p in packings)
        return self._gathers and not has_scales

    def _own_arguments(self, i: int, rows: int) -> Arguments:
        """A layer's arguments that are in slots."""
        (packing, bias), descs = self._layers[i], self._matmul(i).descs
        arguments = {
            ARGUMENTS[name]: Bound(desc, Address(f"packed{i}", at))
            for name, (desc, at) in packing.sections().items()
        }
        arguments["dst"] = Bound(self._result_desc(i, rows), Address(f"dst{i}"))
        if bias is not None:
            arguments["bias"] = Bound(descs["bias"], Address(f"bias{i}"))
        if packing.format.stack:
            arguments["offsets"] = Bound(descs["offsets"], Address("offsets"))
        if packing.has_row_scales:
            desc = with_rows(descs["src_scales"], rows)
            arguments["src_scales"] = Bound(desc, Address(f"src_scales{i}"))
        return arguments

    def _add_inputs(
        self, chain: Chain, x: Bound, own: Sequence[Arguments], src_rows: Bound | None
    ) -> list[Arguments]:
        """Quantise and gather x, once for all the layers that take it alike."""
        made: dict[object, Arguments] = {}
        inputs = []
        for i, layer in enumerate(self._layers):
            if (kind := layer.packing.input_quantisation or i) not in made:
                added = self._add_quantisation(chain, x, i, own[i])
                if src_rows:
                    added = {n: self._add_gather(chain, b, src_rows) for n, b in added.items()}
                made[kind] = added
            inputs.append(made[kind])
        return inputs

    def _add_quantisation(self, chain: Chain, x: Bound, i: int, own: Arguments) -> Arguments:
        packing, descs = self._layers[i].packing, self._matmul(i).descs
        if not packing.format.recipe.activations:
            assert self._gate is not Gate.INPUT
            return {"src": x}
        assert x.desc
        rows, names = x.desc.dims[0], [n for n in AS_DST if n in descs]
        added = {n: chain.temporary(with_rows(descs[n], rows)) for n in names if n not in own}
        if packing.hides_nan:
            check = packing.nan_check_pd(self._dtype).resolved
            factors = chain.temporary(with_rows(check.descs["dst_scales"], rows))
            # Its data is of no use, and the real quantisation overwrites that.
            chain.add(check, {"src": x, "dst": added["src"], "dst_scales": factors})
            added[NAN_CHECK] = factors
        outputs = {AS_DST[name]: (own | added)[name] for name in names}
        is_gated = self._gate is Gate.INPUT
        inputs = {"src": x, UP: Bound(x.desc, Address("up"))} if is_gated else {"src": x}
        chain.add(packing.quantize_pd(self._dtype, is_gated=is_gated).resolved, inputs | outputs)
        return added

    def _add_gather(self, chain: Chain, tokens: Bound, src_rows: Bound) -> Bound:
        assert tokens.desc and src_rows.desc
        desc = od.MemoryDesc((od.RUNTIME, tokens.desc.dims[1]), tokens.desc.dtype)
        pd = od.gather_pd(self._engine, desc, od.MemoryDesc((od.RUNTIME,), "s32"), desc)
        rows = chain.temporary(with_rows(desc, src_rows.desc.dims[0]))
        chain.add(pd.resolved, {"src": tokens, "indices": src_rows, "dst": rows})
        return rows

    def _executions(self, own: Sequence[Arguments], *, gathers: bool = False) -> list[Execution]:
        return [_execution(self._matmul(i, gathers=gathers), a) for i, a in enumerate(own)]

    def _result_desc(self, i: int, rows: int) -> od.MemoryDesc:
        return od.MemoryDesc((rows, self._layers[i].packing.format.out_features), self._dtype)

    def _describe_matmul(self, i: int, **options: bool) -> ResolvedOperation:
        packing, bias = self._layers[i]
        return packing.matmul_pd(self._dtype, bias, **options).resolved

    def _swiglu(self) -> ResolvedOperation:
        desc = self._result_desc(0, od.RUNTIME)
        attr = od.Attr(post_ops=[od.Binary("mul", desc)])
        return od.eltwise_pd(self._engine, desc, desc, attr, alg="swish").resolved


def _execution(matmul: ResolvedOperation, arguments: Arguments) -> Execution:
    last = f"post_op_{len(matmul.operation.attr.post_ops) - 1}"
    return matmul, {last if name == NAN_CHECK else name: b for name, b in arguments.items()}
