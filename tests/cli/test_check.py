"""--mode=C passes right results, and fails wrong ones however slight the fault."""

import numpy as np
import pytest

import onedpy as od
from onedpy.cli.bench import describe
from onedpy.cli.reference.functions import BINARY, ELTWISE

SHAPE = "9x96:96x40"
HEADS = "2x4x9x16:2x2x16x21:2x2x21x8"
LONG_HEADS = "1x2x1100x8:1x1x8x1100:1x1x1100x8"  # Only a sample of its queries is checked in full.
QUANTIZED = (
    "--dt=u8:s4:bf16 --attr-scales=src:per_tensor:f16:1x32+wei:per_oc+dst:common:2 "
    "--attr-zero-points=src:host_scalar:2:u8+wei:per_ocic:s4:32x1 --bia-dt=f32"
)
MX = "--dt=f8_e4m3 --attr-scales=wei:mx:e8m0:32x1+dst:mx:e8m0:1x32"


@pytest.mark.parametrize(
    "line",
    [
        f"--matmul {QUANTIZED} --attr-post-ops=sum:0.3:1+gelu_erf+round+ge:s8:2+sub:f32:3 {SHAPE}",
        f"--matmul {MX} --attr-post-ops=swish:1+select:f16.per_oc --attr-scratchpad=user {SHAPE}",
        f"--matmul --dt=f4_e2m1 --attr-scales=dst:dynamic_fp:f8_e4m3:1x16 --dtag=AB8a16b {SHAPE}",
        "--matmul --dt=bf16:u4:f32 --attr-scales=wei:common:0.3 --attr-post-ops=sqrt+prelu:4 "
        "--runtime_dims_masks=3:1 --bia-dt=bf16 --bia_mask=6 --strides=::99x9x1 2x5x33:2x33x7",
        "--matmul --dt=f16:s8:f16 --grouped=0:3:4+0+9 --bia-dt=f16 --attr-scales=wei:5 "
        "--attr-post-ops=mul:f32:3:grouped+mul:f32:0 15x32:3x32x8",
        "--reorder --sdt=s8 --ddt=s4 --strides=:9x1 --attr-post-ops=sum 5x7",
        "--reorder --sdt=s32 --ddt=s8 --dtag=aBx4b --attr-scales=src:per_dim_1+dst:common:3 "
        "--attr-zero-points=src:common:-1 --attr-post-ops=sum:0.5 --runtime-dim-mask=1 2x7x9",
        "--eltwise --dt=bf16 --tag=aBx8b --alg=swish --alpha=-2 --inplace=true "
        "--attr-post-ops=mul:s8:per_oc 3x15x7",
        "--binary --sdt=u8:bf16 --ddt=f16 --alg=DIV --stag=axb:any --strides=::99x9x1 "
        "--attr-scales=src:common:0.3+src1:common:0.7 --attr-post-ops=sum:0.25 5x1x7:1x9x7",
        "--softmax --sdt=s8 --ddt=u8 --stag=axb --attr-scales=src:common:64+dst:common:0.5 "
        "--attr-post-ops=add:f32:per_oc 2x19x7",
        "--lnorm --dt=bf16 --tag=bac --stat_tag=ba --ss_dt=f16 --flags=GCH --inplace=true 3x5x70",
        "--reduction --sdt=f16 --alg=norm_lp_max --p=3 --eps=0.5 --attr-post-ops=sum 5x9x7:5x1x7",
        f"--sdpa --dt=f16 --mask=buffer_2d --scale=div --qtag=acbd {HEADS}",
    ],
    ids=[
        *("chain", "mx", "nvfp4", "runtime", "grouped", "gaps", "reorder", "eltwise", "binary"),
        *("softmax", "lnorm", "reduction", "sdpa"),
    ],
)
def test_right_results_pass(bench, engine, line):
    run = bench(f"--engine={engine.kind} {line}")
    assert (run.status, run.counts) == (0, {"tests": 1, "passed": 1}), run.out


