"""`attn_implementation="onedpy"` against transformers' eager attention."""

import pytest
import torch
from torch.testing import assert_close
from transformers import StaticCache, masking_utils

import onedpy as od
from onedpy.transformers import attention, from_pretrained
from tests.huggingface.models import logits, make, saved

pytestmark = pytest.mark.engines("cpu", "cuda")

TOKENS = 7
GROUPED = {"num_key_value_heads": 1, "initializer_range": 0.2}
"""The weights are large enough that a wrong key changes the result."""
DECODERS = {
    "llama": GROUPED,
    "gemma2": {**GROUPED, "sliding_window": 4, "attn_logit_softcapping": 1.0},
    "gpt_oss": {**GROUPED, "sliding_window": 9},
    "phi3": {**GROUPED, "sliding_window": 4},
    "gpt2": {"initializer_range": 0.2, "scale_attn_by_inverse_layer_idx": True},
    "deepseek_v3": {"initializer_range": 0.2},
}
OTHERS = {
    "bert": {"initializer_range": 0.2},
    "modernbert": {"local_attention": 4, "initializer_range": 0.2},
    "t5": {},
    "bart": {"init_std": 0.2},
    "falcon": {"alibi": True, "initializer_range": 0.2},
}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """The keywords of each call of `od.attention`, with those that are None left out."""
    seen = []

    def record(query, key, value, mask, **keywords):
        given = {"mask": mask, "key": key, **keywords}
        seen.append({name: value for name, value in given.items() if value is not None})
        return od.attention(query, key, value, mask, **keywords)

    monkeypatch.setattr(attention, "attention", record)
    return seen


def twins(name, device):
    """The same model with eager attention and with ours."""
    changes = (DECODERS | OTHERS).get(name, {})
    models = [
        make(name, device, attn_implementation=kind, **changes) for kind in ("eager", "onedpy")
    ]
    models[1].load_state_dict(models[0].state_dict())
    return models


def batch(device, padding="none"):
    ids = torch.randint(3, 60, (2, TOKENS), device=device)
    mask = torch.ones_like(ids)
    mask[1, {"none": slice(0), "left": slice(3), "right": slice(-3, None)}[padding]] = 0
    return {"input_ids": ids, "attention_mask": mask}


def assert_agree(expected, got):
    assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", [*DECODERS, *OTHERS])
def test_logits(device, name, calls):
    if name == "falcon":  # It adds ALiBi to its mask. In 5.17 it takes no attention but its own.
        pytest.importorskip("transformers", "5.27")
    models = twins(name, device)
    for padding in ("none", "left", "right"):
        inputs = batch(device, padding)
        kept = inputs["attention_mask"].bool()
        if models[0].config.is_encoder_decoder:
            inputs["decoder_input_ids"], kept = inputs["input_ids"][:, :4], ...
        assert_agree(*(model(**inputs).logits[kept] for model in models))
    assert calls


@pytest.mark.parametrize("name", ["vit", "whisper"])
def test_encoders_that_make_no_mask(device, name, calls):
    assert_agree(*map(logits, twins(name, device)))
    assert "causal" not in calls[0]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", [*DECODERS, "t5"])
def test_generate(device, name, cache, calls):
    models = twins(name, device)
    options = {"min_new_tokens": 5, "max_new_tokens": 5, "do_sample": False, "pad_token_id": 0}
    options |= {"cache_implementation": cache, "disable_compile": True}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    for padding in ("none", "left"):
        inputs = batch(device, padding)
        expected, got = (model.generate(**inputs, **options) for model in models)
        assert got.sequences.equal(expected.sequences)
        assert_agree(expected.logits, got.logits)
        masks = [call["mask"] for call in calls if "mask" in call and name != "t5"]
        assert all(padding == "left" and mask.shape[1:3] == (1, 1) for mask in masks)
    if name == "llama":
        assert {call["key"].shape[1] for call in calls} == {1}


def test_padding_on_the_right_becomes_lengths(device, calls):
    for name in ("bert", "llama"):
        twins(name, device)[1](**batch(device, "right"))
        assert "mask" not in calls[-1]
        assert calls[-1]["key_lengths"].tolist() == [TOKENS, TOKENS - 3]


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_static_cache_compiles_into_one_graph_that_builds_no_mask(device, name):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    eager, model = twins(name, device)
    step, ids = torch.compile(model, fullgraph=True, backend=backend), batch(device)["input_ids"]
    cache = {"past_key_values": StaticCache(model.config, max_cache_len=12)}
    model(ids[:, :4], **cache)
    got = [step(ids[:, i : i + 1].clone(), **cache).logits for i in range(4, TOKENS)]
    assert_agree(eager(ids).logits[:, 4:], torch.cat(got, 1))
    assert len(graphs) == 1 or name == "gemma2"  # Its sliding cache counts in Python.
    for graph in graphs:
        assert "'key_lengths'" in graph.code and "'mask'" not in graph.code


