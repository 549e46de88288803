"""The functions around a transformer's matmuls, against NumPy in float64.

tests/engines/ tries the kernels. These try what the functions add: shapes, axes, types and results.
"""

from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import onedpy as od
from onedpy.functional import calls
from onedpy.functional.plans import plan_call

pytestmark = pytest.mark.engines("cpu", "cuda")

B, H, S, D = 2, 4, 5, 16


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, "f4")


def assert_close(got, expected):
    assert got.shape == np.shape(expected)
    assert_allclose(got, expected, rtol=1e-5, atol=1e-5)


def softmax(x, axis=-1):
    terms = np.exp(x.astype("f8") - x.max(axis, keepdims=True))
    return terms / terms.sum(axis, keepdims=True)


def attention(query, key, value, mask=0.0, scale=D**-0.5, softcap=None, sinks=-np.inf):
    key, value = (x.astype("f8").repeat(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.swapaxes(2, 3) * scale
    scores = (softcap * np.tanh(scores / softcap) if softcap else scores) + mask
    sinks = np.broadcast_to(np.reshape(sinks, (-1, 1, 1)), (*scores.shape[:3], 1))
    return softmax(np.concatenate([scores, sinks], 3))[..., :-1] @ value


def hiding(is_hidden):
    return np.where(is_hidden, -np.inf, 0).astype("f4")


@pytest.mark.parametrize("axis", [-1, 0, 1])
def test_softmax(library, axis):
    x = normal(B, S, D)
    array = library.put(x)
    assert_close(library.get(od.log_softmax(array, axis)), np.log(softmax(x, axis)))
    assert_close(library.get(od.softmax(array, axis)), softmax(x, axis))
    assert od.softmax(array, axis, out=array) is array
    assert_close(library.get(array), softmax(x, axis))


@pytest.mark.parametrize("rms", [False, True])
def test_a_norm_with_and_without_its_operands(library, rms):
    def expected(x):
        x = x.astype("f8") - (0 if rms else x.mean(-1, keepdims=True))
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.25)

    norm, put = od.rms_norm if rms else od.layer_norm, library.put
    x, residual, weight, bias = normal(B, S, D), normal(S, B, D), normal(D), normal(D, seed=1)
    assert_close(library.get(norm(put(x), eps=0.25)), expected(x))
    total, out = x + residual.swapaxes(0, 1), put(x)
    for options in ({}, {"out": out}):
        swapped = put(residual).swapaxes(0, 1)
        y, sums = norm(put(x), put(weight), put(bias), eps=0.25, residual=swapped, **options)
        assert_close(library.get(y), expected(total) * weight + bias)
        assert_array_equal(library.get(sums), total)
    assert y is out


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("s8", {"axes": 0}),
        ("u8", {"axes": 0}),
        ("f8_e4m3", {}),
        ("f4_e2m1", {"groups": (1, 32), "scale_dtype": "e8m0"}),
    ],
)
def test_a_norm_quantises_as_quantize_does(library, dtype, options):
    x, residual = library.put(normal(S, 64)), library.put(normal(S, 64, seed=1))
    *parts, sums = od.rms_norm(x, residual=residual, dtype=dtype, **options)
    expected = od.quantize(od.rms_norm(sums), dtype, **options)
    assert_array_equal(library.get(sums), library.get(x + residual))
    for got, wanted in zip(parts, expected, strict=True):
        assert type(got) is type(wanted)
        assert_close(*(library.get(part).astype("f4") for part in (got, wanted)))


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", [None, -1, (2, 0), ()])
def test_reduce_has_numpys_axes(library, axis, keepdims):
    x = normal(B, S, D)
    got = od.reduce(library.put(x), "sum", axis, keepdims=keepdims)
    assert_close(library.get(got), x.sum(axis, "f8", keepdims=keepdims))


def test_reduces_algorithms_and_types(library):
    x, integers = normal(S, D), np.int8([[127, 127, -3]])
    for alg in ("mean", "prod", "max", "min"):
        assert_close(library.get(od.reduce(library.put(x), alg, 1)), getattr(x, alg)(1))
    assert_close(library.get(od.reduce(library.put(x), "norm", 1, p=3)), np.linalg.norm(x, 3, 1))
    for alg, expected in (("sum", np.int32([251])), ("min", np.int8([-3]))):
        got = od.reduce(library.put(integers), alg, 1)
        assert_array_equal(library.get(got), expected, strict=True)


