"""Hands a test's case to the float64 reference, with the tolerance that holds for any data.

The tolerance follows from K, the types and the post-ops. Where the arithmetic is exact, it is 0.
"""

import numpy as np

from onedpy.cli.reference import heads, matmul, rows
from onedpy.cli.reference.formats import F32
from onedpy.cli.reference.interval import Interval
from onedpy.cli.reference.pipeline import Parameter, Pipeline, PostOp
from onedpy.cli.reference.tolerance import WorstCase
from tests.support.cases import Binary, Eltwise, Matmul, PRelu, Select, Sum
from tests.support.formats import FORMATS
from tests.support.layers import Attention, LayerNorm, Reduction, Rotary, Scatter, Softmax

# The alpha and beta that the manual gives an `Eltwise` by default, where they are not 1 and 0.
DEFAULTS = {"relu": (0, 0), "hardsigmoid": (1 / 6, 0.5), "hardswish": (1 / 6, 0.5)}


def _post_op(op):
    match op:
        case Sum():
            return PostOp("sum", "", float(F32.convert(op.scale)), op.zero_point)
        case Eltwise():
            alg = op.alg.removesuffix("_use_dst_for_bwd")
            pairs = zip((op.alpha, op.beta), DEFAULTS.get(alg, (1, 0)), strict=True)
            numbers = [default if given is None else given for given, default in pairs]
            return PostOp("eltwise", alg, *F32.convert(numbers).tolist())
        case Binary():
            return PostOp("binary", op.alg)
        case Select():
            return PostOp("select")
        case PRelu():
            return PostOp("prelu")


def _pipeline(case, tensors, data):
    parameters = {}
    for kind in ("scales", "zero_points"):
        for name, param in getattr(case, kind).items():
            rank = len(tensors[name].dims)
            mask = sum(1 << axis for axis in param.axes_in(rank))
            parameters[f"{name}_{kind}"] = Parameter(mask, param.group_sizes(rank), param.dynamic)
    formats = {name: FORMATS[tensor.dtype] for name, tensor in tensors.items()}
    return Pipeline(formats, parameters, [*map(_post_op, case.post_ops)], data, WorstCase())


def _before_post_ops(case, tensors, pipeline, engine_kind):
    match case:
        case Matmul():
            modes = (case.options.get(mode, "strict") for mode in ("fpmath", "accumulation"))
            return matmul.Matmul(pipeline, *modes, engine_kind in ("cuda", "hip")).result()
        case _ if hasattr(case, "before_post_ops"):
            return case.before_post_ops(pipeline, engine_kind)
        case Softmax():
            return rows.softmax(pipeline, case.axis, log=case.log)
        case LayerNorm():
            return rows.layer_norm(pipeline, case.eps, rms=case.rms)
        case Reduction():
            axes = tuple(axis for axis, n in enumerate(tensors["dst"].dims) if n == 1)
            return rows.reduction(pipeline, axes, case.alg, case.p, case.eps)
        case Attention():
            corner = "bottom_right" if case.causal or case.window else None
            corner = case.causal if isinstance(case.causal, str) else corner
            options = case.scale, corner, case.window, case.softcap
            return heads.Attention(pipeline, *options, engine_kind == "cuda").result()
        case Rotary():
            return heads.rotary(pipeline, interleaved=case.interleaved)
    return pipeline.dequantized("src", via_f32=case.dtype("src") != case.dtype("dst"))


def _sources(tensors, data):
    return heads.scatter_sources(data["indices"], tensors["src"].dims, tensors["dst"].dims[-2])


@np.errstate(all="ignore")
def before_quantisation(case, tensors, data, engine_kind):
    """The result after the post-ops. `data["dst"]` is what a sum reads."""
    pipeline = _pipeline(case, tensors, data)
    x = pipeline.after_post_ops(_before_post_ops(case, tensors, pipeline, engine_kind))
    if not isinstance(case, Scatter):
        return x
    sources, dims = _sources(tensors, data), tensors["src"].dims
    spare_row = [(0, 0)] * (len(dims) - 2) + [(0, 1), (0, 0)]
    parts = (np.pad(np.broadcast_to(part, dims), spare_row) for part in (x.low, x.high, x.known))
    return Interval(*(np.take_along_axis(part, sources, -2) for part in parts))


def written_rows(tensors, data):
    """Which rows of dst and of its dynamic scales are written, or None if they all are."""
    if "offsets" in data:
        experts = matmul.experts_of_rows(data["offsets"], tensors["dst"].dims[0])
        return (experts < len(data["offsets"]))[:, None]
    return _sources(tensors, data) >= 0 if "indices" in data else None


@np.errstate(all="ignore")
def outputs(case, tensors, data, result, written):
    """What each output must hold, given the `result` before quantisation and what was written."""
    pipeline = _pipeline(case, tensors, data)
    expected = dict(pipeline.outputs(result, written))
    if "residual_dst" in tensors:
        format = pipeline.formats["residual_dst"]
        expected["residual_dst"] = rows.with_residual(pipeline).map_ends(format.convert)
    return expected
