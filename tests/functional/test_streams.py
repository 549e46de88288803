"""The functions run on the caller's stream, and wait for other libraries' streams."""

import pytest

import onedpy as od

pytestmark = pytest.mark.engines("cuda")

SIZE = 64
DELAY_CYCLES = 200_000_000


@pytest.fixture
def torch(engine):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    ones = torch.ones(SIZE, SIZE, device="cuda")
    od.matmul(ones, ones)  # compiling would hide a race
    return torch


def late_ones(torch):
    """A tensor that is 0 until the current stream has idled for a while."""
    x = torch.zeros(SIZE, SIZE, device="cuda").fill_(0)
    torch.cuda.synchronize()
    torch.cuda._sleep(DELAY_CYCLES)
    return x.fill_(1)


def test_pytorchs_current_stream(torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = late_ones(torch)
        assert od.matmul(x, x).eq(SIZE).all()


@pytest.mark.parametrize("is_default", [False, True])
def test_cupy_waits_for_pytorch(torch, is_default):
    cupy = pytest.importorskip("cupy")
    stream = cupy.cuda.Stream.null if is_default else cupy.cuda.Stream(non_blocking=True)
    with stream, torch.cuda.stream(torch.cuda.Stream()):
        ones = cupy.ones((SIZE, SIZE), "f4")
        od.matmul(ones, ones)
        result = od.matmul(ones, late_ones(torch))
        assert isinstance(result, cupy.ndarray) and (result.get(stream) == SIZE).all()


def test_pytorch_waits_for_cupy(torch):
    cupy = pytest.importorskip("cupy")
    ones = torch.ones(SIZE, SIZE, device="cuda")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros((SIZE, SIZE), "f4")
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            late = late_ones(torch)
        x.data.copy_from_device_async(
            cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(late.data_ptr(), late.nbytes, late), 0),
            x.nbytes,
            stream,
        )
        assert od.matmul(ones, x).eq(SIZE).all()


def test_capture(torch):
    x, graph = torch.zeros(SIZE, SIZE, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        data, scales = od.quantize(x, "s8", axes=(0,))
        result = od.matmul(data, data.T, scales={"src": scales, "weights": scales.T})
    x.fill_(127 / 64)
    graph.replay()
    assert result.eq(SIZE * (127 / 64) ** 2).all()


def test_devices_must_agree(torch):
    x = torch.ones(SIZE, SIZE)
    with pytest.raises(od.InvalidArgument, match=r"weights: it is on .*cpu"):
        od.matmul(x.cuda(), x)
