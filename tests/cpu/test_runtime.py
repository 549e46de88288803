"""Threads, start-up costs, and what memory the kernels touch."""

import ctypes
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onedpy as od
from onedpy.jit.compiler import build
from onedpy.runtime import threads
from tests.cpu.test_kernels import MATMULS, REORDERS
from tests.support import Matmul, Param, Reorder, Trial, run_python

SQUARE = """
import os, sys, threading
import numpy as np
import onedpy as od

def square(n):
    cpu, desc = od.Engine("cpu"), od.MemoryDesc((n, n), "f32")
    a, c = np.ones((n, n), np.float32), np.zeros((n, n), np.float32)
    primitive = od.matmul_pd(cpu, desc, desc, desc).create()
    primitive.execute(od.Stream(cpu), {"src": a, "weights": a, "dst": c})
    assert (c == n).all()
"""


def test_a_tiny_problem_loads_nothing_slow():
    run_python(
        SQUARE
        + """
assert not {"llvmlite", "ml_dtypes"} & set(sys.modules)
square(32)
assert not {"llvmlite.binding", "ml_dtypes"} & set(sys.modules)
"""
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")
def test_the_environment_sets_the_thread_count_and_a_forked_child_gets_workers_of_its_own():
    run_python(
        SQUARE
        + """
def new_threads():
    before = len(os.listdir("/proc/self/task"))
    square(256)
    return len(os.listdir("/proc/self/task")) - before

assert new_threads() == 2
if os.fork() == 0:
    os._exit(new_threads())
assert os.waitstatus_to_exitcode(os.wait()[1]) == 2
""",
        env={"ONEDPY_NUM_THREADS": "3"},
    )


@pytest.mark.parametrize("count", [0, -1, 2.0, "2", 10**6])
def test_a_bad_thread_count_is_refused(count, monkeypatch):
    od.set_num_threads(3)
    with pytest.raises(od.InvalidArgument, match="thread count"):
        od.set_num_threads(count)
    assert od.get_num_threads() == 3
    od.set_num_threads(None)
    monkeypatch.setenv("ONEDPY_NUM_THREADS", f"{count!r}")
    with pytest.raises(od.InvalidArgument, match="ONEDPY_NUM_THREADS"):
        od.get_num_threads()


@pytest.mark.parametrize(
    ("own", "files", "omp", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, "", 3),
        ("0::/", {"cpu.max": "50000 100000"}, "", 1),
        ("3:cpu,cpuacct:/pod", {"cpu,cpuacct/cpu.cfs_quota_us": "400000"}, "", 4),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, "", 64),
        ("0::/", {}, "6,2", 6),
        ("0::/", {}, "many", 64),
    ],
)
def test_the_default_keeps_to_a_quota_and_to_openmps_count(
    monkeypatch, tmp_path, own, files, omp, expected
):
    for name, text in {"own": own, "cpu,cpuacct/cpu.cfs_period_us": "100000", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(threads, "CGROUPS", tmp_path)
    monkeypatch.setattr(threads, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(threads, "_quota", threads._quota.__wrapped__)
    monkeypatch.setattr(threads, "processors", lambda: 64)
    monkeypatch.setenv("OMP_NUM_THREADS", omp)
    monkeypatch.delenv("ONEDPY_NUM_THREADS", raising=False)
    od.set_num_threads(None)
    assert od.get_num_threads() == expected


def test_more_threads_than_were_booked_for_stay_within_the_scratchpad(cpu, best):
    trial = Trial(cpu, MATMULS["f32"], "150x300:300x700")
    pd = trial.pd(best)
    od.set_num_threads(min(4 * od.get_num_threads(), 64))
    trial.run(pd)


def test_python_threads_contend_for_the_pool(cpu, best):
    od.set_num_threads(4)
    desc = od.MemoryDesc((200, 200), "f32")
    primitive = od.matmul_pd(cpu, desc, desc, desc, impl=best).create()

    def work(seed):
        stream, a = od.Stream(cpu), np.ones(desc.dims, np.float32)
        b, c = np.empty_like(a), np.empty_like(a)
        for i in range(seed, seed + 100):
            b.fill(i)
            primitive.execute(stream, {"src": a, "weights": b, "dst": c})
            assert (c == 200 * i).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(0, 400, 100)))


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        (MATMULS["s8 × u4 in groups"].but(runtime="M"), "{}x200:200x83"),
        (MATMULS["MXFP8"].but(runtime="M"), "{}x200:200x83"),
        (MATMULS["f32 plain"].but(runtime="M"), "{}x200:200x2"),
        (Reorder("bf16:s8", scales={"dst": Param(0, dynamic=True)}, runtime="a"), "{}x200"),
    ],
)
def test_a_new_m_compiles_nothing(cpu, best, case, shape):
    pd = case.pd(cpu, shape.format(2), best)
    primitive, built = pd.create(), build.cache_info().misses
    for m in (1, 2, 5, 16, 200):
        Trial(cpu, case, shape.format(m)).run(pd, primitive)
    assert build.cache_info().misses == built


