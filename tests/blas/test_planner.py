"""What the planner asks of a library. The results are checked where there is one to run."""

from dataclasses import dataclass, replace

import pytest

import onedpy as od
from onedpy.backends.blas.gemm import Gemm
from onedpy.backends.blas.mode import Mode
from onedpy.backends.blas.planner import BlasMatmul
from onedpy.backends.cpu.device import CpuDevice
from onedpy.backends.cpu.reference import Reference, reorder
from onedpy.execution.implementation import Relocated, Step, require
from onedpy.memory.dtypes import DataType as T
from tests.support import Binary, Eltwise, Gaps, Matmul, Param, Sum

SHAPE = "24x64:64x48"
BIAS, RELU = Param(-1), Eltwise("relu")


@dataclass
class Recorded(Step):
    gemm: Gemm

    def launches(self, addresses):
        raise NotImplementedError


class Library(BlasMatmul):
    """It fuses a sum, a bias where the inputs are aligned, and ReLU."""

    name = "library"

    def modes(self):
        return (
            Mode((T.s8, T.s8), (T.s32,), k_major=True, multiples=(4, 1, 4), alignment=4),
            Mode((T.bf16, T.bf16), (T.f32, T.bf16)),
            Mode((T.f16, T.f16), (T.f32, T.f16)),
            Mode((T.f32, T.f32), (T.f32,), tf32=True),
            Mode((T.f32, T.f32), (T.f32,)),
            Mode((T.f64, T.f64), (T.f64,)),
        )

    def call(self, gemm, scratch):
        fused = gemm.epilogue
        require(not (fused.a_scales or fused.b_scales), "no scales")
        require(not fused.activation or fused.activation.alg == "relu", "only relu")
        require(not fused.bias or gemm.is_aligned(16), "no misaligned bias")
        return [Recorded(gemm)]


class Device(CpuDevice):
    def implementations(self, kind):
        return (Library,) if kind == "matmul" else (Reference.of(reorder),)


ENGINE = object.__new__(od.Engine)
ENGINE.device = Device(0)


def plan(case, shape=SHAPE):
    """The library's calls, and the names of what is booked in scratch."""
    schedule = case.pd(ENGINE, shape).resolved.nominal
    calls = [step.step.gemm for step in schedule.steps if isinstance(step, Relocated)]
    return calls, {name.removeprefix("scratchpad/") for name in schedule.scratch.bookings}


@pytest.mark.parametrize(
    ("layouts", "a", "b", "ldd"),
    [
        ("ab:ab:ab", ("weights", False, 48), ("src", False, 64), 48),
        ("ab:ba:ab", ("weights", True, 64), ("src", False, 64), 48),
        ("ba:ab:ab", ("weights", False, 48), ("src", True, 24), 48),
        ("ab:ab:ba", ("src", True, 64), ("weights", True, 48), 24),
        ("ba:ba:ba", ("src", False, 24), ("weights", False, 64), 24),
        (
            (Gaps("ab", 1), Gaps("ba", 2), Gaps("ab", 3)),
            ("weights", True, 66),
            ("src", False, 65),
            51,
        ),
    ],
)
def test_plain_layouts_are_used_in_place(layouts, a, b, ldd):
    (gemm,), booked = plan(Matmul("f32:f32:f32", layouts))
    assert [(x.name, x.transposed, x.ld) for x in (gemm.a, gemm.b)] == [a, b]
    assert (gemm.d.ld, gemm.k, booked) == (ldd, 64, set())


@pytest.mark.parametrize(
    ("types", "layouts", "shape", "booked"),
    [
        ("f32:f32:f32", "Ab8a:ab:ab", SHAPE, {"b"}),
        ("f32:f32:f32", (None, Gaps("ab", step=2), None), SHAPE, {"a"}),
        ("f32:f32:f32", "ab:ab:aB32b", SHAPE, {"d"}),
        ("s8:s8:s32", "ab:ab:ab", SHAPE, {"a"}),
        ("s8:s8:s32", "ab:ba:ab", "24x63:63x48", {"a", "b"}),
        ("s8:s8:s32", "ab:any:ab", "24x63:63x47", {"b", "d"}),
        ("s8:s8:s32", "any:any:ab", "24x63:63x48", set()),
        ("bf16:bf16:bf16", "ab:ba:ab", "24x1001:1001x1024", set()),
        ("bf16:bf16:bf16", "ab:ba:ab", "512x1001:1001x1024", {"a", "b"}),
        ("bf16:bf16:bf16", "ab:any:ab", "17x768:768x1001", {"d"}),
    ],
)
def test_only_what_the_library_cannot_use_is_copied(types, layouts, shape, booked):
    assert plan(Matmul(types, layouts), shape)[1] == booked


@pytest.mark.parametrize(
    ("shape", "layouts", "calls", "batch", "n"),
    [
        ("5x3x8:1x8x4", None, 1, 1, 15),
        ("5x1x8:1x8x4", None, 1, 1, 5),
        ("5x3x8:1x8x4", "acb:abc:abc", 1, 5, 3),
        ("1x3x8:5x8x4", None, 1, 5, 3),
        ("2x5x3x8:2x5x8x4", None, 1, 10, 3),
        ("2x5x3x8:2x1x8x4", None, 1, 2, 15),
        ("2x5x3x8:1x5x8x4", None, 2, 5, 3),
        ("2x5x3x8:2x5x8x4", "bacd:bacd:bacd", 1, 10, 3),
        ("70x80x3x8:1x80x8x4", None, 1, 5600, 3),
    ],
)
def test_batches(shape, layouts, calls, batch, n):
    gemms, booked = plan(Matmul("f32:f32:f32", layouts), shape)
    assert [(gemm.batch, gemm.n) for gemm in gemms] == [(batch, n)] * calls
    assert bool(booked) == (batch == 5600)


