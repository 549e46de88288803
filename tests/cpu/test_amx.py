"""The matmul on AMX tiles: on the real instructions where there are any, or else on their model."""

import ctypes
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import onedpy as od
from onedpy.backends.cpu import amx_tasks
from onedpy.backends.cpu.kernels.amx.microkernel import TileMicrokernel, emit_microkernel
from onedpy.execution import descriptor
from onedpy.jit import amx, compiler, isa
from onedpy.jit.code import Code
from onedpy.memory.dtypes import DataType
from tests.cpu import tile_model
from tests.cpu.test_kernels import groups, row_groups
from tests.cpu.test_runtime import at_the_end_of_a_page
from tests.support import Eltwise, GroupedMatmul, Matmul, Param, Sum, Trial, check

pytestmark = pytest.mark.skipif(isa.AVX512 not in isa.available(), reason="needs AVX-512")

AMX, VECTORS = "cpu:amx", "cpu:avx512_vnni"
INT8, BF16 = Matmul("s8:s8:s32", ":any:"), Matmul("bf16:bf16:f32", ":any:")
SUBNORMAL = 2.0**-130

MATMULS = {
    "s8": INT8,
    "u8 × u8 by columns": Matmul("u8:u8:s32", ":ba:"),
    "s8 × u8 by rows": Matmul("s8:u8:s32"),
    "zero points": Matmul(
        "u8:s8:s8",
        ":any:",
        scales={"src": Param(-2), "weights": Param(-1), "dst": Param()},
        zero_points={"src": Param(-2), "weights": Param(-1), "dst": Param()},
        bias=Param(-1),
        post_ops=[Eltwise("relu")],
    ),
    "groups": Matmul(
        "s8:u8:f32",
        ":any:",
        scales={"src": row_groups(192), "weights": groups(192)},
        zero_points={"weights": groups(192, "u8")},
    ),
    "groups of src's zero points": Matmul(
        "u8:s8:f32",
        ":any:",
        scales={"weights": groups(128)},
        zero_points={"src": row_groups(128, "u8"), "weights": groups(128, "s8")},
    ),
    "bf16": BF16,
    "bf16 by columns": Matmul("bf16:bf16:f32", ":ba:", post_ops=[Sum(0.5)]),
}


@pytest.fixture
def tiles(monkeypatch):
    """No descriptor outlives the test, since it would hold what was patched."""
    tile_model.install(monkeypatch)
    yield
    descriptor._cached.cache_clear()
    tile_model.verify()


def run(cpu, case, shape, data=None):
    trial = Trial(cpu, case, shape, data)
    return trial.run(trial.pd(AMX))["dst"]


@pytest.mark.parametrize("name", MATMULS)
def test_sizes_that_end_within_each_tile_strip_block_and_panel(cpu, tiles, name):
    od.set_num_threads(3)
    shapes = "5x7:7x5", "16x128:128x64", "32x70:70x97", "43x1099:1099x83"
    check(cpu, MATMULS[name], *shapes, impl=AMX, shift=1)


@pytest.mark.parametrize("kept", [0, 1 << 20], ids=["packed again", "kept"])
@pytest.mark.parametrize("name", ["zero points", "groups", "s8 × u8 by rows", "bf16"])
def test_a_thread_takes_several_blocks_and_wide_stripes(cpu, tiles, monkeypatch, name, kept):
    """Stripes of five panels are wider than a slab of gathered weights."""
    od.set_num_threads(1)
    monkeypatch.setattr(amx_tasks, "_best_task", lambda *_: (6, 5))
    monkeypatch.setattr(amx_tasks, "KEPT_SRC_BYTES", kept)
    k = 520 if name == "bf16" else 1030
    check(cpu, MATMULS[name], f"9x{k}:{k}x330", impl=AMX)


def test_batches_and_experts(cpu, tiles):
    check(cpu, INT8, "2x3x7x40:2x1x40x70", impl=AMX)
    case = GroupedMatmul("bf16:bf16:f32", ":any:")
    check(cpu, case, "60x70:5x70x70", data={"offsets": (0, 37, 38, 38, 55)}, impl=AMX)


