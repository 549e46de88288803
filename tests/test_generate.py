"""examples/generate.py computes what transformers does, and refuses what it cannot."""

import json
import os
from functools import partial
from importlib import import_module
from itertools import chain

import numpy as np
import pytest

import onedpy as od
from tests.support.harness import ROOT, run_python

torch, transformers = (pytest.importorskip(name) for name in ("torch", "transformers"))

pytestmark = [pytest.mark.slow, pytest.mark.engines("cpu", "cuda")]

TINY = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "vocab_size": 160}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
PROMPT, TOKENS = [5, 17, 3, 99, 42, 7, 150], 12
STRETCHED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}
LINEAR = {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}
YARN = {"rope_type": "yarn", "beta_fast": 4, **STRETCHED}
SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "mistral": {"rope_parameters": LINEAR, "sliding_window": 5},
    "qwen2": {"tie_word_embeddings": True, **SLIDING},
    "qwen3": {"rope_parameters": YARN, "head_dim": 32},
}


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        return import_module("generate")


@pytest.fixture(scope="module")
def smollm(example):
    """SMOLLM_DIR names a folder that holds the model, for a machine with no network."""
    try:
        folder = example.Checkpoint(os.environ.get("SMOLLM_DIR", example.MODEL)).folder
    except OSError as error:
        pytest.skip(f"SmolLM2 cannot be fetched: {error}")
    return folder, transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def tiny(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_(float("norm" in name), 0.2)
    return model


def generate(example, engine, folder, prompt=PROMPT, count=TOKENS, dtype="f32", scheme=None):
    """The tokens that follow the prompt, and the logits from which the last was picked."""
    checkpoint = example.Checkpoint(folder)
    load = partial(checkpoint.load, engine=engine, dtype=dtype, scheme=scheme)
    decoder = example.Decoder(engine, checkpoint.config, load, len(prompt) + count - 1, dtype)
    return list(chain.from_iterable(decoder.generate(prompt))), decoder.logits.numpy()[0]


@torch.no_grad()
def logits_of(model, tokens, prompt=PROMPT):
    """What transformers computes at each place where a token was picked."""
    return model(torch.tensor([prompt + tokens[:-1]])).logits[0, -len(tokens) :].numpy()


def error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def assert_agrees(model, tokens, logits, prompt=PROMPT):
    expected = logits_of(model, tokens, prompt)
    assert tokens == expected.argmax(-1).tolist()
    assert error(logits, expected[-1]) < 1e-4


def test_smollm_gives_transformers_greedy_tokens(example, engine, smollm):
    folder, model = smollm
    prompt = [1, 4093, 198, 4898, 314, 260, 6376, 4461, 47, 2, 198, 1, 520, 9531, 198]
    prompt = [token % model.config.vocab_size for token in prompt]  # The model may be cut down.
    tokens, logits = generate(example, engine, folder, prompt, 32)
    assert len(tokens) == 32
    assert_agrees(model, tokens, logits, prompt)


def test_the_command_chats_without_pytorch(engine, smollm):
    folder, model = smollm
    if not (folder / "tokenizer.json").exists():
        pytest.skip(f"{folder} has no tokenizer")
    tokenizer, question = transformers.AutoTokenizer.from_pretrained(folder), "Say hello."
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=40)[0, prompt.input_ids.shape[1] :]
    assert answer[-1] == tokenizer.eos_token_id
    argv = ["", str(folder), f"--engine={engine.kind}", "--dtype=f32", f"--prompt={question}"]
    done = run_python(f"""
        import runpy, sys
        sys.argv, sys.path[:0] = {argv!r}, ["examples"]
        runpy.run_path("examples/generate.py", run_name="__main__")
        assert "torch" not in sys.modules
    """)
    assert done.stdout == tokenizer.decode(answer[:-1]) + "\n"
    assert "tokens a second" in done.stderr


