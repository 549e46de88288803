"""The layers that the tests of both families of kernels share."""

from tests.support import Binary, Eltwise, GroupedMatmul, Matmul, Param, PRelu, Select, Sum

FULL = (-2, -1)
ROW_AND_COLUMN = {"src": Param(-2), "weights": Param(-1)}
GELU = [Eltwise("gelu_tanh")]
RESIDUAL = Binary("add", Param(FULL, "bf16"))


def along_k(size, dtype=None, columns=1):
    return Param(FULL, dtype, groups=(size, columns))


W8A8 = Matmul("s8:s8:bf16", "ab:ba:ab", bias=Param(-1), scales=ROW_AND_COLUMN, post_ops=GELU)
FP8 = W8A8.but(types="f8_e4m3:f8_e4m3:bf16")
BLOCKS = Matmul(
    "f8_e4m3:f8_e4m3:f32",
    "ab:ba:ab",
    scales={"src": Param(FULL, groups=(1, 128)), "weights": along_k(128, columns=128)},
)
W4A16 = Matmul(
    "f16:u4:f16",
    "ab:any:ab",
    scales={"weights": along_k(128, "f16")},
    zero_points={"weights": along_k(128, "u4")},
)
DEFAULT_TYPES = Matmul(
    "bf16:u4:f32",
    "ab:any:ab",
    scales={"weights": along_k(128)},
    zero_points={"weights": along_k(128)},
)
W4A8 = Matmul("s8:s4:bf16", "ab:any:ab", scales={"src": Param(-2), "weights": along_k(128, "bf16")})
W4A8_FP8 = W4A8.but(types="f8_e4m3:u4:f32", zero_points={"weights": along_k(128, "s32")})
MX = {"src": Param(FULL, "e8m0", groups=(1, 32)), "weights": along_k(32, "e8m0")}
MXFP4 = Matmul("bf16:f4_e2m1:bf16", "ab:any:ab", scales={"weights": MX["weights"]})
ZERO_POINTS = Matmul("u8:s8:s32", "ab:ba:ab", zero_points=ROW_AND_COLUMN)
ASYMMETRIC = Matmul(
    "u8:u8:f32",
    "ab:ba:ab",
    scales={"src": Param(-2), "weights": along_k(128)},
    zero_points={"weights": along_k(128, "u8")},
)
EXPERTS = GroupedMatmul(
    "s8:s8:bf16", "ab:acb:ab", bias=Param(), scales={"src": Param(0), "weights": Param((0, 2))}
)

DYNAMIC_BLOCKS = BLOCKS.but(
    types="f8_e4m3:f8_e4m3:f8_e4m3",
    scales=BLOCKS.scales | {"dst": Param(FULL, groups=(1, 128), dynamic=True)},
)

# One for each path through the mainloops. These are tried in every tiling.
MAINLOOPS = {
    "w8a8": W8A8,
    "zero_points": ZERO_POINTS,
    "fp8": FP8,
    "blocks": BLOCKS.but(types="f8_e5m2:f8_e4m3:bf16", bias=Param(-1), post_ops=[RESIDUAL]),
    "bare_blocks": BLOCKS.but(types="f8_e4m3:f8_e4m3:bf16"),
    "dynamic_blocks": DYNAMIC_BLOCKS,
    "w4a16": W4A16,
    "mxfp4": MXFP4,
    "w4a8": W4A8,
    "w4a8_fp8": W4A8_FP8,
    "w4a8_columns": ZERO_POINTS.but(types="u8:s4:s32", layouts="ab:any:ab"),
    "n_major": Matmul("bf16:bf16:f32", "ab:ab:ab", post_ops=[Eltwise("swish")]),
    "asymmetric": ASYMMETRIC,
}

# Weights that are read in place, in every pair of widths, with the K and the N of a plain layout.
PLAIN = {
    f"{name}_{layout}": case.but(layouts=f"ab:{layout}:ab")
    for layout in ("ab", "ba")
    for name, case in {
        "w4a16": W4A16,
        "w8a16": DEFAULT_TYPES.but(types="bf16:u8:f32"),
        "w4a8": W4A8,
        "w4a8_columns": ZERO_POINTS.but(types="u8:s4:s32"),
        "w8a8": ZERO_POINTS,
        "blocks": BLOCKS,
        "asymmetric": ASYMMETRIC,
        "f16_groups": Matmul("f16:f16:f32", scales={"weights": along_k(128, columns=128)}),
    }.items()
}


