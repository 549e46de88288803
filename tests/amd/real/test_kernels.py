"""The generated kernels compile with the real hipRTC.

By default, one of each kind. If DOUBLE_SOURCES names the folder in which a run over the doubles
left its sources, then all of those too.
"""

import os
import re
import struct
from pathlib import Path

import pytest

import onedpy as od
from onedpy.backends.amd import hiprtc, runtime
from onedpy.backends.gpu.device import KernelDevice
from onedpy.backends.gpu.portable.gemv import GemvMatmul
from onedpy.backends.gpu.portable.implementations import PORTABLE
from onedpy.backends.gpu.portable.matmul import GenericMatmul
from onedpy.backends.gpu.portable.tiled import TiledMatmul
from onedpy.primitives.formulas import ELTWISE, INTERNAL
from tests.amd.cases import BOTH, MX
from tests.support import (
    Attention,
    Eltwise,
    GroupedMatmul,
    LayerNorm,
    Matmul,
    Param,
    Reduction,
    Reorder,
    Rotary,
    Scatter,
    Side,
    Softmax,
    Sum,
)

AMDGPU = 224
MACHINES = {"gfx90a": 0x3F, "gfx942": 0x4C, "gfx950": 0x4F, "gfx1201": 0x4E}
"""As ELF's flags name them."""
INSTINCT = ("gfx90a", "gfx942", "gfx950")
EVERY_ELTWISE = [Eltwise(alg, 0.5, 2.0) for alg in ELTWISE if alg not in INTERNAL]
CASES = {
    "col32": Reorder("s8:s8", "ab:col32"),
    "col4_4r2_8c": Reorder("f16:s8", "ba:col4_4r2_8c", scales={"dst": Param(1)}),
    "col32_2r_4r4": Reorder("s32:f8_e4m3fnuz", "col32_2r_4r4:ab"),
    "rows": Reorder("bf16:f8_e4m3", scales={"dst": Param(0, dynamic=True)}),
    "mx": Reorder("f32:f4_e2m1", scales={"dst": Param(BOTH, "e8m0", (1, 32), dynamic=True)}),
    "columns": Reorder("f64:s4", scales={"dst": Param(1, "f16", dynamic=True)}),
    "integers": Matmul("u8:s4:s32", zero_points={"src": Param(), "weights": Param(1)}),
    "mx-matmul": Matmul("f8_e5m2:f4_e2m1:bf16", scales=MX, post_ops=[Sum()]),
    "f32-formulas": Matmul("f16:f16:f16", post_ops=EVERY_ELTWISE),
    "f64-formulas": Matmul("f64:f64:f64", post_ops=EVERY_ELTWISE),
    "experts": GroupedMatmul("bf16:f32:bf16", bias=Param()),
    "few-rows": GroupedMatmul("f16:s4:f16", "ab:any:ab", scales={"weights": Param((0, 2))}),
    "softmax": Softmax("bf16:f32", log=True),
    "norm": LayerNorm(
        "bf16:f8_e4m3", gamma="bf16", residual="bf16", scales={"dst": Param(0, dynamic=True)}
    ),
    "reduction": Reduction("f64:f64", alg="norm_lp_sum", p=3),
    "attention": Attention(
        "f16:s8:s8:f16",
        scales=dict.fromkeys(("key", "value"), Param((0, 1, 2))),
        window=100,
        softcap=30,
        mask=Side("QK"),
        sinks="f32",
        key_lengths=True,
    ),
    "rotary": Rotary("bf16:f32:bf16", positions=Side("b", "s64")),
    "scatter": Scatter("f32:s8", indices=Side("a", "s32"), scales={"dst": Param(0, dynamic=True)}),
}
SHAPES = {
    Reorder: "300x2048",
    Matmul: "70x256:256x40",
    GroupedMatmul: "60x256:4x256x40",
    Softmax: "3x70000",
    LayerNorm: "300x2048",
    Reduction: "300x2048:1x2048",
    Attention: "2x8x3x128:2x5000",
    Rotary: "8x5x128:99x64",
    Scatter: "5x128:99",
}


def compile_for(arch, source):
    if arch in ("gfx950", "gfx1201") and runtime.version() < (6, 4):
        pytest.skip(f"this hipRTC is older than {arch}")
    image = hiprtc.code_object(source, arch)
    machine, flags = struct.unpack_from("<H28xI", image, 18)
    assert (machine, flags & 0xFF) == (AMDGPU, MACHINES[arch])
    # In the kernel's metadata, which is MessagePack, a small integer is its own byte.
    wavefront = re.search(rb"\.wavefront_size(.)", image, re.DOTALL)[1][0]
    assert source.startswith(f"#define WAVE {wavefront}\n")
    return image


class Compiler(KernelDevice):
    kind = "hip"
    allocate = upload = download = synchronize = queue = copy = launch = versions = None

    def __init__(self, arch):
        super().__init__(0)
        self.arch, self.dialect = arch, hiprtc.dialect(64 if arch in INSTINCT else 32)
        self.count = 0

    def load(self, binary, source):
        return None

    def compile(self, source):
        compile_for(self.arch, source.text)
        self.count += 1

    def implementations(self, kind):
        return (PORTABLE | {"matmul": (GemvMatmul, TiledMatmul, GenericMatmul)})[kind]


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
@pytest.mark.parametrize("arch", MACHINES)
def test_each_kind_of_kernel(hip, arch, case):
    engine = object.__new__(od.Engine)
    engine.device = Compiler(arch)
    case.pd(engine, SHAPES[type(case)]).create()
    assert engine.device.count


@pytest.mark.parametrize("types", ["s8:s8:bf16", "bf16:u4:bf16", "f32:f32:f32"])
@pytest.mark.parametrize("arch", MACHINES)
def test_both_tiles_for_experts_keep_everything_in_registers(hip, arch, types, monkeypatch):
    engine, images = object.__new__(od.Engine), []
    engine.device = Compiler(arch)
    monkeypatch.setattr(
        engine.device, "compile", lambda s: images.append(compile_for(arch, s.text))
    )
    GroupedMatmul(types, "ab:any:ab", runtime="M").pd(engine, "9x256:4x256x40", "tiled").create()
    assert [b".private_segment_fixed_size\0" in image for image in images] == [True, True]


def kept_sources():
    folder = os.environ.get("DOUBLE_SOURCES")
    texts = {path.read_text("utf-8") for path in Path(folder).glob("*.hip")} if folder else ()
    return sorted(text for text in texts if text.startswith("#define WAVE 64\n"))


KEPT = kept_sources()


@pytest.mark.parametrize("index", range(len(KEPT)))
@pytest.mark.parametrize("arch", INSTINCT)
def test_every_kernel_of_the_suite(hip, arch, index):
    compile_for(arch, KEPT[index])
