"""Threads, lifetimes, leaks, the kernel cache and the interpreter's exit."""

import itertools
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onedpy as od
from tests.support import Eltwise, Matmul, Param, Sum, Trial, implementations, keep_busy, named
from tests.support.harness import run_python

THREADS = 8
LIBRARY = {"scratchpad": "library"}

# A quantised layer with runtime M, for a new process.
LAYER = """
import numpy as np
import onedpy as od

engine = od.Engine({kind!r})
stream = od.Stream(engine)
K, N = 256, 136


def create():
    attr = od.Attr(scales={{"src": od.Scales()}}, post_ops=[od.Eltwise("relu")])
    src, dst = od.MemoryDesc((od.RUNTIME, K), "s8"), od.MemoryDesc((od.RUNTIME, N), "f32")
    return od.matmul_pd(engine, src, od.MemoryDesc((K, N), "s8", "ba"), dst, attr).create()


def filled(dims, dtype, layout=None):
    return od.Memory(od.MemoryDesc(dims, dtype, layout), engine).write(np.ones(dims))


weights, rows, results = filled((K, N), "s8", "ba"), filled((512, K), "s8"), filled((512, N), "f32")


def execute(primitive, m, stream=stream, buffer=results):
    src = od.Memory(od.MemoryDesc((m, K), "s8"), engine, rows)
    dst = od.Memory(od.MemoryDesc((m, N), "f32"), engine, buffer)
    primitive.execute(stream, {{"src": src, "weights": weights, "dst": dst, "src_scales": m}})
    return dst
"""


def run_layer(engine, code, **env):
    return run_python(LAYER.format(kind=engine.kind) + code, env=env)


@named(
    scales=Matmul(
        "f8_e4m3:f8_e4m3:bf16",
        "ab:ba:ab",
        scales={"src": Param(), "weights": Param(), "dst": Param()},
        post_ops=[Sum(0.5)],
    ),
    bias=Matmul("bf16:bf16:bf16", "ab:ba:ab", bias=Param(1, "bf16")),
    scratch=Matmul("s8:s8:s32", "col32_2r_4r4:Ab32a:Ab32a"),
    activation=Matmul("f32:f32:f32", bias=Param(1), post_ops=[Eltwise("tanh")]),
)
@pytest.mark.parametrize("streams", [THREADS, 1], ids=["own_streams", "one_stream"])
def test_eight_threads_share_one_primitive(engine, case, streams):
    case = case.but(runtime="M", options=LIBRARY)
    trials = [Trial(engine, case, f"{1 + 9 * (i // 2)}x64:64x48", seed=i) for i in range(THREADS)]
    start, queues = threading.Barrier(THREADS), [od.Stream(engine) for _ in range(streams)]

    def work(primitive, stream, rounds):
        start.wait(timeout=60)
        for args, _ in rounds:
            primitive.execute(stream, args)
        stream.wait()

    for pd in implementations(trials[0].pd()):
        bound = [[trial.bind(pd) for _ in range(4)] for trial in trials]
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(work, [pd.create()] * THREADS, itertools.cycle(queues), bound))
        for trial, rounds in zip(trials, bound, strict=True):
            for _, buffers in rounds:
                trial.verify(buffers)


def test_eight_threads_create_one_primitive(engine):
    case = Matmul("f16:f16:f32", "ab:ba:ab", post_ops=[Eltwise("linear", 3, 8)], runtime="M")
    trial = Trial(engine, case, "20x48:48x32")
    with ThreadPoolExecutor(THREADS) as pool:
        primitives = list(pool.map(lambda _: trial.pd().create(), range(THREADS)))
    for primitive in primitives:
        trial.run(trial.pd(), primitive)


