"""What the planner decides for the other cards, and that their kernels compile. It needs no GPU."""

import itertools
from dataclasses import replace

import pytest

import onedpy as od

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")

from onedpy.backends.gpu.gemm.mainloop import ColumnWords, MainloopKind, WeightsOrder
from onedpy.backends.gpu.gemm.planner import candidates
from onedpy.backends.nvidia import nvrtc
from onedpy.backends.nvidia.cublaslt.call import CublasLtGemm
from onedpy.backends.nvidia.implementations import implementation_lists
from onedpy.backends.nvidia.sm80.matmul import AmpereGemm
from tests.nvidia import cublaslt_double
from tests.nvidia.cards import CARDS, LIMITS, PLANNER, planning_engine, schedule, tilings_of
from tests.nvidia.cases import (
    BLOCKED,
    DEFAULT_TYPES,
    EXPERTS,
    FP8,
    LAYERS,
    MAINLOOPS,
    PLAIN,
    W4A8,
    W8A8,
)
from tests.support import Matmul
from tests.support.routing import routed_pd

OTHER_CARDS = [name for name in CARDS if name != "h100"]
A100, EVERY_CASE = CARDS["a100"], MAINLOOPS | PLAIN | BLOCKED | LAYERS
SCHEMES = {"w8a8": W8A8, "w4a16": DEFAULT_TYPES, "w4a8": W4A8, "fp8": FP8}
RESERVED_SHARED_BYTES = 1 << 10
MD = od.MemoryDesc


def gemm(engine, case, shape):
    steps = schedule(engine, case, shape, "sm80").steps
    (step,) = (step for step in steps if isinstance(step, AmpereGemm))
    return step


def compiles(engine, source):
    return nvrtc.cubin(source.text, engine.device.arch).startswith(b"\x7fELF")


@pytest.mark.parametrize("m", [1, 4096])
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("card", OTHER_CARDS)
def test_each_card_gets_kernels_that_do_not_spill(no_spills, card, scheme, m):
    step = gemm(CARDS[card], SCHEMES[scheme], f"{m}x4096:4096x4096")
    assert compiles(CARDS[card], step.source.kernel(step.tiling))


def test_a_spill_would_be_noticed(no_spills):
    step = gemm(A100, W8A8, "4096x4096:4096x4096")
    text = step.source.kernel(step.tiling).text.replace("(THREADS, BLOCKS_PER_SM)", "(1024, 1)")
    with pytest.raises(od.BackendError, match="Local memory"):
        nvrtc.cubin(text, A100.device.arch)


@pytest.mark.parametrize(
    "name",
    [
        *("blocks", "mxfp4", "w4a8_fp8", "n_major", "asymmetric", "zero_points", "onednn"),
        *("e5m2_dst", "dynamic_128", "fp8_weights_f32_scales", "w8a8_ab", "w4a16_ba"),
    ],
)
def test_nothing_needs_an_instruction_that_the_oldest_card_lacks(name):
    step = gemm(A100, EVERY_CASE[name], "5x320:320x160")
    assert compiles(A100, step.source.kernel(step.tiling))


def test_siblings_that_gather_compile():
    (step,) = routed_pd(A100, "bf16:s4:f32", 64, 512, 256).resolved.nominal.steps
    assert step.source.gathers(step.tiling)
    assert compiles(A100, step.source.kernel(step.tiling, siblings=2))


@pytest.mark.parametrize(
    ("card", "queries", "size"),
    [*((card, 900, 128) for card in OTHER_CARDS), ("l4", 900, 256), ("a100", 1, 128)],
)
def test_attention_fits_and_does_not_spill(no_spills, card, queries, size):
    query, key = MD((1, 32, queries, size), "bf16"), MD((1, 8, 900, size), "bf16")
    pd = od.attention_pd(CARDS[card], query, key, key, query, causal=True)
    first = pd.resolved.nominal.steps[0]
    source = getattr(first, "kernel", first).source
    assert pd.impl == "cuda:sm80"
    assert source.shared_bytes + RESERVED_SHARED_BYTES <= LIMITS[card].shared_bytes_per_sm
    assert compiles(CARDS[card], source)


@pytest.mark.parametrize("card", OTHER_CARDS)
def test_it_takes_what_hopper_takes_in_tilings_that_fit(card):
    for case in EVERY_CASE.values():
        pd = case.pd(CARDS[card], "5x320:320x160")
        tilings = tilings_of(pd)
        assert pd.impl.startswith("cuda:sm80")
        assert any(t.is_batch_invariant and t.block_m >= 64 for t in tilings)
        for t in tilings:
            shared_bytes = t.blocks_per_sm * (t.shared_bytes + RESERVED_SHARED_BYTES)
            assert shared_bytes <= LIMITS[card].shared_bytes_per_sm


@pytest.mark.parametrize("name", MAINLOOPS)
@pytest.mark.parametrize("card", ["rtx3090", "l4"])
def test_the_smallest_cards_have_a_tiling_for_the_most_demanding_forms(card, name):
    usual = tilings_of(MAINLOOPS[name].pd(CARDS[card], "5x320:320x160"))[0].mainloop
    forms = [usual]
    if usual.group_size:
        forms.append(replace(usual, group_size=usual.mma_k))
    if usual.kind is MainloopKind.PROMOTED:
        most = {"row_scales": True, "row_zero_points": True, "column_words": ColumnWords.EXCESS}
        forms.append(replace(usual, group_size=usual.mma_k, **most))
    for form, order, dst_group in itertools.product(forms, WeightsOrder, (0, 64, 128)):
        tilings = candidates(replace(form, order=order, dst_group=dst_group))
        assert any(t.is_batch_invariant for t in tilings)


