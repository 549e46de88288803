"""The CPU's matmul beside ONNX Runtime's 4-bit one and NumPy, with weights that miss the caches.

    pip install onnx onnxruntime
    python -m benchmarks.cpu_peers

For 4 bits, each side runs a row of layers in one call, on one f32 input. Both quantise that input
to s8 for each layer, with a scale for each group of the weights. NumPy's side is `np.matmul`, and
ours `od.matmul`, on the same arrays. Hold NumPy to fewer threads with OPENBLAS_NUM_THREADS.
"""

import argparse
import itertools

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import onedpy as od
from benchmarks.forms import COLD_BYTES, Form, argument_sets, in_turns, rng
from benchmarks.result import Result, print_table

SIZE = 3072
MIDDLE = 8  # MatMulNBits stores unsigned codes, and this is their default zero point.
INT8_ACTIVATIONS = 4  # This is the `accuracy_level` that asks for them.

engine = od.Engine("cpu")
stream = od.Stream(engine)


def nbits_session(args, group, layers):
    """A session of `layers` MatMulNBits nodes, each with its own copy of the weights."""
    codes = (args["weights"].numpy().astype(np.int8).T + MIDDLE).astype(np.uint8)
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).reshape(SIZE, -1, group // 2)
    scales = args["weights_scales"].numpy().T.ravel()
    options = {"K": SIZE, "N": SIZE, "bits": 4, "block_size": group, "domain": "com.microsoft"}
    options["accuracy_level"] = INT8_ACTIVATIONS
    nodes, constants = [], []
    for i in range(layers):  # Each is rolled, so that the session cannot share equal constants.
        constants.append(numpy_helper.from_array(np.roll(packed, i, 0), f"w{i}"))
        constants.append(numpy_helper.from_array(np.roll(scales, i), f"s{i}"))
        nodes.append(helper.make_node("MatMulNBits", ["x", f"w{i}", f"s{i}"], [f"y{i}"], **options))
    x, *ys = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, SIZE])
        for name in ("x", *(f"y{i}" for i in range(layers)))
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "layers", [x], ys, constants)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = od.get_num_threads()
    return onnxruntime.InferenceSession(model.SerializeToString(), settings)


def four_bits(m, group, impl, rounds):
    form = Form("s8", "s4", scales="f32", group=group, src_scales="f32", src_group=group, m=m)
    pd = form.but(k=SIZE, n=SIZE).pd(engine, impl)
    x = rng.standard_normal((m, SIZE), np.float32)
    dynamic = od.Attr({"dst": od.Scales(axes=(0, 1), groups=(1, group), dynamic=True)})
    quantize = od.reorder_pd(engine, od.MemoryDesc(x.shape, "f32"), pd.desc("src"), dynamic)
    quantize, matmul, sets = quantize.create(), pd.create(), argument_sets(pd, engine)
    quantised = {"src": x, "dst": sets[0]["src"], "dst_scales": sets[0]["src_scales"]}
    outputs = [np.empty_like(x) for _ in sets]
    with stream.capture() as recording:
        for args, y in zip(sets, outputs, strict=True):
            quantize.execute(stream, quantised)
            matmul.execute(stream, args | {"dst": y})

    session = nbits_session(sets[0], group, len(sets))
    binding, theirs = session.io_binding(), [np.empty_like(x) for _ in sets]
    binding.bind_cpu_input("x", x)
    for i, y in enumerate(theirs):
        binding.bind_output(f"y{i}", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    runs = [lambda: recording.replay(stream), lambda: session.run_with_iobinding(binding)]
    times = in_turns(runs, rounds) / len(sets)
    assert np.abs(outputs[0] - theirs[0]).max() <= 1e-3 * np.abs(theirs[0]).max()
    return Result(f"w4a8 {SIZE}², groups of {group}, M = {m}", "MatMulNBits", *times)


def plain(m, k, n, order, dtype, rounds):
    """The larger operand is the one that misses the caches."""
    a, b = rng.standard_normal((m, k), dtype), rng.standard_normal((k, n), dtype)
    copies = range(COLD_BYTES // max(a.nbytes, b.nbytes) + 1)
    pairs = [(a.copy(), b) if m > n else (a, b.copy(order)) for _ in copies]
    turns = itertools.cycle(pairs)
    np.testing.assert_allclose(od.matmul(*pairs[0]), a @ b, atol=1e-3)
    times = in_turns([lambda: od.matmul(*next(turns)), lambda: np.matmul(*next(turns))], rounds)
    layout = {"C": "row-major", "F": "column-major"}[order]
    return Result(f"{np.dtype(dtype)} {m}×{k} by {k}×{n}, {layout}", "NumPy", *times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--isa", help="an instruction set to hold our 4-bit kernels to")
    parser.add_argument("--rounds", type=int, default=5, help="each side's best round counts")
    options = parser.parse_args()
    print(f"{od.get_num_threads()} threads, ONNX Runtime {onnxruntime.__version__}, ", end="")
    print(f"NumPy {np.__version__}\n")
    sizes = itertools.product((128, 32), (1, 8, 64))
    nbits = (four_bits(m, group, options.isa, options.rounds) for group, m in sizes)
    cases = [(m, 2048, 2048, order, np.float32) for m in (1, 4, 16) for order in "CF"]
    cases += [(2048, 2048, 1, "C", np.float32), (1, 2048, 2048, "C", np.float64)]
    print_table(itertools.chain(nbits, (plain(*case, options.rounds) for case in cases)))


if __name__ == "__main__":
    main()
