"""The examples and the manual's code run, and print what they promise."""

import os
import re
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest

import onedpy as od
from onedpy.cli.reference.formats import FORMATS
from tests.support.harness import ROOT, run_python

pytestmark = pytest.mark.slow

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def run_example(name, *arguments):
    path = f"examples/{name}.py"
    argv = [path, *arguments]
    code = f"import runpy, sys; sys.argv = {argv!r}; runpy.run_path({path!r}, run_name='__main__')"
    return run_python(code).stdout


def code_of(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    return "\n".join(blocks)


PAGES = [ROOT / "README.md", *filter(code_of, sorted(ROOT.glob("docs/*.md")))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_code_runs(page):
    code = code_of(page)
    assert code
    for package in ("torch", "transformers", "dpctl"):
        if re.search(
            rf"^(import|from) (onedpy\.)?{package}\b", code, re.MULTILINE
        ) and not find_spec(package):
            pytest.skip(f"needs {package}")
    run_python(code)


@pytest.mark.parametrize("module", ["onedpy", "onedpy.torch", "onedpy.transformers"])
def test_the_manual_has_every_public_name(module):
    pages = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", pages))))
    if needed := module.partition(".")[2]:
        pytest.importorskip(needed)
    assert not set(import_module(module).__all__) - words


def test_the_manuals_picture_of_the_col32_orders(cpu):
    page = (ROOT / "docs" / "memory.md").read_text("utf-8")
    tables = re.findall(r"^(col\w+) +(c0 .*)\n((?:  r.*\n)+)", page, re.MULTILINE)
    assert len(tables) == 3
    for order, heads, rows in tables:
        memory = od.Memory(od.MemoryDesc((32, 64), "s32", order), cpu)
        offsets = memory.write_bytes(np.arange(32 * 64, dtype="i4")).numpy()
        columns = [int(column) for column in re.findall(r"\d+", heads)]
        for line in rows.splitlines():
            row, *drawn = map(int, re.findall(r"\d+", line))
            assert offsets[row, columns].tolist() == drawn, (order, row)


@pytest.mark.engines("cpu", "cuda")
def test_quantized_layer(engine):
    output = run_example("quantized_layer", f"--engine={engine.kind}")
    assert re.search(rf"^implementation +{engine.kind}:\w+", output, re.MULTILINE)
    assert re.search(r"^time +[\d,.]+ us", output, re.MULTILINE)
    error = float(re.search(r"([\d.]+)% against float64", output)[1]) / 100
    assert 0 < error < FORMATS["bf16"].epsilon / 2


def pretrained(name, variable):
    """The variable may name a folder that holds the model, for a machine with no network."""
    hub = pytest.importorskip("huggingface_hub")
    if variable not in os.environ:
        try:
            hub.hf_hub_download(name, "config.json")
        except OSError as error:
            pytest.skip(f"{name} cannot be fetched: {error}")
    return os.environ.get(variable, name)


@pytest.mark.engines("cpu", "cuda")
def test_resnet(engine):
    pytest.importorskip("skimage")
    model = pretrained("microsoft/resnet-50", "RESNET_DIR")
    output = run_example("resnet", f"--model={model}", f"--engine={engine.kind}")
    cosines, classes = zip(
        *re.findall(r"^(\d\.\d{4})  \w+: (.*)", output, re.MULTILINE), strict=True
    )
    assert classes == ("Egyptian cat", "espresso", "missile", "tripod")
    assert all(0.98 <= float(cosine) <= 1 for cosine in cosines)


@pytest.mark.engines("cpu", "cuda")
def test_minilm(engine):
    torch = pytest.importorskip("torch")
    if engine.kind == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    model = pretrained(MINILM, "MINILM_DIR")
    output = run_example("minilm", model, f"--engine={engine.kind}")
    cosines = [float(text) for text in re.findall(r"^(\d\.\d{4}) ", output, re.MULTILINE)]
    assert len(cosines) == 8
    assert all(0.98 <= cosine < 1 for cosine in cosines)
    is_hopper = engine.kind == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    impl = "cuda:sm90" if is_hopper else f"{engine.kind}:"
    assert re.search(rf"^matmul +{impl}\S* in 37 layers", output, re.MULTILINE)
