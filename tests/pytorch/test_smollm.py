"""A real model, in every scheme."""

import re

import pytest

from onedpy.torch import SCHEMES
from tests.pytorch.support import SMOLLM, example
from tests.support.harness import run_python

MODEL = example["MODEL"]
SHARES = dict.fromkeys(("w4a16", "mxfp4", "w4a8", "w4a8_fp8"), 0.14) | {"nvfp4": 0.143}
"""The most that a 4-bit scheme may take of f32's size. The scales of nvfp4 take half a bit."""


@pytest.mark.slow
@pytest.mark.engines("cpu")
def test_smollm(engine):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(MODEL, "config.json")
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be fetched: {error}")
    code = f"""
        import runpy, sys
        sys.argv[1:] = ["--tokens=8"]
        runpy.run_path({str(SMOLLM)!r}, run_name="__main__")
        """
    # Idle OpenMP threads spin, which starves the run when other tests hold the cores.
    output = run_python(code, env={"OMP_WAIT_POLICY": "PASSIVE"}, timeout=600).stdout
    rows = re.findall(r"^(\w+) +([\d. ]+)\n +(.*)", output, re.MULTILINE)
    assert [name for name, *_ in rows] == ["f32", *SCHEMES]
    float_perplexity, _, float_megabytes, _ = map(float, rows[0][1].split())
    for name, figures, answer in rows[1:]:
        perplexity, simulated, megabytes, _ = map(float, figures.split())
        assert perplexity == pytest.approx(simulated, rel=0.03)
        assert perplexity < 2 * float_perplexity
        assert megabytes < float_megabytes * SHARES.get(name, 0.26)
        assert "sky" in answer
