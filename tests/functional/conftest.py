"""The array libraries of each engine."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import onedpy as od


class Library(NamedTuple):
    name: str
    kind: type
    put: Callable
    """A NumPy array's copy in this library."""
    get: Callable
    """An array's or a Memory's values, in NumPy."""


def from_torch(tensor):
    dtype = od.DataType.of(tensor.dtype).numpy
    return np.frombuffer(bytes(tensor.cpu().contiguous().clone().untyped_storage()), dtype).reshape(
        tensor.shape
    )


def _torch_on(engine):
    torch = pytest.importorskip("torch")
    if engine.kind != "cpu" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


@pytest.fixture
def device(engine):
    return _torch_on(engine).device(engine.kind)


def _library(name, engine):
    if name == "numpy" and engine.kind == "cpu":
        return np.ndarray, np.array, np.array
    if name == "numpy":
        cupy = pytest.importorskip("cupy")
        return cupy.ndarray, cupy.array, cupy.asnumpy
    torch = _torch_on(engine)
    return torch.Tensor, lambda values: torch.tensor(values.copy(), device=engine.kind), from_torch


@pytest.fixture(params=["numpy", "torch"])
def library(request, engine):
    """On a GPU, CuPy stands for NumPy."""
    kind, put, get = _library(request.param, engine)
    return Library(
        request.param, kind, put, lambda x: x.numpy() if isinstance(x, od.Memory) else get(x)
    )