@pytest.mark.parametrize("drop_stream", [False, True])
def test_whatever_is_dropped_after_execute_stays_valid_until_the_work_ends(engine, drop_stream):
    case = Matmul("s8:s8:s32", "col32_2r_4r4:Ab32a:Ab32a", options=LIBRARY)
    trial, stream = Trial(engine, case, "64x128:128x64"), od.Stream(engine)
    primitive, (args, buffers) = trial.pd().create(), trial.bind(trial.pd())
    descs = [args[name].desc for name in ("src", "weights")]
    for name, desc in zip(("src", "weights"), descs, strict=True):
        args[name] = od.Memory(desc, engine).write(trial.data[name])
    keep_busy(stream)
    primitive.execute(stream, args)
    del primitive, args
    if drop_stream:
        del stream
    usurpers = [od.Memory(desc, engine) for desc in descs * 2]  # zeroed, perhaps in the same place
    trial.verify(buffers)
    assert not any(memory.read_bytes().any() for memory in usurpers)


@pytest.mark.parametrize("user", ["primitive", "task"])
def test_arguments_are_held_until_the_work_has_ended_and_no_longer(
    engine, stream, user, monkeypatch
):
    class Owner(list):
        """Unlike the driver's own object, it can have weak references."""

    def allocate(size, allocate=engine.device.allocate, **options):
        buffer = allocate(size, **options)
        return buffer._replace(owner=Owner([buffer]))

    monkeypatch.setattr(engine.device, "allocate", allocate)
    desc = od.MemoryDesc((64, 64), "f32")
    primitive = od.reorder_pd(engine, desc, desc).create()
    args = {"src": od.Memory(desc, engine), "dst": od.Memory(desc, engine)}
    alive = [weakref.ref(memory.buffer.owner) for memory in args.values()]
    keep_busy(stream)
    if user == "primitive":
        primitive.execute(stream, args)
    else:
        stream.interop_task(lambda handle: list(map(handle.native_pointer, args.values())))
    args.clear()
    assert all(ref() for ref in alive) or engine.kind == "cpu"  # whose work has ended already
    stream.wait()
    assert [ref() for ref in alive] == [None, None]


@pytest.mark.engines("cpu")
def test_one_primitive_does_not_grow_with_ever_new_arguments(engine, stream):
    desc = od.MemoryDesc((4,), "f32")
    primitive, src = od.reorder_pd(engine, desc, desc).create(), od.Memory(desc, engine)

    def most_objects(cycles):
        most = 0
        for _ in range(cycles):
            primitive.execute(stream, {"src": src, "dst": od.Memory(desc, engine)})
            most = max(most, sys.getallocatedblocks())
        return most

    before = most_objects(2000)
    assert most_objects(4000) - before < 4000 / 4  # a leak would be at least one in each cycle


CYCLES = """
import gc, os, sys, weakref

live, allocate = weakref.WeakSet(), engine.device.allocate


class Tracked:
    def __init__(self, buffer):
        self.buffer = buffer
        live.add(self)


def tracked(size, **options):
    buffer = allocate(size, **options)
    return buffer._replace(owner=Tracked(buffer))


def usage_after(cycles):
    for i in range(cycles):
        if i % 50:
            execute(create(), 3 + i % 4)
        else:
            execute(create(), 1 + i % 4, od.Stream(engine), None)
    stream.wait()
    gc.collect()
    resident = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return sum(block.buffer.size for block in live), sys.getallocatedblocks(), resident


engine.device.allocate = tracked
print(*np.subtract(*reversed([usage_after(1000), usage_after(9000)])))
"""


@pytest.mark.slow
def test_ten_thousand_cycles_leave_memory_flat(engine):
    device_bytes, python_objects, resident_bytes = map(
        int, run_layer(engine, CYCLES).stdout.split()
    )
    assert device_bytes == 0
    assert python_objects < 9000 / 4  # a leak would be at least one in each cycle
    assert resident_bytes < 9000 * 512


EVERY_M = """
primitive = create()
for m in range(1, 513):
    dst = execute(primitive, m)
    if m % 61 == 1:
        assert (dst.numpy() == m * K).all()
"""
ONE_M = "assert (execute(create(), 3).numpy() == 3 * K).all()"
HANDFUL = 12


def entries(cache):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in cache.iterdir()}


