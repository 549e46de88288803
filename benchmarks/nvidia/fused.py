"""Times a layer against the fastest of the peers that do the same work, on the same data."""

import contextlib
import importlib.metadata
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.nvidia import (
    fused_deep_gemm,
    fused_humming,
    fused_torch,
    fused_triton,
    fused_vllm,
    schemes,
)
from benchmarks.nvidia.layers import FP8_TOLERANCE, Layer, Run
from benchmarks.nvidia.matmuls import onedpy_us
from benchmarks.nvidia.rows import CUBE, DECODE, SERVING, SHAPES
from benchmarks.nvidia.timing import device_us
from benchmarks.result import Result, label

TOLERANCE = 2**-6  # some peers round the scales and the bias to bf16
NEVER, ONCE, FOR_EACH_SHAPE = slice(0), slice(1), slice(None)
REASON_LENGTH = 100
PACKAGES = {
    "Triton": "triton",
    "Humming": "humming-kernels",
    "vLLM": "vllm",
    "DeepGEMM": "sgl-deep-gemm",
}


class Peer(NamedTuple):
    name: str
    calls: Callable  # from a Run, a call for each copy of the weights, which returns dst
    compiles: slice = NEVER
    activates: bool = False  # if not, it is timed without the layer's activation
    tolerance: float = TOLERANCE

    def checked_calls(self, run):
        calls = self.calls(run)
        result = calls[-1]().float()
        run.check(result if self.activates else run.layer.activate(result), self.tolerance)
        return calls


class Row(NamedTuple):
    name: str
    layer: Layer
    peers: list
    shapes: list


HUMMING = Peer("Humming", fused_humming.calls, FOR_EACH_SHAPE)
W8A8_PEERS = [
    HUMMING._replace(name="Humming, no GELU"),
    *(
        Peer(f"Triton {label(tiling[:2])}", partial(fused_triton.calls, tiling), ONCE, True)
        for tiling in fused_triton.TILINGS
    ),
    Peer("eager `torch._int_mm`", fused_torch.int_mm, activates=True),
]
SCALED_MM = Peer("row-wise `torch._scaled_mm` with bias, no GELU", fused_torch.scaled_mm)
INT4PACK_MM = Peer("`torch._weight_int4pack_mm`", fused_torch.int4pack_mm)
GROUPED_MM = Peer("`torch._grouped_mm`", fused_torch.grouped_mm)
CUTLASS = Peer("vLLM's CUTLASS", fused_vllm.scaled_mm)
# It rounds each group's scale to e4m3, and then each scaled weight.
CUTLASS_W4A8 = Peer("vLLM's CUTLASS", fused_vllm.w4a8_mm, tolerance=FP8_TOLERANCE)
W4A16_PEERS = [Peer("Marlin", fused_vllm.marlin), Peer("Machete", fused_vllm.machete)]
DEEP_GEMM = Peer("DeepGEMM", fused_deep_gemm.calls)
ROWS = [
    Row("W8A8 + scales + bias + GELU", schemes.W8A8, W8A8_PEERS, SHAPES),
    Row("fp8 row-wise + bias + GELU", schemes.FP8, [SCALED_MM], SHAPES),
    Row("W4A16, groups of 128, zero points", schemes.W4A16, [HUMMING], SHAPES),
    Row("W4A16, groups of 128, zero points", schemes.W4A16, [INT4PACK_MM], DECODE),
    Row("MXFP4 weights", schemes.MXFP4, [HUMMING], SHAPES),
    Row("8 uneven experts, bf16", schemes.BF16_EXPERTS, [GROUPED_MM], [CUBE]),
    Row("W4A16, symmetric", schemes.SYMMETRIC, W4A16_PEERS, SERVING),
    Row("e4m3 × 4 bits", schemes.W4A8_FP8, [CUTLASS_W4A8], SERVING),
    Row("W8A8", schemes.BARE_W8A8, [CUTLASS], SERVING),
    Row("fp8 row-wise", schemes.BARE_FP8, [CUTLASS], SERVING),
    Row("… with `relaxed`", schemes.RELAXED_FP8, [CUTLASS], SERVING),
    Row("fp8 blocks", schemes.COLUMN_MAJOR_BLOCKS, [DEEP_GEMM], SERVING),
]


def versions():
    found = {}
    for name, package in PACKAGES.items():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(package)
    return found


def compilations(row, stream):
    def first_call(peer, shape):
        peer.calls(Run(row.layer, stream, shape))[0]()

    return [
        *(row.layer.pd(stream.engine, *shape).create for shape in row.shapes),
        *(partial(first_call, peer, s) for peer in row.peers for s in row.shapes[peer.compiles]),
    ]


def results(row, stream):
    has_rivals = len(row.peers) > 1
    peer_name = "the fastest fused peer" if has_rivals else row.peers[0].name
    for shape in row.shapes:
        ours, run = onedpy_us(row.layer, stream, shape), Run(row.layer, stream, shape)
        outcomes = {peer.name: outcome(peer, run) for peer in row.peers}
        times = [(us, name) for name, us in outcomes.items() if not isinstance(us, str)]
        best, winner = min(times, default=(None, ""))
        winner = winner if has_rivals else ""
        yield Result(row.name, peer_name, ours, best, label(shape), run.pd.impl, outcomes, winner)


def outcome(peer, run):
    """A time, or why there is none."""
    try:
        return device_us(peer.checked_calls(run))
    except ModuleNotFoundError as error:
        return f"{error.name} is not installed"
    except Exception as error:  # each peer refuses a problem in its own way
        reason = " ".join(str(error).replace("|", " ").split())
        return f"{type(error).__name__}: {reason[:REASON_LENGTH]}"
