"""Scatter. dst starts poisoned, and the rows that no index names must stay so."""

import numpy as np
import pytest

import onedpy as od
from tests.support import (
    Binary,
    Eltwise,
    Gaps,
    Param,
    Scatter,
    Side,
    Trial,
    check,
    implementations,
    named,
)

pytestmark = pytest.mark.sanitize

MD, PER_ROW = od.MemoryDesc, Param((0, 1, 2), dynamic=True)
APPEND = Scatter("bf16:bf16", "acbd:abcd", indices=Side("a1c", "s64"), runtime="acR")
SHARED = Scatter("f32:f16", indices=Side("c", "s32"), runtime="acR")


@named(append=APPEND, shared=SHARED)
def test_rows_reach_their_places(engine, case):
    check(engine, case, "1x8x1x128:50", "2x8x37x128:50", "2x8x9x128:4", "2x3x5x7:9", "1x1x3x1:9")


def test_arguments_that_are_not_aligned(engine):
    check(engine, APPEND, "2x8x37x128:50", shift=1)


def test_empty_dims(engine):
    check(engine, APPEND, "0x8x3x128:9", "2x8x0x128:9", "2x8x3x128:0")


@pytest.mark.parametrize(
    ("case", "outside"), [(SHARED, [2**31 - 1, -(2**31)]), (APPEND, [2**32 + 1, -(2**63)])]
)
def test_a_row_past_the_end_is_dropped(engine, case, outside):
    data = {"src": np.c_[1:6], "dst": 7, "indices": [8, 9, -1, *outside]}
    check(engine, case, "2x3x5x7:9", data=data, expect=np.c_[[7] * 8 + [1]])


@named(
    any=Scatter("f64:f64", "any:any", indices=Side("abc", "s32")),
    strides=Scatter("s32:s32", (Gaps("abdc", 3), Gaps("cabd", 1, 2)), indices=Side("bc", "s32")),
    blocked=Scatter("f16:f32", "aBcd4b:abCD4c16d", indices=Side("c", "s32")),
    static=APPEND.but(
        types="s8:f8_e4m3",
        scales={"src": Param(2), "dst": Param((1, 2))},
        zero_points={"src": Param()},
        post_ops=[Binary("mul", Param((2, 3))), Eltwise("abs")],
    ),
    per_row=APPEND.but(types="bf16:s8", scales={"dst": PER_ROW}),
    asymmetric=SHARED.but(types="f32:u4", scales={"dst": PER_ROW}, zero_points={"dst": PER_ROW}),
    mx=APPEND.but(
        types="bf16:f8_e4m3", scales={"dst": Param((0, 1, 2, 3), "e8m0", (1, 32), dynamic=True)}
    ),
)
def test_types_layouts_and_attributes(engine, case):
    check(engine, case, "2x3x5x64:12")


def test_rows_that_share_a_byte(engine):
    check(engine, Scatter("f32:s4", indices=Side("a", "s32")), "6x5:12", small=True)


@named(plain=SHARED, quantised=SHARED.but(types="f32:s8", scales={"dst": PER_ROW}))
def test_the_last_of_equal_indices_wins_if_deterministic(engine, case):
    case = case.but(options={"deterministic": True})
    check(engine, case, "2x3x200x64:9", data={"indices": np.arange(200) % 7})


def test_equal_indices_give_elements_of_those_rows(engine, stream):
    data = {"src": np.c_[:200], "indices": np.arange(200) % 9}
    trial = Trial(engine, SHARED, "1x8x200x128:9", data)
    for pd in implementations(trial.pd()):
        args, buffers = trial.bind(pd)
        pd.create().execute(stream, args)
        assert (buffers["dst"].read() % 9 == np.c_[:9]).all(), pd.impl


@pytest.mark.parametrize(
    ("indices", "dst", "attr", "message"),
    [
        (MD((5,), "s32"), (3, 9, 7), None, "must be"),
        (MD((5,), "s32"), (2, 9, 8), None, "must be"),
        (MD((9,), "s32"), (3, 9, 8), None, "indices has dims"),
        (MD((5,), "u8"), (3, 9, 8), None, "s32 or s64"),
        (MD((5,), "s32"), (3, 9, 8), od.Attr(post_ops=[od.Sum()]), "no Sum"),
        (MD((5,), "s32"), (3, 9, 8), od.Attr({"dst": od.Scales(2, dynamic=True)}), "a row's own"),
    ],
)
def test_bad_descriptions_are_refused(cpu, indices, dst, attr, message):
    with pytest.raises(od.InvalidArgument, match=message):
        od.scatter_pd(cpu, MD((3, 5, 8), "f32"), indices, MD(dst, "f32"), attr)


def test_dst_may_not_be_src(engine, stream):
    x, indices = od.Memory(MD((4, 8), "f32"), engine), od.Memory(MD((4,), "s32"), engine)
    scatter = od.scatter_pd(engine, x.desc, indices.desc, x.desc).create()
    with pytest.raises(od.InvalidArgument, match="overlaps"):
        scatter.execute(stream, {"src": x, "indices": indices, "dst": x})
