"""Rotary embedding."""

import numpy as np
import pytest

import onedpy as od
from tests.support import Binary, Eltwise, Gaps, Param, Rotary, Side, Sum, check, named

pytestmark = pytest.mark.sanitize

MD = od.MemoryDesc
LLAMA = Rotary("bf16:f32:bf16", "acbd::acbd", positions=Side("a1c", "s64"), runtime="acP")
GPT_J = Rotary("f32:f32:f32", interleaved=True, positions=Side("c", "s32"), runtime="acP")


@named(llama=LLAMA, gpt_j=GPT_J)
@pytest.mark.parametrize("in_place", [{}, {"dst": "src"}], ids=["apart", "in_place"])
def test_whole_and_partial_rows(engine, case, in_place):
    shapes = "1x8x1x128:50x64", "2x8x37x128:50x64", "2x3x5x80:9x16", "2x3x5x7:9x3"
    check(engine, case.but(in_place=in_place), *shapes)


def test_arguments_that_are_not_aligned(engine):
    check(engine, LLAMA, "2x8x37x128:50x64", shift=1)


def test_empty_dims(engine):
    check(engine, LLAMA, "0x8x3x128:50x64", "2x8x0x128:50x64")
    check(engine, LLAMA, "2x8x3x128:0x64", expect=0)


@pytest.mark.parametrize(
    ("interleaved", "expected"), [(False, [-3, -4, 1, 2, 5]), (True, [-2, 1, -4, 3, 5])]
)
def test_which_elements_are_a_pair(engine, interleaved, expected):
    case, data = Rotary("f32:f32:f32", interleaved=interleaved), {"cos": 0, "sin": 1}
    check(engine, case, "5:2", data=data | {"src": [1, 2, 3, 4, 5]}, expect=expected)


@pytest.mark.parametrize(
    ("case", "outside"), [(GPT_J, [2**31 - 1, -(2**31)]), (LLAMA, [2**32 + 1, -(2**63)])]
)
def test_a_position_outside_the_tables_gives_zeros(engine, case, outside):
    data = {"src": 1, "cos": 1, "sin": 0, "positions": [8, 9, -1, *outside]}
    expected = np.ones((5, 80))
    expected[1:, :32] = 0
    check(engine, case, "2x3x5x80:9x16", data=data, expect=expected)


def test_nan_spoils_its_own_pair(engine):
    src = np.ones(80)
    src[[3, 40]] = np.nan
    data = {"src": src, "positions": 2}
    for outputs in check(engine, LLAMA, "2x3x5x80:9x16", data=data).values():
        assert np.isnan(outputs["dst"]).any((0, 1, 2)).nonzero()[0].tolist() == [3, 19, 40]


@pytest.mark.parametrize(
    ("case", "table"),
    [
        (Rotary("f16:f16:f16", "any:any:any"), "5x32"),
        (Rotary("f32:bf16:f16", (Gaps("acbd", 3), "abdc", Gaps("abcd", 1, 2))), "2x1x5x20"),
        (Rotary("f64:f64:f64", "aBcd4b::abcD16d", interleaved=True), "3x1x31"),
        (
            Rotary(
                "s8:f32:u8",
                scales={"src": Param(3), "dst": Param(1)},
                zero_points={"src": Param(), "dst": Param()},
                post_ops=[Binary("mul", Param((2, 3))), Sum(0.01), Eltwise("abs")],
            ),
            "5x24",
        ),
        (LLAMA.but(types="bf16:f32:s8", scales={"dst": Param((0, 1, 2), dynamic=True)}), "9x32"),
        (Rotary("f32:f32:s4", scales={"dst": Param()}), "5x7"),
    ],
    ids=["any", "strides", "blocked", "static", "dynamic", "s4"],
)
def test_types_layouts_and_attributes(engine, case, table):
    check(engine, case, f"2x3x5x64:{table}")


@pytest.mark.parametrize(
    ("table", "positions", "message"),
    [
        (MD((5, 5), "f32"), None, "a column for each pair"),
        (MD((5, 0), "f32"), None, "a column for each pair"),
        (MD((5, od.RUNTIME), "f32"), None, "RUNTIME"),
        (MD((4, 4), "f32"), None, "must broadcast"),
        (MD((5, 4), "s8"), None, "cos is"),
        (MD((1, 9, 4), "f32"), MD((5,), "s32"), "with positions"),
        (MD((9, 4), "f32"), MD((4,), "s32"), "positions has dims"),
        (MD((9, 4), "f32"), MD((5,), "f32"), "s32 or s64"),
    ],
)
def test_bad_descriptions_are_refused(cpu, table, positions, message):
    x = MD((3, 5, 8), "f32")
    with pytest.raises(od.InvalidArgument, match=message):
        od.rotary_pd(cpu, x, table, x, positions_md=positions)