def test_a_sum_that_leaves_32_bits_and_returns_is_exact(cpu, tiles):
    weights = np.repeat([127, -127, 1], [67000, 1000, 3])[:, None]
    case = Matmul("u8:s8:s32", ":any:")
    data, expected = {"src": 255, "weights": weights}, 255 * weights.sum()
    check(cpu, case, "5x68003:68003x5", data=data, expect=expected, impl=AMX)


@pytest.mark.parametrize("name", ["bf16", "bf16 by columns"])
@pytest.mark.parametrize("rows", [9, 35])
@pytest.mark.parametrize("k", [47, 529], ids=["in a whole tile", "in the tail"])
def test_subnormal_inputs_count(cpu, tiles, monkeypatch, name, rows, k):
    od.set_num_threads(1)
    monkeypatch.setattr(amx_tasks, "KEPT_SRC_BYTES", 0)
    src, weights = np.zeros((rows, 530)), np.zeros((530, 130))
    src[:, k], weights[k] = 2.0**100, 1
    src[-1, k], weights[k, 0], weights[k, 127] = -SUBNORMAL, 2.0**20, SUBNORMAL
    src[0, k] = np.inf  # Its product with a flushed weight would be NaN.
    expected = (src[:, [k]] * weights[k]).astype(np.float32)
    data = {"src": src, "weights": weights, "dst": 0}
    case, shape = MATMULS[name], f"{rows}x530:530x130"
    check(cpu, case, shape, data=data, expect=expected, impl=AMX)


def test_batch_invariant_bits_depend_on_no_other_row_nor_on_the_threads(cpu, tiles):
    case = BF16.but(runtime="M", options={"batch_invariant": True})
    data = Trial(cpu, case, "50x600:600x70").data
    data["src"][2, 5] = SUBNORMAL
    expected = run(cpu, case, "50x600:600x70", data)
    for rows, count in ((slice(0, 1), 1), (slice(2, 3), 2), (slice(3, 23), 5)):
        od.set_num_threads(count)
        src = data["src"][rows]
        got = run(cpu, case, f"{len(src)}x600:600x70", data | {"src": src})
        np.testing.assert_array_equal(got, expected[rows])


def test_one_primitive_takes_few_rows_on_vectors_and_compiles_nothing_new(cpu, tiles):
    case, shape = INT8.but(runtime="M", options={"scratchpad": "user"}), "{}x200:200x83"
    pd = case.pd(cpu, shape.format(2), AMX)
    primitive, built = pd.create(), compiler.build.cache_info().misses
    for m in (1, 2, 5, 3, 16, 70, 71):
        Trial(cpu, case, shape.format(m)).run(pd, primitive)
    assert compiler.build.cache_info().misses == built


@pytest.mark.parametrize("name", ["zero points", "groups", "bf16", "bf16 by columns"])
@pytest.mark.parametrize("n", [3, 640])
def test_a_users_scratchpad_serves_every_smaller_m(cpu, tiles, name, n):
    case = MATMULS[name].but(options={"scratchpad": "user"})
    pds = [case.pd(cpu, f"{m}x16384:16384x{n}") for m in (1, 4, 5, 17, 63, 64, 257, 2048)]
    sizes = [pd.desc("scratchpad").size for pd in pds]
    assert sizes == sorted(sizes)


@pytest.mark.parametrize("types", ["s8:s8:f32", "bf16:bf16:f32"])
def test_a_scratchpad_never_shrinks_where_batches_have_their_own_weights(cpu, tiles, types):
    case = Matmul(types, options={"scratchpad": "user"})
    pds = [case.pd(cpu, f"32x{m}x8192:32x8192x64") for m in (1, 4, 5, 16, 17, 256)]
    sizes = [pd.desc("scratchpad").size for pd in pds]
    assert sizes == sorted(sizes)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("name", ["s8", "groups", "bf16"])
