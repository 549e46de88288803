"""od.matmul, od.reorder, od.quantize and od.dequantize, in each array library."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import onedpy as od
from tests.support.harness import run_python

pytestmark = pytest.mark.engines("cpu", "cuda")

M, K, N = 6, 192, 8


def whole(*shape, dtype="f4"):
    """Small integers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-8, 8, shape).astype(dtype)


def spread(values, shape, groups=(1, 1)):
    for axis, size in zip((-2, -1), groups, strict=True):
        values = values.repeat(size, axis)
    return np.broadcast_to(values[: shape[0], : shape[1]], shape)


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ("f4", "f4", "f4"),
        ("f2", "f2", "f2"),
        ("i1", "i1", "i4"),
        ("f2", "i1", "f2"),
        ("f2", "f4", "f4"),
    ],
)
def test_the_result_has_the_inputs_kind_and_a_natural_type(library, a, b, result):
    a, b = whole(M, K, dtype=a), whole(K, N, dtype=b)
    got = od.matmul(library.put(a), library.put(b))
    assert type(got) is library.kind
    assert_array_equal(library.get(got), (a.astype("f8") @ b).astype(result), strict=True)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((2, M, K), (K, N)),
        ((M, K), (3, K, N)),
        ((2, 1, M, K), (3, K, N)),
        ((0, K), (K, N)),
        ((M, 0), (0, N)),
    ],
)
def test_shapes_broadcast(library, a, b):
    a, b, bias = whole(*a), whole(*b), whole(N)
    got = od.matmul(library.put(a), library.put(b), bias=library.put(bias))
    assert_array_equal(library.get(got), a @ b + bias, strict=True)


def test_a_quantised_layer_with_post_ops(library):
    a, b = whole(M, K, dtype="i1"), whole(K, N, dtype="i1")
    rows, columns, bias, up, old = whole(M, 1), whole(N) / 4, whole(1, N), whole(M, N), whole(N, M)
    put, out = library.put, library.put(old).T
    got = od.matmul(
        put(a),
        put(b),
        bias=put(bias),
        scales={"src": put(rows), "weights": put(columns), "dst": 0.5},
        zero_points={"src": 3},
        post_ops=[od.Eltwise("relu"), ("mul", put(up)), od.Sum(2.0)],
        out=out,
    )
    assert got is out
    expected = np.maximum((a - 3.0) @ b * rows * columns + bias, 0) * up + 2 * old.T
    assert_array_equal(library.get(out), expected / 0.5)


