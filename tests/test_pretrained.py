"""Hugging Face weights give the logits that `transformers` gives."""

import functools
import json

import jax
import numpy as np
import pytest
from conftest import prepare
from safetensors.numpy import save_file

from podfit import PodfitError
from podfit._src.llm import model
from podfit._src.llm.layout import Layout, make_mesh
from podfit._src.trainer import pretrained

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 64}


def layout_of(folder, *words):
    plan = prepare(f"model_name={folder}", "dtype=float32", *words, target="cpu-1").source
    return Layout(plan, make_mesh(plan, jax.devices()[:1]))


def our_logits(folder, tokens, *words):
    layout = layout_of(folder, *words)
    params = pretrained.load(layout, str(folder))
    hidden = jax.jit(functools.partial(model.hidden_states, layout))(
        params, tokens, np.arange(tokens.shape[1])[None], None
    )
    return model.logits_of(layout, model.output_table(layout.plan, params), hidden)


def their_logits(folder, tokens):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return theirs(torch.tensor(tokens)).logits.detach().numpy()


@pytest.mark.slow
def test_smollm(smollm):
    tokens = np.random.default_rng(0).integers(49152, size=(1, 48))
    np.testing.assert_allclose(our_logits(smollm, tokens), their_logits(smollm, tokens), atol=1e-3, rtol=0)


LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "fields", "words"),
    [
        (
            "llama",
            {"rope_parameters": LLAMA3_ROPE | {"original_max_position_embeddings": 32}},
            ["fused_qkv=true", "fused_mlp=true"],
        ),
        ("mistral", {"sliding_window": 7}, []),
        ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}, ["scan_layers=false"]),
    ],
)
def test_each_family(tmp_path, family, fields, words):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, num_key_value_heads=2, **SIZES, **fields)
    random = transformers.AutoModelForCausalLM.from_config(config)
    for weight in random.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    random.save_pretrained(tmp_path)
    tokens = np.random.default_rng(0).integers(64, size=(1, 40))
    np.testing.assert_allclose(our_logits(tmp_path, tokens, *words), their_logits(tmp_path, tokens), atol=1e-4, rtol=0)


def test_other_weights_are_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | {"model_type": "llama"}))
    save_file({"model.embed_tokens.weight": np.zeros((65, 32), np.float32)}, tmp_path / "model.safetensors")
    with pytest.raises(PodfitError, match=r"(?s)needs \[64, 32\], and the files have \[65, 32\].*lack it"):
        pretrained.load(layout_of(tmp_path), str(tmp_path))
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(PodfitError, match="not whole"):
        pretrained.load(layout_of(tmp_path), str(tmp_path))
