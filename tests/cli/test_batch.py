"""Words and batch files become the cases that benchdnn would run."""

import shlex

import pytest

from onedpy.cli.bench.batch import BadInput, read_cases
from onedpy.cli.bench.problem import lay_out


def lines(text):
    return [str(case).removeprefix("--matmul ") for case in read_cases(text.split())]


def problem(text):
    (case,) = read_cases(text.split())
    return lay_out(case)


def test_lists_multiply_and_flags_persist_until_reset():
    assert lines(
        "--matmul --dt=f16,s8 --attr-post-ops=,relu 1x2:2x3 --dt= 4x2:2x3 --reset 5x2:2x3"
    ) == [
        "--dt=f16 1x2:2x3",
        "--dt=f16 --attr-post-ops=relu 1x2:2x3",
        "--dt=s8 1x2:2x3",
        "--dt=s8 --attr-post-ops=relu 1x2:2x3",
        "4x2:2x3",
        "--attr-post-ops=relu 4x2:2x3",
        "5x2:2x3",
    ]


def test_bias_masks_multiply_only_with_a_bias():
    assert lines("--matmul --bia_dt=undef,f32 --bia_mask=1,3 1x2:2x3") == [
        "1x2:2x3",
        "--bia-dt=f32 --bia_mask=1 1x2:2x3",
        "--bia-dt=f32 --bia_mask=3 1x2:2x3",
    ]


def test_common_flags_stand_anywhere_and_outlive_reset():
    assert lines("1x2:2x3 --reset 4x2:2x3 --mode=P --matmul") == [
        "--mode=P 1x2:2x3",
        "--mode=P 4x2:2x3",
    ]


def test_a_lists_reset_swallows_no_flag_silently(tmp_path, capsys):
    (tmp_path / "list").write_text("--reset 1x2:2x3")
    assert lines(f"--matmul --impl=lt --job=4 --batch={tmp_path}/list") == ["--job=4 1x2:2x3"]
    assert "--reset drops --impl=lt" in capsys.readouterr().err


def test_match():
    shapes = '1x2:2x3n"NCF:1*2" 4x2:2x3_nBERT'
    assert lines(f"--matmul --match=.*NCF.* {shapes} --reset {shapes}") == [
        '1x2:2x3n"NCF:1*2"',
        *shapes.split(),
    ]


def test_a_reproducer_reads_back_as_its_case():
    (case,) = read_cases(["--reorder", "--sdt=u8", "--attr-scales=src:common:2*", "--foo=1", "2x3"])
    (again,) = read_cases(shlex.split(str(case)))
    assert again == case


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8", "\r\n"), ("utf-8-sig", "\r\n")]
)
def test_batch_files(tmp_path, encoding, newline):
    (tmp_path / "shapes").write_text("1x2:2x3\n--stag=ba", encoding, newline=newline)
    text = "--dt=f16,\\\n s8, \\\n bf16 # naïve\n--batch=shapes\n#--reset\n--dt=u8 \\\n4x2:2x3\n"
    (tmp_path / "list").write_text(text, encoding, newline=newline)
    assert lines(f"--matmul --batch={tmp_path}/list 5x2:2x3") == [
        "--dt=f16 1x2:2x3",
        "--dt=s8 1x2:2x3",
        "--dt=bf16 1x2:2x3",
        "--dt=u8 --stag=ba 4x2:2x3",
        "--dt=u8 --stag=ba 5x2:2x3",
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--dt=f33", "'f33' is not one of"),
        ("--dt=f32:f32", "SRC:WEI:DST"),
        ("--dt", "expected --dt=VALUE"),
        ("10x30", "MxK:KxN"),
        ("10x30:30x-1", "MxK:KxN"),
        ("--attr-post-ops=relux", "'relux' is not a post-op"),
        ("--attr-post-ops=relu:half", "'half' is not a number"),
        ("--attr-scales=wei:per_row", "not a mask or a policy"),
        ("--attr-scales=wei:3:f32:0x1", "two positive sizes"),
        ("--attr-zero-points=src:common:0.5", "not a whole number"),
        ("--grouped=0:3:1+2", "need 3 sizes"),
        ("--match=(", "not a regular expression"),
        ("--batch=missing", "No such file"),
        ("--batch=list", "includes itself"),
    ],
)
def test_a_bad_line_is_located(tmp_path, line, message):
    (tmp_path / "list").write_text(f"# a comment\n1x2:2x3\n{line}\n")
    with pytest.raises(BadInput, match=f"list:3: .*{message}"):
        read_cases(["--matmul", f"--batch={tmp_path}/list"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1x2:2x3", "--matmul or --reorder"),
        ("--matmul", "no problem given"),
        ("--matmul 1x2:2x3 --dt=f16", "--dt=f16 applies to no problem"),
    ],
)
def test_a_command_line_that_would_drop_something(text, message):
    with pytest.raises(BadInput, match=message):
        read_cases(text.split())


@pytest.mark.parametrize(
    ("flag", "name", "dims"),
    [
        ("--attr-scales=wei:per_oc", "weights_scales", (1, 1, 5)),
        ("--attr-scales=wei:per_dim_1", "weights_scales", (1, 1, 5)),
        ("--attr-scales=wei:per_ocic:f16:32x1", "weights_scales", (1, 3, 5)),
        ("--attr-scales=src:per_tensor:e8m0:1x32", "src_scales", (2, 3, 3)),
        ("--attr-scales=src:2", "src_scales", (1, 3, 1)),
        ("--attr-zero-points=src0:0:4:u8", "src_zero_points", (1, 1, 1)),
        ("--attr-post-ops=binary_add:f32:per_oc", "post_op_0", (1, 3, 1)),
        ("--attr-post-ops=relu+mul:s8:per_dim_02:acb", "post_op_1", (2, 1, 5)),
        ("--attr-post-ops=linear:1e+1:0:2+prelu:4", "post_op_2", (1, 1, 5)),
        ("--attr-post-ops=select:f16.per_oc", "post_op_0_condition", (2, 3, 5)),
        ("--attr-post-ops=select:f16:common", "post_op_0_condition", (1, 1, 1)),
        ("--bia-dt=f32", "bias", (1, 3, 1)),
        ("--bia-dt=f32 --bia_mask=12", "bias", (1, 1, 5)),
    ],
)
def test_masks_and_policies(flag, name, dims):
    assert problem(f"--matmul {flag} 2x3x70:1x70x5").tensors[name].dims == dims


def test_dst_takes_its_runtime_dims_from_both_factors():
    tensors = problem("--matmul --runtime_dims_masks=3:1 2x3x4:2x4x5").tensors
    assert tensors["dst"].runtime == 0b011