VIEWS = {
    "reversed": lambda x: x[::-1, ::-1],
    "sliced": lambda x: x[1::2, 3:],
    "transposed": lambda x: x.T,
    "broadcast": lambda x: (
        x[2:3].expand(len(x), -1) if hasattr(x, "expand") else np.broadcast_to(x[2:3], x.shape)
    ),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_gives_what_its_copy_does(library, name):
    if (library.name, name) == ("torch", "reversed"):
        pytest.skip("PyTorch has no negative strides")
    values = whole(12, 12)
    x, copy = VIEWS[name](library.put(values)), VIEWS[name](values).copy()
    get = library.get
    assert_array_equal(get(od.reorder(x)), copy)
    assert_array_equal(get(od.dequantize(x, x)), copy * copy)
    square = x[:, : len(x)]
    got = od.matmul(square, x, bias=x[0], post_ops=[("add", x)])
    assert_array_equal(get(got), copy[:, : len(x)] @ copy + copy[0] + copy)
    of_view, of_copy = (od.quantize(y, "s8", axes=(0,)) for y in (x, library.put(copy)))
    for got, expected in zip(of_view, of_copy, strict=True):
        assert_array_equal(get(got), get(expected))


@pytest.mark.parametrize("name", ["reversed", "sliced"])
def test_out_may_be_a_view(library, name):
    if (library.name, name) == ("torch", "reversed"):
        pytest.skip("PyTorch has no negative strides")
    expected = whole(12, 12)
    parent, (m, n) = library.put(expected), VIEWS[name](expected).shape
    a, b = whole(m, K), whole(K, n)
    od.matmul(library.put(a), library.put(b), post_ops=[od.Sum()], out=VIEWS[name](parent))
    VIEWS[name](expected)[...] += a @ b
    assert_array_equal(library.get(parent), expected)


@pytest.mark.parametrize(
    ("dtype", "options", "grid", "error"),
    [
        ("s8", {}, (1, 1), 1 / 254),
        ("s8", {"axes": (0,)}, (M, 1), 1 / 254),
        ("s8", {"axes": (-1,)}, (1, K), 1 / 254),
        ("s4", {"groups": (1, 128), "scale_dtype": "f16"}, (M, 2), 1 / 14),
        ("f8_e4m3", {"groups": (4, 128)}, (2, 2), 1 / 28),
        ("f4_e2m1", {"groups": (1, 32), "scale_dtype": "e8m0"}, (M, 6), 1 / 4),
    ],
    ids=["tensor", "row", "column", "group", "block", "mx"],
)
def test_quantize_dequantize_and_multiply(library, dtype, options, grid, error):
    values = np.random.default_rng(0).standard_normal((M, K), "f4") * np.arange(
        1, K + 1, dtype="f4"
    )
    data, scales = od.quantize(library.put(values), dtype, **options)
    assert isinstance(data, od.Memory) == ("4" in dtype[:2]) or library.kind is not np.ndarray
    assert library.get(scales).shape == grid
    groups = options.get("groups")
    steps = spread(library.get(scales).astype("f4"), (M, K), groups or (M // grid[0], K // grid[1]))
    expected = library.get(data).astype("f4") * steps
    assert np.abs(expected - values).max() <= 1.001 * error * np.abs(values).max()

    out = library.put(np.zeros((M, K), "f4"))
    assert_array_equal(library.get(od.dequantize(data, scales, groups=groups, out=out)), expected)
    b = whole(K, N)
    got = od.matmul(data, library.put(b), scales={"src": scales}, groups=groups and {"src": groups})
    assert_allclose(
        library.get(got), expected.astype("f8") @ b, atol=1e-5 * np.abs(expected @ b).max()
    )


@pytest.mark.parametrize(("dtype", "symmetric"), [("u8", None), ("u4", None), ("s8", False)])
def test_asymmetric_quantisation_keeps_negative_values(library, dtype, symmetric):
    values = np.array([-1, -0.5, 0, 1], "f4")
    parts = od.quantize(library.put(values), dtype, symmetric=symmetric)
    step = 2 / (2 ** od.DataType.of(dtype).bits - 1)
    assert_allclose(library.get(od.dequantize(*parts)), values, atol=0.501 * step)


@pytest.mark.parametrize("dtype", ["s8", "u8", "s4", "f4_e2m1", "f8_e4m3"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_quantisation_hides_no_broken_value(library, dtype, value):
    values = whole(2, 32)
    values[1, 7] = value
    restored = library.get(od.dequantize(*od.quantize(library.put(values), dtype, axes=(0,))))
    assert np.isfinite(restored[0]).all() and np.isnan(restored[1]).all()


def test_static_quantisation_with_zero_points(library):
    values, zero_points = whole(M, K), whole(K, dtype="i4") + 100
    scales, by_column = {"dst": 0.25}, library.put(zero_points)
    data = od.reorder(
        library.put(values), dtype="u8", scales=scales, zero_points={"dst": by_column}
    )
    assert_array_equal(library.get(data), (4 * values + zero_points).astype("u1"), strict=True)
    assert_array_equal(library.get(od.dequantize(data, 0.25, by_column)), values, strict=True)


def test_reorder_into_layouts(library, engine):
    a, b = whole(M, K, dtype="i1"), whole(K, N, dtype="i1")
    transposed = od.reorder(library.put(b), "ba", dtype="f32")
    assert od.Memory.from_array(transposed, engine).desc == od.MemoryDesc((K, N), "f32", "ba")
    assert_array_equal(library.get(transposed), b)
    descs = (
        od.MemoryDesc((M, K), "s8"),
        od.MemoryDesc((K, N), "s8", "any"),
        od.MemoryDesc((M, N), "s32"),
    )
    for layout in ("col32", od.matmul_pd(engine, *descs).desc("weights")):
        packed = od.reorder(library.put(b), layout)
        assert_array_equal(library.get(packed), b)
        assert_array_equal(
            library.get(od.matmul(library.put(a[None]), packed))[0], a.astype("i4") @ b
        )


def test_bf16(library):
    narrow = od.reorder(library.put(whole(M, M)), dtype="bf16")
    assert type(narrow) is library.kind
    got = od.reorder(od.matmul(narrow, narrow), dtype="f32")
    assert_array_equal(library.get(got), whole(M, M) @ whole(M, M))


@pytest.mark.engines("cpu")
def test_numpys_unpacked_nibbles_and_odd_strides(engine):
    a, b = np.zeros((M, K), [("tag", "u1"), ("value", "f4")])["value"], whole(K, N, dtype="i1")
    a[...] = whole(M, K)
    assert_array_equal(od.matmul(a, b.astype(ml_dtypes.int4)), a @ b)


def test_a_repeated_call_plans_nothing(library, monkeypatch):
    a, b = whole(M, K), whole(K, N)
    od.matmul(library.put(a), library.put(b))
    monkeypatch.delattr("onedpy.functional.calls.plan_call")
    assert_array_equal(library.get(od.matmul(library.put(-a), library.put(b))), -a @ b)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"b": whole(K + 1, N)}, r"must end in \(M, K\) and \(K, N\)"),
        ({"b": whole(K + 1)}, "must end in"),
        ({"a": whole(2, M, K), "b": whole(3, K, N)}, "batch dims"),
        ({"b": "text"}, "weights: expected"),
        ({"b": whole(K, N, dtype="i8")}, "weights is int64"),
        ({"bias": whole(N + 1)}, "bias has dims"),
        ({"bias": whole(1, 1, N)}, "at most 2 dims"),
        ({"scales": {"src": whole(M)}}, r"src_scales has dims \(6,\), expected \(1, 192\)"),
        ({"scales": {"weights": whole(2, N)}}, "unless `groups`"),
        ({"scales": {"a": 1.0}}, "key 'a' is not one of"),
        ({"scales": whole(N)}, "must be a dict"),
        ({"groups": {"weights": (64, 1)}}, "has no scales"),
        ({"scales": {"weights": whole(3, N)}, "groups": {"weights": 64}}, "tuple of integers"),
        ({"post_ops": ["relu"]}, "must be an Eltwise"),
        ({"post_ops": [("pow", whole(N))]}, "Binary algorithm"),
        ({"post_ops": [od.Sum()], "out": None}, "needs `out`"),
        ({"dtype": "f16"}, "expected f16"),
        ({"a": whole(M + 1, K)}, r"expected dims \(7, 8\)"),
    ],
)
def test_a_bad_matmul_writes_nothing(options, text):
    out = whole(M, N)
    with pytest.raises(od.InvalidArgument, match=text):
        od.matmul(**{"a": whole(M, K), "b": whole(K, N), "out": out} | options)
    assert_array_equal(out, whole(M, N))


def test_other_bad_calls():
    x = whole(M, M)
    for call, text in [
        (lambda: od.matmul(x, x, out=x), "overlaps"),
        (lambda: od.reorder(x, out=np.broadcast_to(x[0], x.shape)), "overlap|read-only"),
        (lambda: od.reorder(x, out=np.broadcast_to(x.copy(), x.shape)[::-1]), "read-only"),
        (lambda: od.reorder(x, out=x.astype(ml_dtypes.int4)), "must be a Memory"),
        (lambda: od.reorder(x, "ba", out=x.copy()), "not both"),
        (lambda: od.reorder(x, scales={"weights": 2.0}), "a reorder has none"),
        (lambda: od.quantize(x, "s8", axes=(2,)), "lacks"),
        (lambda: od.quantize(x, "s8", axes=0.5), "tuple of integers"),
        (lambda: od.quantize(x, "s8", axes=(0,), groups=(1, 2)), "groups"),
        (lambda: od.quantize(x, None), "dtype None"),
    ]:
        with pytest.raises(od.InvalidArgument, match=text):
            call()


def test_gradients_are_not_silently_dropped():
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.ones(2, 2))
    with pytest.raises(od.InvalidArgument, match="no gradients"):
        od.matmul(weight, weight)
    with torch.no_grad():
        assert od.matmul(weight, np.ones((2, 2), "f4")).tolist() == [[2, 2], [2, 2]]
    saved = torch.ones(2, 2)
    loss = (weight * saved).sum()
    od.reorder(np.zeros((2, 2), "f4"), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_lazily_negated_tensor_never_loses_its_sign(cpu):
    torch = pytest.importorskip("torch")
    z, out = torch.tensor([1 + 2j, 3 + 4j]), torch.empty(2)
    assert od.reorder(z.conj().imag).tolist() == [-2, -4]
    descs = (od.Memory.from_array(tensor, cpu).desc for tensor in (z.imag, out))
    copy, stream = od.reorder_pd(cpu, *descs).create(), od.Stream(cpu)
    copy.execute(stream, {"src": z.imag, "dst": out})
    with pytest.raises(od.InvalidArgument, match=r"src: .*resolve_neg"):
        copy.execute(stream, {"src": z.conj().imag, "dst": out})
    with pytest.raises(od.InvalidArgument, match="resolve_neg"):
        od.Memory.from_array(z.conj().imag, cpu)


@pytest.mark.slow
def test_numpy_needs_no_other_library():
    run_python(
        """
        import sys, numpy, onedpy
        onedpy.reorder(numpy.ones(3))
        assert not {"torch", "cupy"} & set(sys.modules)
        """
    )
