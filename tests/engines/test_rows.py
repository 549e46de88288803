"""Softmax, layer norm and reduction."""

import math

import numpy as np
import pytest

import onedpy as od
from onedpy.cli.reference.formats import BF16, F16, F32
from onedpy.cli.reference.rows import NORMS
from tests.support import (
    Binary,
    Eltwise,
    Gaps,
    LayerNorm,
    Param,
    PRelu,
    Reduction,
    Softmax,
    Sum,
    check,
    check_parts,
    check_repeats,
    named,
)

pytestmark = pytest.mark.sanitize

MD, BOTH, IN_PLACE = od.MemoryDesc, (0, 1), {"dst": "src"}
PER_ROW = Param(0, dynamic=True)
MX = Param(BOTH, "e8m0", (1, 32), dynamic=True)
BLOCKS = Param(BOTH, "f32", (1, 128), dynamic=True)

# Most tests share these, so that their kernels are compiled once.
SOFTMAX = Softmax("f32:f32", runtime="a")
LOG_SOFTMAX = Softmax("bf16:f32", log=True, runtime="a")
LAYER_NORM = LayerNorm("f32:f32", gamma="f32", beta="f32", runtime="a")
RMS_NORM = LayerNorm("f16:f16", rms=True, eps=1e-6, runtime="a")
ADD_NORM = LayerNorm("bf16:bf16", rms=True, gamma="bf16", residual="bf16", runtime="a")
TYPICAL = named(softmax=SOFTMAX, log=LOG_SOFTMAX, norm=LAYER_NORM, rms=RMS_NORM, add=ADD_NORM)


def normal(shape, mean=0, deviation=1):
    return np.random.default_rng(shape).normal(mean, deviation, shape)


@TYPICAL
def test_rows_of_any_length(engine, case):
    check(engine, case, "67x7", "5x255", "9x4096", "3x70000")


@pytest.mark.engines("cuda")
@TYPICAL
def test_the_lengths_at_which_a_gpu_changes_its_plan(engine, case):
    lengths = (2, 32, 33, 64, 128, 264, 576, 1024, 1025, 2048, 5120, 8192, 16384, 32768, 50257)
    shapes = (f"{300 if n <= 1024 else 5}x{n}" for n in lengths)
    check(
        engine,
        case,
        *shapes,
        "3x1",
        "1x4096",
        "2x8201",
        "70001x8",
        "140x8192",
        "8x128256",
        "1x1000003",
    )


@named(softmax=SOFTMAX, add=ADD_NORM)
def test_arguments_that_are_not_aligned(engine, case):
    check(engine, case, "9x4096", shift=1)


@named(
    softmax=Softmax("f16:f16", runtime="abc", axis=1, options={"scratchpad": "library"}),
    norm=LayerNorm("bf16:f32", gamma="f16", beta="bf16", residual="f32", runtime="abc"),
    strides=LayerNorm("f32:f32", (Gaps("abc", 3), Gaps("bac", 1)), rms=True, runtime="abcS"),
)
def test_runtime_dims_which_may_be_empty(engine, case):
    check(engine, case, "2x3x40", "1x130x1", "3x1x1030", "0x3x8", "2x0x8", "2x3x0")


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        (Softmax("f32:bf16", axis=0), "300x70"),
        (Softmax("f16:f16", "acdb:any", axis=1, log=True), "2x19x5x3"),
        (Softmax("f32:f32", "aBcd16b:aBcd8b", axis=1), "2x19x5x3"),
        (Softmax("bf16:f32", "any:cab", axis=-2), "3x33x17"),
        (Softmax("f64:f64", (Gaps("ab", 3, 2), Gaps("ba", 1)), log=True), "7x129"),
        (Softmax("f32:f32", "any:any"), "1000"),
        (LayerNorm("f32:f16", "bac:any", gamma="f32"), "3x5x72"),
        (LayerNorm("f16:f32", "ba:AB8a16b", beta="f16", residual="f16"), "13x75"),
        (LayerNorm("f64:f64", "any:any", gamma="f64", residual="f64"), "515"),
        (LayerNorm("bf16:bf16", (Gaps("abc", 64), None), rms=True, gamma="bf16"), "5x8x128"),
    ],
)
def test_axes_types_and_layouts(engine, case, shape):
    check(engine, case, shape)


