"""Every instruction set, at sizes that cross each block, panel, tile and task of the kernels."""

import numpy as np
import pytest

import onedpy as od
from onedpy.backends.cpu import reorder
from tests.support import Eltwise, GroupedMatmul, Matmul, Param, Reorder, Trial, check

ROWS = (1, 2, 3, 4, 5, 7, 14, 155)


def groups(size, dtype=None):
    return Param((-2, -1), dtype, (size, 1))


def row_groups(size, dtype=None, **options):
    return Param((-2, -1), dtype, (1, size), **options)


MATMULS = {
    "f32": Matmul("f32:f32:f32", ":any:", bias=Param(-1), post_ops=[Eltwise("gelu_tanh")]),
    "bf16 transposed": Matmul("bf16:bf16:bf16", "ba:ba:ba"),
    "f32 plain": Matmul("f32:f32:f32"),
    "s8 × f32 plain in groups": Matmul("s8:f32:f32", scales={"weights": groups(48)}),
    "f16 plain": Matmul("f16:f16:f16"),
    "s8 exact": Matmul("s8:s8:s32", ":any:"),
    "u8 exact": Matmul("u8:u8:s32", ":ba:"),
    "zero points": Matmul("u8:s8:s32", zero_points={"src": Param(-2), "weights": Param(-1)}),
    "s8 × u4 in groups": Matmul(
        "s8:u4:f32",
        ":any:",
        scales={"src": row_groups(96), "weights": groups(48, "f16")},
        zero_points={"src": row_groups(96, "s8"), "weights": groups(48, "u4")},
    ),
    "u8 × s4": Matmul("u8:s4:s32", ":ba:"),
    "f32 × u4 plain": Matmul("f32:u4:f32", scales={"weights": groups(32)}),
    "GPTQ": Matmul(
        "f16:u4:f16",
        ":Ab8a:",
        scales={"weights": groups(96, "f16")},
        zero_points={"weights": groups(96, "u4")},
    ),
    "MXFP4": Matmul("bf16:f4_e2m1:f32", ":any:", scales={"weights": groups(32, "e8m0")}),
    "w4a8": Matmul("s8:s4:f32", ":any:", scales={"src": row_groups(128), "weights": groups(128)}),
    "w4a8 in groups of 100": Matmul(
        "s8:u4:f32",
        ":ba:",
        scales={"src": row_groups(100), "weights": groups(100, "f64")},
        zero_points={"weights": groups(100)},
    ),
    "u8 × u8 in long groups": Matmul(
        "u8:u8:f32", scales={"weights": groups(600)}, zero_points={"weights": groups(600, "u8")}
    ),
    "w4a16 in groups of 100": Matmul(
        "f32:u4:f32", scales={"weights": groups(100)}, zero_points={"weights": groups(100)}
    ),
    "fp8 in groups of 3": Matmul("f32:f8_e5m2:f32", ":any:", scales={"weights": groups(3)}),
    "MXFP8": Matmul(
        "f8_e4m3:f8_e4m3:f8_e4m3",
        ":ba:",
        scales={
            "src": row_groups(32, "e8m0"),
            "weights": groups(32, "e8m0"),
            "dst": row_groups(32, "e8m0", dynamic=True),
        },
    ),
}


@pytest.mark.parametrize("name", MATMULS)
def test_matmul(cpu, impl, name):
    od.set_num_threads(3)
    shapes = [f"{m}x1064:1064x83" for m in ROWS]
    check(cpu, MATMULS[name].but(runtime="M"), *shapes, impl=impl)


@pytest.mark.parametrize("layout", ["ab", "ba"])
@pytest.mark.parametrize("types", ["f32:f32", "f32:bf16", "s8:s8", "s8:s4"])
def test_unpacked_weights_that_span_several_slabs(cpu, impl, types, layout):
    od.set_num_threads(1)
    k, n = (70, 2210) if layout == "ab" else (8402, 70)
    case = Matmul(f"{types}:f32", f":{layout}:", runtime="M")
    check(cpu, case, *(f"{m}x{k}:{k}x{n}" for m in (1, 4, 16, 17)), impl=impl)


