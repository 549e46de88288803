"""What the command prints and returns."""

import csv
import itertools
import re
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import onedpy as od
from onedpy.cli import main
from onedpy.cli.bench import runner
from onedpy.cli.bench.batch import read_cases
from onedpy.cli.bench.flags import Case
from onedpy.cli.bench.grammar import Skip

REF = "--matmul --impl=ref"


def test_summary_line(bench):
    run = bench(f"{REF} --dt=f32,s8 8x8:8x8")
    assert run.status == 0
    assert run.out.endswith(
        "tests:2 passed:2 skipped:0 mistrusted:0 unimplemented:0 invalid_arguments:0 failed:0 "
        "listed:0\n"
    )
    assert run.err == ""  # no progress bar without a terminal


@pytest.mark.parametrize(
    ("flag", "named", "status"),
    [
        ("--attr-dropout=0.5:1", "--attr-dropout", 0),
        ("--attr-rounding-mode=dst:stochastic", "--attr-rounding-mode", 0),
        ("--attr-precomputed-reductions=src:per_tensor:s32:1x8", "--attr-precomputed", 0),
        ("--encoding=csr+0.9::", "--encoding", 0),
        ("--cold-cache=custom", "--cold-cache=custom", 1),
        ("--atr-scales=wei:per_oc", "--atr-scales", 1),
        ("--dt=f16:f4_e3m0:f16", "data type f4_e3m0", 1),
        ("--grouped=1:2:4+4", "--grouped along dim 1", 1),
    ],
)
def test_what_is_not_implemented_is_counted_and_named(bench, flag, named, status):
    run = bench(f"{REF} {flag} 8x8:8x8 --reset --impl=ref 8x8:8x8")
    assert (run.status, run.counts) == (status, {"tests": 2, "passed": 1, "unimplemented": 1})
    assert f"Not implemented: {named}" in run.out


def test_flags_that_ask_for_nothing(bench):
    run = bench(f"{REF} --attr-dropout= --encoding=:: --allow-enum-tags-only=0 8x8:8x8")
    assert run.counts == {"tests": 1, "passed": 1}


def test_a_senseless_problem_fails_with_its_line(bench, tmp_path):
    (tmp_path / "list").write_text("8x8:8x8\n8x8:9x8\n--stag=abc 8x8:8x8\n")
    run = bench(f"{REF} --batch={tmp_path}/list")
    assert (run.status, run.counts) == (1, {"tests": 3, "passed": 1, "invalid_arguments": 2})
    assert re.findall(r"list:(\d)", run.out) == ["2", "3"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("8x8:8x8 8y8", "'8y8'"),
        ("--engine=cuda:999 8x8:8x8", "cuda"),
        ("--match=9 8x8:8x8", "no problem to run"),
        ("--start=1 8x8:8x8", "no problem to run"),
        ("--sample=0 8x8:8x8", "no problem to run"),
    ],
)
def test_a_refused_run_runs_nothing_and_touches_no_csv(bench, tmp_path, words, message):
    (tmp_path / "old.csv").write_text("kept")
    for name in ("old.csv", "new.csv"):
        run = bench(f"{REF} --csv={tmp_path}/{name} {words}")
        assert (run.status, run.out) == (2, "")
        assert message in run.err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.csv": "kept"}


@pytest.mark.parametrize("target", ["outer", "inner", "folder/../inner", "symbolic", "hard"])
def test_the_csv_never_overwrites_a_list(bench, tmp_path, target):
    lists = {"outer": "--batch=inner 8x8:8x8", "inner": "--dt=f16"}
    for name, text in lists.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "folder").mkdir()
    (tmp_path / "symbolic").symlink_to("inner")
    (tmp_path / "hard").hardlink_to(tmp_path / "inner")
    run = bench(f"{REF} --csv={tmp_path}/{target} --batch={tmp_path}/outer")
    assert (run.status, run.out) == (2, "")
    assert "would overwrite the list" in run.err
    assert {name: (tmp_path / name).read_text() for name in lists} == lists


