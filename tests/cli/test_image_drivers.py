"""The drivers of convolution, pooling and their kin: their descriptors, and their checks."""

import pytest

import onedpy as od
from onedpy.cli.bench.batch import read_cases
from onedpy.cli.bench.descriptor import window_options
from onedpy.cli.bench.words import BadInput

CONV = "g2ic6ih7oc8kh3sh2ph1dh1"
INT8 = "--dt=u8:s8:s8 --attr-scales=wei:per_oc+dst:common --attr-zero-points=src:per_dim_1"


def problem(line):
    (case,) = read_cases(line.split())
    return case.problem()


@pytest.mark.parametrize(
    ("line", "src", "dst"),
    [
        ("--conv ic3oc5_iw8kw3", (2, 3, 8), (2, 5, 6)),
        ('--conv mb4ic3ih8oc5kh3sh2ph1n"ih9"', (4, 3, 8, 8), (4, 5, 4, 4)),
        ("--conv --mb=1 mb4oc5ic3id8kd3dd1", (1, 3, 8, 8, 8), (1, 5, 4, 4, 4)),
        ("--conv ic3oc5ih8kh3iw6kw1sd1", (2, 3, 8, 6), (2, 5, 6, 6)),
        ("--deconv ic3oc5iw4kw3sw2pw1", (2, 3, 4), (2, 5, 7)),
        ("--ip ic3ih4oc5", (2, 3, 4, 4), (2, 5)),
        ("--resampling ic3_ih4oh9_iw5ow2", (2, 3, 4, 5), (2, 3, 9, 2)),
        ("--bnorm ic23eps1e-3", (2, 23), (2, 23)),
        ("--concat --axis=0 2x3:1x3:4x3", (2, 3), (7, 3)),
    ],
)
def test_what_a_problem_omits_is_derived(line, src, dst):
    tensors = problem(line).tensors
    assert (tensors["src"].dims, tensors["dst"].dims) == (src, dst)


@pytest.mark.parametrize(
    ("line", "dilation", "padding"),
    [
        ("--conv ic1oc1iw8ow8kw3dw1", 2, (2, 2)),
        ("--pool ic1iw32ow16kw3sw2", 1, (0, 1)),
        ("--pool ic1iw30ow14kw3sw2pw0", 1, (0, -1)),
        ("--deconv ic1oc1iw4ow8kw3sw2pw1", 1, (1, 0)),
    ],
)
def test_dilation_counts_from_zero_and_the_output_decides_the_padding(line, dilation, padding):
    options = window_options(problem(line).axes)
    assert (options["dilation"], options["padding"]) == ([dilation], [padding])


@pytest.mark.parametrize(
    ("flags", "dtype"),
    [("--dt=bf16", "bf16"), ("--dt=s8", "f32"), ("--dir=FWD_I", None), ("--bia-dt=s32", "s32")],
)
def test_the_bias(flags, dtype):
    bias = problem(f"--ip {flags} ic4oc3").tensors.get("bias")
    assert (bias and bias.format.name) == dtype


@pytest.mark.parametrize(
    ("policy", "shape", "dims"),
    [
        ("per_oc", CONV, (8, 1, 1, 1)),
        ("3", CONV, (8, 1, 1, 1)),
        ("4", CONV, (1, 3, 1, 1)),
        ("1", "g8ic8oc8iw4kw1", (8, 1, 1)),
        ("3", "ic6oc8iw4kw1", (8, 6, 1)),
    ],
)
def test_a_mask_of_grouped_weights_has_a_bit_for_the_groups(policy, shape, dims):
    tensors = problem(f"--conv --attr-scales=wei:{policy} {shape}").tensors
    assert tensors["weights_scales"].dims == dims


def test_a_tag_of_grouped_weights_has_a_dim_for_the_groups():
    desc = problem(f"--conv --wtag=hwigo {CONV}").tensors["weights"].desc()
    assert desc == od.MemoryDesc((8, 3, 3, 3), "f32", "hwio")


def test_the_fused_steps_of_a_batch_norm_are_its_first_post_ops():
    found = problem("--bnorm --flags=GA --dt=bf16 --attr-post-ops=linear:2 ic4iw3")
    assert [op.alg for op in found.post_ops] == ["add", "relu", "linear"]
    assert found.tensors["post_op_0"] == found.tensors["src"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--conv 4x4", "a problem such as g2mb2"),
        ("--conv ic3iw8kw3", "oc is missing"),
        ("--conv ic3oc3iw8", "kw is missing"),
        ("--conv ic3oc3id8kd3iw8kw3", "ih is missing"),
        ("--conv ic3oc3iw8kw3sw0", "must be above 0"),
        ("--pool ic3oc3iw8kw3", "'oc' is not one of ic"),
        ("--lrn ic3ls2.5", "not a whole number"),
        ("--resampling ic3iw8", "ow is missing"),
        ("--gnorm --flags=R ic3iw8", "not made of G"),
    ],
)
def test_what_cannot_be_read_is_refused(line, message):
    with pytest.raises(BadInput, match=message):
        read_cases(line.split())