@named(
    softmax=SOFTMAX.but(in_place=IN_PLACE),
    norm=LAYER_NORM.but(in_place=IN_PLACE),
    both=ADD_NORM.but(in_place={"dst": "src", "residual_dst": "residual"}),
    crossed=ADD_NORM.but(in_place={"dst": "residual", "residual_dst": "src"}),
)
def test_in_place(engine, case):
    check(engine, case, "5x255", "9x4096", "3x70000")


@named(
    static=Softmax(
        "s8:u8",
        scales={"src": Param(), "dst": Param()},
        zero_points={"src": Param(0), "dst": Param()},
    ),
    post_ops=Softmax(
        "f32:f32", log=True, post_ops=[Binary("mul", Param(1)), Sum(0.5), Eltwise("tanh")]
    ),
    softmax_rows=Softmax("bf16:f8_e4m3", scales={"dst": PER_ROW}),
    static_norm=LayerNorm(
        "u4:s8",
        gamma="f32",
        scales={"src": Param(BOTH, "f16", (1, 32)), "dst": Param(1)},
        zero_points={"src": Param()},
        post_ops=[PRelu(1), Binary("add", Param(BOTH, "bf16"))],
    ),
    s8_rows=ADD_NORM.but(types="bf16:s8", scales={"dst": PER_ROW}),
    fp8_blocks=ADD_NORM.but(types="bf16:f8_e4m3", scales={"dst": BLOCKS}),
    mxfp4=LayerNorm("f16:f4_e2m1", rms=True, scales={"dst": MX}),
    asymmetric=LAYER_NORM.but(
        types="f32:u8", scales={"dst": PER_ROW}, zero_points={"dst": PER_ROW}
    ),
    per_tensor=LayerNorm("f32:f8_e4m3", residual="f32", scales={"dst": Param(dynamic=True)}),
)
def test_quantisation_and_post_ops(engine, case):
    check(engine, case, "5x200", "3x4096")


@pytest.mark.engines("cuda", "cpu")
@named(
    fp8_rows=ADD_NORM.but(types="bf16:f8_e4m3", scales={"dst": PER_ROW}),
    mxfp8=ADD_NORM.but(types="bf16:f8_e4m3", scales={"dst": MX}),
    columns_of_scales=ADD_NORM.but(
        types="bf16:f8_e4m3",
        scales={"dst": Param(BOTH, "f32", (1, 128), "ba", dynamic=True)},
        in_place={"residual_dst": "residual"},
    ),
)
def test_a_norm_quantises_for_the_next_matmul(engine, case):
    check(engine, case, "1x4096", "33x576", "2x70000")
    check(engine, case, "1x4096", data={"src": 0, "residual": 0}, expect=0)


@named(
    layer=LayerNorm("f32:bf16", stats="f32", gamma="f32", beta="f32", runtime="a"),
    rms=LayerNorm("s8:f32", "bac:abc", rms=True, stats="f16", scales={"src": Param()}, eps=0.5),
)
def test_global_statistics(engine, case):
    check(engine, case, "3x5x72")


def test_squares_that_overflow_the_input_type(engine):
    expected = F16.convert([1.2, -1.6, 0, 0])
    check(engine, RMS_NORM, "1x4", data={"src": [300, -400, 0, 0]}, expect=expected)
    check(engine, RMS_NORM, "9x4096", data={"src": np.resize([65504, -65504], 4096)})


def test_a_sum_with_the_residual_is_normalised_before_it_is_rounded(engine):
    case = LayerNorm("f16:f32", residual="f16")
    check(engine, case, "2x256", data={"src": 4096, "residual": np.resize([-1, 0.5], 256)})


