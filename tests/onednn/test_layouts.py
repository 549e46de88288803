"""Layouts and descriptor algebra put every element where oneDNN puts it."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onedpy as od
from tests.onednn import dnnl
from tests.onednn.dnnl import Desc


def counting(dims):
    return np.arange(1, math.prod(dims) + 1, dtype=np.float32).reshape(dims)


@st.composite
def blocked_descs(draw):
    dims = tuple(draw(st.lists(st.integers(1, 9), min_size=1, max_size=4)))
    letters = draw(st.permutations("abcd"[: len(dims)]))
    block = st.tuples(st.sampled_from([2, 3, 4, 8]), st.sampled_from(letters))
    blocks = draw(st.lists(block, max_size=3))
    blocked = {letter for _, letter in blocks}
    outer = "".join(letter.upper() if letter in blocked else letter for letter in letters)
    return Desc(dims, "f32", outer + "".join(f"{size}{letter}" for size, letter in blocks))


def assert_reads_the_same(onednn, cpu, view):
    """Number the parent's elements, and read them through the view in both libraries."""
    parent = od.Memory(view._replace(steps=()).in_onedpy(), cpu).write(counting(view.dims))
    ours = od.Memory(view.in_onedpy(), cpu, parent).numpy()
    descs = {"src": view, "dst": Desc(ours.shape, "f32")}
    data = {"src": parent.read_bytes().tobytes(), "dst": bytes(ours.nbytes)}
    theirs = np.frombuffer(
        onednn(dnnl.run, "reorder", {}, descs, data, od.Attr())["dst"], np.float32
    )
    np.testing.assert_array_equal(ours.ravel(), theirs)


@pytest.mark.parametrize(
    ("dims", "dtype", "tag"),
    [
        ((40, 35), "s8", "Ab32a"),
        ((33, 40), "s8", "Ba32b"),
        ((70, 66), "s8", "BA16a64b4a"),
        ((2, 35, 18), "bf16", "aCB16b16c2b"),
        ((2, 17, 3, 5), "f32", "aBcd16b"),
        ((2, 5, 10, 2, 3), "f16", "aBCde4c8b2c"),
        ((16, 6), "u4", "Ab8a"),
        ((6, 10), "s4", "ba"),
    ],
)
def test_reorder_into_blocks(agree, dims, dtype, tag):
    agree(src=(Desc(dims, "f32"), counting(dims) % 7 + 1), dst=Desc(dims, dtype, tag))


def test_reorder_between_strides_keeps_the_gaps(agree):
    src, dst = (
        Desc((3, 4, 5), "f32", strides=(1, 40, 4)),
        Desc((3, 4, 5), "s8", strides=(50, 11, 2)),
    )
    agree(src=(src, counting(src.dims)), dst=dst)


@settings(max_examples=150)
@given(desc=blocked_descs())
def test_bytes_of_any_tag(onednn, cpu, desc):
    md, values = desc.in_onedpy(), counting(desc.dims)
    assert (md.size, md.padded_dims) == onednn(dnnl.measure, desc)
    descs = {"src": Desc(desc.dims, "f32"), "dst": desc}
    data = {"src": values.tobytes(), "dst": bytes(md.size)}
    theirs = onednn(dnnl.run, "reorder", {}, descs, data, od.Attr())["dst"]
    assert od.Memory(md, cpu).write(values).read_bytes().tobytes() == theirs


@settings(max_examples=60)
@given(desc=blocked_descs(), data=st.data())
def test_permute_axes(onednn, cpu, desc, data):
    order = tuple(data.draw(st.permutations(range(len(desc.dims)))))
    assert_reads_the_same(onednn, cpu, desc._replace(steps=(("permute_axes", order),)))


@pytest.mark.parametrize(
    ("dims", "tag", "steps"),
    [
        ((6, 8), "ab", [("submemory", (3, 4), (2, 1))]),
        ((4, 6, 5), "cab", [("submemory", (2, 6, 3), (1, 0, 2))]),
        ((3, 48, 2), "aBc16b", [("submemory", (2, 16, 2), (1, 16, 0))]),
        ((40, 6), "Ab8a", [("submemory", (16, 3), (24, 2))]),
        ((4, 6, 5), "abc", [("reshape", (2, 12, 5))]),
        ((4, 6, 5), "cab", [("reshape", (24, 5))]),
        ((4, 6), "ba", [("reshape", (2, 2, 1, 3, 2))]),
        ((2, 17, 3, 4), "aBcd8b", [("reshape", (2, 17, 12))]),
        ((2, 32, 1, 4), "aBcd8b", [("reshape", (1, 2, 32, 2, 2))]),
        ((6, 8), "ab", [("reshape", (6, 2, 4)), ("permute_axes", (1, 2, 0))]),
        ((6, 8), "ab", [("permute_axes", (1, 0)), ("submemory", (5, 2), (3, 4))]),
    ],
)
def test_views(onednn, cpu, dims, tag, steps):
    assert_reads_the_same(onednn, cpu, Desc(dims, "f32", tag, steps=tuple(steps)))


@pytest.mark.parametrize(
    ("dims", "tag", "step"),
    [
        ((4, 6), "ba", ("reshape", (24,))),
        ((4, 6), "ab", ("reshape", (5, 5))),
        ((2, 17), "aB8b", ("reshape", (34,))),
        ((4, 6), "ab", ("submemory", (4, 4), (0, 3))),
        ((32, 4), "Ab16a", ("submemory", (16, 4), (8, 0))),
        ((4, 6), "ab", ("permute_axes", (0, 0))),
    ],
)
def test_both_refuse(onednn, dims, tag, step):
    view = Desc(dims, "f32", tag, steps=(step,))
    with pytest.raises(dnnl.Refused, match=step[0]):
        onednn(dnnl.measure, view)
    with pytest.raises(od.InvalidArgument):
        view.in_onedpy()