def test_no_tile_reads_past_an_argument(cpu, tiles, stream, name):
    """It would end the process."""
    trial = Trial(cpu, MATMULS[name], "17x75:75x64")
    pd = trial.pd(AMX)
    args, _ = trial.bind(pd)
    guarded = {key: at_the_end_of_a_page(memory) for key, memory in args.items()}
    for arguments in (args, guarded):
        pd.create().execute(stream, arguments)
    np.testing.assert_array_equal(guarded["dst"].read_bytes(), args["dst"].read_bytes())


@pytest.mark.parametrize("case", [INT8, BF16], ids=["int8", "bf16"])
def test_tiles_come_first_and_share_the_packed_layout(cpu, tiles, case):
    pd = case.pd(cpu, "99x99:99x99")
    assert (pd.impl, pd.next_impl().impl) == (AMX, VECTORS)
    assert pd.desc("weights") == pd.next_impl().desc("weights")


@pytest.mark.parametrize(
    ("case", "shape", "reason"),
    [
        (Matmul("f32:f32:f32", options={"fpmath": "bf16"}), "99x999:999x99", "8-bit integers"),
        (Matmul("s8:s4:s32"), "99x999:999x99", "8-bit integers"),
        (Matmul("s8:s8:f32", scales={"weights": groups(32)}), "99x999:999x99", "within 64"),
        (BF16.but(scales={"weights": groups(64)}), "99x999:999x99", "dequantised"),
        (INT8, "4x999:999x99", "so few"),
        (INT8, "99x999:999x4", "so few"),
    ],
)
def test_what_is_left_to_vectors(cpu, tiles, case, shape, reason):
    pd = case.pd(cpu, shape)
    assert pd.impl == VECTORS
    assert reason in pd.declined[AMX]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked")
@pytest.mark.parametrize(("status", "expected"), [(0, AMX), (-1, VECTORS)])
def test_linux_decides_whether_tiles_are_used(cpu, monkeypatch, status, expected):
    requests = []

    def syscall(*arguments):
        requests.append([argument.value for argument in arguments])
        return status

    monkeypatch.setattr(amx, "is_present", lambda: True)
    monkeypatch.setattr(amx, "is_permitted", amx._request_permission)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(syscall=syscall))
    descriptor._cached.cache_clear()
    chosen = INT8.pd(cpu, "99x99:99x99").impl
    descriptor._cached.cache_clear()
    assert (chosen, requests) == (expected, [[158, 0x1023, 18]])


def assembly(code):
    source = code.finish()
    target = replace(code.isa, cpu="sapphirerapids", features=tuple(code.extensions))
    module = compiler.llvm.parse_assembly(source)
    module.triple = compiler.llvm.get_process_triple()
    return compiler._machine(target).emit_assembly(module)


@pytest.mark.parametrize(
    ("types", "product"),
    [
        ("s8:s8", "tdpbssd"),
        ("s8:u8", "tdpbsud"),
        ("u8:s8", "tdpbusd"),
        ("u8:u8", "tdpbuud"),
        ("bf16:bf16", "tdpbf16ps"),
    ],
)
def test_the_real_microkernel_compiles_for_sapphire_rapids(monkeypatch, types, product):
    monkeypatch.setattr(amx, "instruction", tile_model.REAL_INSTRUCTION)
    microkernel = TileMicrokernel.of(*map(DataType, types.split(":")))
    words = set(assembly(emit_microkernel(microkernel, None)).split())
    assert {product, "tilezero", "tileloadd", "tilestored"} <= words
    assert "ldtilecfg" not in words  # LLVM must not replace the task's configuration with its own.


def test_the_real_configuration_compiles_for_sapphire_rapids(monkeypatch):
    monkeypatch.setattr(amx, "instruction", tile_model.REAL_INSTRUCTION)
    amx.configure(code := Code(isa.AVX512, ()))
    amx.release(code)
    assert {"ldtilecfg", "tilerelease"} <= set(assembly(code).split())
