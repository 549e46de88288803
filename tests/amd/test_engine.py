"""The HIP engine beside other users of HIP: devices, streams, graphs, handles and DLPack."""

import contextlib
import ctypes.util
import gc

import numpy as np
import pytest
from rocm.bindings import hip

import onedpy as od
from onedpy.backends.amd import hiprtc
from onedpy.backends.amd.runtime import check
from tests.amd import cases
from tests.support import Matmul, Param, Trial, implementations, named, run_python

pytestmark = pytest.mark.engines("hip")

LIBRARIES = ("rocblas", "MIOpen", "hipblaslt")
OWN_SCRATCH = {"scratchpad": "library"}
LAYER = cases.ROCBLAS["scratch-runtime"].case.but(options=OWN_SCRATCH)
OPEN = """
    import onedpy as od
    try:
        od.Engine("hip")
    except od.BackendError as error:
        print(error)
    print(od.Engine().kind)
"""


def test_without_rocm(tmp_path):
    if ctypes.util.find_library("amdhip64"):
        pytest.skip("ROCm is on the loader's path")
    error, default = run_python(OPEN, env={"ROCM_PATH": str(tmp_path)}).stdout.splitlines()
    assert "ROCm is missing" in error
    assert default != "hip"


def test_without_a_device(doubles):
    error, default = run_python(OPEN, env={"DOUBLE_CARDS": ""}).stdout.splitlines()
    assert "finds no AMD GPU" in error
    assert default != "hip"


def test_a_compiler_error_carries_the_log(engine):
    with pytest.raises(od.BackendError, match="undeclared_name"):
        hiprtc.code_object("__global__ void k() { undeclared_name(); }", engine.device.arch)


def test_running_out_of_memory_leaves_no_error_for_others_to_find(engine):
    with pytest.raises(od.BackendError, match="OutOfMemory"):
        od.Memory(od.MemoryDesc((2**50,), "u8"), engine)
    assert hip.hipGetLastError()[0] == hip.hipError_t.hipSuccess


def test_memory_goes_out_and_in_by_dlpack(engine):
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    memory = od.Memory(od.MemoryDesc((3, 4), "f32", "ba"), engine).write(values)

    class Foreign:
        __dlpack__, __dlpack_device__ = memory.__dlpack__, memory.__dlpack_device__

    assert Foreign().__dlpack_device__() == (10, 0)  # kDLROCM
    shared = od.Memory.from_array(Foreign(), engine)
    assert (shared.desc, shared.buffer.address) == (memory.desc, memory.buffer.address)
    assert np.array_equal(shared.numpy(), values)


def test_a_stream_of_the_bindings_is_borrowed(engine):
    native = check(hip.hipStreamCreateWithFlags(hip.hipStreamNonBlocking))
    stream, memory = od.Stream(engine, native), od.Memory(od.MemoryDesc((4,), "u8"), engine)

    def task(handle):
        assert int(handle.native_stream) == int(native)
        check(hip.hipMemsetAsync(handle.native_pointer(memory), 7, 4, handle.native_stream))

    stream.interop_task(task)
    assert memory.numpy().tolist() == [7] * 4
    with pytest.raises(od.InvalidArgument, match="not a stream of hip device 0"):
        od.Stream(engine, int(native) + 8)


def test_each_card_is_current_only_during_its_own_work(cards):
    for engine in cards.values():
        stream, seen = od.Stream(engine), []
        stream.interop_task(lambda _, seen=seen: seen.append(check(hip.hipGetDevice())))
        assert seen == [engine.index]
        assert check(hip.hipGetDevice()) == 0
    with pytest.raises(od.InvalidArgument, match="not a stream of hip device 0"):
        od.Stream(od.Engine("hip"), int(stream.queue.native))


def test_handles_belong_to_a_stream(engine, counter):
    def alive():
        gc.collect()
        return np.array([counter(name, "handles") for name in LIBRARIES])

    trial = Trial(engine, LAYER, cases.SHAPE)
    pds = implementations(trial.pd())
    before, streams = alive(), [od.Stream(engine), od.Stream(engine)]
    assert list(alive()) == list(before)
    for stream in streams * 2:
        for pd in pds:
            trial.run(pd, stream=stream)
    assert list(alive() - before) == [2, 2, 2]
    del stream, streams
    assert list(alive()) == list(before)


def test_no_room_for_a_handle_is_an_error_and_not_an_exit(engine, doubles):
    trial = Trial(engine, Matmul("f16:f16:f16"), "8x8:8x8")
    pd, stream = trial.pd("hipblaslt"), od.Stream(engine)
    primitive, (args, _) = pd.create(), trial.bind(pd)
    gc.collect()
    everything = engine.device.allocate(check(hip.hipMemGetInfo())[0], zeroed=False)
    with pytest.raises(od.BackendError, match="OutOfMemory"):
        primitive.execute(stream, args)
    del everything
    trial.run(pd, primitive, stream)


def test_scratch_for_runtime_dims_is_not_shared_between_streams(engine):
    trials = [Trial(engine, LAYER, f"{m}x256:256x80", seed=m) for m in (3, 70, 20)]
    for pd in implementations(trials[0].pd()):
        primitive, streams = pd.create(), [od.Stream(engine) for _ in trials]
        bound = [trial.bind(pd) for trial in trials]
        for stream, (args, _) in zip(streams, bound, strict=True):
            primitive.execute(stream, args)
        assert len({stream.queue.scratch(1) for stream in streams}) == len(streams)
        for trial, (_, buffers) in zip(trials, bound, strict=True):
            trial.verify(buffers)


@contextlib.contextmanager
def captured(stream, graphs):
    native = stream.queue.native
    check(hip.hipStreamBeginCapture(native, hip.hipStreamCaptureMode.hipStreamCaptureModeGlobal))
    try:
        yield
    finally:
        graph = check(hip.hipStreamEndCapture(native))
    graphs.append(check(hip.hipGraphInstantiateWithFlags(graph, 0)))


@named(
    layer=LAYER,
    scales=Matmul(
        "s8:s8:bf16", "ab:ba:ab", scales={"src": Param()}, runtime="M", options=OWN_SCRATCH
    ),
)
def test_a_graph_of_a_new_stream_replays_after_its_scratch_has_grown(engine, case):
    small, large = (Trial(engine, case, f"{m}x256:256x80") for m in (9, 300))
    for pd in implementations(small.pd()):
        primitive, (args, buffers), graphs = pd.create(), small.bind(pd), []
        stream, untouched = od.Stream(engine), buffers["dst"].read_bytes()
        with captured(stream, graphs):
            primitive.execute(stream, args)
        large.run(pd, primitive, stream)
        assert np.array_equal(buffers["dst"].read_bytes(), untouched)
        check(hip.hipGraphLaunch(graphs[0], stream.queue.native))
        small.verify(buffers)