@pytest.mark.parametrize("n", [255, 4096, 70000])
def test_a_large_mean_does_not_cancel_the_variance(engine, n):
    check(engine, LAYER_NORM, f"3x{n}", data={"src": F32.convert(normal((3, n), 2000))})


@pytest.mark.parametrize("layouts", ["ab:ab", "ba:ba"])
@pytest.mark.parametrize("n", [255, 4096, 4099, 70000])
def test_a_constant_row_has_nothing_left_but_beta(engine, layouts, n):
    # If the mean were one ulp off, 1 / sqrt(eps) would make that count.
    data = {"src": F32.convert([[100.1], [1000.1], [-7e7 / 3], [1e20]]), "beta": 0.25}
    for outputs in check(engine, LAYER_NORM.but(layouts=layouts), f"4x{n}", data=data).values():
        assert (outputs["dst"] == 0.25).all()


@pytest.mark.parametrize("layouts", ["ab:ab", "ba:ba"])
def test_one_ulp_in_a_long_constant_row_is_all_of_its_variance(engine, layouts):
    src = np.full((4, 70000), 18236542.0)
    src[:, 5] += 2
    data = {"src": src, "gamma": 1, "beta": 0}
    for outputs in check(engine, LAYER_NORM.but(layouts=layouts), "4x70000", data=data).values():
        np.testing.assert_allclose(outputs["dst"][:, 5], 2 / np.sqrt(4 / 70000 + 1e-5), rtol=1e-4)


@named(norm=LAYER_NORM, softmax=SOFTMAX, mean=Reduction("f32:f32", alg="mean", runtime="a"))
@pytest.mark.parametrize("layouts", ["ab:ab", "ba:ba"])
def test_a_long_sum_of_few_distinct_values_does_not_drift(engine, case, layouts):
    # Their roundings all go one way, so one running total would lose three digits.
    src = F32.convert(0.1 + 0.7 * (normal((17, 20000)) > 0))
    shape = "17x20000:17x1" if isinstance(case, Reduction) else "17x20000"
    check(engine, case.but(layouts=layouts), shape, data={"src": src})


