"""A model's sizes, and its weights: each declared once, with shape and logical axes."""

import dataclasses
import math
from typing import Any

from podfit._src.errors import Faults
from podfit._src.settings.models import Traits
from podfit._src.settings.schema import MAX_LAYERS, Settings

Axes = tuple[str | None, ...]


@dataclasses.dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    axes: Axes
    fan_in: int | None = None  # a random weight has variance 1 / fan_in; a norm's scale has none and starts at 1

    def stacked(self, layers: int) -> "Weight":
        return Weight((layers, *self.shape), ("layers", *self.axes), self.fan_in)


@dataclasses.dataclass(frozen=True)
class Architecture:
    width: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    tied: bool
    fused_qkv: bool
    fused_mlp: bool
    scanned: bool
    traits: Traits

    @classmethod
    def of(cls, settings: Settings, traits: Traits) -> "Architecture":
        # Each doubling of global_parameter_scale goes, in turn, to heads and MLP, to width, and to depth.
        doublings = settings.global_parameter_scale.bit_length() - 1
        inner, width, depth = (2 ** ((doublings + lead) // 3) for lead in (2, 1, 0))
        return cls(
            width=settings.base_emb_dim * width,
            mlp=settings.base_mlp_dim * inner,
            layers=settings.base_num_decoder_layers * depth,
            heads=settings.base_num_query_heads * inner,
            kv_heads=settings.base_num_kv_heads * inner,
            head_dim=settings.head_dim,
            vocabulary=settings.vocab_size,
            tied=settings.logits_via_embedding,
            fused_qkv=settings.fused_qkv,
            fused_mlp=settings.fused_mlp,
            scanned=settings.scan_layers,
            traits=traits,
        )

    def check(self, faults: Faults) -> None:
        if self.heads % self.kv_heads:
            faults.append(
                f"base_num_query_heads: {self.heads} query heads do not divide among {self.kv_heads} KV heads "
                "(base_num_kv_heads). Make the first a multiple of the second."
            )
        if self.head_dim % 2:
            faults.append(f"head_dim={self.head_dim}: rotary embeddings need an even number.")
        if self.layers > MAX_LAYERS:
            faults.append(f"base_num_decoder_layers: {self.layers:,} layers are past the limit of {MAX_LAYERS:,}.")

    def layer_weights(self) -> dict[str, Weight]:
        width, heads, kv_heads, head = self.width, self.heads, self.kv_heads, self.head_dim
        weights = {"attention_norm": Weight((width,), ("norm",))}
        if self.fused_qkv:  # each KV head lies beside its query heads, so that tensor parallelism keeps them together
            shape = (width, kv_heads, heads // kv_heads + 2, head)
            weights["qkv"] = Weight(shape, ("embed_attn", "kv_heads", "qkv", "kv"), width)
        else:
            weights["query"] = Weight((width, heads, head), ("embed_attn", "q_heads", "kv"), width)
            weights["key"] = weights["value"] = Weight(
                (width, kv_heads, head), ("embed_attn", "kv_heads", "kv_head_dim"), width
            )
        if self.traits.qk_norm:
            weights["query_norm"] = weights["key_norm"] = Weight((head,), (None,))
        weights["out"] = Weight((heads, head, width), ("heads", "kv", "embed_attn"), heads * head)
        weights["mlp_norm"] = Weight((width,), ("norm",))
        if self.fused_mlp:
            weights["wi"] = Weight((width, 2, self.mlp), ("embed", None, "mlp"), width)
        else:
            weights["wi_0"] = weights["wi_1"] = Weight((width, self.mlp), ("embed", "mlp"), width)
        weights["wo"] = Weight((self.mlp, width), ("mlp", "embed"), self.mlp)
        return weights

    def outer_weights(self) -> dict[str, Weight]:
        # A table that also makes unscaled logits must start small.
        fan_in = self.width if self.tied and not self.traits.scale_tied_logits else 1
        weights = {
            "embedding": Weight((self.vocabulary, self.width), ("vocab", "embed_vocab"), fan_in),
            "final_norm": Weight((self.width,), ("norm",)),
        }
        if not self.tied:
            weights["logits"] = Weight((self.width, self.vocabulary), ("embed_vocab", "vocab"), self.width)
        return weights

    def weights(self) -> dict[str, Any]:
        """The parameter tree. Layers are stacked, whether they are scanned or unrolled."""
        return {**self.outer_weights(), "layers": self._stacked()}

    def named_weights(self) -> dict[str, Weight]:
        return self.outer_weights() | {f"layers/{name}": weight for name, weight in self._stacked().items()}

    def all_weights(self) -> list[Weight]:
        return list(self.named_weights().values())

    @property
    def parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.all_weights())

    def _stacked(self) -> dict[str, Weight]:
        return {name: weight.stacked(self.layers) for name, weight in self.layer_weights().items()}
