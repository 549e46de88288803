"""The real rocBLAS, MIOpen and hipBLASLt accept our calls, and launch kernels on our arguments."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from onedpy.backends.amd.vendor import HANDLE_BYTES
from tests.amd import rejections
from tests.amd.real.drive import PATHS
from tests.support.harness import ROOT

GENERATED = ("reorder", "matmul")


@pytest.fixture(scope="module")
def report(rocm, compiler, tmp_path_factory):
    """report(card) is what drive.py saw, under a copy of ROCm whose runtime is the stand-in."""
    root = tmp_path_factory.mktemp("rocm")
    (root / "lib").mkdir()
    for path in (*rocm.iterdir(), *(rocm / "lib").iterdir()):
        if path.name not in ("lib", "libamdhip64.so"):
            (root / path.relative_to(rocm)).symlink_to(path)
    source = Path(__file__).with_name("stand_in.cpp")
    subprocess.run(
        [*compiler, "-shared", "-fPIC", source, "-o", root / "lib/libamdhip64.so"], check=True
    )

    @functools.cache
    def report(card):
        path = root / f"{card}.json"
        env = os.environ | {"ROCM_PATH": str(root), "STAND_IN_ARCH": card}
        command = [sys.executable, "-m", "tests.amd.real.drive", path]
        subprocess.run(command, cwd=ROOT, env=env, check=True)
        return json.loads(path.read_text())

    return report


@pytest.mark.parametrize(
    ("card", "impl", "name"),
    [(card, impl, name) for card in PATHS for impl, paths in PATHS[card].items() for name in paths],
)
def test_kernels_are_launched(rocm, report, card, impl, name):
    if not any((rocm / "lib" / impl).rglob(f"*{card}*")):
        pytest.skip(f"this {impl} was built without kernels for {card}")
    path, seen = PATHS[card][impl][name], report(card)[f"{impl} {name}"]
    assert "error" not in seen
    kernels = seen["kernels"]
    assert sum(kernel.startswith(("Op2dTensor", "MIOpen")) for kernel in kernels) == path.miopen
    assert sum(kernel in GENERATED for kernel in kernels) == path.generated
    assert len(kernels) > path.miopen + path.generated
    assert seen["unused"] == []


@pytest.mark.parametrize("name", rejections.ACCEPTED | rejections.REJECTED)
def test_the_real_libraries_reject_what_the_doubles_do(report, name):
    assert (name in report("gfx90a")["accepted"]) == (name in rejections.ACCEPTED)


@pytest.mark.parametrize(("card", "wave"), [("gfx90a", 64), ("gfx942", 64), ("gfx1201", 32)])
def test_device_properties_are_read_where_the_header_puts_them(report, card, wave):
    assert report(card)["card"] == ["Stand-in", card, f"#define WAVE {wave}"]


@pytest.mark.parametrize("card", PATHS)
def test_a_matmul_runs_whichever_cards_the_libraries_were_built_for(report, card):
    seen = report(card)["default"]
    assert seen["kernels"]
    assert seen["unused"] == []


def test_the_trial_allocation_covers_a_hipblaslt_handle(report):
    assert 0 < report("gfx90a")["handle bytes"] <= HANDLE_BYTES


def test_without_a_device_the_engine_says_so(rocm):
    code = "import onedpy as od\ntry: od.Engine('hip')\nexcept od.BackendError as e: print(e)"
    env = os.environ | {"HIP_VISIBLE_DEVICES": "-1"}
    said = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=env, text=True)
    assert "finds no AMD GPU" in said
