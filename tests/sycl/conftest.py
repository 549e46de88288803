"""These tests are for the sycl engine alone."""

import importlib

import pytest


@pytest.fixture(scope="module")
def dpctl(engine):
    """Imported once the engine has named the CPU driver."""
    importlib.import_module("dpctl.memory")
    importlib.import_module("dpctl.program")
    return importlib.import_module("dpctl")


@pytest.fixture(scope="module")
def device(dpctl, engine):
    return dpctl.get_devices()[engine.index]


@pytest.fixture(scope="module")
def foreign_queue(dpctl, device):
    """On the engine's device, in a context of its own."""
    return dpctl.SyclQueue(dpctl.SyclContext([device]), device)