@pytest.mark.parametrize(
    ("changes", "fused", "is_direct"),
    [
        ({"bias": BIAS, "post_ops": [Sum(0.5), RELU]}, {"bias", "addend", "activation"}, True),
        ({"post_ops": [Binary("add", Param((0, 1), "bf16"))]}, {"addend"}, True),
        ({"bias": BIAS, "post_ops": [Eltwise("tanh"), RELU]}, {"bias"}, False),
        ({"post_ops": [RELU, Sum()]}, {"activation"}, False),
        ({"post_ops": [Sum(), Eltwise("tanh")]}, set(), False),
        ({"post_ops": [Sum(zero_point=1)]}, set(), False),
        ({"bias": Param(0)}, set(), False),
        ({"bias": BIAS, "scales": {"src": Param()}}, set(), False),
        ({"bias": BIAS, "scales": {"dst": Param()}}, {"bias"}, False),
    ],
)
def test_the_longest_prefix_is_fused_and_the_rest_starts_unrounded(changes, fused, is_direct):
    (gemm,), _ = plan(Matmul("bf16:bf16:bf16", **changes))
    assert {name for name, value in vars(gemm.epilogue).items() if value} - {"beta"} == fused
    assert (gemm.d.name == "dst", gemm.d.dtype) == (is_direct, "bf16" if is_direct else "f32")


def grouped(dtype, *names):
    groups = {"src": (1, 32), "weights": (32, 1)}
    return {name: Param((0, 1), dtype, groups[name]) for name in names or groups}


@pytest.mark.parametrize(
    ("case", "arithmetic"),
    [
        (Matmul("f32:f32:f32"), "f32"),
        (Matmul("f32:f32:f32", options={"fpmath": "bf16"}), "tf32"),
        (Matmul("f32:f32:f64"), "f64"),
        (Matmul("f16:bf16:f32"), "tf32"),
        (Matmul("f16:u4:f16", scales=grouped("f32", "weights")), "f16"),
        (Matmul("f32:s8:f32"), "f32"),
        (Matmul("f32:s8:f32", options={"fpmath": "bf16"}), "bf16"),
        (Matmul("f8_e5m2:f8_e5m2:f32"), "bf16"),
        (Matmul("f8_e4m3:f4_e2m1:f32", scales=grouped("e8m0")), "bf16"),
        (Matmul("f16:f16:f32", scales=grouped("e8m0")), "tf32"),
        (Matmul("f4_e2m1:f4_e2m1:f32", scales=grouped("f8_e4m3")), "bf16"),
        (Matmul("s8:s8:f32", scales=grouped("f16")), "f32"),
        (Matmul("s8:s8:f32", scales=grouped("f16"), options={"fpmath": "tf32"}), "tf32"),
        (Matmul("s8:u4:s32", zero_points=grouped("u4", "weights")), "s8"),
        (Matmul("s8:u8:s32", zero_points=grouped("s32", "weights")), "f64"),
    ],
)
def test_the_narrowest_type_that_is_exact_enough(case, arithmetic):
    (gemm,), _ = plan(case)
    assert ("tf32" if gemm.mode.tf32 else gemm.a.dtype) == arithmetic


@pytest.mark.parametrize(
    ("case", "sums"),
    [
        (Matmul("u8:s8:s32"), {"a_sums"}),
        (Matmul("s8:s8:s32", zero_points={"weights": Param(1)}), {"b_sums"}),
        (Matmul("u8:u8:s32"), {"a_sums", "b_sums"}),
    ],
)
def test_zero_points_stay_on_s8_units(case, sums):
    gemms, booked = plan(case)
    assert [gemm.a.dtype for gemm in gemms] == ["s8"] * (1 + len(sums))
    assert {name for name in booked if name.endswith("sums")} == sums


@pytest.mark.parametrize("dim", "MNK")
@pytest.mark.parametrize("layouts", ["ab:ba:ab", "ba:ab:ab", "ab:ab:ba", "ab:Ab8a:Ab8a"])
@pytest.mark.parametrize("types", ["bf16:bf16:bf16", "u8:s8:s32", "s8:s8:s32"])
@pytest.mark.parametrize("size", [259, 264])
def test_scratch_never_shrinks_as_a_runtime_dim_grows(types, layouts, dim, size):
    case = Matmul(types, layouts, bias=BIAS if types[0] == "b" else None)
    sizes = []
    for extent in (1, 2, 3, 4, 7, 8, 9, 16, 255, 256, 257, 272):
        shape = "{M}x{K}:{K}x{N}".format(**dict.fromkeys("MNK", size) | {dim: extent})
        pd = replace(case, runtime=dim).pd(ENGINE, shape)
        actual = {name: desc for name, desc in case.descs(shape).items() if name in case.MAIN}
        sizes.append(pd.desc("scratchpad", **actual).size)
    assert sizes == sorted(sizes)


def test_runtime_rows_need_no_scratch_for_an_aligned_layer():
    assert plan(Matmul("bf16:bf16:bf16", "ab:ba:ab", bias=BIAS, runtime="M"))[1] == set()