@pytest.mark.parametrize("layout", ["abc", "acb", "bac"])
def test_lines_of_4_bit_weights_that_start_within_a_byte(cpu, impl, layout):
    case = Matmul("s8:s4:s32", f":{layout}:")
    check(cpu, case, "3x2x301:3x301x131", "3x9x256:3x256x129", "3x1x257:3x257x128", impl=impl)


def test_batches_share_weights_by_a_stride_of_zero(cpu):
    rng = np.random.default_rng(0)
    src, weights = (rng.integers(-9, 9, shape).astype("f4") for shape in ((7, 3, 200), (200, 200)))
    got = od.matmul(src, np.broadcast_to(weights, (7, 200, 200)))
    np.testing.assert_array_equal(got, src @ weights)


@pytest.mark.parametrize("name", ["f32", "zero points", "GPTQ", "w4a8 in groups of 100", "MXFP8"])
def test_a_matrix_times_a_few_vectors(cpu, best, name):
    check(cpu, MATMULS[name], "131x300:300x1", "131x300:300x4", impl=best)


@pytest.mark.parametrize("dtype", ["f8_e4m3", "f8_e5m2", "f16"])
def test_every_code_of_float_weights_is_decoded_at_each_place_in_a_word(cpu, impl, dtype):
    kind = od.MemoryDesc((1,), dtype).dtype.numpy
    codes = np.arange(1 << 8 * kind.itemsize, dtype=f"u{kind.itemsize}").view(kind)
    case = Matmul(f"f32:{dtype}:f32", ":any:", runtime="M")
    for place, m in enumerate((1, 1, 5, 5)):
        weights = np.zeros((4, codes.size), np.float32)
        weights[place] = np.where(np.isnan(codes), np.nan, codes)  # Signalling NaNs become quiet.
        trial = Trial(cpu, case, f"{m}x4:4x{codes.size}", {"src": 1, "weights": weights})
        np.testing.assert_array_equal(trial.run(trial.pd(impl))["dst"][-1], weights[place])


@pytest.mark.parametrize("types", ["u8:u4", "u8:s4", "s8:u4", "s8:s4"])
def test_extreme_nibbles_do_not_saturate_on_the_way(cpu, impl, types):
    a, b = ({"u8": 255, "s8": -128, "u4": 15, "s4": 7}[name] for name in types.split(":"))
    case, data = Matmul(f"{types}:s32", ":any:"), {"src": a, "weights": b}
    for m in (1, 7):
        check(cpu, case, f"{m}x4096:4096x3", data=data, expect=4096 * a * b, impl=impl)


def test_weights_that_equal_their_zero_points_give_exactly_zero(cpu, impl):
    src = np.full(1064, 255)
    src[::600] = 254  # An odd sum is not exact in f32 above 2²⁴.
    data = {"src": src, "weights": 255, "weights_zero_points": 255}
    check(cpu, MATMULS["u8 × u8 in long groups"], "1x1064:1064x3", data=data, expect=0, impl=impl)


@pytest.mark.parametrize("types", ["s8:s8", "bf16:bf16"])
def test_a_transposition_into_rows_that_share_sets_of_the_cache(cpu, impl, types):
    check(cpu, Reorder(types, "ba:ab"), "80x1024", impl=impl)


def test_each_batch_reads_its_own_weights_in_place(cpu, impl):
    check(cpu, Matmul("f32:f32:f32", ":bac:"), "3x1x300:3x300x130", impl=impl)
    check(cpu, GroupedMatmul("f32:f32:f32"), "6x300:5x300x130", impl=impl)


@pytest.mark.parametrize("types", ["u8:s8", "s8:s8", "u8:u8", "s8:u8"])
def test_extreme_integers_do_not_saturate_on_the_way(cpu, impl, types):
    a, b = (255 if name == "u8" else -128 for name in types.split(":"))
    case, data = Matmul(f"{types}:s32", ":any:"), {"src": a, "weights": b}
    for m in (1, 7):
        check(cpu, case, f"{m}x32768:32768x3", data=data, expect=32768 * a * b, impl=impl)


