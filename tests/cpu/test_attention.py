"""Attention on every instruction set, at sizes that cross each block, panel and split of a task."""

import itertools

import numpy as np
import pytest

import onedpy as od
from onedpy.runtime.threads import processors
from tests.support import Attention, Param, Side, Trial, check

MD = od.MemoryDesc
CACHED = Attention("f32:f32:f32:f32", causal=True, key_lengths=True, runtime="BHGQK")


def test_each_height_of_the_decoding_tile(cpu, impl):
    shapes = (f"1x{heads}x1x80:1x150" for heads in (1, 2, 3, 5, 16, 17))
    check(cpu, CACHED, *shapes, impl=impl)


@pytest.mark.parametrize("threads", [1, 7])
def test_blocks_of_several_panels_and_keys_in_many_splits(cpu, impl, threads):
    od.set_num_threads(threads)
    shapes = "4x8x150x16:2x290", "1x3x1x16:1x9000", "1x3x30x16:1x3000"
    check(cpu, CACHED.but(window=2100), *shapes, impl=impl)
    check(cpu, CACHED.but(window=100), shapes[0], impl=impl)


def test_heads_longer_than_the_microkernels_block(cpu, impl):
    check(cpu, CACHED, "1x2x40x1024:1x140x259", "1x2x1x1023:1x70x1024", impl=impl)


def test_a_quantised_cache_whose_keys_are_contiguous(cpu, impl):
    per_token = dict.fromkeys(("key", "value"), Param((0, 1, 2)))
    case = Attention("f32:s8:f8_e4m3:f32", ":abdc:abdc:", scales=per_token, mask=Side("1HQK"))
    shapes = "2x4x1x24:2x300", "2x4x37x24:2x300"
    check(cpu, case.but(key_lengths=True, runtime="Q"), *shapes, impl=impl)


@pytest.mark.parametrize("queries", [1, 70])
def test_batch_invariant_bits_do_not_depend_on_the_threads(cpu, best, queries):
    case, results = CACHED.but(options={"batch_invariant": True}), set()
    for threads in (1, 9):
        od.set_num_threads(threads)
        trial = Trial(cpu, case, f"1x4x{queries}x64:1x3000")
        results.add(trial.run(pd := trial.pd(best), pd.create())["dst"].tobytes())
    assert len(results) == 1


def test_scratch_grows_with_every_dim_but_not_with_the_scores(cpu, best):
    od.set_num_threads(8)
    free = MD((od.RUNTIME,) * 3 + (64,), "f32")
    pd = od.attention_pd(cpu, *[free] * 4, od.Attr(scratchpad="user"), impl=best)

    def size(batches, heads, shared, queries, keys):
        query, cache = (
            MD((batches, heads, queries, 64), "f32"),
            MD((batches, shared, keys, 64), "f32"),
        )
        return pd.desc("scratchpad", query=query, key=cache).size

    extents = (1, 3), (4, 12), (1, 4), (1, 5, 70, 10**5), (1, 200, 10**5)
    sizes = np.reshape([size(*dims) for dims in itertools.product(*extents)], [*map(len, extents)])
    assert all((np.diff(sizes, axis=axis) >= 0).all() for axis in range(sizes.ndim))
    assert sizes.max() < max(8, processors()) << 20


def test_only_tiny_problems_run_in_numpy(cpu, best):
    tiny, long = (MD((1, 2, n, 8), "f32") for n in (4, 512))
    assert od.attention_pd(cpu, *[tiny] * 4).impl == "cpu:small"
    assert od.attention_pd(cpu, *[long] * 4).impl == best
    assert od.attention_pd(cpu, *[tiny] * 4, od.Attr(batch_invariant=True)).impl == best