@pytest.mark.parametrize("family", FAMILIES)
def test_families_in_shards(example, engine, family, tmp_path):
    (model := tiny(family)).save_pretrained(tmp_path, max_shard_size="100KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_agrees(model, *generate(example, engine, tmp_path))


@pytest.mark.parametrize(("scheme", "embeddings"), [("w8a16", False), ("w4a16", True)])
def test_quantised_checkpoints(example, engine, scheme, embeddings, tmp_path):
    pytest.importorskip("accelerate")
    from onedpy.torch import dequantize_
    from onedpy.transformers import from_pretrained

    tiny("llama").save_pretrained(tmp_path / "float")
    model = from_pretrained(tmp_path / "float", scheme, embeddings=embeddings)
    model.save_pretrained(tmp_path / scheme)
    dequantize_(model)
    assert_agrees(model, *generate(example, engine, tmp_path / scheme))


@pytest.mark.parametrize(("preset", "is_symmetric"), [("W4A16", True), ("W8A16", False)])
def test_checkpoints_that_compressed_tensors_wrote(example, engine, preset, is_symmetric, tmp_path):
    pytest.importorskip("compressed_tensors")
    from tests.huggingface import owners

    groups = [
        (preset, ["Linear"], {"group_size": 32, "strategy": "group", "symmetric": is_symmetric})
    ]
    model = owners.compressed_tensors(tiny("llama"), tmp_path, groups)
    assert_agrees(model, *generate(example, engine, tmp_path))


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("scheme", [None, "w8a16", "w4a16"])
def test_rounding_as_it_loads(example, engine, dtype, scheme, tmp_path):
    (model := tiny("llama")).save_pretrained(tmp_path)
    for name, weight in model.named_parameters():
        if scheme == "w8a16" and name.endswith("_proj.weight"):
            weight[:] = od.dequantize(*od.quantize(weight, "s8", axes=0))
        elif scheme and name.endswith("_proj.weight"):
            parts = od.quantize(weight, "u4", groups=(1, 128), scale_dtype=dtype)
            weight[:] = od.dequantize(*parts, groups=(1, 128))
    tokens, logits = generate(example, engine, tmp_path, dtype=dtype, scheme=scheme)
    assert error(logits, logits_of(model, tokens)[-1]) < (1e-4 if dtype == "f32" else 0.05)


def test_a_folder_as_fine_tuning_leaves_it(example, smollm, tmp_path):
    """It has shards of older weights, a tokenizer that pads, and a template with more in it."""
    if not (smollm[0] / "tokenizer.json").exists():
        pytest.skip(f"{smollm[0]} has no tokenizer")
    tiny("llama").save_pretrained(tmp_path, max_shard_size="100KB")
    (model := tiny("llama")).lm_head.weight.neg_()
    model.save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm[0])
    tokenizer("A batch", padding="max_length", max_length=3, truncation=True)
    tokenizer.chat_template = (
        "{% if tools is not none %}Tools{% endif %}{{ strftime_now('%Y') }} "
        "{%- generation %}{{ messages[0].content }}{% endgeneration %}"
    )
    tokenizer.save_pretrained(tmp_path)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = example.Checkpoint(str(tmp_path)).encode(chat[0]["content"], as_chat=True)
    assert prompt == tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
    assert_agrees(model, *generate(example, od.Engine("cpu"), tmp_path))


def test_older_configs_mean_the_same(example):
    new = tiny("qwen2").config.to_dict() | {"rope_parameters": LINEAR}
    old = {k: v for k, v in new.items() if k not in ("rope_parameters", "layer_types")}
    old |= {"rope_theta": 100.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    new, old = example.Config.of(new), example.Config.of(old)
    assert new.windows == old.windows == [None, 5]
    np.testing.assert_array_equal(new.rotations(9), old.rotations(9))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gemma2"}, "model_type is 'gemma2'"),
        ({"num_hidden_layers": "2"}, "the type of num_hidden_layers is 'str'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "rope_type is 'dynamic'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method is 'awq'"),
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2"),
    ],
)
def test_refusals(example, cpu, fields, message, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    with pytest.raises(ValueError, match=message):
        generate(example, cpu, tmp_path)


@pytest.mark.parametrize("prompt", [[], [160], [-1]])
def test_bad_prompts(example, cpu, prompt, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="the prompt must have"):
        generate(example, cpu, tmp_path, prompt)
