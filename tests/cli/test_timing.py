"""--cold-cache and --execution-mode."""

import pytest

import onedpy as od
from onedpy.cli.bench import timing

LINE = "--matmul --impl=ref --attr-scales=wei:per_oc --mode=P --fix-times-per-prb=8"


@pytest.fixture
def executions(monkeypatch):
    """The arguments of every execution, and whether it was being recorded."""
    seen, execute = [], od.Primitive.execute

    def spy(primitive, stream, args):
        seen.append((args, stream.recording is not None))
        execute(primitive, stream, args)

    monkeypatch.setattr(od.Primitive, "execute", spy)
    return seen


@pytest.mark.parametrize(
    ("mode", "of_weights", "of_src"), [("none", 1, 1), ("wei", 4, 1), ("all", 3, 3)]
)
def test_cold_arguments_rotate(bench, executions, monkeypatch, mode, of_weights, of_src):
    monkeypatch.setattr(timing, "COLD_BYTES", 1100)  # The weights and their scales take 288.
    assert bench(f"{LINE} --cold-cache={mode} 2x8:8x8").status == 0
    for name, count in {"weights": of_weights, "weights_scales": of_weights, "src": of_src}.items():
        assert len({args[name].buffer.address for args, _ in executions}) == count
        assert len({args[name].read_bytes().tobytes() for args, _ in executions}) == 1


def test_a_graphs_time_is_divided_among_its_executions(bench, executions, monkeypatch):
    clock = [0.0]

    def replay(recording, stream):
        clock[0] += len(recording) * 1e-3

    monkeypatch.setattr(timing, "COLD_BYTES", 3 * 288)
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(od.Recording, "replay", replay)
    run = bench(f"{LINE} --execution-mode=graph --cold-cache=wei --perf-template=t=%time% 2x8:8x8")
    assert "\nt=1\n" in run.out
    assert all(is_recorded for _, is_recorded in executions)


def test_a_graph_is_checked_and_timed(bench):
    run = bench("--matmul --execution-mode=graph --mode=CP --max-ms-per-prb=5 9x8:8x8")
    assert run.counts == {"tests": 1, "passed": 1}
    assert "\nperf,cpu," in run.out
