"""One small record for each model that podfit knows by name."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Slows rotations by `factor`: all of them, or with Llama 3's ramp only the long ones."""

    factor: float
    original_length: int | None = None
    low_frequency_factor: float = 1.0
    high_frequency_factor: float = 4.0


@dataclasses.dataclass(frozen=True)
class Traits:
    """What a family fixes and no setting changes."""

    qk_norm: bool = False
    rope_scaling: RopeScaling | None = None
    sliding_window: int | None = None
    scale_tied_logits: bool = True

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Traits":
        scaling = saved.get("rope_scaling")
        fields: dict[str, Any] = {**saved, "rope_scaling": scaling and RopeScaling(**scaling)}
        return cls(**fields)


@dataclasses.dataclass(frozen=True)
class Record:
    settings: Mapping[str, Any]
    traits: Traits = Traits()


def dense(
    width: int,
    mlp: int,
    layers: int,
    heads: int,
    kv_heads: int,
    *,
    vocabulary: int,
    rope: float,
    head_dim: int = 128,
    epsilon: float = 1e-5,
    tied: bool = False,
    traits: Traits | None = None,
) -> Record:
    settings = {
        "base_emb_dim": width,
        "base_mlp_dim": mlp,
        "base_num_decoder_layers": layers,
        "base_num_query_heads": heads,
        "base_num_kv_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocabulary,
        "rope_max_timescale": rope,
        "normalization_layer_epsilon": epsilon,
        "logits_via_embedding": tied,
    }
    return Record(settings, traits or Traits())


_LLAMA2: dict[str, Any] = {"vocabulary": 32_000, "rope": 10_000}
_LLAMA3: dict[str, Any] = {"vocabulary": 128_256, "rope": 500_000}
_LLAMA31: dict[str, Any] = _LLAMA3 | {"traits": Traits(rope_scaling=RopeScaling(8, 8192))}
_QWEN3: dict[str, Any] = {
    "vocabulary": 151_936,
    "rope": 1_000_000,
    "epsilon": 1e-6,
    "traits": Traits(qk_norm=True, scale_tied_logits=False),
}
_QWEN3_LONG: dict[str, Any] = _QWEN3 | {"rope": 5_000_000}
_8B, _70B, _405B = (4096, 14_336, 32, 32, 8), (8192, 28_672, 80, 64, 8), (16_384, 53_248, 126, 128, 8)

MODELS = {
    "default": Record({}),
    "llama2-7b": dense(4096, 11_008, 32, 32, 32, **_LLAMA2),
    "llama2-13b": dense(5120, 13_824, 40, 40, 40, **_LLAMA2),
    "llama2-70b": dense(*_70B, **_LLAMA2),
    "llama3-8b": dense(*_8B, **_LLAMA3),
    "llama3-70b": dense(*_70B, **_LLAMA3),
    "llama3-405b": dense(*_405B, **_LLAMA3),
    "llama3.1-8b": dense(*_8B, **_LLAMA31),
    "llama3.1-70b": dense(*_70B, **_LLAMA31),
    "llama3.1-405b": dense(*_405B, **_LLAMA31),
    "llama3.3-70b": dense(*_70B, **_LLAMA31),
    "mistral-7b": dense(*_8B, vocabulary=32_000, rope=1_000_000),
    "qwen3-0.6b": dense(1024, 3072, 28, 16, 8, tied=True, **_QWEN3),
    "qwen3-1.7b": dense(2048, 6144, 28, 16, 8, tied=True, **_QWEN3),
    "qwen3-4b": dense(2560, 9728, 36, 32, 8, tied=True, **_QWEN3),
    "qwen3-4b-thinking-2507": dense(2560, 9728, 36, 32, 8, tied=True, **_QWEN3_LONG),
    "qwen3-8b": dense(4096, 12_288, 36, 32, 8, **_QWEN3),
    "qwen3-14b": dense(5120, 17_408, 40, 40, 8, **_QWEN3),
    "qwen3-32b": dense(5120, 25_600, 64, 64, 8, **_QWEN3),
}

HUB_ID = r"\w[\w.-]*/\w[\w.-]*"
RECORD_KEYS = tuple(MODELS["llama2-7b"].settings)

# MaxText's other names for the same shapes.
ALIASES = {f"qwen3-{size}-base": f"qwen3-{size}" for size in ("1.7b", "4b", "8b", "14b")} | {
    f"llama3.1-{size}-instruct": f"llama3.1-{size}" for size in ("8b", "70b")
}
