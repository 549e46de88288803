"""Seeded random problems. Each is a new kernel, so the reference alone gets many more."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support import check
from tests.support.strategies import FAMILIES, matmuls, reorders

PROBLEMS = {family: matmuls(family) for family in FAMILIES} | {"reorder": reorders()}


@pytest.mark.parametrize("kind", PROBLEMS)
@settings(max_examples=8, phases=[Phase.generate])  # shrinking would compile for minutes
@given(data=st.data())
def test_every_implementation(engine, kind, data):
    check(engine, *data.draw(PROBLEMS[kind]))


@pytest.mark.engines("cpu")
@pytest.mark.parametrize("kind", PROBLEMS)
@settings(max_examples=50)
@given(data=st.data())
def test_the_reference(engine, kind, data):
    check(engine, *data.draw(PROBLEMS[kind]), impl="ref")