# The first is oneDNN's blocked int8 path. The others have each way of loading and of storing.
BLOCKED = {
    "onednn": W8A8.but(types="s8:s8:s8", layouts="col32_2r_4r4:Ab32a:Ab32a"),
    "s32_sum": Matmul("u8:s8:s32", "col32:Ab32a:Ab32a", post_ops=[Sum()]),
    "col32": W8A8.but(layouts="col32:col32:col32", post_ops=[RESIDUAL]),
    "zero_points": ZERO_POINTS.but(layouts="col32:col32_2r_4r4:col32_2r_4r4"),
    "f64": W8A8.but(types="s8:s8:f64", layouts="col32:Ab32a:Ab32a"),
    "halves": Matmul("f16:f16:f16", "aB16b:Ab16a:AB16a16b"),
}


def f16_layer(weights, scales, zero_points=None):
    zeros = {"weights": along_k(32, zero_points)} if zero_points else {}
    scaled = {"weights": along_k(32, scales)}
    return Matmul(f"f16:{weights}:f32", "ab:any:ab", scales=scaled, zero_points=zeros)


# One for each way of dequantising weights that could be past f16's range.
LARGE_WEIGHTS = {
    "u4": f16_layer("u4", "f16", "u4"),
    "s4_wide": f16_layer("s4", "f32", "s32"),
    "u8": f16_layer("u8", "f16", "u8"),
    "e4m3": f16_layer("f8_e4m3", "f16"),
    "e5m2": f16_layer("f8_e5m2", "f32"),
    "e2m1": f16_layer("f4_e2m1", "f16"),
    "mxfp4": f16_layer("f4_e2m1", "e8m0"),
}

LONG_CHAIN = [
    *(Binary(alg, Param(FULL, dtype)) for alg, dtype in [("add", "bf16"), ("max", "f32")] * 2),
    *map(Eltwise, ["gelu_erf", "mish", "swish", "tanh", "elu"]),
    Select(Param(-1, "s4"), Param(FULL)),
    PRelu(-1),
    Sum(0.5),
]

