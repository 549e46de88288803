"""Gather, top-k, route, and the grouped matmul that gathers and combines its rows."""

import numpy as np
import pytest

import onedpy as od
from tests.support.routing import MD, check_routed, random, run

pytestmark = pytest.mark.sanitize


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("dtype", ["f64", "f32", "bf16", "f8_e4m3", "e8m0", "s32", "u4"])
@pytest.mark.parametrize("columns", [1, 7, 48, 1024])
@pytest.mark.parametrize("index_type", ["s32", "s64"])
def test_gathered_rows_keep_their_bits(engine, rng, dtype, columns, index_type):
    src, picks = MD((9, columns), dtype), [8, 0, 3, 3, 9, -1, 2**31 - 1]
    table = od.Memory(src, engine).write_bytes(rng.integers(0, 256, src.size, np.uint8)).numpy()
    pd = od.gather_pd(engine, src, MD((7,), index_type), MD((7, columns), dtype))
    got = run(pd, src=table, indices=picks)["dst"]
    assert got[:4].tobytes() == table[picks[:4]].tobytes()
    assert not got[4:].view(np.uint8).any()


def test_an_index_is_not_cut_to_32_bits(engine):
    pd = od.gather_pd(engine, MD((2, 4), "f32"), MD((3,), "s64"), MD((3, 4), "f32"))
    got = run(pd, src=np.ones((2, 4)), indices=[1, 2**32 + 1, -(2**63)])["dst"]
    assert got[:, 0].tolist() == [1, 0, 0]


@pytest.mark.parametrize("layout", ["ab", "ba", "AB8a16b"])
def test_a_quantised_table_in_any_layout(engine, rng, layout):
    grid = {"axes": (0, 1), "groups": (2, 16)}
    attr = od.Attr(
        {"src": od.Scales(**grid, dtype="f16")}, {"src": od.ZeroPoints(**grid, dtype="u4")}
    )
    pd = od.gather_pd(engine, MD((11, 40), "u4", layout), MD((5,), "s64"), MD((5, 40), "f32"), attr)
    table, zeros, picks = (
        rng.integers(0, 16, (11, 40)),
        rng.integers(0, 16, (6, 3)),
        [10, 0, 1, 2, 7],
    )
    scales = random(rng, (6, 3), "f16")
    got = run(pd, src=table, src_scales=scales, src_zero_points=zeros, indices=picks)["dst"]
    scales, zeros = (a.repeat(2, 0).repeat(16, 1)[:11, :40] for a in (scales, zeros))
    np.testing.assert_array_equal(got, ((table - zeros) * scales)[picks])


@pytest.mark.parametrize(
    ("rows", "count", "k"), [(20, 6, 8), (20, 3, 5), (0, 3, 2), (4, 3, 0), (4, 0, 2)]
)
def test_weighted_sums_with_a_residual(engine, rng, rows, count, k):
    src, lists = MD((od.RUNTIME, 24), "bf16"), (od.RUNTIME, k)
    dst = MD((od.RUNTIME, 24), "f32")
    attr = od.Attr(post_ops=[od.Binary("add", dst)])
    pd = od.gather_pd(engine, src, MD(lists, "s32"), dst, attr, factors_md=MD(lists, "bf16"))
    table, residual = random(rng, (rows, 24), "bf16"), random(rng, (count, 24), "f32")
    picks, factors = rng.integers(-2, rows + 2, (count, k)), random(rng, (count, k), "bf16")
    counts = (picks >= 0) & (picks < rows)
    table[:1], factors[~counts] = np.inf, np.nan  # Neither may reach a sum that does not name it.
    got = run(pd, src=table, indices=picks, factors=factors, post_op_0=residual)["dst"]
    with np.errstate(invalid="ignore"):
        for i, j in zip(*counts.nonzero(), strict=True):
            residual[i] += factors[i, j] * table[picks[i, j]]
    np.testing.assert_allclose(got, residual, atol=1e-5)


def test_gathered_rows_are_quantised_dynamically(engine, rng):
    attr = od.Attr({"dst": od.Scales(1, dynamic=True)})
    pd = od.gather_pd(engine, MD((5, 32), "f32"), MD((3,), "s32"), MD((3, 32), "s8", "ba"), attr)
    table = random(rng, (5, 32), "f32")
    got, rows = run(pd, src=table, indices=[4, 1, 1]), table[[4, 1, 1]]
    np.testing.assert_allclose(got["dst_scales"], abs(rows).max(1, keepdims=True) / 127, 1e-6)
    assert (abs(got["dst"] * got["dst_scales"] - rows) <= 0.501 * got["dst_scales"]).all()


def largest_first(row):
    return sorted(range(len(row)), key=lambda i: (not np.isnan(row[i]), -np.nan_to_num(row[i]), i))


@pytest.mark.parametrize("dtype", ["bf16", "f64", "s8"])
@pytest.mark.parametrize(
    ("rows", "n", "k"), [(9, 128, 8), (1, 5, 5), (2, 70, 40), (2, 600, 3), (2, 5000, 3)]
)
def test_top_k_with_ties_nan_and_infinity(engine, rng, dtype, rows, n, k):
    values = rng.integers(-20, 20, (rows, n)).astype(float)
    if dtype != "s8":
        values[0, :5] = -np.inf, np.nan, -0.0, np.inf, -np.nan
        values[1:2] = rng.choice([-np.inf, -0.0, 0.0], n)
    pd = od.top_k_pd(engine, MD((rows, n), dtype), MD((rows, k), dtype), MD((rows, k), "s64"))
    got, expected = run(pd, src=values), np.array([largest_first(row)[:k] for row in values])
    np.testing.assert_array_equal(got["indices"], expected)
    np.testing.assert_array_equal(got["dst"].astype(float), np.take_along_axis(values, expected, 1))