def test_a_sum_that_leaves_32_bits_and_returns_is_exact(cpu, impl):
    weights = np.repeat([127, -127, 1], [70000, 70000, 3])[:, None]
    data = {"src": 255, "weights": weights}
    check(cpu, Matmul("u8:s8:s32"), "2x140003:140003x1", data=data, expect=765, impl=impl)


def test_blocks_of_rows_span_the_batches_that_share_weights(cpu, impl):
    case = Matmul("s8:s8:f32", scales={"src": Param((1, 2))}, bias=Param((0, 1, 3)))
    check(cpu, case, "2x50x3x40:2x1x40x70", "2x5x3x40:1x5x40x70", "1x1x3x40:2x5x40x70", impl=impl)


@pytest.mark.parametrize("ends", [(0, 300, 301, 301, 330), (1, 2, 3, 4, 5), (400, 0, 9, -1, 7)])
def test_experts_with_several_blocks_or_none(cpu, impl, ends):
    case = GroupedMatmul("s8:s8:s32", ":any:ba")
    check(cpu, case, "333x70:5x70x130", data={"offsets": ends}, impl=impl)


def test_rows_past_the_last_expert_keep_their_dynamic_scales(cpu, stream, impl):
    case = GroupedMatmul("s8:s8:s8", scales={"dst": Param((0, 1), None, (4, 32), dynamic=True)})
    trial, outputs = Trial(cpu, case, "30x70:3x70x130", {"offsets": (5, 5, 18)}), []
    for pd in (trial.pd(impl), trial.pd("ref")):
        args, _ = trial.bind(pd)
        pd.create().execute(stream, args)
        outputs.append([args[name].read_bytes().tobytes() for name in ("dst", "dst_scales")])
    assert outputs[0] == outputs[1]


REORDERS = {
    "bytes into blocks": Reorder("s8:s8", "ab:Ab32a"),
    "bytes out of blocks": Reorder("s8:s8", "Ab32a:ab"),
    "halves transposed": Reorder("bf16:bf16", "ab:ba"),
    "converted and transposed": Reorder("f32:s8", "ba:ab", scales={"dst": Param(0)}),
    "nibbles packed": Reorder("u4:u4", "ba:BA2a64b8a"),
    "nibbles that share bytes": Reorder("f32:s4"),
    "scales by column": Reorder("f32:s8", scales={"dst": Param(1, dynamic=True)}),
    "scales by block": Reorder(
        "bf16:f8_e4m3", scales={"dst": Param((0, 1), None, (5, 24), dynamic=True)}
    ),
}


@pytest.mark.parametrize("name", REORDERS)
def test_reorder(cpu, impl, name):
    od.set_num_threads(3)
    check(cpu, REORDERS[name], "531x579", impl=impl)


@pytest.mark.parametrize("shift", [0, 1])
def test_stores_that_go_past_the_caches(cpu, impl, shift, monkeypatch):
    monkeypatch.setattr(reorder, "NONTEMPORAL_BYTES", 0)
    check(cpu, Reorder("f32:f32", "ab:Ab32a"), "97x203", impl=impl, shift=shift)


@pytest.mark.parametrize(
    "name", ["f32", "f32 plain", "bf16 transposed", "GPTQ", "w4a8", "w4a16 in groups of 100"]
)
def test_a_rows_bits_are_the_same_from_every_kernel_and_thread_count(cpu, impl, name):
    """Only the sums along contiguous columns have another order, which batch_invariant forbids."""
    case = MATMULS[name].but(runtime="M", options={"batch_invariant": "transposed" in name})
    case = case.but(types=case.types.replace("bf16:bf16:bf16", "bf16:bf16:f32"))
    tall = Trial(cpu, case, "155x1064:1064x83")
    expected = tall.run(tall.pd(impl))["dst"]
    for m, count in ((1, 1), (3, 2), (20, 5)):
        od.set_num_threads(count)
        data = {key: x[:m] if key.startswith("src") else x for key, x in tall.data.items()}
        short = Trial(cpu, case, f"{m}x1064:1064x83", data)
        np.testing.assert_array_equal(short.run(short.pd(impl))["dst"], expected[:m])
