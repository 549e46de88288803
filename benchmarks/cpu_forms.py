"""A sweep of the CPU's matmul over types, scales, zero points, groups, layouts and tails.

    python -m benchmarks.cpu_forms

Each form differs from the first of its family in one respect. Its floor is the longer of two times:
to read its bytes as fast as a sum does, and to multiply at the rate of a large packed matmul. Weights
come from memory. The worst forms are printed last.
"""

import argparse

import onedpy as od
from benchmarks.forms import COLD_BYTES, Form, cold_runner, in_turns, random

WORST = 12
INT8 = Form("s8", "s8", scales="f32", src_scales="f32")
W4A16 = Form("f32", "u4", scales="bf16", zero_points="u4", group=128)
W4A8 = Form("s8", "s4", scales="bf16", group=128, src_scales="f32", src_group=128)


def each(field, *values):
    return [{field: value} for value in values]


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
    return form.m * form.k * form.n / in_turns([cold_runner(form.pd(engine, impl), engine)], rounds)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--isa", help="an instruction set to hold the kernels to")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--rounds", type=int, default=2, help="the best round counts")
    parser.add_argument("--match", default="", help="only the forms whose name contains this")
    options = parser.parse_args()
    impl, rounds = options.isa, options.rounds
    bandwidth = bytes_per_us(impl, 2 * rounds)
    rates = [products_per_us(types, impl, 2 * rounds) for types in (("f32",) * 2, ("u8", "s8"))]
    print(f"{od.get_num_threads()} threads: {bandwidth / 1e3:.0f} GB/s, and ", end="")
    print(f"{rates[0] / 1e3:.0f} and {rates[1] / 1e3:.0f} G products/s in f32 and int8\n")

    def measure(form):
        """The time in µs, and over the floor."""
        pd = form.pd(engine, impl)
        is_integer = all(pd.desc(name).dtype.is_integer for name in ("src", "weights"))
        reading = sum(pd.desc(name).size for name in pd.args) / bandwidth
        floor = max(reading, form.m * form.k * form.n / rates[is_integer])
        (us,) = in_turns([cold_runner(pd, engine)], rounds)
        return us, us / floor

    print("| Form, as µs and over its floor | " + " | ".join(f"M = {m}" for m in options.rows), "|")
    print("|---" * (1 + len(options.rows)) + "|")
    results = []
    for family, (first, changes) in FAMILIES.items():
        for change in ({}, *changes):
            name = ", ".join((family, *(f"{key}={value}" for key, value in change.items())))
            if options.match in name:
                cells = [measure(first.but(m=m, **change)) for m in options.rows]
                print(f"| {name} |", *(f"{us:.0f}, {x:.2f} |" for us, x in cells), flush=True)
                results += [(x, name, m) for (_, x), m in zip(cells, options.rows, strict=True)]
    print(f"\nThe worst of {len(results)}, over their floors:\n")
    for ratio, name, m in sorted(results, reverse=True)[:WORST]:
        print(f"- {ratio:.2f}: {name}, M = {m}")


if __name__ == "__main__":
    main()
