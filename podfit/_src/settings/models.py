"""One small record for each model that podfit knows by name."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from podfit._src.settings.traits import Latent, RopeScaling, Routing, Traits, Yarn, yarn_gain


@dataclasses.dataclass(frozen=True)
class Record:
    settings: Mapping[str, Any]
    traits: Traits = dataclasses.field(default_factory=Traits)

    def with_experts(self, experts: int, chosen: int, mlp: int = -1) -> "Record":
        """With no `mlp`, an expert is as wide as `base_mlp_dim`."""
        sizes = {"num_experts": experts, "num_experts_per_tok": chosen, "base_moe_mlp_dim": mlp}
        return Record({**self.settings, **sizes}, self.traits)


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
_QWEN3_LONGER: dict[str, Any] = _QWEN3 | {"rope": 10_000_000}
_DEEPSEEK: dict[str, Any] = {"rope": 10_000, "epsilon": 1e-6}
_DEEPSEEK2 = Traits(
    latent=Latent(),
    yarn=Yarn(40, 4096, score_gain=yarn_gain(40, 0.707) ** 2),
    routing=Routing(normalize=False, shared_experts=2, dense_layers=1),
)
_DEEPSEEK3 = Traits(
    latent=Latent(query_rank=1536),
    yarn=Yarn(40, 4096, score_gain=yarn_gain(40) ** 2),
    routing=Routing("sigmoid", scale=2.5, groups=8, chosen_groups=4, shared_experts=1, dense_layers=3),
)
_GPT_OSS: dict[str, Any] = {
    "vocabulary": 201_088,
    "rope": 150_000,
    "head_dim": 64,
    "traits": Traits(
        sliding_window=128,
        windowed=(True, False),
        yarn=Yarn(32, 4096, truncate=False, rotation_gain=yarn_gain(32)),
        biases=True,
        sinks=True,
        gate_limit=7.0,
    ),
}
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
    "qwen3-30b-a3b": dense(2048, 768, 48, 32, 4, **_QWEN3_LONGER).with_experts(128, 8, 768),
    "qwen3-235b-a22b": dense(4096, 1536, 94, 64, 4, **_QWEN3_LONG).with_experts(128, 8, 1536),
    "mixtral-8x7b": dense(*_8B, vocabulary=32_000, rope=1_000_000).with_experts(8, 2),
    "mixtral-8x22b": dense(6144, 16_384, 56, 48, 8, vocabulary=32_768, rope=1_000_000).with_experts(8, 2),
    "gpt-oss-20b": dense(2880, 2880, 24, 64, 8, **_GPT_OSS).with_experts(32, 4),
    "gpt-oss-120b": dense(2880, 2880, 36, 64, 8, **_GPT_OSS).with_experts(128, 4),
    "deepseek2-16b": dense(2048, 10_944, 27, 16, 16, vocabulary=102_400, traits=_DEEPSEEK2, **_DEEPSEEK).with_experts(
        64, 6, 1408
    ),
    "deepseek3-671b": dense(
        7168, 18_432, 61, 128, 128, vocabulary=129_280, traits=_DEEPSEEK3, **_DEEPSEEK
    ).with_experts(256, 8, 2048),
}

HUB_ID = r"\w[\w.-]*/\w[\w.-]*"
RECORD_KEYS = tuple(MODELS["mixtral-8x7b"].settings)

# MaxText's other names for the same shapes.
ALIASES = {f"qwen3-{size}-base": f"qwen3-{size}" for size in ("1.7b", "4b", "8b", "14b")} | {
    f"llama3.1-{size}-instruct": f"llama3.1-{size}" for size in ("8b", "70b")
}
