"""Memory descriptors, by example. test_layout_properties.py has the laws."""

import pickle

import numpy as np
import pytest

import onedpy as od
from onedpy import RUNTIME, MemoryDesc


def places(desc, cpu):
    """Each element's offset, in a descriptor of s32."""
    return od.Memory(desc, cpu, np.arange(desc.size // 4, dtype=np.int32)).numpy()


@pytest.mark.parametrize(
    ("layout", "dims", "padded", "offset"),
    [
        (None, (3, 5), (3, 5), lambda a, b: a * 5 + b),
        ("ba", (3, 5), (3, 5), lambda a, b: b * 3 + a),
        ("acb", (2, 3, 5), (2, 3, 5), lambda a, b, c: (a * 5 + c) * 3 + b),
        ("Ab32a", (40, 3), (64, 3), lambda a, b: (a // 32 * 3 + b) * 32 + a % 32),
        (
            "aBc32b",
            (2, 40, 3),
            (2, 64, 3),
            lambda a, b, c: a * 64 * 3 + (b // 32 * 3 + c) * 32 + b % 32,
        ),
        (
            "BA16a64b4a",
            (70, 65),
            (128, 128),
            lambda a, b: (b // 64 * 2 + a // 64) * 4096 + a % 64 // 4 * 256 + b % 64 * 4 + a % 4,
        ),
        (
            "col32",
            (2, 5, 40),
            (2, 5, 64),
            lambda a, r, c: a * 320 + c // 32 * 160 + 32 * r + c % 32,
        ),
    ],
)
def test_a_tag_places_elements_as_onednn_does(cpu, layout, dims, padded, offset):
    desc = MemoryDesc(dims, "s32", layout)
    assert (desc.dims, desc.padded_dims, desc.size) == (dims, padded, 4 * np.prod(padded))
    assert np.array_equal(places(desc, cpu), offset(*np.indices(dims)))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (MemoryDesc((5, 7), "s8"), MemoryDesc([5, np.int64(7)], np.int8, strides=[7, 1])),
        (MemoryDesc((5, 70), "s8", "col32"), MemoryDesc((5, 70), "s8", "Ba32b")),
        (MemoryDesc((70, 5), "s8", "Ab32a"), MemoryDesc((5, 70), "s8", "col32").mT),
        (MemoryDesc((2, 3, 4, 5), "f32", "nchw"), MemoryDesc((2, 3, 4, 5), "f32", "abcd")),
        (MemoryDesc((2, 3, 4, 5), "f32", "nhwc"), MemoryDesc((2, 3, 4, 5), "f32", "axb")),
        (MemoryDesc((2, 3, 4, 5), "f32", "axb"), MemoryDesc((2, 3, 4, 5), "f32", "acdb")),
        (MemoryDesc((2, 20, 4, 5), "f32", "nChw16c"), MemoryDesc((2, 20, 4, 5), "f32", "aBcd16b")),
        (MemoryDesc((1, 7), "f32", "ab"), MemoryDesc((1, 7), "f32", "ba")),
        (MemoryDesc((5, 32), "s8", "col32"), MemoryDesc((5, 32), "s8")),
        (MemoryDesc((5, 16), "s8", "aB4b"), MemoryDesc((5, 16), "s8", "aB2b4b")),
        (MemoryDesc((RUNTIME, 7), "f32", "ba"), MemoryDesc((7, RUNTIME), "f32", "ab").mT),
        (MemoryDesc((5, 7), "f32", "any"), MemoryDesc((7, 5), "f32", "any").mT),
    ],
    ids=str,
)
def test_descriptors_that_place_everything_alike_are_equal(a, b):
    assert a == b
    assert hash(a) == hash(b)


def test_dims_type_size_and_places_all_tell_descriptors_apart():
    descs = [
        MemoryDesc((4, 6), "s8"),
        MemoryDesc((6, 4), "s8"),
        MemoryDesc((1, 4, 6), "s8"),
        MemoryDesc((4, 6), "u8"),
        MemoryDesc((4, 6), "s8", "ba"),
        MemoryDesc((4, 6), "s8", "any"),
        MemoryDesc((4, 6), "s8", strides=(7, 1)),
        MemoryDesc((4, 6), "s8", "AB8a8b"),
        MemoryDesc((4, 6), "s8", "aB8b"),  # the same places as the last, in fewer bytes
        MemoryDesc((5, 6), "s8").submemory((4, 6), (1, 0)),
        MemoryDesc((RUNTIME, 6), "s8"),
        MemoryDesc((RUNTIME, 6), "s8", "ba"),
        MemoryDesc((RUNTIME, 6), "s8", strides=(RUNTIME, 1)),
    ]
    assert len(set(descs)) == len(descs)
    assert pickle.loads(pickle.dumps(descs)) == descs
    assert descs[0] != "ab"


def test_a_descriptor_is_immutable():
    dims = [4, 6]
    desc = MemoryDesc(dims, "s8")
    dims[0] = 9
    assert desc.dims == (4, 6)
    for name in ("dims", "dtype", "size", "padded_dims"):
        with pytest.raises(AttributeError):
            setattr(desc, name, 1)


def test_an_empty_tensor_has_no_bytes():
    assert {MemoryDesc((0, 7), "f32", layout).size for layout in ("ab", "ba", "col32")} == {0}


@pytest.mark.parametrize(
    "desc",
    [
        MemoryDesc((5, 7), "f32", "any"),
        MemoryDesc((RUNTIME, 7), "f32", "Ab8a"),
        MemoryDesc((RUNTIME, 7), "f32", strides=(8, 1)),
        MemoryDesc((5, 7), "f32", strides=(RUNTIME, 1)),
    ],
    ids=str,
)
def test_any_and_runtime_have_no_size(desc):
    with pytest.raises(od.InvalidArgument):
        desc.size  # noqa: B018


@pytest.mark.parametrize(
    ("dims", "options", "names"),
    [
        ((), {}, "dims"),
        ((1,) * 13, {}, "12"),
        ((-1, 2), {}, "dims"),
        ((2.0, 2), {}, "dims"),
        (5, {}, "dims"),
        ((2**40, 2**40), {}, "limit"),
        ((10**30,), {}, "limit"),
        ((2, 2), {"strides": (2**62, 1)}, "limit"),
        ((2, 2), {"strides": (-2, 1)}, "strides"),
        ((2, 2), {"strides": (1,)}, "strides"),
        ((2, 2), {"strides": (2, 1), "layout": "ab"}, "strides"),
        ((5,), {"layout": "col32"}, "col32"),
        *(
            ((2, 2), {"layout": layout}, "layout")
            for layout in (
                "",
                "a",
                "abc",
                "aa",
                "ac",
                "Ab",
                "ab4a",
                "Ab0a",
                "Ab4",
                "ab;",
                "ab\n",
                7,
            )
        ),
    ],
)
def test_nonsense_is_refused_by_name(dims, options, names):
    with pytest.raises(od.InvalidArgument, match=names):
        MemoryDesc(dims, "f32", **options)


def test_twelve_dims():
    assert MemoryDesc((2,) * 12, "u8", "lkjihgfedcba").size == 4096


def test_permute_axes_says_where_each_dim_goes():
    assert MemoryDesc((2, 3, 4), "f32").permute_axes((1, 2, 0)) == MemoryDesc(
        (4, 2, 3), "f32", "bca"
    )


@pytest.mark.parametrize(
    ("desc", "dims"),
    [
        (MemoryDesc((4, 6), "s32"), (2, 12)),
        (MemoryDesc((4, 6), "s32", "ba"), (2, 2, 1, 3, 2)),
        (MemoryDesc((2, 3, 4), "s32", strides=(20, 4, 1)), (2, 12)),
        (MemoryDesc((5, 1, 6), "s32", "Abc4a"), (1, 5, 2, 3)),
        (MemoryDesc((2, 3, 4, 5), "s32", "aBcd8b"), (2, 3, 20)),
        (MemoryDesc((8, 6), "s32").submemory((2, 6), (3, 0)), (12,)),
    ],
    ids=str,
)
def test_reshapes_that_move_nothing(cpu, desc, dims):
    assert np.array_equal(places(desc.reshape(dims), cpu), places(desc, cpu).reshape(dims))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: MemoryDesc((4, 6), "f32").reshape((5, 5)),
        lambda: MemoryDesc((4, 6), "f32", "ba").reshape((24,)),
        lambda: MemoryDesc((4, 6), "f32", strides=(7, 1)).reshape((24,)),
        lambda: MemoryDesc((6, 4), "f32", "Ab4a").reshape((2, 3, 4)),
        lambda: MemoryDesc((RUNTIME, 6), "f32").reshape((RUNTIME, 2, 3)),
        lambda: MemoryDesc((4, 6), "f32").permute_axes((0, 0)),
        lambda: MemoryDesc((4, 6), "f32").permute_axes((0,)),
        lambda: MemoryDesc((4,), "f32").mT,
        lambda: MemoryDesc((4, 6), "f32").submemory((2, 6), (3, 0)),
        lambda: MemoryDesc((4, 6), "f32").submemory((2, 6), (-1, 0)),
        lambda: MemoryDesc((4, 6), "f32").submemory((2,), (0,)),
        lambda: MemoryDesc((4, 6), "f32", "any").submemory((2, 6), (0, 0)),
        lambda: MemoryDesc((16, 6), "f32", "Ab4a").submemory((4, 6), (2, 0)),
        lambda: MemoryDesc((16, 6), "f32", "Ab4a").submemory((6, 6), (4, 0)),
    ],
)
def test_algebra_that_cannot_keep_the_bytes_is_refused(misuse):
    with pytest.raises(od.InvalidArgument):
        misuse()
