"""PyTorch's devices, as the engines that `--engine` selects."""

import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def device(engine):
    if engine.kind != "cpu" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch.device("cpu" if engine.kind == "cpu" else "cuda:0")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