@pytest.mark.parametrize(
    ("line", "status", "reason"),
    [
        (f"--conv --dir=BWD_WB {CONV}", 0, "Not implemented: the backward pass (1)"),
        (
            f"--conv --attr-post-ops=relu+dw:k3s1p1 {CONV}",
            0,
            "Not implemented: the fused depthwise",
        ),
        ("--pool --alg=avg_np ic2iw5kw3pw3", 0, "Skipped: invalid case: avg_np of a window"),
        (f"--conv --wtag=decba {CONV}", 1, "do not merge with their OC"),
        (f"--conv --attr-scales=wei:1 {CONV}", 1, "only one of the weights' G and OC"),
        ("--conv g4ic6oc8iw4kw1", 1, "g4 does not divide ic6"),
        ("--conv ic6oc8iw2kw5", 1, "has an output of -2"),
        ("--shuffle --group=5 2x12", 1, "groups of 5"),
        ("--sum --stag=ab:ba:ab 2x3", 1, "--stag has 3 values for 2 sources"),
        ("--concat --attr-scales=msrc2:common:2 2x3:2x3", 1, "no src_2 to take scales"),
    ],
)
def test_a_problem_that_is_not_run_says_why(bench, line, status, reason):
    run = bench(line)
    assert (run.status, "passed" in run.counts) == (status, False)
    assert reason in run.out


@pytest.mark.parametrize(
    ("line", "factory", "mistake"),
    [
        (f"--conv {INT8} {CONV}", "convolution_pd", {"padding": [(2, 0)] * 2}),
        (f"--deconv --wtag=hwigo {CONV}", "deconvolution_pd", {"padding": [(2, 0)] * 2}),
        ("--pool --dt=u8 ic5iw9ow5kw3sw2pw1", "pooling_pd", {"kernel": 2}),
        ("--pool --alg=avg_np ic5ih6kh3ph1", "pooling_pd", {"alg": "avg_include_padding"}),
        ("--resampling --alg=linear ic3ih4oh7", "resampling_pd", {"alg": "nearest"}),
        ("--lrn --dt=bf16 ic16ih5", "lrn_pd", {"size": 7}),
        ("--lrn --alg=WITHIN ic4ih6ls4", "lrn_pd", {"beta": 0.751}),
        ("--bnorm --flags=CHR --inplace=true ic5ih6", "batch_norm_pd", {"eps": 1 / 15}),
        ("--bnorm --flags=GA --dt=f16 ic5ih6", "batch_norm_pd", {"eps": 1 / 15}),
        (
            "--gnorm --dt=s8:bf16 --attr-scales=src:common:4 g2ic8ih6",
            "group_norm_pd",
            {"groups": 4},
        ),
        ("--shuffle --dt=s32 --group=4 2x12x3", "shuffle_pd", {"groups": 4}),
        ("--sum --sdt=f32:s8:u8 --scales=0.25:2:1 9x40", "sum_pd", {"scales": (0.25, 2, 1.001)}),
    ],
)
def test_a_right_primitive_passes_and_a_nearly_right_one_fails(
    bench, monkeypatch, line, factory, mistake
):
    assert bench(f"--impl=ref {line}").counts == {"tests": 1, "passed": 1}
    make = getattr(od, factory)
    monkeypatch.setattr(od, factory, lambda *args, **named: make(*args, **named | mistake))
    assert "wrong; dst[" in bench(f"--impl=ref {line}").out


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (f"--conv {INT8} {CONV}", "src_zero_points"),
        (f"--conv {INT8} {CONV}", "weights_scales"),
        ("--ip --dt=bf16 --stag=axb ic5ih3oc9", "weights"),
        ("--ip ic40oc9", "bias"),
        ("--gnorm --flags=GCH g3ic6iw5", "mean"),
        ("--prelu --sdt=s8:bf16 3x9x4:1x9", "weights"),
        ("--concat --ddt=s8 --attr-scales=msrc1:common:2.5 2x3x4:2x5x4:2x1x4", "src_1"),
    ],
)
def test_an_argument_that_is_read_in_the_wrong_order_fails(bench, monkeypatch, line, name):
    assert bench(f"--impl=ref {line}").counts == {"tests": 1, "passed": 1}
    execute = od.Primitive.execute

    def reversing(self, stream, args):
        values = args[name].numpy()
        args[name].write(values.ravel()[::-1].reshape(values.shape))
        execute(self, stream, args)

    monkeypatch.setattr(od.Primitive, "execute", reversing)
    assert "wrong; dst[" in bench(f"--impl=ref {line}").out


def test_a_sample_may_take_as_many_of_each_driver(bench):
    many = ",".join(map(str, range(1, 100)))
    run = bench(f"--mode=L --sample=2 --per-driver --lrn --mb={many} ic3 --sum 2x2 3x3 4x4")
    assert (run.out.count("--lrn"), run.out.count("--sum")) == (2, 2)