@pytest.mark.parametrize("axis", [-1, 0, 1])
def test_top_k_and_argmax(library, axis):
    x = normal(3, S, D)
    order = np.argsort(-x, axis).take([0, 1], axis)
    values, indices = map(library.get, od.top_k(library.put(x), 2, axis))
    assert_array_equal(indices, order, strict=True)
    assert_array_equal(values, np.take_along_axis(x, order, axis), strict=True)
    shares, _ = od.top_k(library.put(x), 2, axis, softmax="top")
    assert_close(library.get(shares), softmax(values, axis))
    for keepdims in (False, True):
        got = od.argmax(library.put(x), axis, keepdims=keepdims)
        assert_array_equal(library.get(got), x.argmax(axis, keepdims=keepdims), strict=True)


def test_argmax_counts_a_views_elements_in_row_major_order(library):
    x = normal(S, D)
    assert library.get(od.argmax(library.put(x).T)).tolist() == x.T.argmax()
    assert library.get(od.argmax(library.put(x), keepdims=True)).tolist() == [[x.argmax()]]
    assert library.get(od.argmax(library.put(np.int32([2**30, 2**30 + 1])))) == 1


KEYS = 9
LAG = np.arange(S)[:, None] - np.arange(KEYS)
"""How far each key lies before each query, counted from the top left."""
LENGTHS = np.int64([2**40, 6])
ATTENTIONS = {
    "plain": ({}, {}),
    "causal": ({"causal": True}, {"mask": hiding(LAG < S - KEYS)}),
    "top left": ({"causal": "top_left", "scale": 0.5}, {"mask": hiding(LAG < 0), "scale": 0.5}),
    "window": ({"window": 2}, {"mask": hiding((LAG < S - KEYS) | (LAG > S - KEYS + 1))}),
    "soft cap": ({"softcap": 0.5}, {"softcap": 0.5}),
    "float mask": ({"mask": normal(H, 1, KEYS)}, {"mask": normal(H, 1, KEYS)}),
    "bool mask": ({"mask": LAG % 2 == 0}, {"mask": hiding(LAG % 2)}),
    "list of bools": ({"mask": (LAG % 2 == 0).tolist()}, {"mask": hiding(LAG % 2)}),
    "sinks": ({"sinks": normal(H)}, {"sinks": normal(H)}),
    "lengths": (
        {"key_lengths": LENGTHS},
        {"mask": hiding(np.arange(KEYS) >= LENGTHS.reshape(B, 1, 1, 1))},
    ),
}