# The SYCL engine hands source to the OpenCL runtime, and gets no binary back to keep.
@pytest.mark.slow
@pytest.mark.engines("cpu", "cuda", "hip")
def test_every_m_costs_a_handful_of_compilations_and_a_new_process_none(engine, tmp_path):
    run_layer(engine, EVERY_M, ONEDPY_CACHE_DIR=str(tmp_path))
    compiled = entries(tmp_path)
    kinds = 2 if engine.kernel_family == "amx" else 1  # A few rows take the vector kernels instead.
    assert 0 < len(compiled) <= kinds * HANDFUL
    run_layer(engine, EVERY_M, ONEDPY_CACHE_DIR=str(tmp_path))
    assert entries(tmp_path) == compiled


@pytest.mark.slow
@pytest.mark.engines("cpu", "cuda", "hip")
def test_a_contended_then_truncated_cache_costs_a_recompile_and_nothing_else(engine, tmp_path):
    def run(_=None):
        assert run_layer(engine, ONE_M, ONEDPY_CACHE_DIR=str(tmp_path)).stderr == ""

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, range(2)))
    halves = {path: path.read_bytes()[: path.stat().st_size // 2] for path in tmp_path.iterdir()}
    assert halves
    for path, half in halves.items():
        path.write_bytes(half)
    run()
    assert all(path.stat().st_size > len(half) for path, half in halves.items())


def test_a_cache_that_cannot_be_written_costs_a_recompile(engine, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # no one, not even root, can make a folder under a file
    monkeypatch.setenv("ONEDPY_CACHE_DIR", str(tmp_path / "file" / "cache"))
    chain = [Eltwise("abs"), Eltwise("round"), Eltwise("abs")]  # compiled by no other test
    trial = Trial(
        engine, Matmul("s8:s8:f32", "ab:ba:ab", post_ops=chain, runtime="M"), "20x48:48x32"
    )
    trial.run(trial.pd())


IN_FLIGHT = """
import threading

primitive, other = create(), od.Stream(engine)
thread = threading.Thread(target=lambda: execute(primitive, 512, od.Stream(engine), None))
thread.start()
for _ in range(200 if engine.kind == "cuda" else 3):
    dst = execute(primitive, 512, other)
event, capsule = other.record(), dst.__dlpack__(stream=-1)
cycle = [primitive, other, dst, event]
cycle.append(cycle)
"""


@pytest.mark.slow
def test_the_interpreter_exits_cleanly_with_work_in_flight(engine):
    assert run_layer(engine, IN_FLIGHT).stderr == ""


def test_no_text_of_the_users_reaches_generated_source(engine, stream):
    # Each of these passes for a valid value, and spoils any source that it is formatted into.
    def hostile(base, value):
        def text(self, *_):
            return "\n#error the user's text\n"

        methods = {"__str__": text, "__repr__": text, "__format__": text}
        return type("Hostile", (base,), methods)(value)

    def desc(dtype, layout):
        dims = hostile(int, 130), hostile(int, 130)
        return od.MemoryDesc(dims, hostile(str, dtype), hostile(str, layout))

    src, weights, dst = desc("s8", "ab"), desc("s8", "ba"), desc("f32", "ab")
    attr = od.Attr(
        scales={hostile(str, "src"): od.Scales(hostile(int, 1), groups=(hostile(int, 65), 1))},
        post_ops=[
            od.Eltwise(hostile(str, "clip"), hostile(float, "-inf"), hostile(float, 100.5)),
            od.Sum(hostile(float, 0.5), hostile(int, 1)),
            od.Binary(hostile(str, "add"), dst),
        ],
        fpmath=hostile(str, "strict"),
    )
    for pd in implementations(od.matmul_pd(engine, src, weights, dst, attr)):
        descs = {
            name: pd.desc(name) for name in ("src", "weights", "dst", "src_scales", "post_op_2")
        }
        args = {name: od.Memory(d, engine).write(np.ones(d.dims)) for name, d in descs.items()}
        pd.create().execute(stream, args)
        assert (args["dst"].numpy() == 101.5).all(), pd.impl