@pytest.mark.parametrize("card", CARDS)
def test_the_family_that_a_card_gets(card):
    family = "sm90" if card == "h100" else "sm80"
    assert CARDS[card].kernel_family == family
    assert W8A8.pd(CARDS[card], "1x64:64x64").impl == f"cuda:{family}"
    assert EXPERTS.pd(CARDS[card], "9x64:2x64x64").impl == f"cuda:{family}"


def test_weights_are_packed_alike_for_every_card():
    pds = (DEFAULT_TYPES.pd(engine, "1x512:512x192") for engine in CARDS.values())
    assert len({pd.desc("weights") for pd in pds}) == 1


def test_a_card_before_8_0_gets_neither_family():
    names = {kind.name for listed in implementation_lists((7, 5)).values() for kind in listed}
    assert {"gemv", "tiled"} <= names
    assert not names & {"sm80", "sm90"}


@pytest.mark.parametrize("card", OTHER_CARDS)
def test_a_decoding_layer_has_a_block_for_most_multiprocessors(card):
    step, sms = gemm(CARDS[card], DEFAULT_TYPES, "1x14336:14336x4096"), LIMITS[card].multiprocessors
    assert step.tiling.blocks(step.shape, sms) > sms * 2 / 3


@pytest.mark.parametrize("engine", [A100, PLANNER], ids=["a100", "h100"])
@pytest.mark.parametrize(
    "case", [W8A8, DEFAULT_TYPES, BLOCKED["onednn"]], ids=["s8", "u4", "col32"]
)
def test_a_runtime_m_needs_only_the_kernels_that_creation_compiles(engine, case):
    case = case.but(runtime="M")
    first = gemm(engine, case, "256x4096:4096x4096")
    compiled = {first.source.kernel(tiling).text for tiling in first.precompiled_tilings}
    steps = (gemm(engine, case, f"{m}x4096:4096x4096") for m in (*range(1, 600, 47), 100_000))
    assert {step.source.kernel(step.tiling).text for step in steps} <= compiled
    assert 2 < len(compiled) <= 12


def beside_cublaslt(card):
    engine = cublaslt_double.engine_of(LIMITS[card].capability)
    device, lists = engine.device, implementation_lists(LIMITS[card].capability)
    vars(device).update(LIMITS[card]._asdict())
    own = device.implementations
    device.implementations = lambda kind: lists[kind] if kind == "matmul" else own(kind)
    return engine


@pytest.mark.parametrize(
    ("card", "case", "many_rows_are_ours"),
    [
        ("a100", W8A8, True),
        ("a100", BLOCKED["onednn"], True),
        ("a100", FP8, False),
        ("l4", FP8, True),
        ("b200", FP8, False),
        ("b200", DEFAULT_TYPES, False),
        ("rtx5090", DEFAULT_TYPES, True),
        ("rtx5090", LAYERS["mxfp8"], False),
    ],
)
def test_cublaslt_keeps_the_many_rows_that_it_does_better(card, case, many_rows_are_ours):
    engine, shape = beside_cublaslt(card), "{}x1024:1024x1024"
    assert case.pd(engine, shape.format(16)).impl == "cuda:sm80"
    assert (case.pd(engine, shape.format(512)).impl == "cuda:sm80") == many_rows_are_ours

    plans = [schedule(engine, case.but(runtime="M"), shape.format(m)) for m in (1, 255, 256, 900)]
    steps = [[getattr(step, "step", step) for step in plan.steps] for plan in plans]
    on_library = [any(isinstance(step, CublasLtGemm) for step in each) for each in steps]
    assert on_library == [False, False, *[not many_rows_are_ours] * 2]
    sizes = [plan.scratch.size for plan in plans]
    assert sizes == sorted(sizes)


def test_scratch_never_shrinks_as_k_grows_beside_cublaslt():
    engine, case = beside_cublaslt("a100"), MAINLOOPS["bare_blocks"].but(runtime="MK")
    sizes = [schedule(engine, case, f"300x{k}:{k}x1024").scratch.size for k in (64, 128, 256)]
    assert sizes == sorted(sizes)


@pytest.mark.parametrize("multiprocessors", [10, 14, 108])
def test_attention_on_a_few_multiprocessors_prefills_and_never_shrinks_scratch(multiprocessors):
    engine = planning_engine(LIMITS["a100"]._replace(multiprocessors=multiprocessors))
    query, key = MD((1, 32, od.RUNTIME, 128), "bf16"), MD((1, 8, 4096, 128), "f8_e4m3")
    pd = od.attention_pd(engine, query, key, key, query)
    sizes = [pd.desc("scratchpad", query=MD((1, 32, q, 128), "bf16")).size for q in range(1, 140)]
    assert sizes == sorted(sizes)
    assert pd.resolved.nominal.steps[-1].kernel.source.name == "attention_prefill"


def test_cublaslt_keeps_plain_floats():
    pd = Matmul("bf16:bf16:bf16", "ab:ba:ab").pd(beside_cublaslt("a100"), "512x4096:4096x4096")
    assert pd.impl == "cuda:cublaslt"
