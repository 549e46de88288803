"""The kernel for experts with many rows, on every engine that lists it."""

import numpy as np
import pytest

import onedpy as od
from tests.support import Eltwise, Gaps, GroupedMatmul, Matmul, Param, Trial, check

pytestmark = pytest.mark.engines("cuda", "hip", "sycl")

# K ends within a tile, and so does N. The experts end within, at and just past the edge of a tile.
SHORT, TALL = "150x160:5x160x136", "170x104:2x104x136"
OFFSETS = {SHORT: [1, 1, 33, 98, 141], TALL: [65, 169]}


def grouped(group, dtype, columns=1):
    return {"weights": Param((0, 1, 2), dtype, groups=(group, columns))}


W4A16 = GroupedMatmul(
    "bf16:u4:f32",
    "ab:acb:ab",
    scales=grouped(64, "bf16"),
    zero_points=grouped(64, "u4"),
    bias=Param(),
    post_ops=[Eltwise("relu")],
)
MX = {"src": Param((0, 1), "e8m0", (1, 32)), **grouped(32, "e8m0")}
SCHEMES = {
    "w4a16": (W4A16, SHORT),
    "w4a16-along-n": (W4A16.but(layouts="ab:abc:ab"), TALL),
    "f32-gaps": (GroupedMatmul("f32:f32:f32", (Gaps("ab", 4), None, "ba")), TALL),
    "s8-packed": (GroupedMatmul("s8:s8:s32", "ab:acb:ab"), TALL),
    "s4-packed-along-n": (GroupedMatmul("s8:s4:s32"), SHORT),
    "u8": (GroupedMatmul("u8:s8:s32", "ab:acb:ab"), SHORT),
    "zero-points": (GroupedMatmul("u8:s8:s32", zero_points={"src": Param(0)}), TALL),
    "mx": (GroupedMatmul("f8_e4m3:f4_e2m1:f32", "ab:acb:ab", scales=MX), SHORT),
}


@pytest.mark.sanitize
@pytest.mark.parametrize(("case", "shape"), SCHEMES.values(), ids=list(SCHEMES))
def test_every_edge_of_a_tile(engine, case, shape):
    check(engine, case, shape, data={"offsets": OFFSETS[shape]}, impl="tiled")


def test_both_tiles_are_compiled_at_creation_and_give_a_row_the_same_bits(engine, monkeypatch):
    case = W4A16.but(runtime="M", options={"batch_invariant": True})
    whole = Trial(engine, case, "200x160:5x160x136", {"offsets": OFFSETS[SHORT]})
    pd = whole.pd("tiled")
    primitive = pd.create()
    monkeypatch.setattr(engine.device, "compile", lambda source: pytest.fail(source.name))
    part = Trial(engine, case, SHORT, whole.data | {"src": whole.data["src"][:150]})
    tall, short = (trial.run(pd, primitive)["dst"][:141] for trial in (whole, part))
    assert np.array_equal(tall, short)


def test_a_recording_follows_the_offsets_on_the_device(engine, stream):
    first = Trial(engine, W4A16, SHORT, {"offsets": [30, 60, 90, 120, 141]})
    second = Trial(engine, W4A16, SHORT, first.data | {"offsets": OFFSETS[SHORT]})
    pd = first.pd("tiled")
    args, buffers = first.bind(pd)
    with stream.capture() as recording:
        pd.create().execute(stream, args)
    args["offsets"].write(OFFSETS[SHORT])
    recording.replay(stream)
    stream.wait()
    second.verify(buffers)


def test_an_infinity_stays_infinite_where_k_ends_early(engine):
    data = {"src": [1] * 103 + [np.inf], "weights": 2, "offsets": [65, 170]}
    case, _ = SCHEMES["f32-gaps"]
    check(engine, case, TALL, data=data, expect=np.inf, impl="tiled")


@pytest.mark.parametrize(
    ("case", "shape", "reason"),
    [
        (Matmul("f32:f32:f32"), "64x64:64x64", "only for experts"),
        (GroupedMatmul("f64:f64:f64"), SHORT, "f64"),
        (W4A16, "150x70:5x70x136", "cannot read src"),
        (W4A16.but(scales=grouped(6, "f32")), SHORT, "cannot read the weights"),
    ],
)
def test_declines_say_why(engine, case, shape, reason):
    with pytest.raises(od.Unimplemented, match=reason):
        case.pd(engine, shape, "tiled")