def test_an_old_csv_gives_way_to_the_first_row_and_no_sooner(bench, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    table, old = tmp_path / "t.csv", "old\n" * 1000
    table.write_text(old)
    with monkeypatch.context() as patch:
        patch.setattr(od.Primitive, "execute", interrupt)
        assert bench(f"{REF} --csv={table} 8x8:8x8").status == 130
    assert table.read_text() == old
    assert bench(f"{REF} --csv={table} 8x8:8x8n\udcff").status == 0  # a name that is not UTF-8
    assert [line.split(",")[0] for line in table.read_text().splitlines()] == ["index", "0"]


@pytest.mark.parametrize("path", ["/dev/full", "/dev/null/t.csv"])
def test_a_csv_that_cannot_be_written_is_an_error(bench, path):
    run = bench(f"{REF} --csv={path} 8x8:8x8")
    assert run.status == 2
    assert run.err.startswith("onedpy bench: [Errno")


def test_strides_that_outgrow_the_host_are_skipped(bench, monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda _: 4096)  # 16 MiB
    run = bench(f"--reorder --impl=ref 2x2 --strides=:{2**24}x1 2x2")
    assert run.counts == {"tests": 2, "passed": 1, "skipped": 1}


@pytest.mark.parametrize(
    ("flags", "names", "chosen"),
    [
        ("", "lt sm90 generic", "lt"),
        ("--impl=ref", "lt_ref sm90 generic", "generic"),
        ("--impl=sm90,ref", "lt sm90 generic", "sm90"),
        ("--skip-impl=lt", "lt sm90 generic", "sm90"),
        ("--skip-impl=ref", "generic", "generic"),
        ("--skip-impl=ref,lt", "lt generic", "generic"),
        ("--impl=jit", "lt generic", None),
    ],
)
def test_choice_of_implementation(flags, names, chosen):
    pd = None
    for name in reversed(names.split()):
        pd = SimpleNamespace(impl=name, next_impl=lambda following=pd: following)
    (case,) = read_cases(f"--matmul {flags} 1x1:1x1".split())
    if chosen:
        assert runner.choose_implementation(pd, case).impl == chosen
    else:
        with pytest.raises(Skip, match="--impl=jit"):
            runner.choose_implementation(pd, case)


def test_performance_figures_agree_with_each_other(bench, tmp_path):
    run = bench(f"{REF} --mode=P --max-ms-per-prb=10 --csv={tmp_path}/t.csv --dt=f16 10x20:20x30")
    assert re.search(r"^perf,cpu,cpu:ref,.*10x20:20x30,\S+ ms,\S+ TOP/s,\S+ GB/s$", run.out, re.M)
    with open(tmp_path / "t.csv", newline="") as file:
        (row,) = csv.DictReader(file)
    seconds = float(row["min_ms"]) / 1e3
    assert float(row["tops"]) * 1e12 * seconds == pytest.approx(2 * 10 * 20 * 30, rel=1e-4)
    assert float(row["gbps"]) * 1e9 * seconds == pytest.approx(2 * (200 + 600 + 300), rel=1e-4)


def test_perf_template(bench):
    template = "--perf-template=%name%;%Kops%;%impl%"
    run = bench(f"{REF} --mode=P --fix-times-per-prb=2 {template} 10x20:20x30_nfc")
    assert "\nfc;12;cpu:ref\n" in run.out


def test_a_sample_depends_on_its_seed_alone(bench):
    def sample(seed):
        shapes = " ".join(f"{n}x2" for n in range(1, 99))
        out = bench(f"--reorder --mode=L --sample=5 --seed={seed} {shapes}").out
        return re.findall(r"^\d+", out, re.M)

    assert len(sample(1)) == 5
    assert sample(1) == sample(1) != sample(2)


# A million million combinations of flags, none of which is looked at in a listing.
VAST = "--reorder --mode=L " + " ".join(f"--flag{i}=0,1,2,3,4,5,6,7,8,9" for i in range(12))


def listed(run):
    return {int(index): line for index, line in re.findall(r"^(\d+):LISTED(.*)", run.out, re.M)}


@pytest.fixture
def few_cases(monkeypatch):
    """Fails a run that makes thousands of cases, before it fills the host's memory."""
    made, init = itertools.count(), Case.__init__

    def counted(*args):
        assert next(made) < 5000, "cases were made that were not chosen"
        init(*args)

    monkeypatch.setattr(Case, "__init__", counted)


@pytest.mark.parametrize(
    ("options", "ending"),
    [("--sample=3", ""), (f"--start={10**12 - 3}", ""), ("--sample=3 --match==7.2x2", "7")],
)
def test_only_the_chosen_cases_are_made(bench, few_cases, options, ending):
    cases = listed(bench(f"{VAST} {options} 2x2"))
    assert len(cases) == 3
    for index, line in cases.items():
        digits = "".join(re.findall(r"--flag\d+=(\d)", line))
        assert int(digits) == index
        assert digits.endswith(ending)


def test_a_vast_run_starts_at_once(bench, few_cases, monkeypatch):
    monkeypatch.setattr("onedpy.cli.bench.run_case", Mock(side_effect=KeyboardInterrupt))
    assert bench(f"{VAST} 2x2").status == 130


@pytest.mark.parametrize("ahead", [0, 1000])
def test_a_sample_is_drawn_from_what_match_and_start_leave(bench, monkeypatch, ahead):
    monkeypatch.setattr("onedpy.cli.bench.cases._MOST_MATCHED_AHEAD", ahead)
    line = "--reorder --mode=L --match=7x2 " + " ".join(f"{n}x2" for n in range(100))
    left = list(listed(bench(line)))[4:]
    assert len(left) == 6
    samples = [listed(bench(f"{line} --start={left[0]} --sample=2 --seed={i}")) for i in range(20)]
    assert {len(sample) for sample in samples} == {2}
    assert set().union(*samples) == set(left)
    assert list(listed(bench(f"{line} --start={left[0]} --sample=50"))) == left


def test_progress_bar_on_a_terminal(bench, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "0/2" in bench(f"{REF} --dt=f32,s8 8x8:8x8").err


def test_info_gives_versions_or_the_reason(capsys):
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    for kind in ("cpu", "cuda", "hip", "sycl"):
        try:
            engine = od.Engine(kind)
        except od.BackendError as error:
            assert f"{kind}: not available\n  {error}" in out
        else:
            assert f"{kind}:0 {engine.name}, with the {engine.kernel_family} kernels" in out
            assert all(f"{name} {version}" in out for name, version in engine.versions().items())
