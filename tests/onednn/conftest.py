"""Fixtures that put one problem to real oneDNN and to onedpy."""

import importlib.metadata
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import onedpy as od
from tests.onednn import dnnl
from tests.onednn.constructors import sources


@pytest.fixture(scope="session")
def onednn():
    """Calls a function of `dnnl` in oneDNN's process, away from dpctl's SYCL runtime."""
    try:
        importlib.metadata.distribution("onednn")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("real oneDNN is not installed: pip install onednn")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


@pytest.fixture
def agree(onednn, engine, stream, cpu):
    """Asserts that every implementation gives oneDNN's outputs: its bytes, unless `tolerance`.

    Each argument is (desc, values), or a desc alone for an output that starts as zeros.
    `primitive` is a name and options. By default it is a matmul if there are weights, or a reorder.
    Each library chooses its own layout for an input whose tag is "any".
    """

    def agree(attr=None, tolerance=None, primitive=None, **arguments):
        kind, options = primitive or ("matmul" if "weights" in arguments else "reorder", {})
        attr = attr or od.Attr()
        descs, plain = {}, {}
        for name, given in arguments.items():
            descs[name], values = (given, None) if isinstance(given, dnnl.Desc) else given
            memory = od.Memory(descs[name].without_any().in_onedpy(), cpu)
            plain[name] = memory if values is None else memory.write(values)
        data = {name: memory.read_bytes().tobytes() for name, memory in plain.items()}
        expected = onednn(dnnl.run, kind, options, descs, data, attr)
        assert any(expected["dst"]), "a result of zeros proves nothing"

        mds = {name: desc.in_onedpy() for name, desc in descs.items()}
        given = {f"{name}_md": mds[name] for name in ("bias", "gamma", "beta") if name in mds}
        main = [mds[name] for name in ("src", "weights", "dst") if name in mds]
        if kind in ("concat", "sum"):
            main[0] = [mds[name] for name in sources(mds)]
        pd = getattr(od, f"{kind}_pd")(engine, *main, attr, **given, **options)
        while pd is not None:
            memories = {
                name: od.Memory(pd.desc(name), engine).write(plain[name].numpy())
                if descs[name].tag == "any"
                else od.Memory(mds[name], engine).write_bytes(data[name])
                for name in mds
            }
            pd.create().execute(stream, memories)
            for name in {"dst", "dst_scales"} & set(mds):
                theirs = od.Memory(mds[name], cpu).write_bytes(expected[name])
                _assert_same(memories[name], theirs, tolerance, f"{name} of {pd.impl}")
            pd = pd.next_impl()

    return agree


def _assert_same(ours, theirs, tolerance, what):
    if tolerance is None:
        np.testing.assert_array_equal(ours.read_bytes(), theirs.read_bytes(), what)
    else:
        ours, theirs = (memory.numpy().astype(np.float64) for memory in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=what)
