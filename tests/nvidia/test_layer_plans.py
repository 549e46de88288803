"""The launches that PyTorch's layers get on Hopper. No GPU is needed."""

import zlib
from dataclasses import replace
from types import SimpleNamespace

import pytest

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")
pytest.importorskip("torch")

import torch

from onedpy.backends.nvidia import driver, nvrtc
from onedpy.runtime.launch import NativeFunction
from onedpy.torch import packed
from onedpy.torch.plans import Gate, Layer, LayersPlanner
from onedpy.torch.stored import Format
from tests.nvidia.cards import PLANNER

CPU = torch.device("cpu")
TOP_K = 8
WORKS = {
    "qkv": (4096, (4096, 1024, 1024), None, Gate.NONE),
    "mlp": (4096, (14336, 14336), None, Gate.SECOND_LAYER),
    "experts": (2048, (768, 768), 128, Gate.SECOND_LAYER),
}


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    """The sources of the kernels that have been launched."""
    launched, device = [], PLANNER.device
    monkeypatch.setattr(driver, "native", lambda name: NativeFunction(zlib.crc32(name.encode())))
    monkeypatch.setattr(packed, "PYTORCH", SimpleNamespace(engine=lambda _: PLANNER))
    monkeypatch.setattr(device, "require_shared_runtime", lambda: None)
    monkeypatch.setattr(device, "prepare", lambda *_, **__: None)
    function = device.function
    monkeypatch.setattr(device, "function", lambda s: launched.append(s) or function(s))
    return launched


def planner(work, scheme):
    k, widths, experts, gate = WORKS[work]
    formats = (replace(Format.of(scheme, k, n, None, "bf16"), experts=experts) for n in widths)
    packings = (packed.Packing(f, tuple(f.required()), CPU, "strict") for f in formats)
    layers = tuple(Layer(packing, None) for packing in packings)
    return LayersPlanner(layers, torch.bfloat16, gate, bool(experts))


def executable(planner, work, tokens):
    return planner.call([tokens, tokens * (TOP_K if work == "experts" else 1)], [], CPU).executable


@pytest.mark.parametrize(
    ("work", "scheme", "tokens", "names"),
    [
        ("qkv", "w4a16", 1, "matmul"),
        ("qkv", "w8a8", 16, "quantize matmul"),
        ("qkv", "w8a8", 4096, "quantize matmul matmul matmul"),
        ("qkv", "w4a8", 1, "quantize matmul"),
        ("mlp", "w4a16", 1, "matmul reorder"),
        ("mlp", "w8a8", 4096, "quantize matmul matmul"),
        ("experts", "w4a16", 64, "matmul reorder"),
        ("experts", "w4a16", 4096, "gather matmul matmul"),
        ("experts", "fp8_blockwise", 4096, "quantize gather gather matmul reorder"),
    ],
)
def test_the_launches_and_that_they_compile(kernels, work, scheme, tokens, names):
    executable(planner(work, scheme), work, tokens)
    assert [kernel.name for kernel in kernels] == names.split()
    last = [kernel for kernel in kernels if kernel.name == "matmul"][-1]
    assert nvrtc.cubin(last.text, "sm_90a").startswith(b"\x7fELF")


@pytest.mark.parametrize("scheme", ["w4a16", "fp8_blockwise"])
@pytest.mark.parametrize("work", WORKS)
def test_every_number_of_tokens_gets_what_planning_would_give(work, scheme):
    seasoned = planner(work, scheme)
    for tokens in (*range(1, 70, 4), *range(70, 5000, 311)):
        got, fresh = (executable(p, work, tokens) for p in (seasoned, planner(work, scheme)))
        assert (got.image, got.scratch_size) == (fresh.image, fresh.scratch_size), tokens
