"""`onedpy check`: its lists, its report, and what it makes of kernels that crash or hang."""

import getpass
import platform
import re
import shlex
import signal
from pathlib import Path

import pytest

import onedpy as od
from onedpy.cli import main
from onedpy.cli.bench import runner
from onedpy.cli.bench.batch import read_cases
from onedpy.cli.bench.runner import Outcome, Status
from onedpy.cli.check import problems, session
from onedpy.cli.check.privacy import anonymous

TAKERS = ["cuda:sm80", "cuda:cublaslt_imma", "cuda:cublaslt", "cuda:generic"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def lists(tmp_path, monkeypatch):
    def write(checked, timed):
        (tmp_path / "checked.txt").write_text(checked)
        (tmp_path / "timed.txt").write_text(timed)
        monkeypatch.setattr(problems, "LISTS", tmp_path)

    return write


@pytest.fixture
def card(monkeypatch, lists):
    """Stands in for the workers. Its `faults` are outcomes, by problem and implementation."""
    lists("--matmul 1x8:8x8_na 2x8:8x8_nb 3x8:8x8_nc", "--matmul --cold-cache=wei 4x8:8x8_nd")
    faults = {}

    def outcomes(cases, jobs, on_start, *, run, timeout):
        for case in cases:
            impl = case.flags.get("impl", "")
            fault = faults.get((problems.title(case), impl), {})
            if isinstance(fault, signal.Signals):
                signal.raise_signal(fault)
            rounds = [2e-6 if "blas" in impl else 1e-6] * runner.is_timed(case)
            figures = {"rounds": rounds, "operations": 3e6, "bytes_moved": 5e5}
            yield Outcome(case, **(fault or {"takers": TAKERS, **figures}))

    monkeypatch.setattr(session, "run_in_workers", outcomes)
    return faults


def check(*options):
    status = main(["check", "--engine=cpu", "--output=r.md", *options])
    return status, Path("r.md").read_text("utf-8")


def test_every_listed_problem_has_a_name_and_an_implementation(engine):
    for cases in problems.read(engine, ""):
        assert len({problems.title(case) for case in cases} - {""}) == len(cases) > 10
        assert [o.reason for o in map(runner.survey_case, cases) if not o.takers] == []


@pytest.mark.slow
def test_a_real_run(lists, capsys):
    lists("--matmul 3x8:8x8_nsmall", "--reorder 8x8_ncopy")
    status, report = check("--jobs=1")
    engine = od.Engine("cpu")
    assert status == 0
    assert f"| Device | {engine.name} |\n| Kernels | {engine.kernel_family} |" in report
    assert re.search(r"^\| small \| `3x8:8x8` \| .*portable, small \|  \|$", report, re.M)
    assert re.search(r"^\| copy \| `8x8` \| warm \| small \| [\d.]+ \| [\d.e-]+ \|", report, re.M)
    out, err = capsys.readouterr()
    assert report in out
    assert "Timing: 1 of 1" in err


def test_all_but_the_generic_are_checked_and_a_library_is_timed_beside_ours(card):
    status, report = check("--jobs=2")
    assert status == 0
    assert "**PASSED**: 9 passed, 0 failed, 2 timed and 0 skipped" in report
    assert "| a | `1x8:8x8` | cublaslt, cublaslt_imma, sm80 |  |" in report
    assert "| d | `4x8:8x8` | cold | sm80 | 1 | 500 | 3 | cublaslt_imma | 2 |" in report


def test_a_failure_is_named_with_a_line_that_runs_that_implementation_alone(card):
    reason = f"cannot open {Path.home()}/secret/lib.so on {platform.node()}"
    card["b", "cuda:cublaslt"] = {"status": Status.FAILED, "reason": reason}
    status, report = check()
    assert status == 1
    assert "### b, cuda:cublaslt\n\n    cannot open .../lib.so on HOST\n" in report
    assert "| b | `2x8:8x8` | cublaslt_imma, sm80 | **cublaslt** |" in report
    (case,) = read_cases(shlex.split(re.search(r"^onedpy bench (.*)", report, re.M)[1]))
    assert (case["impl"], case["skip-impl"]) == (["cuda:cublaslt"], ["cuda:cublaslt_imma"])
    assert (case["engine"], case.shape) == (("cpu", 0), "2x8:8x8_nb")


def test_an_implementation_that_keeps_hanging_is_given_up(card):
    card |= {(name, "cuda:sm80"): {"status": Status.FAILED, "timed_out": True} for name in "abcd"}
    status, report = check()
    assert status == 1
    assert "**FAILED**: 6 passed, 2 failed, 1 timed and 2 skipped" in report
    assert "| c | `3x8:8x8` | sm80 | cuda:sm80 had hung 2 times |" in report


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_run_reports_what_had_finished(card, number):
    card["b", "cuda:sm80"] = number
    usual = signal.default_int_handler if number is signal.SIGINT else signal.SIG_DFL
    inherited = signal.signal(number, usual)  # The tests may have been started by `nohup`.
    try:
        status, report = check()
    finally:
        assert signal.signal(number, inherited) is usual
    assert status == 130
    assert "**INCOMPLETE**: 3 passed" in report


def test_a_partial_run_says_so(card):
    status, report = check("--match=_NA")
    assert status == 0
    assert "**PASSED**: 3 passed" in report
    assert "| Only the problems that match | `_NA` |" in report


def test_no_file_is_overwritten(card, capsys):
    for name in ("r.md", "onedpy-check.md"):
        Path(name).write_text("mine")
    assert check() == (2, "mine")
    assert "r.md exists" in capsys.readouterr().err
    assert main(["check", "--engine=cpu"]) == 0
    assert Path("onedpy-check.md").read_text() == "mine"
    assert "**PASSED**" in Path("onedpy-check-2.md").read_text("utf-8")


@pytest.mark.parametrize(
    "option", ["--engine=cpu:7", "--match=(", "--match=zzz", "--output=x/r.md"]
)
def test_bad_input_is_refused_and_leaves_no_file(option, capsys):
    assert main(["check", "--engine=cpu", option]) == 2
    assert capsys.readouterr().err.startswith("onedpy check: ")
    assert not list(Path().iterdir())


def test_names_and_folders_are_taken_out(monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ann Lee")
    monkeypatch.setattr(getpass, "getuser", lambda: "ann")
    monkeypatch.setattr(platform, "node", lambda: "box7.example.org")
    text = "ann@box7.example.org (box7) cannot: '/home/Ann Lee/a/b.so', /mnt/ann_2/c.so:3; 5 GB/s"
    assert anonymous(text) == "USER@HOST (HOST) cannot: '.../b.so', .../c.so:3; 5 GB/s"