@pytest.mark.parametrize("dt", ["f32", "f16", "s8"])
def test_every_algorithm_passes(bench, dt):
    with_beta = "clip,clip_v2,hardsigmoid,hardswish,linear,pow"
    with_alpha = "elu,relu,soft_relu,swish"
    plain = sorted(set(ELTWISE) - set(f"{with_beta},{with_alpha}".split(",")))
    run = bench(
        f"--eltwise --dt={dt} --alg={','.join(plain)} 9x40 --alpha=0.3 --alg={with_alpha} 9x40 "
        f"--beta=1.5 --alg={with_beta} 9x40 "
        f"--binary --sdt={dt} --ddt={dt} --alg={','.join(BINARY)} 9x40:9x40 9x40:1"
    )
    total = len(ELTWISE) + 2 * len(BINARY)
    assert (run.status, run.counts) == (0, {"tests": total, "passed": total}), run.out


def test_an_f64_result_is_not_rounded_to_f32_on_its_way_to_f16(bench):
    assert bench("--softmax --sdt=f64 --ddt=f16 1x16x2x12").counts == {"tests": 1, "passed": 1}


@pytest.fixture
def sabotage(monkeypatch):
    """Runs `before(args)` and `after(args)` around every execution."""
    execute = od.Primitive.execute

    def sabotage(before=None, after=None):
        def faulty(self, stream, args):
            if before:
                before(args)
            execute(self, stream, args)
            if after:
                after(args)

        monkeypatch.setattr(od.Primitive, "execute", faulty)

    return sabotage


def flip_bit(name, byte):
    def flip(args):
        data = args[name].read_bytes()
        data[byte] ^= 1
        args[name].write_bytes(data)

    return flip


def assert_fails(run, message):
    assert (run.status, run.counts) == (1, {"tests": 1, "failed": 1}), run.out
    assert message in run.out


@pytest.mark.parametrize(
    ("line", "name", "byte", "message"),
    [
        (f"--matmul {SHAPE}", "dst", -4, "1 of 360 wrong; dst[8, 39]"),
        (f"--matmul {QUANTIZED} {SHAPE}", "dst", 2, "1 of 360 wrong; dst[0, 1]"),
        (f"--matmul --dt=s8 --attr-post-ops=relu {SHAPE}", "dst", 0, "1 of 360 wrong"),
        (f"--matmul {MX} {SHAPE}", "dst_scales", 1, "1 of 18 wrong; dst_scales[0, 1]"),
        ("--eltwise --alg=abs --inplace=true 4x6", "dst", 4, "1 of 24 wrong; dst[0, 1]"),
        ("--binary --alg=MUL --ddt=bf16 4x6:1x6", "dst", 2, "1 of 24 wrong; dst[0, 1]"),
        ("--reorder --ddt=s4 4x6", "dst", 3, "1 of 24 wrong; dst[1, 0]"),
        ("--reorder --dtag=aB8b 4x6", "dst", -4, "padding is not zero"),
        ("--reorder --strides=:8x1 4x6", "dst", 24, "gaps between dst's strides"),
        ("--reorder --ddt=u4 --strides=:8x1 4x6", "dst", 3, "gaps between dst's strides"),
        (f"--reorder --ddt=s8 --strides=:{2**27}x1 2x6", "dst", -7, "gaps between dst's strides"),
    ],
)
def test_one_wrong_bit_fails(bench, sabotage, line, name, byte, message):
    sabotage(after=flip_bit(name, byte))
    assert_fails(bench(f"--impl=ref {line}"), message)


@pytest.mark.parametrize(
    ("name", "neutral"),
    [
        ("src_scales", 1),
        ("weights_scales", 1),
        ("dst_scales", 1),
        ("weights_zero_points", 0),
        ("bias", 0),
        ("post_op_1", 1),
    ],
)
def test_an_ignored_argument_fails(bench, sabotage, name, neutral):
    sabotage(before=lambda args: args[name].write(np.full(args[name].desc.dims, neutral)))
    run = bench(f"--matmul --impl=ref {QUANTIZED} --attr-post-ops=tanh+mul:f32 {SHAPE}")
    assert_fails(run, "wrong; dst[")


