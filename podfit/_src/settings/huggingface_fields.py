"""The fields of each family's `config.json`.

A size is never guessed. Other fields that a file leaves out have the meaning that `transformers` gives them.
"""

from typing import Annotated, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from podfit._src.settings.schema import Amount, Count, Int, Positive

RopeKind = Literal["default", "linear", "llama3", "yarn"]
Whole = Annotated[Int, Field(ge=0, lt=2**31)]
Nothing = Annotated[Amount, Field(le=0)] | None


class Rope(BaseModel):
    rope_type: RopeKind | None = None
    type: RopeKind = "default"  # the older name of rope_type
    rope_theta: Positive | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: Amount | None = None
    mscale_all_dim: Amount | None = None


class Llama(BaseModel):
    model_config = ConfigDict(protected_namespaces=(), defer_build=True)

    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    vocab_size: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: Amount = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: Positive = 10_000
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    use_sliding_window: Literal[False] | None = None
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    attention_dropout: Nothing = None


class Mistral(Llama):
    num_key_value_heads: Count | None
    sliding_window: Count | None = None


class Qwen3(Llama):
    num_key_value_heads: Count | None
    head_dim: Count | None


class Sparse(Llama):
    num_key_value_heads: Count | None
    num_local_experts: Count = Field(validation_alias=AliasChoices("num_local_experts", "num_experts"))
    num_experts_per_tok: Count


class Mixtral(Sparse):
    sliding_window: Count | None = None
    rms_norm_eps: Amount = 1e-5
    rope_theta: Positive = 1_000_000
    router_jitter_noise: Nothing = None


class Qwen3Moe(Sparse):
    moe_intermediate_size: Count
    norm_topk_prob: bool = False
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: tuple[()] | None = None


class GptOss(Sparse):
    head_dim: Count
    sliding_window: Count
    layer_types: list[Literal["sliding_attention", "full_attention"]] | None = None
    rms_norm_eps: Amount = 1e-5
    rope_theta: Positive = 150_000
    attention_bias: Literal[True] = True  # type: ignore[assignment]
    swiglu_limit: Positive = 7.0
    swiglu_alpha: Annotated[float, Field(ge=1.702, le=1.702)] = 1.702


class Deepseek2(Llama):
    n_routed_experts: Count
    num_experts_per_tok: Count
    moe_intermediate_size: Count
    n_shared_experts: Whole | None
    first_k_dense_replace: Whole
    moe_layer_freq: Literal[1] = 1
    q_lora_rank: Count | None
    kv_lora_rank: Count
    qk_nope_head_dim: Count
    qk_rope_head_dim: Count
    v_head_dim: Count
    rope_interleave: bool = True
    routed_scaling_factor: Positive = 1.0
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"
    n_group: Count | None = None
    topk_group: Count | None = None
    norm_topk_prob: Literal[False] = False
    scoring_func: Literal["softmax"] = "softmax"


class Deepseek3(Deepseek2):
    routed_scaling_factor: Positive = 2.5
    topk_method: Literal["noaux_tc"] = "noaux_tc"  # type: ignore[assignment]
    n_group: Count | None = 8
    topk_group: Count | None = 4
    norm_topk_prob: bool = True  # type: ignore[assignment]
    scoring_func: Literal["sigmoid"] = "sigmoid"  # type: ignore[assignment]


FAMILIES: dict[str, type[Llama]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen3": Qwen3,
    "mixtral": Mixtral,
    "qwen3_moe": Qwen3Moe,
    "gpt_oss": GptOss,
    "deepseek_v2": Deepseek2,
    "deepseek_v3": Deepseek3,
}
