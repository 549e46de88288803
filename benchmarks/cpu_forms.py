"""A sweep of the CPU's matmul over types, scales, zero points, groups, layouts and tails.

    python -m benchmarks.cpu_forms

Each form differs from the first of its family in one respect, and the two take turns call by call,
so that their ratio holds on a busy machine. A form's floor is the longer of two times: to read its
bytes as fast as a sum does, and to multiply at the rate of a large packed matmul. Weights come from
memory. The worst forms are printed last.
"""

import argparse
from functools import lru_cache

import onedpy as od
from benchmarks.forms import COLD_BYTES, Form, call_by_call, cold_runner, in_turns, random
from benchmarks.sweep import each, sweep

ROUNDS = 8
INT8 = Form("s8", "s8", scales="f32", src_scales="f32")
W4A16 = Form("f32", "u4", scales="bf16", zero_points="u4", group=128)
W4A8 = Form("s8", "s4", scales="bf16", group=128, src_scales="f32", src_group=128)


def groups_of_both(*sizes):
    return [{"group": size, "src_group": size} for size in sizes]


LAYOUTS = [*each("layout", "ab", "ba"), {"src_layout": "ba"}]
TAILS = [{"n": 3071}, {"k": 3071}, {"k": 768, "n": 12288}, {"k": 12288, "n": 768}]
ASYMMETRIC_SRC = {"src": "u8", "src_zero_points": "s32"}
FAMILIES = {
    "f32": (Form("f32", "f32"), [*LAYOUTS, *TAILS]),
    "bf16": (Form("bf16", "bf16", "bf16"), [*LAYOUTS, {"src": "f16", "weights": "f16"}]),
    "int8": (
        INT8,
        [
            *LAYOUTS,
            *TAILS,
            {"src": "u8"},
            ASYMMETRIC_SRC,
            {"weights": "u8", "zero_points": "s32"},
            {"scales": "f64", "src_scales": "f64"},
            {"scales": None, "src_scales": None, "dst": "s32"},
            *groups_of_both(32, 128),
        ],
    ),
    "w8a16": (
        Form("f32", "s8", scales="f32"),
        [
            *LAYOUTS,
            *each("weights", "f8_e4m3", "f8_e5m2"),
            *each("group", 32, 128),
            {"src": "bf16"},
            {"zero_points": "s32"},
            {"weights": "f8_e4m3", "scales": "e8m0", "group": 32},
        ],
    ),
    "w4a16": (
        W4A16,
        [
            *LAYOUTS,
            *TAILS,
            *each("scales", "f16", "f32", "f64"),
            *each("zero_points", "u8", "s32"),
            *each("group", 32, 64, 100, 200, None),
            {"scales_layout": "ba"},
            {"weights": "s4", "zero_points": None},
            {"weights": "f4_e2m1", "zero_points": None, "scales": "e8m0", "group": 32},
            {"weights": "f4_e2m1", "zero_points": None, "scales": "f8_e4m3", "group": 16},
        ],
    ),
    "w4a8": (
        W4A8,
        [
            *LAYOUTS,
            *TAILS,
            *groups_of_both(32, 64, 100, 200, None),
            *each("scales", "f32", "f64"),
            {"scales_layout": "ba"},
            {"src_group": None},
            ASYMMETRIC_SRC,
            {"weights": "u4", "zero_points": "u4"},
            {"weights": "u4", "zero_points": "s32"},
        ],
    ),
}

engine = od.Engine("cpu")


def bytes_per_us(impl, rounds):
    src, dst = (od.MemoryDesc((COLD_BYTES >> 16, n), "f32") for n in (1 << 14, 1))
    primitive = od.reduction_pd(engine, src, dst, alg="sum", impl=impl).create()
    args, stream = {"src": random(src, engine), "dst": od.Memory(dst, engine)}, od.Stream(engine)
    return COLD_BYTES / in_turns([lambda: primitive.execute(stream, args)], rounds)[0]


def products_per_us(types, impl, rounds):
    form = Form(*types, m=576, k=1536, n=1536)
    (us,) = in_turns([cold_runner(form.pd(engine, impl), engine)], rounds)
    return form.m * form.k * form.n / us


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--isa", help="an instruction set to hold the kernels to")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--match", default="", help="only the forms whose name matches this regex")
    options = parser.parse_args()
    impl = options.isa
    bandwidth = bytes_per_us(impl, ROUNDS)
    rates = [products_per_us(types, impl, ROUNDS) for types in (("f32",) * 2, ("u8", "s8"))]
    print(f"{od.get_num_threads()} threads: {bandwidth / 1e3:.0f} GB/s, and ", end="")
    print(f"{rates[0] / 1e3:.0f} and {rates[1] / 1e3:.0f} G products/s in f32 and int8\n")

    @lru_cache(len(options.rows))
    def runner_of(first):
        return cold_runner(first.pd(engine, impl), engine)

    def measure(form, first):
        pd = form.pd(engine, impl)
        is_integer = all(pd.desc(name).dtype.is_integer for name in ("src", "weights"))
        reading = sum(pd.desc(name).size for name in pd.args) / bandwidth
        floor = max(reading, form.m * form.k * form.n / rates[is_integer])
        us, first_us = call_by_call([cold_runner(pd, engine), runner_of(first)])
        return us, floor, first_us

    sweep(FAMILIES, options.rows, options.match, measure)


if __name__ == "__main__":
    main()
