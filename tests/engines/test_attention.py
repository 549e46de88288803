"""Attention. A shape is "BxHxQxD:GxK", for Q queries of H heads and K keys of G heads."""

import numpy as np
import pytest

import onedpy as od
from onedpy.cli.reference.formats import BF16, FORMATS
from tests.support import (
    Attention,
    Binary,
    Eltwise,
    Gaps,
    Param,
    Side,
    Sum,
    check,
    check_parts,
    check_repeats,
    implementations,
    named,
)
from tests.support.routing import run

pytestmark = pytest.mark.sanitize
only_cuda = pytest.mark.engines("cuda")

MD, TOKENS_FIRST = od.MemoryDesc, "acbd:acbd:acbd:acbd"
PER_HEAD, PER_TOKEN = Param(1), Param((0, 1, 2))


def attention(dtype, layouts=None, *, cache=None, **options):
    cache = cache or dtype
    return Attention(f"{dtype}:{cache}:{cache}:{dtype}", layouts, **{"runtime": "BQK"} | options)


def scaled(param):
    return {"key": param, "value": param}


# Most tests share these, so that their kernels are compiled once.
PLAIN = attention("f32")
CAUSAL = attention("bf16", causal=True)
CACHED = attention("f16", TOKENS_FIRST, causal=True, key_lengths=True)
MASKED = attention("bf16", mask=Side("BHQK", "bf16"))

FEATURES = {
    "top_left": attention("f16", causal="top_left", scale=0.3, key_lengths=True),
    "window": attention("bf16", TOKENS_FIRST, window=70, sinks="f32", key_lengths=True),
    "softcap": attention("bf16", causal=True, softcap=2.5, scale=0.5, mask=Side("11QK")),
    "padding": attention("f16", mask=Side("B11K", "f16"), key_lengths=True, scale=-0.2),
    "fp8": attention("bf16", cache="f8_e4m3", causal=True, scales=scaled(Param())),
    "fp8_heads": attention("f16", cache="f8_e5m2", key_lengths=True, scales=scaled(PER_HEAD)),
    "s8_tokens": attention(
        "bf16", cache="s8", causal=True, key_lengths=True, scales=scaled(PER_TOKEN)
    ),
}


def check_twice(engine, case, *shapes, data=None):
    """Check random data, and then count the keys that each query sees.

    Among thousands of random keys, one too many hides in the rounding errors. So the second run
    weighs them equally, and key j has the value 1 in column j mod V alone.
    """
    check(engine, case, *shapes, data=data)
    for shape in shapes:
        *_, keys, width = case.tensors(shape)["value"].dims
        tally = np.arange(keys)[:, None] % width == np.arange(width)
        check(engine, case, shape, data=(data or {}) | {"query": 0, "value": tally})


@named(plain=PLAIN, causal=CAUSAL, cached=CACHED)
def test_decode(engine, case):
    check_twice(engine, case, "1x4x1x64:1x1", "3x4x1x64:1x77", "1x4x8x64:1x300", "1x4x2x64:1x5000")


@named(plain=PLAIN, causal=CAUSAL, cached=CACHED)
def test_prefill(engine, case):
    check_twice(engine, case, "2x4x129x64:1x129", "1x4x40x64:1x261", "1x4x150x64:1x19")


@pytest.mark.parametrize(
    ("case", "heads", "size", "cache"),
    [
        (CAUSAL, 2, 8, "2x{}"),
        (CACHED, 6, 40, "2x{}"),
        (CAUSAL, 16, 128, "1x{}"),
        (CACHED, 1, 256, "1x{}"),
        (CAUSAL, 2, 192, "1x{}x128"),
        (PLAIN, 3, 33, "1x{}x7"),
        (CAUSAL, 1, 515, "1x{}x1"),
    ],
)
def test_head_sizes_and_groups(engine, case, heads, size, cache):
    shapes = (f"2x{heads}x{q}x{size}:{cache.format(k)}" for q, k in [(1, 200), (19, 45)])
    check_twice(engine, case, *shapes)


@named(**FEATURES)
def test_features(engine, case):
    check_twice(engine, case, "2x6x1x64:2x700", "2x6x3x64:2x90", "1x6x131x64:2x150")


@only_cuda
@pytest.mark.parametrize("size", [8, 40, 64, 80, 96, 128, 192, 256, 77])
@named(causal=CAUSAL, cached=CACHED)
def test_each_head_size_over_many_tiles(engine, case, size):
    shapes = (f"2x8x1x{size}:2x1500", f"1x8x5x{size}:2x513", f"1x8x300x{size}:2x391")
    check_twice(engine, case, *shapes)