def test_a_runtime_row_may_have_to_be_long(engine, rng):
    values, top = rng.permutation(400)[None], MD((1, 300), "s32")
    pd = od.top_k_pd(engine, MD((1, od.RUNTIME), "s32"), top, top)
    assert run(pd, src=values)["dst"].tolist() == [list(range(399, 99, -1))]


@pytest.mark.parametrize("softmax", ["all", "top"])
@pytest.mark.parametrize("n", [60, 2500])
def test_top_k_gives_probabilities(engine, rng, softmax, n):
    src, dst = MD((2, od.RUNTIME, n), "f32", "cba"), MD((2, od.RUNTIME, 4), "f32")
    attr = od.Attr({"src": od.Scales()}, post_ops=[od.Eltwise("linear", 2.5, 0)])
    pd = od.top_k_pd(engine, src, dst, MD(dst.dims, "s32"), attr, softmax=softmax)
    values = np.float32(rng.normal(500, 1, (2, 3, n))).astype(float)
    got = run(pd, src=values, src_scales=[[[2]]])
    powers = np.exp(2 * (values - 500))
    top = -np.sort(-powers)[..., :4]
    total = (powers if softmax == "all" else top).sum(-1, keepdims=True)
    np.testing.assert_allclose(got["dst"], 2.5 * top / total, 1e-5)
    np.testing.assert_array_equal(got["indices"], np.argsort(-values, kind="stable")[..., :4])


@pytest.mark.parametrize(
    ("tokens", "k", "experts", "first", "layout"),
    [(1, 8, 16, 0, "ab"), (37, 3, 5, 2, "ba"), (0, 2, 3, 0, "ab"), (11500, 6, 3, 0, "ab")],
)
def test_route_gives_each_choice_a_row_of_its_expert(
    engine, rng, tokens, k, experts, first, layout
):
    chosen = rng.integers(-1, first + experts + 2, (tokens, k))
    chosen[1:2, 0] = 2**32 + first
    pd = od.route_pd(engine, MD((od.RUNTIME, k), "s64", layout), experts=experts, first=first)
    got, is_here = run(pd, src=chosen), (chosen >= first) & (chosen < first + experts)
    counts = np.bincount(chosen[is_here] - first, minlength=experts)
    rows = got["dst"][is_here]
    assert got["offsets"].tolist() == counts.cumsum().tolist()
    assert sorted(rows) == list(range(counts.sum()))
    assert (np.searchsorted(got["offsets"], rows, "right") == chosen[is_here] - first).all()
    assert (got["src_rows"][rows] == is_here.nonzero()[0]).all()
    assert (got["dst"][~is_here] == -1).all() and (got["src_rows"][counts.sum() :] == -1).all()
    assert (run(pd, src=chosen)["dst"] == got["dst"]).all()


@pytest.mark.parametrize("types", ["bf16:bf16:f32", "f16:s4:f16", "u8:s8:f32", "f32:f32:f32"])
@pytest.mark.parametrize(("gathers", "combines"), [(True, False), (False, True), (True, True)])
def test_a_grouped_matmul_gathers_and_combines(engine, types, gathers, combines):
    options = {"gathers": gathers, "combines": combines}
    check_routed(engine, types, (1, 13, 0, 150), experts=5, k=72, n=40, **options)


@pytest.mark.parametrize(
    ("describe", "message"),
    [
        (lambda e, x, i: od.gather_pd(e, x, MD((4,), "f32"), x), "indices are s32 or s64"),
        (lambda e, x, i: od.gather_pd(e, x, MD((3,), "s32"), x), "must be"),
        (lambda e, x, i: od.gather_pd(e, x, i, x, factors_md=x), "the indices' dims"),
        (lambda e, x, i: od.gather_pd(e, MD(x.dims, "s64"), i, x), "only indices may be"),
        (lambda e, x, i: od.reorder_pd(e, x, MD(x.dims, "s64")), "only indices may be"),
        (lambda e, x, i: od.top_k_pd(e, i.with_dtype("f32"), x, x.with_dtype("s32")), "least k"),
        (lambda e, x, i: od.top_k_pd(e, x, x, i), "must be"),
        (lambda e, x, i: od.top_k_pd(e, x, x, x.with_dtype("s32"), softmax=True), "not one of"),
        (lambda e, x, i: od.route_pd(e, MD((4,), "s32"), experts=2), "must be"),
        (lambda e, x, i: od.route_pd(e, i, experts=0), "experts must be"),
        (
            lambda e, x, i: od.grouped_matmul_pd(e, x, MD((2, 8, 8), "f32"), x, src_rows_md=i),
            "one dim",
        ),
        (
            lambda e, x, i: od.grouped_matmul_pd(e, x, MD((2, 8, 8), "f32"), x, factors_md=i),
            "needs dst_rows",
        ),
    ],
)
def test_bad_descriptions_are_refused(cpu, describe, message):
    with pytest.raises(od.InvalidArgument, match=message):
        describe(cpu, MD((4, 8), "f32"), MD((4, 2), "s32"))