@pytest.mark.parametrize(("options", "meaning"), ATTENTIONS.values(), ids=list(ATTENTIONS))
def test_attention(library, options, meaning):
    tensors = normal(B, H, S, D), normal(B, 2, KEYS, D), normal(B, 2, KEYS, D, seed=1)
    options = {k: library.put(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    got = od.attention(*map(library.put, tensors), **options)
    assert_close(library.get(got), attention(*tensors, **meaning))


def test_attention_may_lack_a_batch_and_heads(library):
    x = normal(1, H, S, D)
    array, expected = library.put(x), attention(x, x, x)
    for index in (0, (0, 0)):
        assert_close(library.get(od.attention(*[array[index]] * 3)), expected[index])


def test_a_model_that_keeps_heads_inside_tokens_copies_nothing(library):
    packed, table = normal(B, S, 3, H, D), library.put(np.ones((S, D // 2), "f4"))
    query, key, value = (library.put(packed)[:, :, i].swapaxes(1, 2) for i in range(3))
    result = od.attention(od.rotary(query, table, 0 * table), key, value).swapaxes(1, 2)
    assert result.is_contiguous() if library.name == "torch" else result.flags.c_contiguous
    assert_close(library.get(result), attention(*packed.transpose(2, 0, 3, 1, 4)).swapaxes(1, 2))


def test_decoding_from_a_quantised_cache(library):
    put, states = library.put, normal(B, 2, KEYS, D)
    cache, scales = put(np.zeros(states.shape, "i1")), put(np.full((B, 2, KEYS, 1), np.nan, "f4"))
    rounded = library.get(od.dequantize(*od.quantize(put(states), "s8", axes=(0, 1, 2))))
    for step in range(4):
        query, new = normal(B, H, 1, D, seed=step), put(states[:, :, step : step + 1])
        assert od.scatter(cache, put(np.int64([step])), new, scales=scales, dynamic=True) is cache
        options = {"scales": {"key": scales, "value": scales}, "key_lengths": [step + 1] * B}
        got = od.attention(put(query), cache, cache, **options)
        assert_close(library.get(got), attention(query, *[rounded[:, :, : step + 1]] * 2))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary(library, interleaved):
    x, angles, positions = normal(B, H, S, D), normal(KEYS, 6), LAG[:B, None, :S] % KEYS
    cos, sin = np.cos(angles), np.sin(angles)
    a, b = (
        (np.s_[..., 0:12:2], np.s_[..., 1:12:2])
        if interleaved
        else (np.s_[..., :6], np.s_[..., 6:12])
    )
    expected, turned = x.copy(), (x[a] + 1j * x[b]) * np.exp(1j * angles[positions])
    expected[a], expected[b] = turned.real, turned.imag
    for tables in ((cos, sin, positions), (cos[positions], sin[positions])):
        got = od.rotary(library.put(x), *map(library.put, tables), interleaved=interleaved)
        assert_close(library.get(got), expected)
    tables = library.put(cos), library.put(sin.T).T, positions.tolist()
    assert_close(library.get(od.rotary(library.put(x), *tables, interleaved=interleaved)), expected)


def test_gather(library):
    table, picks, put = normal(KEYS, 64), LAG % KEYS, library.put
    for indices, expected in ((put(picks).T, table[picks.T]), (3, table[3]), ([], table[:0])):
        assert_array_equal(library.get(od.gather(put(table), indices)), expected, strict=True)
    factors = normal(*picks.shape)
    got = od.gather(put(table), put(picks), factors=put(factors))
    assert_close(library.get(got), (table[picks] * factors[..., None]).sum(1))
    data, scales, zero_points = od.quantize(put(table), "u4", groups=(1, 32))
    got = od.gather(data, put(picks), scales=scales, zero_points=zero_points, groups=(1, 32))
    rounded = od.dequantize(data, scales, zero_points, groups=(1, 32))
    assert_close(library.get(got), library.get(rounded)[picks])


def test_scatter_writes_only_its_rows(library):
    expected, rows = normal(B, KEYS, H, D), normal(B, H, 2, D)
    cache = library.put(expected)
    od.scatter(cache.swapaxes(1, 2), [[[1, KEYS]], [[-1, 4]]], library.put(rows))
    expected[0, 1], expected[1, 4] = rows[0, :, 0], rows[1, :, 1]
    assert_array_equal(library.get(cache), expected)


def test_outputs_that_must_be_copied_are_copied_back():
    cache, scales = np.zeros((2, 2), "i1"), np.ones((2, 2), "f4")
    od.scatter(cache[::-1], 0, [[254, -100]], scales=scales[:, :1], dynamic=True)
    assert (cache.tolist(), scales.tolist()) == ([[0, 0], [127, -50]], [[2, 1], [1, 1]])


def test_eltwise_and_binary(library):
    x, row, put = normal(S, D), normal(D), library.put
    got = od.eltwise(put(x), "silu", post_ops=[("mul", put(row))])
    assert_close(library.get(got), x / (1 + np.exp(-x)) * row)
    assert_close(library.get(od.eltwise(put(x).T, "clip", -0.5, 1)), x.T.clip(-0.5, 1))
    assert_close(library.get(od.binary(put(x)[:, :1], put(row), "sub")), x[:, :1] - row)
    halves = x.astype("f2")
    assert_array_equal(library.get(od.binary(2, put(halves), "sub")), 2 - halves, strict=True)


def test_a_new_length_is_seldom_planned(library, monkeypatch):
    """The tensors are large enough for the CPU's compiled kernels, whose plans are traced."""
    planned, put, lengths = [], library.put, range(130, 146)
    monkeypatch.setattr(calls, "plan_call", lambda *a: planned.append(type(a[0])) or plan_call(*a))
    query, table = normal(B, H, 1, D), normal(2048, D)
    for rows in lengths:
        x, picks = normal(B, H, rows, D), np.arange(B * rows).reshape(B, rows)
        assert_close(library.get(od.softmax(put(x))), softmax(x))
        assert_close(library.get(od.reduce(put(x), "sum", 3)), x.sum(3))
        assert_array_equal(library.get(od.argmax(put(x), 1)), x.argmax(1))
        assert_array_equal(library.get(od.gather(put(table), put(picks))), table[picks])
        assert_close(library.get(od.attention(put(query), put(x), put(x))), attention(query, x, x))
    assert not [kind for kind, count in Counter(planned).items() if count >= len(lengths)]


def test_empty_tensors(library):
    put, x = library.put, normal(B, H, S, D)
    empty = put(x[:, :, :0])
    for got in (od.softmax(empty), od.rms_norm(empty), od.attention(empty, put(x), put(x))):
        assert got.shape == empty.shape
    assert_close(library.get(od.reduce(empty, "sum", 2)), np.zeros((B, H, D)))
    assert_close(library.get(od.attention(put(x), empty, empty)), 0 * x)


@pytest.mark.parametrize("kind", ["jax", "memory"])
def test_arrays_that_have_no_stream(engine, kind):
    def put(values):
        if kind == "memory":
            return od.Memory.from_array(values, engine)
        jax = pytest.importorskip("jax")
        try:
            return jax.device_put(values, jax.devices("cpu" if engine.kind == "cpu" else "gpu")[0])
        except RuntimeError:
            pytest.skip("this JAX has no GPU")

    x, seen = normal(B, H, S, D), LAG[:, :S] >= 0
    array, mask = put(x), put(seen if kind == "jax" else hiding(~seen))
    pairs = [
        (od.attention(array, array, array, mask), attention(x, x, x, hiding(~seen))),
        (od.rms_norm(array, residual=array)[1], 2 * x),
        (od.top_k(array, 1)[1], x.argmax(-1, keepdims=True)),
        (od.gather(put(x[0, 0]), [2, 0]), x[0, 0, [2, 0]]),
    ]
    for got, expected in pairs:
        assert type(got) is type(array)
        assert_close(np.asarray(got), expected)


X, ROW = normal(B, H, S, D), normal(D)
BAD_CALLS = {
    "axis must be an integer from -4 to 3": lambda: od.softmax(X, 4),
    "axis must be a single value": lambda: od.softmax(X, [1]),
    "out is f32": lambda: od.softmax(X, out=ROW),
    "weight has dims": lambda: od.layer_norm(X, (D,), ROW),
    "eps must be": lambda: od.rms_norm(X, eps=-1),
    "always along the last dim": lambda: od.rms_norm(X, axes=0),
    "must have equal dims": lambda: od.rms_norm(X, residual=ROW),
    "not one of prod": lambda: od.reduce(X, "median"),
    "twice": lambda: od.reduce(X, "sum", (1, -3)),
    "belong to the norms": lambda: od.reduce(X, "sum", p=1),
    "mask is of integers": lambda: od.attention(X, X, X, [1, 1, 1, 0, 0]),
    "give booleans": lambda: od.attention(X, X, X, np.ones(S, "i4")),
    "positions are ambiguous": lambda: od.rotary(X[:, :B], *normal(2, 9, 8), np.ones((B, S), "i4")),
    "indices are ambiguous": lambda: od.scatter(
        normal(B, B, 9, D), np.ones((B, S), "i4"), X[:, :B]
    ),
    "at least k = 17": lambda: od.top_k(X, D + 1),
    "k must be": lambda: od.top_k(X, -1),
    "no element": lambda: od.argmax(X[:0]),
    "must all be": lambda: od.attention(X, X[0], X[0]),
    "multiple of the key's": lambda: od.attention(X, X[:, :3], X[:, :3]),
    "mask has dims": lambda: od.attention(X, X, X, np.ones((S, S + 1), bool)),
    "causal 'left'": lambda: od.attention(X, X, X, causal="left"),
    "window must be": lambda: od.attention(X, X, X, window=0),
    "key_lengths has dims": lambda: od.attention(X, X, X, key_lengths=3),
    "key_lengths: expected integers": lambda: od.attention(X, X, X, key_lengths=[1.5, 2]),
    "range of int32": lambda: od.attention(X, X, X, key_lengths=[2**32 + 1, 2]),
    "a column for each pair": lambda: od.rotary(X, X, X),
    r"expected \(rows, C\)": lambda: od.gather(X, [0]),
    "indices: expected integers": lambda: od.gather(X[0, 0], [True]),
    "factors has dims": lambda: od.gather(X[0, 0], [0, 1], factors=[1]),
    r"\(…, n\) and": lambda: od.scatter(X.copy(), 0, X),
    "read-only": lambda: od.scatter(np.broadcast_to(X, X.shape), np.arange(S), X),
    "needs `scales`": lambda: od.scatter(X.copy(), np.arange(S), X, dynamic=True),
    "to be written": lambda: od.scatter(X.copy(), np.arange(S), X, scales=1.0, dynamic=True),
    "must broadcast": lambda: od.binary(X, ROW[1:], "add"),
    "Eltwise algorithm": lambda: od.eltwise(X, "gelu?"),
}


@pytest.mark.parametrize(("text", "call"), BAD_CALLS.items(), ids=list(BAD_CALLS))
def test_a_bad_call_says_what_is_wrong(text, call):
    with pytest.raises(od.InvalidArgument, match=text):
        call()


def test_integers_reach_a_table_of_integers_exactly():
    assert od.scatter(np.zeros((2, 1), "i4"), [0], [[2**24 + 1]]).tolist() == [[2**24 + 1], [0]]
