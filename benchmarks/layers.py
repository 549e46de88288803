"""Norms, softmax and attention on an NVIDIA card, beside their floors and PyTorch.

    python -m benchmarks.layers

Tensors are bf16, and inputs rotate through enough copies to miss L2. Every result is checked
against PyTorch's before it is timed. docs/performance.md gives the method.
"""

import argparse
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import onedpy as od
from benchmarks.nvidia import peers
from benchmarks.nvidia.timing import COLD_BYTES, device_us
from benchmarks.result import Result, label, print_table

SQUARE, LOGITS = (4096, 4096), (64, 128256)
HEADS, KV_HEADS, HEAD, KEYS = 32, 8, 128, 4096
MAX_ERROR = {torch.bfloat16: 0.01, torch.float8_e4m3fn: 0.06}
COPY, READING = "a device copy of as many bytes", "reading K and V"

random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def desc(tensor):
    return od.MemoryDesc(tensor.shape, tensor.dtype)


def copies(args):
    size = sum(tensor.nbytes for tensor in args.values())
    count = min(COLD_BYTES // size + 2, 64)
    return [{name: tensor.clone() for name, tensor in args.items()} for _ in range(count)]


def timed(stream, pd, every, expected, max_error=None):
    """The time of one execution, once the first copy of the arguments has given `expected`."""
    calls, first = [partial(pd.create().execute, stream, args) for args in every], every[0]
    calls[0]()
    got = first["dst"].float() * first.get("dst_scales", 1)
    error = ((got - expected).norm() / expected.float().norm()).item()
    if not error < (max_error or MAX_ERROR[first["dst"].dtype]):
        raise AssertionError(f"{pd} is off by {error:.2g}")
    return device_us(calls)


def beside_a_copy(name, stream, pd, args, peer=None, expected=None):
    every = copies(args)
    ours = timed(stream, pd, every, peer(args["src"]) if peer else expected)
    yield Result(name, COPY, ours, peers.copy(sum(t.nbytes for t in args.values()) // 2))
    if peer:
        yield Result(name, "PyTorch", ours, device_us([partial(peer, a["src"]) for a in every]))


def norms(stream):
    engine, x, gamma, beta = stream.engine, random(SQUARE), random(SQUARE[1]), random(SQUARE[1])
    args = {"src": x, "dst": torch.empty_like(x), "gamma": gamma}
    describe = partial(od.layer_norm_pd, engine, desc(x), gamma_md=desc(gamma))
    rms_norm = partial(F.rms_norm, normalized_shape=gamma.shape, weight=gamma, eps=1e-5)
    layer_norm = partial(F.layer_norm, normalized_shape=gamma.shape, weight=gamma, bias=beta)
    name, pd = label(SQUARE), describe(desc(x), rms=True)
    yield from beside_a_copy(f"RMS norm, {name}", stream, pd, args, rms_norm)
    pd = describe(desc(x), beta_md=desc(beta))
    yield from beside_a_copy(f"layer norm, {name}", stream, pd, args | {"beta": beta}, layer_norm)

    args |= {"dst": x.to(torch.float8_e4m3fn), "residual": random(SQUARE), "residual_dst": x}
    args["dst_scales"] = torch.empty(len(x), 1, device="cuda")
    attr = od.Attr({"dst": od.Scales(axes=0, dynamic=True)})
    pd = describe(desc(args["dst"]), attr, rms=True, residual_md=desc(x))
    name, expected = f"add + RMS norm + fp8 per row, {name}", rms_norm(x + args["residual"])
    yield from beside_a_copy(name, stream, pd, args, expected=expected)


def softmax(stream):
    for shape in (SQUARE, LOGITS):
        x, peer = random(shape), partial(torch.softmax, dim=-1)
        pd, args = od.softmax_pd(stream.engine, desc(x), desc(x)), {"src": x, "dst": x}
        yield from beside_a_copy(f"softmax, {label(shape)}", stream, pd, args, peer)


def cudnn(args, causal=False):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        tensors = args["query"], args["key"], args["value"]
        return F.scaled_dot_product_attention(*tensors, is_causal=causal, enable_gqa=True)


def heads(batch, queries):
    query = random(batch, HEADS, queries, HEAD)
    key, value = random(2, batch, KV_HEADS, KEYS, HEAD)
    return {"query": query, "key": key, "value": value, "dst": query}


def decode(stream, impl=None):
    for batch in (1, 32):
        args, name = heads(batch, 1), f"decode attention, batch {batch}"
        lengths = {"key_lengths": torch.full([batch], KEYS, dtype=torch.int32, device="cuda")}
        describe = partial(od.attention_pd, stream.engine, causal=True, key_lengths=True, impl=impl)
        every, expected = copies(args | lengths), cudnn(args)
        ours = timed(stream, describe(*map(desc, args.values())), every, expected)
        yield Result(name, READING, ours, peers.read(2 * args["key"].nbytes))
        yield Result(name, "cuDNN", ours, device_us([partial(cudnn, a) for a in every]))

        args |= {n: args[n].to(torch.float8_e4m3fn) for n in ("key", "value")}
        attr = od.Attr(dict.fromkeys(("key", "value"), od.Scales()))
        scales = dict.fromkeys(("key_scales", "value_scales"), torch.ones(1, device="cuda"))
        pd, every = describe(*map(desc, args.values()), attr), copies(args | lengths | scales)
        ours = timed(stream, pd, every, expected, MAX_ERROR[torch.float8_e4m3fn])
        yield Result(f"{name}, fp8 cache", READING, ours, peers.read(2 * args["key"].nbytes))


def prefill(stream, impl=None):
    args = heads(1, KEYS)
    for causal in (True, False):
        pd, every = (
            od.attention_pd(stream.engine, *map(desc, args.values()), causal=causal, impl=impl),
            copies(args),
        )
        ours = timed(stream, pd, every, cudnn(args, causal))
        theirs = device_us([partial(cudnn, a, causal) for a in every])
        yield Result(f"{'causal ' * causal}prefill attention", "cuDNN", ours, theirs)


@torch.no_grad()
def main(description, *functions):
    """Print the results that these functions yield, or those that the command line names."""
    works = {work.__name__: work for work in functions}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="*", choices=works, default=list(works))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU, and a PyTorch with CUDA")
    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    stream = od.Stream(od.Engine("cuda"), torch.cuda.current_stream())
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print_table(result for name in options.only for result in works[name](stream))


if __name__ == "__main__":
    main(__doc__, norms, softmax, decode, prefill)