LAYERS = {
    "requantised": W8A8.but(
        types="u8:s8:s8",
        scales=ROW_AND_COLUMN | {"dst": Param()},
        zero_points={"src": Param(), "dst": Param()},
    ),
    "u8_to_u8": W8A8.but(types="u8:u8:u8", scales=ROW_AND_COLUMN | {"dst": Param(-1)}),
    "exact_s8": Matmul("s8:u8:s8", "ab:ba:ab"),
    "f64_dst": W8A8.but(types="s8:s8:f64"),
    "e4m3_dst": W8A8.but(types="s8:s8:f8_e4m3"),
    "e5m2_dst": W8A8.but(types="s8:s8:f8_e5m2"),
    "fnuz_dst": W8A8.but(types="s8:s8:f8_e4m3fnuz"),
    "s4_dst": W8A8.but(types="s8:s8:s4"),
    "dynamic_dst": W8A8.but(
        types="s8:s8:f8_e4m3",
        scales=ROW_AND_COLUMN | {"dst": Param(FULL, "e8m0", groups=(1, 32), dynamic=True)},
    ),
    "int8_blocks": BLOCKS.but(types="u8:s8:f32"),
    "dynamic_128": W8A8.but(
        types="s8:s8:s8", scales=ROW_AND_COLUMN | {"dst": DYNAMIC_BLOCKS.scales["dst"]}
    ),
    "dynamic_64": W8A8.but(
        types="s8:s8:s8",
        scales=ROW_AND_COLUMN | {"dst": Param(FULL, groups=(1, 64), layout="ba", dynamic=True)},
    ),
    "dynamic_rows": W8A8.but(
        types="s8:s8:s8", scales=ROW_AND_COLUMN | {"dst": Param(0, dynamic=True)}
    ),
    "narrow_zero_points": ZERO_POINTS.but(
        zero_points={"src": Param(-2, "u8"), "weights": Param(-1, "s8")}
    ),
    "long_chain": W8A8.but(types="s8:s8:f16", post_ops=LONG_CHAIN),
    "odd_operands": W8A8.but(
        post_ops=[
            Binary("mul", Param(FULL, "f16", layout="ba")),
            Binary("add", Param(FULL, "s8", layout="Ab32a")),
        ]
    ),
    "transposed": W8A8.but(layouts="ba:ab:ba"),
    "blocked": Matmul("s8:s8:s32", "col32_2r_4r4:Ab32a:Ab32a", post_ops=[Sum()]),
    "w4a8_plain": W8A8.but(types="s8:s4:f32"),
    "w4a8_unsigned": W4A8.but(types="u8:u4:f32"),
    "w4a8_zero_points": W4A8.but(types="s8:s4:f32", zero_points={"weights": along_k(64, "s4")}),
    "w4a8_src_groups": W4A8.but(
        scales={"src": Param(FULL, groups=(1, 32)), "weights": along_k(64)},
        zero_points={"weights": Param(-1, "u8")},
    ),
    "w4a8_src_zero_points": W4A8.but(types="u8:s4:f32", zero_points={"src": Param()}),
    "int8_src_zero_points": ASYMMETRIC.but(
        scales={"src": Param(FULL, groups=(1, 64)), "weights": along_k(128, columns=128)},
        zero_points={"src": Param(FULL, "u8", groups=(1, 64))},
    ),
    "w4a8_fp8_signed": W4A8.but(types="f8_e5m2:s4:f32"),
    "w4a8_fp8_columns": FP8.but(types="f8_e4m3:u4:f32", zero_points={"weights": Param(-1, "u4")}),
    "w4a8_fp8_bare": Matmul("f8_e4m3:s4:f32", "ab:any:ab"),
    "int8_groups": Matmul(
        "s8:s8:f32", "ab:ba:ab", scales={"src": Param(FULL, groups=(1, 64)), "weights": along_k(32)}
    ),
    "fp8_mixed": FP8.but(types="f8_e5m2:f8_e4m3:f32"),
    "fp8_relaxed": FP8.but(options={"accumulation": "relaxed"}),
    "fp8_column_blocks": BLOCKS.but(scales={"src": Param(-2), "weights": along_k(128)}),
    "mxfp8": Matmul("f8_e4m3:f8_e4m3:bf16", "ab:any:ab", scales=MX),
    "swiglu": Matmul(
        "bf16:bf16:bf16",
        "ab:any:ab",
        post_ops=[Eltwise("swish"), Binary("mul", Param(FULL, "bf16"))],
        options={"batch_invariant": True},
    ),
    "f16": Matmul("f16:f16:f32", "ab:ba:ab", options={"batch_invariant": True}),
    "bf16_second_choice": Matmul("bf16:bf16:bf16", bias=Param(-1, "bf16")),
    "w4a16_plain": W4A16.but(layouts="ab:Ab8a:ab"),
    "s4_bf16": Matmul("bf16:s4:f32", "ab:any:ab", scales={"weights": along_k(32, "f32")}),
    "u4_wide_zeros": W4A16.but(types="bf16:u4:f32", zero_points={"weights": Param(-1)}),
    "s4_f16": W4A16.but(types="f16:s4:f32", zero_points={"weights": along_k(32, "s8")}),
    "f4_f16": Matmul("f16:f4_e2m1:f32", "ab:any:ab", scales={"weights": along_k(16, "f8_e4m3")}),
    "nvfp4": Matmul("bf16:f4_e2m1:f32", "ab:any:ab", scales={"weights": along_k(16, "f8_e4m3")}),
    "f4_bare": Matmul("bf16:f4_e2m1:f32", "ab:any:ab"),
    "f4_f32_scales": Matmul("bf16:f4_e2m1:f32", "ab:any:ab", scales={"weights": along_k(32)}),
    "default_types": DEFAULT_TYPES,
    "f64_scales": W4A16.but(types="bf16:u4:f32", scales={"weights": along_k(32, "f64")}),
    "f16_bf16_scales": W4A16.but(types="f16:s4:f32", scales={"weights": along_k(64, "bf16")}),
    "w8a16": Matmul("bf16:s8:bf16", "ab:any:ab", scales={"weights": Param(-1)}),
    "u8_groups": W4A16.but(types="f16:u8:f32", zero_points={"weights": along_k(64, "u8")}),
    "fp8_weights_e5m2": Matmul("bf16:f8_e5m2:f32", "ab:any:ab"),
    "fp8_weights": Matmul("f16:f8_e4m3:f32", "ab:any:ab"),
    "fp8_weights_f16_scales": W4A16.but(types="f16:f8_e4m3:f32", zero_points={}),
    "fp8_weights_f32_scales": Matmul(
        "bf16:f8_e4m3:f32", "ab:any:ab", scales={"weights": along_k(128, "f32")}
    ),
}
