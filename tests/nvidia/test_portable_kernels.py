"""The portable kernels compile with NVRTC for each generation of card. No GPU is needed."""

import numpy as np
import pytest

import onedpy as od
from onedpy.backends.gpu.convolution.implementation import convolutions
from onedpy.backends.gpu.device import KernelDevice
from onedpy.backends.gpu.portable.box import bit_strides
from onedpy.backends.gpu.portable.gemv import GemvMatmul
from onedpy.backends.gpu.portable.implementations import PORTABLE
from onedpy.backends.gpu.portable.matmul import GenericMatmul
from onedpy.backends.gpu.portable.tiled import TiledMatmul

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")

from onedpy.backends.nvidia import nvrtc
from onedpy.backends.nvidia.device import CudaDevice

ARCHITECTURES = ["sm_75", "sm_80", "sm_90a", "sm_100"]
ELF = b"\x7fELF"
MD = od.MemoryDesc


class Compiler(KernelDevice):
    """A device that can build kernels, and nothing else."""

    kind = "cuda"
    dialect = nvrtc.DIALECT
    allocate = upload = download = synchronize = queue = copy = launch = versions = None

    def __init__(self, arch):
        super().__init__(0)
        self.arch = arch
        self.built = []

    def load(self, binary, source):
        return None

    def compile(self, source):
        assert nvrtc.cubin(source.text, self.arch, nvrtc.NO_FMA).startswith(ELF)
        self.built.append(source.name)

    def implementations(self, kind):
        lists = PORTABLE | {"convolution": convolutions([GenericMatmul])}
        return lists.get(kind, [GemvMatmul, GenericMatmul])


def compiler(arch):
    engine = object.__new__(od.Engine)
    engine.device = Compiler(arch)
    return engine


def dynamic(**options):
    return od.Attr(scales={"dst": od.Scales(dynamic=True, **options)})


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_kernel_compiles(arch):
    engine, dims = compiler(arch), (300, 512)
    src = MD(dims, "bf16")
    od.reorder_pd(engine, MD(dims, "s8"), MD(dims, "s8", "col4_4r2_8c")).create()
    od.reorder_pd(engine, src, MD(dims, "f8_e4m3"), dynamic(axes=(0,))).create()
    od.reorder_pd(engine, src, MD(dims, "s4"), dynamic(axes=(1,), dtype="f16")).create()
    attr = od.Attr(
        scales={"weights": od.Scales(3, groups=(32, 1), dtype="e8m0")},
        post_ops=[od.Eltwise("gelu_erf"), od.Sum(), od.Binary("max", MD((1, 70), "f64"))],
    )
    weights = MD((8, 512, 70), "f4_e2m1")
    od.grouped_matmul_pd(engine, src, weights, MD((300, 70), "f8_e5m2"), attr).create()
    od.matmul_pd(engine, MD((1, 512), "f16"), MD((512, 64), "u4"), MD((1, 64), "f16")).create()
    expected = ["reorder", "quantize", "amax", "amax", "reorder", "matmul", "gemv"]
    assert engine.device.built == expected


@pytest.mark.parametrize("types", [("s8", "s8"), ("bf16", "bf16"), ("bf16", "u4")])
def test_both_tiles_for_experts_compile_without_spills(types, monkeypatch, no_spills):
    engine = compiler("sm_75")
    monkeypatch.setattr(engine.device, "implementations", lambda kind: [TiledMatmul])
    src, weights = MD((od.RUNTIME, 256), types[0]), MD((4, 256, 40), types[1], "any")
    od.grouped_matmul_pd(engine, src, weights, MD((od.RUNTIME, 40), "bf16")).create()
    assert engine.device.built == ["tiled", "tiled"]


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_indexing_kernels_compile(arch):
    engine, picks = compiler(arch), MD((30, 8), "s64")
    od.top_k_pd(engine, MD((30, 128), "bf16"), MD((30, 8), "f32"), picks, softmax="top").create()
    od.top_k_pd(engine, MD((30, 9000), "f64"), MD((30, 8), "f64"), picks, softmax="all").create()
    od.route_pd(engine, picks, experts=128).create()
    od.gather_pd(engine, MD((240, 64), "bf16"), picks, MD((30, 64), "bf16")).create()
    assert engine.device.built == ["top_k", "top_k", "top_k", "route", "gather"]