def test_a_mask_that_generate_makes_enters_the_compiled_graph(device):
    torch.compiler.reset()
    eager, model = twins("llama", device)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    inputs, options = batch(device), {"max_new_tokens": 4, "do_sample": False}
    got = model.generate(**inputs, **options, cache_implementation="static", disable_compile=True)
    assert got.equal(eager.generate(**inputs, **options))


@pytest.mark.slow
@pytest.mark.engines("cuda")
def test_generate_compiles_itself_around_a_static_cache(device):
    torch.compiler.reset()
    eager, model = twins("llama", device)
    inputs, options = batch(device), {"max_new_tokens": 6, "do_sample": False}
    got = model.generate(**inputs, **options, cache_implementation="static")
    assert got.equal(eager.generate(**inputs, **options))


@pytest.mark.parametrize("keyword", ["position_ids", "cu_seq_lens_q"])
def test_packed_sequences_do_not_see_each_other(device, keyword):
    eager, model = twins("gemma2", device)
    ids = batch(device)["input_ids"]
    packing = {
        "position_ids": torch.arange(TOKENS, device=device).repeat(1, 2),
        "cu_seq_lens_q": torch.tensor([0, TOKENS, 2 * TOKENS], device=device),
    }
    got = model(ids.view(1, -1), **{keyword: packing[keyword]}, use_cache=False).logits
    assert_agree(eager(ids).logits.flatten(0, 1), got[0])


def test_a_mask_of_the_users_own(device):
    eager, model = twins("llama", device)
    ids = batch(device)["input_ids"]
    seen = (torch.rand(2, 1, TOKENS, TOKENS) > 0.5).logical_or(torch.eye(TOKENS)).to(device)
    expected = eager(ids, attention_mask=seen.log()).logits
    for mask in (seen, seen.log()):
        assert_agree(expected, model(ids, attention_mask=mask).logits)


@pytest.mark.parametrize("kind", ["causal", "sliding_window_causal", "chunked_causal"])
def test_a_model_that_computes_with_its_mask_sees_eager_attentions(device, kind):
    configs = [model.config for model in twins("phi3", device)]
    embeds, present = (
        torch.empty(2, TOKENS, 0, device=device),
        batch(device, "left")["attention_mask"],
    )
    masks = []
    for config in configs:
        config.attention_chunk_size = 4 if kind == "chunked_causal" else None
        masks.append(getattr(masking_utils, f"create_{kind}_mask")(config, embeds, present, None))
    expected, mask = masks
    assert isinstance(mask, torch.Tensor) == (kind == "chunked_causal")
    for use in (
        lambda m: m[:, :, 1:],
        lambda m: m == 0,
        lambda m: 1 + m,
        lambda m: expected / 2 - m,
        lambda m: m.to(torch.float64),
        lambda m: torch.cat([m, m]),
    ):
        assert use(mask).equal(use(expected))


def test_what_cannot_be_honoured_is_refused(device):
    model, inputs = make("llama", device, attention_dropout=0.1), batch(device)
    model.set_attn_implementation("onedpy")
    for name, value in {"output_attentions": True, "head_mask": torch.ones(2)}.items():
        with pytest.raises(od.InvalidArgument, match=name.replace("head_", "head ")):
            model(**inputs, **{name: value})
    with pytest.raises(od.InvalidArgument, match="dropout"):
        model.train()(**inputs)


def test_only_a_backward_pass_needs_gradients(device):
    eager, model = twins("gpt_oss", device)
    inputs = batch(device)
    with torch.enable_grad():
        got = model(**inputs).logits
        assert_agree(eager(**inputs).logits, got)
        with pytest.raises(RuntimeError, match="no backward pass"):
            got.sum().backward()


def test_it_is_chosen_by_name_and_never_by_default(device, tmp_path, calls):
    folder = saved(make("llama"), tmp_path)
    default = from_pretrained(folder, "w8a16", device_map=device)
    expected = logits(default)
    assert not calls
    ours = from_pretrained(folder, "w8a16", device_map=device, attn_implementation="onedpy")
    assert_close(logits(ours), expected, rtol=0, atol=0.01)
    assert calls
