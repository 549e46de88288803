"""What is particular to Hopper's attention. tests/engines checks its results."""

import numpy as np
import pytest

import onedpy as od

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")

from onedpy.backends.nvidia import nvrtc
from tests.nvidia.cards import PLANNER

MD = od.MemoryDesc
PER_TOKEN = od.Attr(dict.fromkeys(("key", "value"), od.Scales(7)))


def describe(batch, queries, keys, size=128, cache="bf16", attr=None, engine=PLANNER, **options):
    query, key = MD((batch, 32, queries, size), "bf16"), MD((batch, 8, keys, size), cache)
    return od.attention_pd(engine, query, key, key, query, attr, **options)


def sources(pd):
    steps = (getattr(step, "prefill", step) for step in pd.resolved.nominal.steps)
    return [getattr(step, "kernel", step).source for step in steps]


@pytest.mark.parametrize(
    ("pd", "kernels"),
    [
        (describe(1, 1, 4096, causal=True, key_lengths=True), ["attention_decode"]),
        (describe(32, 2, 500, 80, "s8", PER_TOKEN, window=9, softcap=3), ["attention_decode"]),
        (describe(1, 1, 70000, 256), ["attention_decode", "attention_merge"]),
        (describe(1, 900, 900, causal=True, key_lengths=True), ["attention_prefill"]),
        (
            describe(1, 900, 900, 256, "f8_e4m3", mask_md=MD((900,), "f32")),
            ["reorder", "reorder", "attention_prefill"],
        ),
    ],
)
def test_each_shape_gets_its_kernels_and_they_compile(pd, kernels):
    assert pd.impl == "cuda:sm90"
    assert [source.name for source in sources(pd)] == kernels
    for source in sources(pd):
        assert nvrtc.cubin(source.text, "sm_90a", nvrtc.NO_FMA).startswith(b"\x7fELF")


@pytest.mark.parametrize("cache", ["bf16", "f8_e4m3"])
def test_a_scratchpad_for_the_largest_shape_serves_every_smaller_one(cache):
    pd = describe(od.RUNTIME, od.RUNTIME, od.RUNTIME, cache=cache)
    extents = (1, 3, 40, 300), (1, 4, 20, 200), (1, 300, 5000, 99999)
    sizes = np.zeros([4] * 3)
    for index in np.ndindex(sizes.shape):
        batch, queries, keys = (along[i] for along, i in zip(extents, index, strict=True))
        query, key = MD((batch, 32, queries, 128), "bf16"), MD((batch, 8, keys, 128), cache)
        sizes[index] = pd.desc("scratchpad", query=query, key=key).size
    assert sizes.max() > 0
    assert all((np.diff(sizes, axis=axis) >= 0).all() for axis in range(3))


@pytest.mark.engines("cuda")
@pytest.mark.parametrize("change", [37, -37])
def test_the_launch_just_before_may_change_the_length(engine, stream, hopper_only, change):
    """The kernel starts early, on the length that it finds then."""
    steps, pd = 20, describe(1, 1, 2048, engine=engine, key_lengths=True)
    args = {name: od.Memory(pd.desc(name), engine) for name in pd.args}
    lengths, results = (
        args["key_lengths"],
        [od.Memory(pd.desc("dst"), engine) for _ in range(steps)],
    )
    values = np.random.default_rng(0).integers(0, 2, (2048, 128))
    args["value"].write(np.broadcast_to(values, args["value"].shape))
    add = od.eltwise_pd(engine, lengths.desc, lengths.desc, alg="linear", alpha=1, beta=change)
    with stream.capture() as recording:
        for result in results:
            add.create().execute(stream, {"src": lengths, "dst": lengths})
            pd.create().execute(stream, args | {"dst": result})
    lengths.write(800)
    recording.replay(stream)
    stream.wait()
    for step, result in enumerate(results, 1):
        mean = values[: 800 + step * change].mean(0)
        np.testing.assert_allclose(result.numpy()[0, 0, 0].astype(float), mean, 2**-8)
