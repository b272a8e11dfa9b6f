import json

import pytest
from conftest import SMOLLM, prepare

from podfit import PodfitError
from podfit._src.settings import weights
from podfit._src.settings.models import MODELS

LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "rms_norm_eps": 1e-5,
    "attention_dropout": 0.0,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
QWEN = {
    "model_type": "qwen3",
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
    "use_sliding_window": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000000},
}


def plan_of(folder, content, encoding="utf-8"):
    (folder / "config.json").write_text(content if isinstance(content, str) else json.dumps(content), encoding)
    return prepare(f"model_name={folder}").source


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("content", "name"), [(LLAMA, "llama3.1-8b"), (QWEN, "qwen3-0.6b")])
def test_a_config_gives_the_named_model(tmp_path, content, name, encoding):
    plan, record = plan_of(tmp_path, content, encoding), MODELS[name]
    assert {key: getattr(plan.settings, key) for key in record.settings} == record.settings
    assert plan.model.traits.rope_scaling == record.traits.rope_scaling
    assert weights.count(plan.model) == weights.count(prepare(f"model_name={name}").source.model)


def test_weights_bring_their_model_when_none_is_named(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN))
    assert weights.count(prepare(f"load_parameters_path={tmp_path}").source.model) == 596_049_920
    assert prepare("load_parameters_path=gs://bucket/items").source.settings.model_name == "default"
    with pytest.raises(PodfitError, match="-m someone/model"):
        prepare("load_parameters_path=someone/model")


def test_mistral_keeps_its_window(tmp_path):
    content = LLAMA | {"model_type": "mistral", "rope_scaling": None, "sliding_window": 4096}
    assert plan_of(tmp_path, content).model.traits.sliding_window == 4096


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ({k: v for k, v in LLAMA.items() if k != "intermediate_size"}, "intermediate_size: Field required"),
        ({k: v for k, v in QWEN.items() if k != "head_dim"}, "head_dim: Field required"),
        (LLAMA | {"model_type": "gpt2"}, "--program"),
        (LLAMA | {"attention_bias": True}, "attention_bias"),
        (LLAMA | {"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "yarn"),
        ('{"model_type": "llama",}', "line 1"),
        ('{"vocab_size": 1, "vocab_size": 2}', "set twice"),
        ("[" * 200_000, "nesting"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_what_we_cannot_build_is_refused(tmp_path, content, says):
    with pytest.raises(PodfitError, match=says):
        plan_of(tmp_path, content)


@pytest.mark.slow
def test_a_hub_id(smollm):
    assert weights.count(prepare(f"model_name={SMOLLM}").source.model) == 134_515_008
