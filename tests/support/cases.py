"""Problems without their sizes, so that one generated kernel is tried on many shapes.

Shapes are written as benchdnn writes them: "MxK:KxN" with any batch dims in front, or "AxB".
"""

from dataclasses import KW_ONLY, dataclass, field, replace
from string import ascii_lowercase

import numpy as np

import onedpy as od
from tests.support.layouts import Tensor


@dataclass(frozen=True)
class Param:
    """A tensor that varies along `axes` of another: scales, zero points, a bias or an operand."""

    axes: int | tuple = ()
    dtype: str | None = None
    groups: tuple | None = None
    layout: object = None
    dynamic: bool = False

    def axes_in(self, rank):
        axes = (self.axes,) if isinstance(self.axes, int) else self.axes
        return tuple(sorted({axis % rank for axis in axes}))

    def group_sizes(self, rank):
        return (1,) * (rank - 2) + self.groups if self.groups else (1,) * rank

    def tensor(self, dims, default_dtype="f32"):
        axes, groups = self.axes_in(len(dims)), self.group_sizes(len(dims))
        extents = tuple(-(-d // groups[i]) if i in axes else 1 for i, d in enumerate(dims))
        return Tensor(extents, self.dtype or default_dtype, self.layout)


@dataclass(frozen=True)
class Sum:
    scale: float = 1.0
    zero_point: int = 0
    dtype: str | None = None


@dataclass(frozen=True)
class Eltwise:
    alg: str
    alpha: float | None = None
    beta: float | None = None


@dataclass(frozen=True)
class Binary:
    alg: str
    operand: Param = Param()


@dataclass(frozen=True)
class Select:
    operand: Param
    condition: Param


@dataclass(frozen=True)
class PRelu:
    axes: int | tuple = ()

    @property
    def operand(self):
        return Param(self.axes)


@dataclass(frozen=True)
class Case:
    """`types` and `layouts` name the main tensors in order, as in "s8:s8:f32" and "ab:ba:ab".

    `layouts` may also be a tuple of anything that `Tensor` takes. `runtime` holds the letters of
    the dims that are known only at execution, and "S" if explicit strides are too. `options` are
    further arguments of `Attr`. `in_place` maps an output to the input whose memory it shares.
    """

    SPAN = "dst"  # the tensor that post-ops' operands broadcast against

    types: str
    layouts: str | tuple | None = None
    _: KW_ONLY
    scales: dict = field(default_factory=dict)
    zero_points: dict = field(default_factory=dict)
    post_ops: list | tuple = ()
    options: dict = field(default_factory=dict)
    runtime: str = ""
    in_place: dict = field(default_factory=dict)

    def but(self, **changes):
        return replace(self, **changes)

    def dtype(self, name):
        return self.types.split(":")[self.MAIN.index(name)]

    def dst_params(self):
        """The operands that broadcast against dst, by argument name."""
        params = {}
        for i, op in enumerate(self.post_ops):
            if isinstance(op, Binary | Select | PRelu):
                params[f"post_op_{i}"] = op.operand
            if isinstance(op, Select):
                params[f"post_op_{i}_condition"] = replace(op.condition, dtype="s8")
        return params

    def tensors(self, shape):
        """Every argument, by name."""
        layouts = self.layouts or (None,) * len(self.MAIN)
        if isinstance(layouts, str):
            layouts = [layout or None for layout in layouts.split(":")]
        given = [tuple(map(int, dims.split("x"))) for dims in shape.split(":")]
        tensors = {
            name: Tensor(dims, self.dtype(name), layout)
            for name, dims, layout in zip(self.MAIN, self.main_dims(*given), layouts, strict=True)
        }
        for name, param in self.scales.items():
            tensors[f"{name}_scales"] = param.tensor(tensors[name].dims)
        for name, param in self.zero_points.items():
            tensors[f"{name}_zero_points"] = param.tensor(tensors[name].dims, "s32")
        for name, param in self.dst_params().items():
            tensors[name] = param.tensor(tensors[self.SPAN].dims)
        return tensors

    def descs(self, shape):
        """The descriptors that the primitive is created from."""
        tensors = self.tensors(shape)
        rank = len(tensors["dst"].dims)
        runtime = {name: self.runtime_axes(name, tensors[name].dims) for name in self.MAIN}
        for name, param in self.dst_params().items():
            runtime[name] = set(runtime[self.SPAN]) & set(param.axes_in(rank))
        return {
            name: tensor.desc(runtime.get(name, ()), "S" in self.runtime)
            for name, tensor in tensors.items()
        }

    def attr(self, descs):
        def common(name, param):
            axes = param.axes_in(len(descs[name].dims))
            dtype = {"dtype": param.dtype} if param.dtype else {}
            return {"axes": axes, "groups": param.groups, "layout": param.layout, **dtype}

        return od.Attr(
            scales={
                name: od.Scales(**common(name, param), dynamic=param.dynamic)
                for name, param in self.scales.items()
            },
            zero_points={
                name: od.ZeroPoints(**common(name, param), dynamic=param.dynamic)
                for name, param in self.zero_points.items()
            },
            post_ops=[_post_op(op, f"post_op_{i}", descs) for i, op in enumerate(self.post_ops)],
            **{"scratchpad": "user", **self.options},
        )


def _post_op(op, name, descs):
    match op:
        case Sum(scale, zero_point, dtype):
            return od.Sum(scale, zero_point, dtype)
        case Eltwise(alg, alpha, beta):
            return od.Eltwise(alg, alpha, beta)
        case Binary(alg):
            return od.Binary(alg, descs[name])
        case Select():
            return od.Select(descs[name], descs[f"{name}_condition"])
        case PRelu():
            return od.PRelu(sum(1 << axis for axis in op.operand.axes_in(len(descs["dst"].dims))))


@dataclass(frozen=True)
class Reorder(Case):
    """`runtime` names dims by their tag letters."""

    MAIN = ("src", "dst")

    def main_dims(self, dims):
        return dims, dims

    def runtime_axes(self, name, dims):
        return [axis for axis in range(len(dims)) if ascii_lowercase[axis] in self.runtime]

    def pd(self, engine, shape, impl=None):
        descs = self.descs(shape)
        return od.reorder_pd(engine, descs["src"], descs["dst"], self.attr(descs), impl=impl)


@dataclass(frozen=True)
class Matmul(Case):
    """`runtime` takes "M", "N", "K", and "B" for the batch dims that do not broadcast."""

    MAIN = ("src", "weights", "dst")

    bias: Param | None = field(default=None, kw_only=True)

    def main_dims(self, src, weights):
        return src, weights, (*np.broadcast_shapes(src[:-2], weights[:-2]), src[-2], weights[-1])

    def dst_params(self):
        return super().dst_params() | ({"bias": self.bias} if self.bias else {})

    def runtime_axes(self, name, dims):
        batch = "".join("B" if extent != 1 else "-" for extent in dims[:-2])
        letters = batch + {"src": "MK", "weights": "KN", "dst": "MN"}[name]
        return [axis for axis, letter in enumerate(letters) if letter in self.runtime]

    def pd(self, engine, shape, impl=None):
        descs = self.descs(shape)
        make = od.grouped_matmul_pd if "offsets" in descs else od.matmul_pd
        main = (descs[name] for name in self.MAIN)
        return make(engine, *main, self.attr(descs), bias_md=descs.get("bias"), impl=impl)


@dataclass(frozen=True)
class GroupedMatmul(Matmul):
    """Shapes are "ROWSxK:GxKxN". Of `bias`, only the type and layout count."""

    def main_dims(self, src, weights):
        return src, weights, (src[0], weights[-1])

    def tensors(self, shape):
        tensors = super().tensors(shape)
        experts, _, n = tensors["weights"].dims
        if self.bias:
            tensors["bias"] = replace(tensors["bias"], dims=(experts, n))
        return tensors | {"offsets": Tensor((experts,), "s32")}


# Tests that need any typical matmul share this one, so that its kernels are compiled once.
W8A8 = Matmul(
    "s8:s8:bf16",
    "ab:any:ab",
    bias=Param(-1),
    scales={"src": Param(-2), "weights": Param(-1)},
    post_ops=[Eltwise("gelu_tanh")],
)