@only_cuda
@pytest.mark.parametrize(("heads", "shared"), [(4, 4), (9, 3), (32, 8), (16, 1), (40, 1)])
def test_each_group_over_long_caches(engine, heads, shared):
    sizes = [(1, 1, 4096), (1, 4, 2049), (2, 8, 130), (33, 1, 70)]
    check_twice(engine, CAUSAL, *(f"{b}x{heads}x{q}x128:{shared}x{k}" for b, q, k in sizes))


@only_cuda
@named(**FEATURES, masked=MASKED, full=attention("bf16", runtime=""))
def test_features_over_many_tiles(engine, case):
    shapes = "2x8x1x128:2x5000", "2x4x257x128:1x640", "1x4x515x128:1x515", "1x4x384x128:1x130"
    check_twice(engine, case, *shapes)


@pytest.mark.parametrize(
    "case",
    [
        Attention(
            "f32:bf16:f16:f16",
            (Gaps("abcd", 3), "abdc", Gaps("cabd", 1, 2), Gaps("acbd", 5)),
            mask=Side("1H1K", "f16"),
            window=5,
            causal="top_left",
        ),
        Attention("bf16:bf16:bf16:f32", "any:any:any:any", mask=Side("BHQ1"), sinks="bf16"),
        Attention("f16:f16:f16:f16", "aBcd4b:abCd8c:abcD16d:abcD16d", mask=Side("QK", "f32", "ba")),
        Attention("f64:f64:f64:f64", softcap=3, sinks="f64", runtime="BHGQK"),
        Attention(
            "s8:u8:u4:s8",
            scales={
                "query": PER_TOKEN,
                "key": Param(3),
                "value": Param((0, 1, 2, 3), "f16", (1, 8)),
                "dst": Param(),
            },
            zero_points={"key": PER_HEAD, "value": Param((0, 1, 2), "u8"), "dst": Param()},
            key_lengths=True,
        ),
        Attention(
            "bf16:bf16:bf16:bf16",
            post_ops=[Binary("mul", Param((1, 3))), Sum(0.5), Eltwise("relu")],
            options={"scratchpad": "library"},
        ),
        Attention("f16:f16:f16:f8_e4m3", scales={"dst": Param((0, 2), dynamic=True)}),
    ],
    ids=["strides", "any", "blocked", "f64", "integers", "post_ops", "dynamic"],
)
def test_types_layouts_and_attributes(engine, case):
    check(engine, case, "2x6x5x24:3x37")


def test_arguments_that_are_not_aligned(engine):
    check(engine, CAUSAL, "3x4x1x64:1x77", "1x4x40x64:1x261", shift=1)


@pytest.mark.parametrize(("causal", "expected"), [(True, [4, 5]), ("top_left", [2, 3])])
def test_the_causal_diagonal_with_a_cache(engine, causal, expected):
    data = {"query": 0, "key": 0, "value": np.c_[[2, 4, 6, 8]]}
    check(engine, CAUSAL.but(causal=causal), "1x4x2x64:1x4", data=data, expect=np.c_[expected])


@named(cached=CACHED, **{name: FEATURES[name] for name in ("window", "padding", "s8_tokens")})
@pytest.mark.parametrize("queries", [1, 20])
def test_lengths_are_clamped_and_what_lies_past_them_is_not_read(engine, case, queries):
    lengths = [0, -5, 1, 17, 128, 129, 300, 301, 2**31 - 1, -(2**31)]
    check_twice(engine, case, f"10x6x{queries}x64:2x300", data={"key_lengths": lengths})


@named(causal=CAUSAL, window=FEATURES["window"])
def test_empty_dims(engine, case):
    check(engine, case, "0x6x1x64:2x9", "2x6x0x64:2x9")
    check(engine, case, "2x6x3x64:2x0", expect=0)


@pytest.mark.parametrize("queries", [4, 130])
def test_masks_that_hide_whole_rows_and_whole_tiles(engine, queries):
    mask = np.where(np.random.default_rng(0).random((queries, 600)) < 0.5, 0, -np.inf)
    mask[0], mask[1, :-1], mask[2, 1:], mask[3, :520] = -np.inf, -np.inf, -np.inf, BF16.lowest
    mask[1, -1] = mask[2, 0] = 0
    shape = f"1x2x{queries}x64:1x600"
    for outputs in check(engine, MASKED, shape, data={"mask": mask}).values():
        assert not outputs["dst"][:, :, 0].any()


@pytest.mark.parametrize("sink", [-np.inf, -30, 8, 200])
def test_a_sink_may_outweigh_the_keys_or_vanish(engine, sink):
    data = {"sinks": sink, "key_lengths": [0, 600]}
    check(engine, FEATURES["window"], "2x6x1x64:2x700", "2x6x20x64:2x700", data=data)


