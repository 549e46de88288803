import pytest


@pytest.fixture
def hopper_only(engine):
    if engine.device.capability != (9, 0):
        pytest.skip(f"{engine.name} is not a Hopper card")


@pytest.fixture(params=["sm90", "sm80"])
def family(request, engine, pytestconfig):
    """The name of each family of our own kernels that the card runs."""
    if request.param not in (kind.name for kind in engine.device.implementations("matmul")):
        pytest.skip(f"{engine.name} does not run {request.param}")
    if pytestconfig.getoption("impl") not in f"cuda:{request.param}":
        pytest.skip("--impl names another implementation")
    return request.param


@pytest.fixture
def few_blocks(engine, monkeypatch):
    """So that each persistent block takes many tiles, even of a small problem."""
    monkeypatch.setattr(engine.device, "multiprocessors", 2)


@pytest.fixture
def no_spills(monkeypatch):
    """Makes it an error for NVRTC to compile a kernel that uses local memory."""
    from onedpy.backends.nvidia import nvrtc

    strict = "--ptxas-options=--warn-on-local-memory-usage", "--ptxas-options=--warning-as-error"
    usual = (option for option in nvrtc.ALWAYS if option != "--disable-warnings")
    monkeypatch.setattr(nvrtc, "ALWAYS", (*usual, *strict, "--diag-suppress=128,177,550"))