@named(norm=LAYER_NORM, rms=RMS_NORM)
def test_an_outlier_at_either_end_of_a_row_counts(engine, case):
    for n in (255, 4096, 70000):
        src = F16.convert(normal((3, n)))
        src[0, 0] = src[1, -1] = src[2, n // 2] = 3000
        check(engine, case, f"3x{n}", data={"src": src})


@named(softmax=SOFTMAX, log=LOG_SOFTMAX)
@pytest.mark.parametrize("n", [7, 8192, 70000])
def test_a_share_of_a_row_that_is_all_minus_infinity(engine, case, n):
    src = np.full((3, n), -np.inf)
    src[0, -2:] = src[1, :2] = src[2, [0, -1]] = 0, BF16.convert(math.log(3))
    check(engine, case, f"3x{n}", data={"src": src})


@named(softmax=SOFTMAX, log=LOG_SOFTMAX)
@pytest.mark.parametrize("n", [255, 70000])
def test_logits_far_from_zero(engine, case, n):
    src = normal((5, n), [[3e4], [-3e4], [0], [0], [0]], [[100], [100], [40], [1e37], [0]])
    src[4] = np.linspace(-200, 200, n)  # The largest so far changes at every step.
    check(engine, case, f"5x{n}", data={"src": BF16.convert(src)})


@named(softmax=SOFTMAX, log=LOG_SOFTMAX)
@pytest.mark.parametrize("n", [255, 70000])
def test_a_row_that_has_no_softmax_gives_nan_and_spoils_no_other(engine, case, n):
    src = BF16.convert(normal((5, n)))
    src[0], src[1, -1], src[3, n // 2], src[4] = -np.inf, np.nan, np.inf, -np.inf
    src[4, 0] = np.nan
    for outputs in check(engine, case, f"5x{n}", data={"src": src}).values():
        assert np.isnan(outputs["dst"][[0, 1, 3, 4]]).all()


@named(norm=LAYER_NORM, rms=RMS_NORM)
def test_nan_spoils_its_own_row_of_a_norm(engine, case):
    src = F16.convert(normal((5, 255)))
    src[1, -1], src[3] = np.nan, 0
    for outputs in check(engine, case, "5x255", data={"src": src}).values():
        assert np.isnan(outputs["dst"]).mean(1).tolist() == [0, 1, 0, 0, 0]


@pytest.mark.parametrize("alg", ["max", "min", "sum", "mean", *NORMS])
def test_reductions(engine, alg):
    p, eps = dict(zip(NORMS, [(2, 40), (1, 0.5), (1.5, 30), (3, 2)], strict=True)).get(alg, (2, 0))
    case = Reduction("f32:f32", alg=alg, p=p, eps=eps, runtime="ab")
    check(engine, case, "67x37:67x1", "3x70000:3x1", "2x0:2x1", "0x5:0x1")


def test_a_product(engine):
    case = Reduction("f32:f32", alg="mul", runtime="ab")
    src = F32.convert(normal((5, 999), 1, 0.05) * np.sign(normal((5, 999))))
    check(engine, case, "5x999:5x1", data={"src": src})
    check(engine, case, "2x0:2x1", expect=1)


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        (Reduction("bf16:f32"), "700x130:1x130"),
        (Reduction("f16:f16", alg="mean"), "3x50x7x90:1x1x1x1"),
        (Reduction("f32:bf16", "acdb:any", alg="max"), "4x19x5x6:4x19x1x1"),
        (Reduction("s8:s8", "aBcd16b:aBcd8b", alg="min"), "4x19x5x6:1x19x1x6"),
        (Reduction("f32:f32", "aBc16b:aBc16b", alg="max"), "4x19x5:4x1x5"),
        (Reduction("f64:f64", (Gaps("abc", 3, 2), Gaps("cba", 1))), "6x5x70:6x1x70"),
        (Reduction("u8:f32", "any:any", alg="norm_lp_sum"), "5x9:5x9"),
        (Reduction("s8:f32", alg="norm_lp_sum", scales={"src": Param(BOTH)}), "13x60:1x1"),
        (Reduction("f32:f32", runtime="ac"), "20000x2x3:1x2x3"),
        (
            Reduction(
                "s8:u8",
                alg="mean",
                scales={"src": Param(1), "dst": Param()},
                zero_points={"src": Param(0), "dst": Param()},
                post_ops=[Sum(0.01), Binary("add", Param(0)), Eltwise("relu")],
            ),
            "70x300:70x1",
        ),
        (Reduction("f32:s8", scales={"dst": PER_ROW}), "4x33x64:4x1x64"),
    ],
)
def test_reductions_along_any_axes(engine, case, shape):
    check(engine, case, shape)


def test_a_sum_counts_each_element_once(engine):
    case = Reduction("f32:f32", runtime="ab")
    check(engine, case, "3x70000:3x1", "2x8201:2x1", "300x33:300x1", small=True)


@pytest.mark.parametrize(("alg", "expected"), [("sum", 2**30 - 5), ("max", 2**30 + 1)])
def test_integers_are_reduced_exactly(engine, alg, expected):
    data = {"src": [2**30 + 1, 2**30 - 1, -(2**30), -5]}
    check(engine, Reduction("s32:s32", alg=alg), "2x4:2x1", data=data, expect=expected)


