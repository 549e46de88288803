"""Runs the primitives that take indices, and checks a routed matmul against NumPy."""

import numpy as np

import onedpy as od
from tests.support.harness import POISON, implementations

MD = od.MemoryDesc
TOP_K = 2


def random(rng, shape, dtype):
    """Values that the type holds exactly, in f64."""
    dtype = od.DataType.of(dtype)
    if dtype.is_integer:
        return rng.integers(dtype.min, dtype.max, shape, endpoint=True).astype(float)
    return rng.standard_normal(shape).astype(dtype.numpy).astype(float)


def run(pd, primitive=None, **inputs):
    """The values of the other arguments, which start poisoned, after one execution."""
    inputs = {name: np.asarray(values) for name, values in inputs.items()}
    actual = {name: pd.desc(name).with_extents(values.shape) for name, values in inputs.items()}
    args = {name: od.Memory(pd.desc(name, **actual), pd.engine) for name in pd.args}
    for name, memory in args.items():
        if name in inputs:
            memory.write(inputs[name])
        else:
            memory.write_bytes(np.full(memory.desc.size, POISON, np.uint8))
    (primitive or pd.create()).execute(stream := od.Stream(pd.engine), args)
    stream.wait()
    return {name: memory.numpy() for name, memory in args.items() if name not in inputs}


def routed_pd(engine, types, experts, k, n, *, gathers=True, combines=False, impl=None):
    """An integer src has a scale and a zero point for each token, and the sum has a residual."""
    src, weights, dst = types.split(":")
    result, lists = MD((od.RUNTIME, n), dst), (od.RUNTIME, TOP_K)
    scales, zero_points, routing = {"weights": od.Scales(axes=(0, 2))}, {}, {}
    if od.DataType.of(src).is_integer:
        scales["src"], zero_points["src"] = od.Scales(1), od.ZeroPoints(1, dtype=src)
    if gathers:
        routing["src_rows_md"] = MD((od.RUNTIME,), "s64")
    if combines:
        routing |= {"dst_rows_md": MD(lists, "s32"), "factors_md": MD(lists, "f32")}
    attr = od.Attr(scales, zero_points, [od.Binary("add", result)])
    descs = MD((od.RUNTIME, k), src), MD((experts, k, n), weights, "any"), result
    bias = MD((experts, n), "f32")
    return od.grouped_matmul_pd(engine, *descs, attr, bias_md=bias, impl=impl, **routing)


def check_routed(engine, types, token_counts, *, experts, k, n, **options):
    for pd in implementations(routed_pd(engine, types, experts, k, n, **options)):
        for tokens in token_counts:
            check_execution(pd, pd.create(), tokens)


def check_execution(pd, primitive, tokens):
    rng, (experts, k, n) = np.random.default_rng(tokens), pd.desc("weights").dims
    rows = tokens * TOP_K
    expert = np.sort(rng.integers(0, experts, rows) * rng.integers(0, 2, rows))
    given = tokens if "src_rows" in pd.args else rows
    shapes = {"src": (given, k), "weights": (experts, k, n), "bias": (experts, n)}
    shapes |= {"weights_scales": (experts, 1, n), "src_scales": (given, 1)}
    shapes |= {"src_zero_points": (given, 1), "factors": (tokens, TOP_K)}
    shapes["post_op_0"] = (tokens if "dst_rows" in pd.args else rows, n)
    data = {
        name: random(rng, s, pd.desc(name).dtype) for name, s in shapes.items() if name in pd.args
    }
    data["offsets"] = np.searchsorted(expert, np.arange(experts), "right")

    x = (data["src"] - data.get("src_zero_points", 0)) * data.get("src_scales", 1)
    if "src_rows" in pd.args:
        picks = data["src_rows"] = rng.integers(-1, tokens + 1, rows)
        x = np.vstack([x, np.zeros(k)])[picks]
    weights = data["weights"] * data["weights_scales"]
    expected = np.einsum("rk,rkn->rn", x, weights[expert]) + data["bias"][expert]
    if "dst_rows" in pd.args:
        picks = data["dst_rows"] = rng.integers(-1, rows + 1, (tokens, TOP_K))
        expected = np.einsum(
            "tj,tjn->tn", data["factors"], np.vstack([expected, np.zeros(n)])[picks]
        )
    expected += data["post_op_0"]

    got = run(pd, primitive, **data)["dst"].astype(float)
    tolerance = max(
        2.0 ** (1 - pd.desc("dst").dtype.digits), 2.0**-10 if "f8" in pd.desc("src").dtype else 1e-5
    )
    errors, sizes = (np.linalg.norm(values, axis=1) for values in (got - expected, expected))
    assert (errors <= tolerance * sizes).all(), f"{pd.impl} at {tokens} tokens"
