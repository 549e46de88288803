"""What the command prints and returns."""

import csv
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

import onedpy as od
from onedpy.cli import main
from onedpy.cli.bench import runner, workers
from onedpy.cli.bench.batch import read_cases
from onedpy.cli.bench.problem import Skip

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
        ("--cold-cache=all", "--cold-cache", 1),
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


def test_bad_input_runs_nothing_and_keeps_the_csv(bench, tmp_path):
    (tmp_path / "old.csv").write_text("kept")
    run = bench(f"{REF} --csv={tmp_path}/old.csv 8x8:8x8 8y8")
    assert (run.status, run.out) == (2, "")
    assert "'8y8'" in run.err
    assert (tmp_path / "old.csv").read_text() == "kept"


def test_an_unusable_engine_is_an_error(bench):
    run = bench("--matmul --engine=cuda:999 8x8:8x8")
    assert (run.status, run.out) == (2, "")
    assert "cuda" in run.err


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


class Fatal:
    """Ends the process that unpickles it."""

    def __reduce__(self):
        return os._exit, (1,)


@pytest.mark.slow
def test_a_dead_worker_fails_only_its_own_case():
    cases = read_cases(["--reorder", "--impl=ref", "99x99", "9x9", "3x3"])
    vars(cases[0])["payload"] = Fatal()
    outcomes = {o.case.shape: o.status.name for o in workers.run_in_workers(cases, jobs=1)}
    assert outcomes == {"99x99": "FAILED", "9x9": "PASSED", "3x3": "PASSED"}


@pytest.mark.slow
def test_module_with_workers():
    arguments = f"bench {REF} --jobs=2 --quiet --dt=f32,s8,bf16 8x8:8x8 8x8:9x8".split()
    done = subprocess.run([sys.executable, "-m", "onedpy", *arguments], capture_output=True)
    assert done.returncode == 1
    assert b"tests:6 passed:3 " in done.stdout
    assert done.stdout.count(b"__REPRO") == 3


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
            assert f"{kind}:0 {engine.name}" in out
            assert all(f"{name} {version}" in out for name, version in engine.versions().items())