@pytest.mark.parametrize("alg", ["max", "min", "sum"])
@pytest.mark.parametrize("n", [37, 70000])
def test_a_reduction_keeps_nan_and_infinity(engine, alg, n):
    src = F32.convert(normal((5, n)))
    src[0, 0], src[1, -1], src[2], src[3, n // 2] = np.nan, np.nan, -np.inf, np.inf
    check(engine, Reduction("f32:f32", alg=alg, runtime="ab"), f"5x{n}:5x1", data={"src": src})


@named(softmax=SOFTMAX, norm=LAYER_NORM, sum=Reduction("f32:f32", runtime="a"))
@pytest.mark.parametrize(("rows", "n"), [(600, 200), (20, 20000)])
def test_a_row_does_not_depend_on_its_batch(engine, case, rows, n):
    def shape(m):
        return f"{m}x{n}:{m}x{1 if isinstance(case, Reduction) else n}"

    parts = {shape(m): dict.fromkeys(("src", "dst"), np.s_[-m:]) for m in (2, 7)}
    check_parts(engine, case.but(options={"batch_invariant": True}), shape(rows), parts)


@pytest.mark.parametrize(
    ("case", "shape"),
    [(SOFTMAX, "3x70000"), (LAYER_NORM, "3x70000"), (Reduction("f32:f32"), "3x70000:1x1")],
)
def test_deterministic(engine, case, shape):
    check_repeats(engine, case.but(options={"deterministic": True}), shape)


X, ROW, SUMS = MD((4, 8), "f32"), MD((8,), "f32"), MD((4, 1), "f32")


@pytest.mark.parametrize(
    ("describe", "dst", "options", "message"),
    [
        (od.softmax_pd, SUMS, {}, "equal dims"),
        (od.softmax_pd, X, {"axis": 2}, "axis"),
        (od.softmax_pd, X, {"axis": -3}, "axis"),
        (od.softmax_pd, X, {"log": "yes"}, "log"),
        (od.softmax_pd, X, {"attr": od.Attr({"weights": od.Scales()})}, "has none"),
        (od.layer_norm_pd, SUMS, {}, "equal dims"),
        (od.layer_norm_pd, X, {"eps": -1}, "eps"),
        (od.layer_norm_pd, X, {"eps": math.nan}, "eps"),
        (od.layer_norm_pd, X, {"gamma_md": MD((4,), "f32")}, "gamma has dims"),
        (od.layer_norm_pd, X, {"beta_md": MD((8,), "s8")}, "beta is"),
        (od.layer_norm_pd, X, {"residual_md": ROW}, "equal dims"),
        (od.layer_norm_pd, X, {"residual_md": X, "global_stats": True}, "no residual_md"),
        (od.layer_norm_pd, X, {"stats_md": MD((4,), "f32")}, "global_stats"),
        (od.layer_norm_pd, X, {"stats_md": ROW, "global_stats": True}, "mean has dims"),
        (od.reduction_pd, MD((4, 2), "f32"), {"alg": "sum"}, "1 where it reduces"),
        (od.reduction_pd, MD((4,), "f32"), {"alg": "sum"}, "1 where it reduces"),
        (od.reduction_pd, SUMS, {"alg": "median"}, "not one of"),
        (od.reduction_pd, SUMS, {"alg": "sum", "p": 3}, "belong to the norms"),
        (od.reduction_pd, SUMS, {"alg": "norm_lp_sum", "p": 0.5}, "p must"),
    ],
)
def test_bad_descriptions_are_refused(cpu, describe, dst, options, message):
    with pytest.raises(od.InvalidArgument, match=message):
        describe(cpu, X, dst, **options)


def test_outputs_may_not_overlap_what_is_still_to_be_read(engine, stream):
    x, y = od.Memory(X, engine), od.Memory(X, engine)
    for pd, args in [
        (od.reduction_pd(engine, X, SUMS, alg="sum"), {"dst": od.Memory(SUMS, engine, x)}),
        (od.layer_norm_pd(engine, X, X, gamma_md=ROW), {"gamma": od.Memory(ROW, engine, y)}),
        (od.layer_norm_pd(engine, X, X, residual_md=X), {"residual": y, "residual_dst": y}),
    ]:
        with pytest.raises(od.InvalidArgument, match="overlaps"):
            pd.create().execute(stream, {"src": x, "dst": y} | args)
