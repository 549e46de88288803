"""The layers that are timed, by their types, scales and epilogues."""

from dataclasses import replace

import onedpy as od
from benchmarks.nvidia.layers import Layer

ROW_AND_COLUMN = {"src": od.Scales(axes=(0,)), "weights": od.Scales(axes=(1,))}
MX = {
    "src": od.Scales(3, groups=(1, 32), dtype="e8m0"),
    "weights": od.Scales(3, groups=(32, 1), dtype="e8m0"),
}
W8A8 = Layer("s8:s8:bf16", ROW_AND_COLUMN, bias="f32", activation="gelu_tanh")
ASYMMETRIC = replace(
    W8A8, types="u8:s8:bf16", zero_points={"src": od.ZeroPoints(axes=(0,), dtype="u8")}
)
REQUANTISED = replace(W8A8, types="s8:s8:s8", scales=ROW_AND_COLUMN | {"dst": od.Scales()})
TO_MX = replace(
    W8A8,
    types="s8:s8:f8_e4m3",
    scales=ROW_AND_COLUMN | {"dst": od.Scales(3, groups=(1, 32), dtype="e8m0", dynamic=True)},
)
TO_BLOCKS = replace(
    TO_MX, scales=ROW_AND_COLUMN | {"dst": od.Scales(3, groups=(1, 128), dynamic=True)}
)
FP8 = replace(W8A8, types="f8_e4m3:f8_e4m3:bf16")
BARE_W8A8, BARE_FP8 = (Layer(layer.types, ROW_AND_COLUMN) for layer in (W8A8, FP8))
RELAXED_FP8 = replace(BARE_FP8, accumulation="relaxed")
FP8_BLOCKS = Layer(
    FP8.types, {"src": od.Scales(3, groups=(1, 128)), "weights": od.Scales(3, groups=(128, 128))}
)
COLUMN_MAJOR_BLOCKS = Layer(  # as cuBLASLt wants the scales, and as the peer gets them
    FP8.types,
    {t: od.Scales(3, groups=s.groups, layout="ba") for t, s in FP8_BLOCKS.scales.items()},
)


def four_bits(types, scales="bf16", zero_points=None, group=128):
    """4-bit weights in groups along K. An 8-bit src has a scale for each row."""
    groups = {"mask": 3, "groups": (group, 1)}
    of_src = {} if types.startswith(("f16", "bf16")) else {"src": ROW_AND_COLUMN["src"]}
    zeros = {"weights": od.ZeroPoints(**groups, dtype=zero_points)} if zero_points else {}
    return Layer(types, of_src | {"weights": od.Scales(**groups, dtype=scales)}, zeros)


W4A16 = four_bits("bf16:u4:bf16", zero_points="u4")
SYMMETRIC = four_bits("bf16:s4:bf16")
DEFAULT_TYPES = four_bits(W4A16.types, "f32", "s32")
W4A16_BY_32 = four_bits(W4A16.types, zero_points="u4", group=32)
W4A8 = four_bits("s8:s4:bf16")
W4A8_FP8 = four_bits("f8_e4m3:s4:bf16")
NVFP4 = four_bits("bf16:f4_e2m1:bf16", "f8_e4m3", group=16)
MXFP8 = Layer(FP8.types, MX)
MXFP4 = Layer("bf16:f4_e2m1:bf16", {"weights": MX["weights"]})
W8A16 = Layer("bf16:s8:bf16", {"weights": ROW_AND_COLUMN["weights"]})
SWIGLU = Layer("bf16:bf16:bf16", activation="swish", gated=True)
BF16_BIAS = Layer("bf16:bf16:bf16", bias="bf16")
BF16_EXPERTS = Layer("bf16:bf16:bf16", experts=8)
FP8_EXPERTS = Layer(
    FP8.types, {"src": od.Scales(axes=(0,)), "weights": od.Scales(axes=(0, 2))}, experts=8
)
W4A16_EXPERTS = Layer(
    W4A16.types,
    {"weights": od.Scales(7, groups=(128, 1), dtype="bf16")},
    {"weights": od.ZeroPoints(7, groups=(128, 1), dtype="u4")},
    experts=8,
)