@pytest.mark.parametrize("layout", ["any", "ab", "ba"])
def test_the_scratchpad_does_not_grow_with_the_weights(cpu, layout):
    case = MATMULS["GPTQ"].but(layouts=f":{layout}:")
    sizes = {case.pd(cpu, f"16x4096:4096x{n}").desc("scratchpad").size for n in (16384, 65536)}
    assert len(sizes) == 1


@pytest.mark.parametrize("types", ["f32:f32:f32", "s8:s4:s32"])
@pytest.mark.parametrize("layout", ["ab", "ba"])
def test_the_scratchpad_does_not_shrink_as_a_dim_grows(cpu, best, types, layout):
    """An N of 64 is left out, since row-major f32 weights are then packed as they are."""
    case, steps = Matmul(types, f":{layout}:"), (1, 2, 17, 65, 2047, 2048)
    for shape in ("{0}x4096:4096x640", "3x{0}:{0}x640", "3x4096:4096x{0}"):
        sizes = [case.pd(cpu, shape.format(n), best).desc("scratchpad").size for n in steps]
        assert sizes == sorted(sizes), shape


def test_a_users_scratchpad_also_serves_the_ms_that_are_not_transposed(cpu, best):
    case = Matmul("f32:f32:f32", options={"scratchpad": "user"})
    pds = [case.pd(cpu, f"{m}x4096:4096x2", best) for m in (1, 63, 64, 500)]
    sizes = [pd.desc("scratchpad").size for pd in pds]
    assert sizes == sorted(sizes)


@pytest.mark.parametrize("name", ["f32", "w4a8", "w4a8 in groups of 100", "s8 × u4 in groups"])
def test_a_thread_needs_at_most_6_mb_of_scratch(cpu, best, name):
    size = MATMULS[name].pd(cpu, "4096x65536:65536x4096", best).desc("scratchpad").size
    assert size <= max(threads.processors(), od.get_num_threads()) * 6 << 20


def test_fine_groups_fall_to_floats_unless_the_sums_must_be_exact(cpu, best):
    fine = {"weights": Param((0, 1), None, (4, 1))}
    assert Matmul("s8:s8:f32", scales=fine).pd(cpu, "99x99:99x99").impl == best
    pd = Matmul("s8:s8:s32", zero_points=fine).pd(cpu, "99x99:99x99")
    assert (pd.impl, pd.declined[best]) == ("cpu:ref", "zero points change within 16 elements of K")


def at_the_end_of_a_page(memory):
    """A copy with nothing readable after it."""
    size = memory.desc.size
    end = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    block[end - size : end] = memory.read_bytes()
    guard = ctypes.c_void_p(block.ctypes.data + end)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return od.Memory(memory.desc, memory.engine, block[end - size : end])


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("name", [*MATMULS, *REORDERS])
def test_no_kernel_reads_past_an_argument(cpu, stream, best, name):
    """It would end the process."""
    if name in MATMULS:
        sizes = (1, 136, 128), (7, 131, 83), (1, 128, 65), (7, 8, 1), (18, 136, 128), (65, 33, 1)
        case, shapes = MATMULS[name], [f"{m}x{k}:{k}x{n}" for m, k, n in sizes]
    else:
        case, shapes = REORDERS[name], ["70x67", "64x64", "1x3"]
    for shape in shapes:
        trial = Trial(cpu, case, shape)
        pd = trial.pd(best)
        args, _ = trial.bind(pd)
        guarded = {key: at_the_end_of_a_page(m) if m.desc.size else m for key, m in args.items()}
        for arguments in (args, guarded):
            pd.create().execute(stream, arguments)
        np.testing.assert_array_equal(guarded["dst"].read_bytes(), args["dst"].read_bytes())