@pytest.mark.parametrize("arch", ["sm_75", "sm_100"])
def test_the_images_kernels_compile(arch):
    engine, x = compiler(arch), MD((2, 64, 128, 128), "bf16", "nhwc")
    engine.device.arrivals = CudaDevice.arrivals
    od.group_norm_pd(engine, x, x, od.Attr(post_ops=[od.Eltwise("silu")]), groups=32).create()
    od.pooling_pd(engine, x, x, alg="max", kernel=3, strides=1, padding=1).create()
    od.convolution_pd(engine, x, MD((64, 64, 3, 3), "bf16", "any"), x, padding=1).create()
    assert engine.device.built == ["clear", "image_norm", "windows", "unfold", "matmul"]


@pytest.mark.parametrize("arch", ["sm_75", "sm_100"])
def test_the_layers_kernels_compile(arch):
    engine, x, heads = compiler(arch), MD((3, 70000), "bf16"), MD((1, 2, 300, 64), "f16")
    od.softmax_pd(engine, x, x).create()
    od.layer_norm_pd(engine, heads, MD(heads.dims, "f8_e4m3"), dynamic(axes=(0, 1, 2))).create()
    od.attention_pd(engine, heads, heads, heads, heads, causal=True).create()
    od.rotary_pd(engine, heads, MD((300, 32), "f32"), heads).create()
    od.scatter_pd(engine, heads, MD((300,), "s64"), heads).create()
    expected = ["rows", "rows", "rows", "attention", "attention_merge", "rotary", "scatter"]
    assert engine.device.built == expected


@pytest.mark.parametrize(
    "describe",
    [
        lambda e, x: od.softmax_pd(e, x, x),
        lambda e, x: od.softmax_pd(e, x, x, axis=0),
        lambda e, x: od.layer_norm_pd(e, x, x.with_dtype("s8"), dynamic(axes=(0,))),
        lambda e, x: od.reduction_pd(e, x, MD((1, 1), "f32"), alg="sum"),
    ],
)
def test_a_longer_row_needs_no_less_scratch(describe):
    pd = describe(compiler("sm_80"), MD((od.RUNTIME, od.RUNTIME), "bf16"))
    lengths = 1, 8, 4096, 4097, 8192, 70000
    sizes = [[pd.desc("scratchpad", src=MD((m, n), "bf16")).size for n in lengths] for m in lengths]
    assert all((np.diff(sizes, axis=axis) >= 0).all() for axis in range(2))


def test_source_does_not_depend_on_sizes():
    engine = compiler("sm_80")
    for m in (3, 17, 64, 1000, 4099):
        od.reorder_pd(engine, MD((m, 384), "f32"), MD((m, 384), "s8"), dynamic(axes=(0,))).create()
        od.matmul_pd(engine, MD((m, 384), "s8"), MD((384, m), "s8"), MD((m, m), "s32")).create()
    assert engine.device.built == ["quantize", "matmul"]


def test_a_far_inner_block_does_not_hide_the_near_ones_after_it():
    """Rows of a col32_2r_4r4 tile have strides 32, 256, 512, 64 and 128."""
    rows = [
        bit for _, bit in bit_strides(MD((64, 64), "s8", "col32_2r_4r4")) if bit and bit.dim == 0
    ]
    assert [bit.position for bit in rows] == [0, 3, 4, 1, 2]


def test_a_compiler_error_carries_the_log():
    with pytest.raises(od.BackendError, match="undeclared_name"):
        nvrtc.cubin('extern "C" __global__ void k() { undeclared_name(); }', "sm_80")
