"""What the drivers make of benchdnn's flags. test_check.py has their checks."""

import pytest

import onedpy as od
from onedpy.cli.bench.batch import read_cases
from onedpy.cli.bench.words import BadInput


def tensors(line):
    (case,) = read_cases(line.split())
    return case.problem().tensors


@pytest.mark.parametrize(
    ("shape", "src_1", "dst"),
    [
        ("8x7x6:1x7", (1, 7, 1), (8, 7, 6)),
        ("5x3x5:5", (5, 1, 1), (5, 3, 5)),
        ('12x1:1x9_n"outer:0"', (1, 9), (12, 9)),
    ],
)
def test_a_binary_source_gets_its_missing_dims_at_the_end(shape, src_1, dst):
    found = tensors(f"--binary {shape}")
    assert (found["src_1"].dims, found["dst"].dims) == (src_1, dst)


def test_each_source_of_a_binary_has_its_own_flags():
    found = tensors("--binary --sdt=s8:bf16 --stag=ba:ab --attr-scales=src1:per_oc 2x3:1x3")
    described = [(found[name].format.name, found[name].tag) for name in ("src", "src_1", "dst")]
    assert described == [("s8", "ba"), ("bf16", "ab"), ("f32", "any")]
    assert found["src_1_scales"].dims == (1, 3)


@pytest.mark.parametrize(("ktag", "ours"), [("abx", "abdc"), ("adbc", "acbd"), ("any", "any")])
def test_the_key_of_an_attention_is_transposed(ktag, ours):
    key = tensors(f"--sdpa --ktag={ktag} 2x4x9x16:2x2x16x21:2x2x21x8")["key"]
    assert (key.dims, key.tag) == ((2, 2, 21, 16), ours)


@pytest.mark.parametrize(
    ("mask", "dims"),
    [("buffer", (2, 4, 9, 21)), ("buffer_2d", (1, 1, 9, 21)), ("buffer_1d", (1, 1, 1, 21))],
)
def test_the_masks_of_an_attention(mask, dims):
    assert tensors(f"--sdpa --mask={mask} 2x4x9x16:2x2x16x21:2x2x21x8")["mask"].dims == dims


@pytest.mark.parametrize(
    ("flags", "names"),
    [("CH", {"gamma", "beta"}), ("G", {"mean", "variance"}), ("GM", {"variance"})],
)
def test_the_flags_of_a_norm(flags, names):
    assert set(tensors(f"--lnorm --flags={flags} 4x8")) == {"src", "dst", *names}


@pytest.mark.parametrize("driver", ["softmax", "lnorm"])
def test_a_src_scale_multiplies_the_result(driver):
    line = f"--{driver} --attr-scales=src:common:64+dst:common:2 --attr-post-ops=relu 4x8"
    (case,) = read_cases(line.split())
    problem = case.problem()
    assert [(op.alg, op.alpha) for op in problem.post_ops] == [("linear", 64), ("relu", 0)]
    assert list(problem.parameters) == ["dst_scales"]


def test_mb_replaces_the_first_dim():
    assert tensors("--eltwise --mb=5 2x3")["dst"].dims == (5, 3)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("--softmax --axis=2 4x4", "no axis 2"),
        ("--eltwise --alg=abs --alpha=1 4x4", "abs takes no alpha"),
        ("--eltwise --alg=relu_dst --beta=1 4x4", "relu takes no beta"),
        ("--eltwise --alg=clip --alpha=1 4x4", "alpha <= beta"),
        ("--eltwise --alg=soft_relu 4x4", "not 0"),
        ("--binary --inplace=true 4x1:4x4", "src's dims, type and layout"),
        ("--binary --inplace=true --ddt=s32 4x4:4x4", "src's dims, type and layout"),
        ("--binary --inplace=true --dtag=ba 4x4:4x4", "src's dims, type and layout"),
        ("--binary --inplace=true --attr-post-ops=sum 4x4:4x4", "no old dst"),
    ],
)
def test_a_case_that_does_not_apply_is_skipped_with_its_reason(bench, line, reason):
    run = bench(line)
    assert (run.status, run.counts) == (0, {"tests": 1, "skipped": 1})
    assert reason in run.out


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("--binary --alg=SELECT,ADD 4x4:4x4", "--alg=SELECT"),
        ("--lnorm --dir=FWD_D,BWD_DW 4x4", "the backward pass"),
        ("--softmax --attr-dropout=,0.5:1 4x4", "--attr-dropout"),
    ],
)
def test_what_is_left_out_is_counted_and_named(bench, line, name):
    run = bench(line)
    assert (run.status, run.counts) == (0, {"tests": 2, "passed": 1, "unimplemented": 1})
    assert f"Not implemented: {name}" in run.out


@pytest.mark.parametrize(
    "line",
    [
        "--binary 4x4:4x3",
        "--eltwise --attr-scales=src1:common:2 4x4",
        "--eltwise --tag=abc 4x4",
        "--reduction 4x4:4x2",
        "--reduction 4x4:4x4x1",
        "--sdpa 1x1x4x8:1x1x4x8:1x1x4x8",
        "--sdpa --mask=buffer 1x1x1x4x8:1x1x8x4:1x1x4x8",
    ],
)
def test_a_senseless_problem_fails(bench, line):
    run = bench(line)
    assert (run.status, run.counts) == (1, {"tests": 1, "invalid_arguments": 1})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--eltwise --alg=add 4x4", "'add' is not one of abs"),
        ("--eltwise --dir=UP 4x4", "'UP' is not one of FWD_D"),
        ("--eltwise 4x4:4x4", "dims such as"),
        ("--binary 4x4", "two tensors"),
        ("--binary --sdt=f32:f32:f32 4x4:4x4", "SRC0:SRC1"),
        ("--lnorm --flags=CR 4x4", "not made of G"),
        ("--sdpa 4x8:8x4:4x8", "Q:K:V"),
    ],
)
def test_what_cannot_be_read_is_refused(line, message):
    with pytest.raises(BadInput, match=message):
        read_cases(line.split())


@pytest.mark.parametrize("problem", ["--eltwise --alg=square {} 9x7", "--binary {} 9x7:1x7"])
def test_inplace_gives_src_and_dst_one_memory(bench, monkeypatch, problem):
    shared, execute = [], od.Primitive.execute

    def watched(self, stream, args):
        shared.append(args["src"] is args["dst"])
        execute(self, stream, args)

    monkeypatch.setattr(od.Primitive, "execute", watched)
    run = bench(problem.format("--inplace=false,true --repeats-per-prb=2"))
    assert run.counts == {"tests": 2, "passed": 2}
    assert shared == [False, False, True, True]