@pytest.mark.parametrize("dt", ["f32", "bf16", "f8_e4m3", "f4_e2m1", "u8:u8:s8"])
@pytest.mark.parametrize("shape", ["1x256:256x2000", "2000x256:256x1"])
def test_a_short_sum_fails_even_where_data_is_thinned(bench, sabotage, dt, shape):
    def drop_the_tail(args):
        weights = args["weights"].numpy()
        weights[-8:] = 0
        args["weights"].write(weights)

    sabotage(before=drop_the_tail)
    assert_fails(bench(f"--matmul --impl=ref --dt={dt} {shape}"), "wrong; dst[")


def test_a_nearly_right_function_fails(bench, monkeypatch):
    monkeypatch.setattr(describe, "_post_op", lambda *_: od.Eltwise("gelu_tanh"))
    assert_fails(bench(f"--matmul --impl=ref --attr-post-ops=gelu_erf {SHAPE}"), "wrong; dst[")


@pytest.mark.parametrize(
    ("line", "factory", "mistake"),
    [
        ("--eltwise --alg=gelu_erf 9x40", "eltwise_pd", {"alg": "gelu_tanh"}),
        ("--eltwise --alg=elu --alpha=2 9x40", "eltwise_pd", {"alpha": 2.001}),
        ("--eltwise --alg=hardswish --alpha=1 --beta=2 9x40", "eltwise_pd", {"beta": 2.0001}),
        ("--binary --alg=GE 9x40:1", "binary_pd", {"alg": "gt"}),
        ("--binary --alg=EQ --sdt=u8 9x40:1", "binary_pd", {"alg": "le"}),
        ("--softmax 9x9", "softmax_pd", {"axis": 0}),
        ("--lnorm 9x300", "layer_norm_pd", {"eps": 1 / 15}),
        ("--lnorm --flags=M 9x300", "layer_norm_pd", {"rms": False}),
        ("--reduction --alg=norm_lp_sum --p=2 --eps=0.5 9x40:9", "reduction_pd", {"eps": 0.4}),
        (f"--sdpa --mask=causal_top_left {HEADS}", "attention_pd", {"causal": True}),
        (f"--sdpa --scale=mul {HEADS}", "attention_pd", {"scale": None}),
        (f"--sdpa --mask=causal_top_left {LONG_HEADS}", "attention_pd", {"window": 1090}),
    ],
)
def test_a_nearly_right_primitive_fails(bench, monkeypatch, line, factory, mistake):
    make = getattr(od, factory)
    monkeypatch.setattr(od, factory, lambda *args, **named: make(*args, **named | mistake))
    assert_fails(bench(line), "wrong; dst[")


@pytest.mark.parametrize("name", ["src_scales", "src_1_scales"])
def test_an_ignored_scale_of_a_binary_fails(bench, sabotage, name):
    sabotage(before=lambda args: args[name].write(np.ones((1, 1))))
    run = bench("--binary --attr-scales=src:common:0.5+src1:common:0.25 9x40:1x40")
    assert_fails(run, "wrong; dst[")


def test_a_query_outside_the_sample_must_still_be_written(bench, sabotage):
    def spoil(args):
        dst = args["dst"].numpy()
        dst[:, :, 1:-1] = np.nan
        args["dst"].write(dst)

    sabotage(after=spoil)
    assert_fails(bench(f"--sdpa {LONG_HEADS}"), f"{2 * 1098 * 8} of {2 * 1100 * 8} wrong")


def test_an_unwritten_dst_fails(bench, monkeypatch):
    monkeypatch.setattr(od.Primitive, "execute", lambda *_: None)
    run = bench(f"--matmul --impl=ref --attr-post-ops=linear:0:0 {SHAPE}")
    assert_fails(run, "is nan, expected")


def test_a_result_of_zeros_is_mistrusted(bench):
    run = bench(f"--matmul --impl=ref --attr-post-ops=linear:0:0 {SHAPE}")
    assert (run.status, run.counts) == (0, {"tests": 1, "mistrusted": 1})
