"""The last rows of tensors that have more than 2**31 elements. The rest of each is zeros."""

import math

import numpy as np
import pytest

import onedpy as od
from tests.support import implementations, window

pytestmark = [pytest.mark.huge, pytest.mark.engines("cuda")]

MD, WIDTH = od.MemoryDesc, 128
ROWS = 2**31 // WIDTH + 4096
X, ROW = MD((ROWS, WIDTH), "f16"), np.arange(WIDTH) % 5 - 1.0
POWERS = np.exp(ROW)


def last_row(memory):
    *_, width = dims = memory.desc.dims
    row = MD((width,), memory.desc.dtype)
    return window(memory, row, (math.prod(dims) // width - 1) * row.size)


def check_last_row(pd, stream, expected, **last_rows):
    args = {name: od.Memory(pd.desc(name), pd.engine) for name in pd.args}
    for name, values in last_rows.items():
        last_row(args[name]).write(values)
    for each in implementations(pd):
        last_row(args["dst"]).write(np.full(np.shape(expected), np.nan))
        each.create().execute(stream, args)
        got = last_row(args["dst"]).numpy()
        np.testing.assert_allclose(got, expected, rtol=2**-9, err_msg=each.impl)


def test_softmax(engine, stream):
    check_last_row(od.softmax_pd(engine, X, X), stream, POWERS / POWERS.sum(), src=ROW)


def test_layer_norm(engine, stream):
    pd = od.layer_norm_pd(engine, X, X, residual_md=X)
    check_last_row(pd, stream, (ROW - ROW.mean()) / ROW.std(), src=ROW, residual=ROW)


@pytest.mark.parametrize("dims", [(ROWS, 1), (1, WIDTH), (1, 1)], ids=str)
def test_reduction(engine, stream, dims):
    pd = od.reduction_pd(engine, X, MD(dims, "f32"), alg="sum")
    check_last_row(pd, stream, ROW if dims[1] == WIDTH else [ROW.sum()], src=ROW)


def test_rotary(engine, stream):
    pd, ones = od.rotary_pd(engine, X, MD((1, WIDTH // 2), "f32"), X), np.ones(WIDTH // 2)
    check_last_row(pd, stream, 2 * ROW, src=ROW, cos=2 * ones)


def test_scatter(engine, stream):
    pd = od.scatter_pd(engine, MD((1, WIDTH), "f16"), MD((1,), "s32"), X)
    check_last_row(pd, stream, ROW, src=ROW, indices=[ROWS - 1])


@pytest.mark.parametrize(("queries", "keys"), [(1, 4096), (4096, 1)], ids=["cache", "queries"])
def test_attention(engine, stream, queries, keys):
    query, cache = (MD((ROWS // 4096, 1, n, WIDTH), "f16") for n in (queries, keys))
    pd = od.attention_pd(engine, query, cache, cache, query)
    check_last_row(pd, stream, ROW, query=4 * ROW, key=4 * ROW, value=ROW)
