"""The implementation list, what a descriptor tells, and logging."""

import logging

import numpy as np
import pytest

import onedpy as od
from tests.support import W8A8, Binary, Eltwise, Matmul, Param, PRelu, Select, Trial

SHAPE = "130x256:256x144"
ODD = Matmul("f64:f64:f64", "aB3b:Ab5a:ab", scales={"src": Param((0, 1), groups=(2, 7))})


def every(pd):
    return [pd, *every(pd.next_impl())] if pd else []


def test_the_list_is_walked_once_and_ends_with_the_generic_implementation(engine):
    names = [pd.impl for pd in every(W8A8.pd(engine, SHAPE))]
    assert len(set(names)) == len(names)
    assert all(name.startswith(f"{engine.kind}:") for name in names)
    assert names[-1] == ("cpu:ref" if engine.kind == "cpu" else f"{engine.kind}:generic")


def test_the_kernel_family_is_that_of_the_best_matmul(engine):
    best = W8A8.pd(engine, SHAPE).impl.partition(":")[2]
    is_own = engine.kind == "cpu" or best.startswith("sm")
    assert engine.kernel_family == (best if is_own else "portable")


def test_each_implementation_passed_over_has_its_reason(engine):
    takers = {pd.impl for pd in every(W8A8.pd(engine, SHAPE))}
    odd = every(ODD.pd(engine, SHAPE))
    declined = odd[-1].declined
    assert takers - {pd.impl for pd in odd} <= set(declined)
    assert not {pd.impl for pd in odd} & set(declined)
    assert all(isinstance(reason, str) and reason for reason in declined.values())


def test_impl_keeps_only_matching_names(engine):
    for pd in every(W8A8.pd(engine, SHAPE)):
        text = pd.impl.split(":")[1]
        kept = [found.impl for found in every(W8A8.pd(engine, SHAPE, impl=text))]
        assert pd.impl in kept
        assert all(text in name for name in kept)


def test_unimplemented_lists_each_reason(engine):
    with pytest.raises(od.Unimplemented) as raised:
        W8A8.pd(engine, SHAPE, impl="abacus")
    assert all(pd.impl in str(raised.value) for pd in every(W8A8.pd(engine, SHAPE)))
    assert "abacus" in str(raised.value)


def test_desc_resolves_every_argument(engine):
    case = Matmul(
        "s8:u4:f16",
        "any:any:any",
        bias=Param(2, "f16", layout="any"),
        scales={"src": Param((0, 1)), "weights": Param((1, 2), "bf16", (32, 1), "acb")},
        zero_points={"weights": Param((1, 2), "u4", (32, 8), "any")},
        post_ops=[Eltwise("relu"), Binary("add", Param(1)), Select(Param(), Param(2)), PRelu(2)],
    )
    dims = {
        "src": (2, 5, 70),
        "weights": (1, 70, 9),
        "dst": (2, 5, 9),
        "bias": (1, 1, 9),
        "src_scales": (2, 5, 1),
        "weights_scales": (1, 3, 9),
        "weights_zero_points": (1, 3, 2),
        "post_op_1": (1, 5, 1),
        "post_op_2": (1, 1, 1),
        "post_op_2_condition": (1, 1, 9),
        "post_op_3": (1, 1, 9),
    }
    for pd in every(case.pd(engine, "2x5x70:1x70x9")):
        assert {name: pd.desc(name).dims for name in dims} == dims
        assert all(pd.desc(name).size for name in dims)
        assert pd.desc("weights_scales") == od.MemoryDesc((1, 3, 9), "bf16", "acb")
        assert pd.desc("post_op_3") == od.MemoryDesc((1, 1, 9), "f32")
        assert pd.desc("scratchpad") == od.MemoryDesc((pd.desc("scratchpad").size,), "u8")
        for unused in ("post_op_0", "dst_scales", "offsets"):
            with pytest.raises(od.InvalidArgument, match=unused):
                pd.desc(unused)


def test_desc_takes_runtime_dims_from_the_actual_ones(engine):
    pd = W8A8.but(runtime="M").pd(engine, SHAPE)
    src = od.MemoryDesc((7, 256), "s8")
    assert pd.desc("dst").dims == (od.RUNTIME, 144)
    assert pd.desc("dst", src=src) == od.MemoryDesc((7, 144), "bf16")
    assert pd.desc("src_scales", src=src) == od.MemoryDesc((7, 1), "f32")
    assert pd.desc("weights", src=src) == pd.desc("weights")
    with pytest.raises(od.InvalidArgument, match="src"):
        pd.desc("scratchpad", src=od.MemoryDesc((7, 255), "s8"))


def test_weights_are_packed_by_a_reorder_into_the_layout_chosen(engine, stream):
    trial = Trial(engine, W8A8, SHAPE)
    plain = od.Memory.from_array(trial.data["weights"].astype(np.int8), engine)
    for pd in every(trial.pd()):
        packed = od.Memory(pd.desc("weights"), engine)
        reorder = od.reorder_pd(engine, plain.desc, packed.desc).create()
        reorder.execute(stream, {"src": plain, "dst": packed})
        args, buffers = trial.bind(pd)
        pd.create().execute(stream, args | {"weights": packed})
        trial.verify(buffers)


@pytest.mark.parametrize("setting", ["1", "0"])
def test_verbose_logs_each_creation_and_execution(engine, monkeypatch, caplog, setting):
    monkeypatch.setenv("ONEDPY_VERBOSE", setting)
    caplog.set_level(logging.INFO, "onedpy")
    trial = Trial(engine, W8A8, SHAPE)
    pd = trial.pd()
    primitive = pd.create()
    trial.run(pd, primitive)
    trial.run(pd, primitive)
    lines = [line for line in caplog.messages if pd.impl in line and "(130, 144)" in line]
    counts = [sum(event in line for line in lines) for event in (",create", ",exec")]
    assert counts == ([1, 2] if setting == "1" else [0, 0])


@pytest.mark.engines("cuda", "hip")
def test_max_workspace_caps_a_vendor_librarys_scratch(engine, monkeypatch):
    trial = Trial(engine, Matmul("f16:f16:f32", "ab:ba:ab"), "16x8192:8192x64")
    for cap in (0, 1 << 16):
        monkeypatch.setenv("ONEDPY_MAX_WORKSPACE", str(cap))
        for pd in every(trial.pd()):
            if "blas" in pd.impl:
                assert pd.desc("scratchpad").size <= cap, pd.impl
                trial.run(pd)
