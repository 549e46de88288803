"""Which problems go to NumPy's BLAS, and when the compiled kernels stand in for it."""

import numpy as np
import pytest

import onedpy as od
from onedpy.runtime.threads import processors
from tests.support import Eltwise, Gaps, Matmul, Param, Trial, check

GEMM, SHAPE = Matmul("f32:f32:f32"), "513x514:514x515"


@pytest.fixture
def calls(monkeypatch):
    seen, matmul = [], np.matmul
    monkeypatch.setattr(np, "matmul", lambda *a, **k: seen.append(matmul(*a, **k)))
    od.set_num_threads(processors())
    return seen


def test_strides_transposes_and_batches(cpu, calls):
    case = GEMM.but(layouts=(Gaps("abc", 3), "acb", Gaps("abc", 1)))
    check(cpu, case, "2x513x514:1x514x515", impl="blas")
    assert len(calls) == 1


@pytest.mark.parametrize("layouts", [":ab:", ":ba:", "ba:ab:ba"])
def test_f64_of_any_size_is_multiplied_where_it_lies(cpu, layouts):
    case = Matmul("f64:f64:f64", layouts)
    assert case.pd(cpu, "1x200:200x200").impl == "cpu:blas"
    check(cpu, case, "1x200:200x200", "200x200:200x1")


def test_f64_weights_that_batches_share_by_a_stride_of_zero(cpu, calls):
    rng = np.random.default_rng(0)
    src, weights = rng.standard_normal((3, 2, 200)), rng.standard_normal((200, 200))
    got = od.matmul(src, np.broadcast_to(weights, (3, 200, 200)))
    assert len(calls) == 1
    np.testing.assert_allclose(got, src @ weights, atol=1e-12)


def test_a_thread_count_is_honoured(cpu, calls):
    trial = Trial(cpu, GEMM, SHAPE)
    pd = trial.pd("blas")
    trial.run(pd)
    od.set_num_threads(processors() + 1)
    trial.run(pd)
    assert len(calls) == 1


def test_misaligned_weights_are_not_copied(cpu, stream, calls):
    desc = od.MemoryDesc((512, 512), "f32")
    weights = od.Memory(desc, cpu, np.zeros(desc.size + 1, np.uint8)[1:]).write(np.ones(desc.dims))
    src, dst = np.ones((2, *desc.dims), np.float32)
    primitive = od.matmul_pd(cpu, desc, desc, desc, impl="blas").create()
    primitive.execute(stream, {"src": src, "weights": weights, "dst": dst})
    assert (dst == 512).all() and not calls


@pytest.mark.parametrize(
    "case",
    [
        GEMM.but(types="f32:f32:bf16"),
        GEMM.but(layouts=":any:"),
        GEMM.but(layouts=":Ab8a:"),
        GEMM.but(runtime="M"),
        GEMM.but(bias=Param(-1)),
        GEMM.but(scales={"dst": Param()}),
        GEMM.but(post_ops=[Eltwise("relu")]),
        GEMM.but(options={"batch_invariant": True}),
        GEMM.but(options={"deterministic": True}),
    ],
)
def test_anything_more_is_declined(cpu, case):
    with pytest.raises(od.Unimplemented):
        case.pd(cpu, SHAPE, "blas")