@named(plain=PLAIN, cached=CACHED)
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("ends", [(-40, 40), (40, -40), (-100, -99)], ids=str)
def test_scores_far_from_zero(engine, case, queries, ends):
    key = FORMATS[case.dtype("key")].convert(np.linspace(*ends, 1000)[:, None])
    check(engine, case, f"1x4x{queries}x64:1x1000", data={"query": 0.5, "key": key})


def test_products_that_overflow_the_input_type(engine):
    data = {"query": 64, "key": np.c_[[64, 32, -64]], "value": np.c_[[60000, 1, 2]]}
    check(engine, CACHED, "1x4x1x64:1x3", data=data | {"key_lengths": 3}, expect=60000)


@pytest.mark.parametrize("size", [40, 4000, 20000])
def test_many_queries_whose_scores_are_huge(engine, size):
    """Two keys in different tiles tie for the largest score, and the others count for nothing."""
    query, key = MD((1, 32, 130, 64), "f16"), MD((1, 8, 300, 64), "f16")
    keys, values = np.full(key.dims, size / 2), np.broadcast_to(np.c_[:300], key.dims)
    keys[:, :, [10, 290]] = size
    for pd in implementations(od.attention_pd(engine, query, key, key, query)):
        assert (
            run(pd, query=np.full(query.dims, size), key=keys, value=values)["dst"] == 150
        ).all()


def test_the_number_of_heads_may_be_runtime(engine):
    query, key = MD((1, od.RUNTIME, 4, 64), "f32"), MD((1, 3, 100, 64), "f32")
    pd = od.attention_pd(engine, query, key, key, query)
    assert pd.desc("dst", query=MD((1, 6, 4, 64), "f32")).dims == (1, 6, 4, 64)


@pytest.mark.parametrize("queries", [2, 40])
def test_nan_in_a_query_spoils_its_own_row(engine, queries):
    query = np.ones((4, queries, 64))
    query[1, -1, 5] = np.nan
    for outputs in check(engine, CAUSAL, f"1x4x{queries}x64:1x300", data={"query": query}).values():
        assert np.isnan(outputs["dst"]).sum() == 64


@named(f32=PLAIN.but(causal=True), bf16=CAUSAL.but(types="bf16:bf16:bf16:f32"))
def test_a_query_does_not_depend_on_its_batch(engine, case):
    parts = {
        "1x4x20x64:1x1100": dict.fromkeys(Attention.MAIN, np.s_[-1:]),
        "3x4x1x64:1x1100": dict.fromkeys(("query", "dst"), np.s_[:, :, -1:]),
    }
    check_parts(engine, case.but(options={"batch_invariant": True}), "3x4x20x64:1x1100", parts)


def test_deterministic(engine):
    case = CAUSAL.but(types="bf16:bf16:bf16:f32", options={"deterministic": True})
    check_repeats(engine, case, "1x4x2x64:1x5000")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query_md": (4, 3, 8)}, "must be"),
        ({"key_md": (2, 2, 5, 9)}, "must be"),
        ({"key_md": (1, 2, 5, 8), "value_md": (1, 2, 5, 8)}, "must be"),
        ({"value_md": (2, 2, 6, 8)}, "must be"),
        ({"dst_md": (2, 4, 5, 8)}, "must be"),
        ({"key_md": (2, 3, 5, 8), "value_md": (2, 3, 5, 8)}, "a multiple"),
        ({"key_md": (2, 0, 5, 8), "value_md": (2, 0, 5, 8)}, "a multiple"),
        ({"value_md": (2, 2, 5, 1025), "dst_md": (2, 4, 3, 1025)}, "head's size"),
        ({"mask_md": (2, 2, 3, 5)}, "mask has dims"),
        ({"mask_md": MD((3, 5), "u8")}, "mask is"),
        ({"sinks_md": (2,)}, "sinks has dims"),
        ({"causal": "bottom_left"}, "not one of"),
        ({"window": 0}, "window"),
        ({"softcap": 0}, "softcap"),
        ({"scale": np.inf}, "scale"),
        ({"key_lengths": [5, 5]}, "key_lengths"),
        ({"attr": od.Attr({"src": od.Scales()})}, "has none"),
    ],
)
def test_bad_descriptions_are_refused(cpu, changes, message):
    query, cache = (2, 4, 3, 8), (2, 2, 5, 8)
    given = {"query_md": query, "key_md": cache, "value_md": cache, "dst_md": query} | changes
    given = {name: MD(x, "f32") if isinstance(x, tuple) else x for name, x in given.items()}
    with pytest.raises(od.InvalidArgument, match=message):
        od.attention_pd(cpu, **given)
