import pytest


@pytest.fixture
def hopper_only(engine):
    if engine.device.capability != (9, 0):
        pytest.skip(f"{engine.name} is not a Hopper card")
