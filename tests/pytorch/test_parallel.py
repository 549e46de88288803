"""Two processes over gloo against one, and NCCL with the one rank that a card allows."""

import copy
import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

import onedpy as od
from onedpy.torch import (
    SCHEMES,
    ColumnParallelLinear,
    GatedMLP,
    RowParallelLinear,
    dequantize_,
    set_accumulation,
    shard_experts,
)
from tests.pytorch.support import K, assert_near, layer_of, quantized, tokens
from tests.support.harness import ROOT

RANKS = 2
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ROUNDING_PER_TOKEN = {"w8a8": 2**-5, "w4a8": 2**-5, "fp8_rowwise": 2**-4, "w4a8_fp8": 2**-4}


def check_scheme(scheme):
    gate, up, down = (layer_of(scheme, n=K) for _ in range(3))
    x = torch.randn(2, 3, K)
    share = x.chunk(RANKS, -1)[dist.get_rank()]
    assert_near(ColumnParallelLinear(up)(x), up(x).chunk(RANKS, -1)[dist.get_rank()])
    assert_near(ColumnParallelLinear(up, gather=True)(x), up(x))
    assert ColumnParallelLinear(up).packed.nbytes < 0.55 * up.packed.nbytes

    # Each rank finds its own scale for a token, which is the whole token's if their peaks agree.
    x[..., :: K // RANKS] = 8
    assert_near(RowParallelLinear(down)(share), down(x))
    assert_near(RowParallelLinear(down)(share, x), down(x, x))
    mlp = GatedMLP(ColumnParallelLinear(gate), ColumnParallelLinear(up), RowParallelLinear(down))
    rounding = ROUNDING_PER_TOKEN.get(scheme)
    assert_near(mlp(x), GatedMLP(gate, up, down)(x), rounding)


def check_compiled():
    up, down, x = layer_of("w4a16", n=K), layer_of("w4a16", n=K), torch.randn(3, K)
    layers = (
        ColumnParallelLinear(up, gather=True),
        ColumnParallelLinear(up),
        RowParallelLinear(down),
    )
    compiled = torch.compile(torch.nn.Sequential(*layers), fullgraph=True, backend="aot_eager")
    assert_near(compiled(x), down(up(up(x))))


def check_copies():
    layer, group = layer_of("w4a16", n=K).eval(), dist.new_group()
    set_accumulation(layer, "relaxed")
    shares = torch.nn.Sequential(
        ColumnParallelLinear(layer, group), RowParallelLinear(layer, group)
    )
    x = torch.randn(3, K)
    copied = copy.deepcopy(shares)
    assert copied(x).equal(shares(x))
    for share, other in zip(shares, copied, strict=True):
        assert other.group is group and not other.training and "relaxed" in repr(other)
        assert other.packed.data_ptr() != share.packed.data_ptr()


def check_refusals():
    layer = layer_of("w4a16", n=K)
    for split, width in (
        (ColumnParallelLinear(layer, gather=True), K),
        (RowParallelLinear(layer), K // RANKS),
    ):
        with pytest.raises(RuntimeError, match="no backward pass"):
            split(torch.ones(width, requires_grad=True)).sum().backward()
    with pytest.raises(od.InvalidArgument, match="cannot share 13"):
        ColumnParallelLinear(layer_of("w8a8", "meta", n=13))
    with pytest.raises(od.InvalidArgument, match="cut a group of 128"):
        ColumnParallelLinear(layer_of("fp8_blockwise", "meta", n=384))
    with pytest.raises(od.InvalidArgument, match="cut a group of 128"):
        RowParallelLinear(layer_of("w4a16", "meta", k=384))
    with pytest.raises(od.InvalidArgument, match="whole QuantizedLinear"):
        RowParallelLinear(RowParallelLinear(layer))
    with pytest.raises(od.InvalidArgument, match="RowParallelLinear cannot be replaced"):
        dequantize_(torch.nn.Sequential(RowParallelLinear(layer)))

    layer.load_state_dict(layer.state_dict() | {"input_order": torch.randperm(K).int()})
    x = torch.randn(3, K)
    assert_near(ColumnParallelLinear(layer, gather=True)(x), layer(x))
    with pytest.raises(od.InvalidArgument, match="act-order"):
        RowParallelLinear(layer)


def check_experts(scheme, device="cpu"):
    models = import_module("tests.huggingface.models")
    (whole,) = quantized(torch.nn.Sequential(models.experts_of("gpt_oss", device)), scheme)
    share, (x, index, weights) = shard_experts(whole), models.routing(device, 9)
    assert share.down.bias.shape[0] == 4 // dist.get_world_size()
    compiled = torch.compile(share, fullgraph=True, backend="aot_eager")
    for run in (share, copy.deepcopy(share), compiled):
        assert_near(run(x, index, weights), whole(x, index, weights))
    first_only = torch.zeros_like(index)  # The other rank has nothing to do.
    assert_near(share(x, first_only, weights), whole(x, first_only, weights))
    with pytest.raises(od.InvalidArgument, match="whole QuantizedExperts"):
        shard_experts(share)


@pytest.mark.slow
@pytest.mark.engines("cpu", "cuda")
def test_one_rank_on_its_devices_own_backend(device, monkeypatch):
    for name in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{name}_SOCKET_IFNAME", LOOPBACK)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        layer, x = layer_of("w4a16", device), tokens(device, 3, K)
        assert ColumnParallelLinear(layer, gather=True)(x).equal(layer(x))
        assert RowParallelLinear(layer)(x).equal(layer(x))
        if find_spec("transformers"):
            check_experts("w4a16", device)
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.engines("cpu")
def test_two_ranks_match_one(engine, tmp_path):
    command = [sys.executable, "-m", "tests.pytorch.test_parallel", (tmp_path / "store").as_uri()]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "ONEDPY_NUM_THREADS": "1"}
    ranks = [subprocess.Popen([*command, str(r)], cwd=ROOT, env=environment) for r in range(RANKS)]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    dist.init_process_group("gloo", sys.argv[1], rank=int(sys.argv[2]), world_size=RANKS)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for name in SCHEMES:
        check_scheme(name)
    for name in ("w4a16", "w8a8", "nvfp4") if find_spec("transformers") else ():
        check_experts(name)
    check_compiled()
    check_copies()
    check_refusals()
    dist.destroy_process_group()
