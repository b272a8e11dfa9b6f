"""The decoder's forward pass: plain JAX over the tree that `Architecture.weights` declares."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from podfit._src.llm import attention, stack
from podfit._src.llm.layout import Layout
from podfit._src.llm.stack import on_device
from podfit._src.settings import remat, rules
from podfit._src.settings.plan import Plan

Params = dict[str, Any]


class Positions(NamedTuple):
    cos: jax.Array
    sin: jax.Array
    segments: jax.Array | None  # which packed document each token is of


def hidden_states(
    layout: Layout, params: Params, tokens: jax.Array, positions: jax.Array, segments: jax.Array | None
) -> jax.Array:
    """The last layer's output, normalized."""
    plan = layout.plan
    x = _embed(layout, params["embedding"], tokens)
    where = Positions(*_rotations(plan, positions), segments)
    x = stack.run(plan, functools.partial(_layer, layout), x, params["layers"], where)
    return _norm(plan, x, on_device(plan, params["final_norm"]))


def output_table(plan: Plan, params: Params) -> jax.Array:
    """The [width, vocabulary] matrix that makes logits, in the type that they are made in."""
    table = on_device(plan, params["embedding"]).T if plan.model.tied else on_device(plan, params["logits"])
    return table.astype(jnp.float32 if plan.settings.logits_dot_in_fp32 else plan.settings.dtype)


def logits_of(layout: Layout, table: jax.Array, hidden: jax.Array) -> jax.Array:
    model = layout.plan.model
    logits = jnp.einsum("btd,dv->btv", hidden.astype(table.dtype), table)
    if model.tied and model.traits.scale_tied_logits:
        logits = logits / math.sqrt(model.width)
    return layout.constrain(logits, rules.LOGITS).astype(jnp.float32)


@jax.named_scope("embedding")
def _embed(layout: Layout, table: jax.Array, tokens: jax.Array) -> jax.Array:
    settings = layout.plan.settings
    table = on_device(layout.plan, table).astype(settings.dtype)
    if settings.use_iota_embed:
        # Recomputed, or the one-hot matrix would be held from here to the end of the backward pass.
        lookup = jax.checkpoint(lambda table: jax.nn.one_hot(tokens, len(table), dtype=table.dtype) @ table)
        return layout.constrain(lookup(table), rules.RESIDUAL)
    return layout.constrain(table[tokens], rules.RESIDUAL)


def _layer(layout: Layout, x: jax.Array, weights: Params, where: Positions) -> jax.Array:
    plan = layout.plan
    x = checkpoint_name(x, remat.LAYER_INPUT)
    x = x + _attention(layout, _norm(plan, x, weights["attention_norm"]), weights, where)
    return x + _mlp(layout, _norm(plan, x, weights["mlp_norm"]), weights)


@jax.named_scope("attention")
def _attention(layout: Layout, x: jax.Array, weights: Params, where: Positions) -> jax.Array:
    plan = layout.plan
    if plan.model.fused_qkv:
        qkv = checkpoint_name(jnp.einsum("btd,dkgh->btkgh", x, weights["qkv"]), "qkv_proj")
        query = qkv[:, :, :, :-2].reshape(*x.shape[:2], plan.model.heads, plan.model.head_dim)
        key, value = qkv[:, :, :, -2], qkv[:, :, :, -1]
    else:
        query = jnp.einsum("btd,dnh->btnh", x, weights["query"])
        key = jnp.einsum("btd,dnh->btnh", x, weights["key"])
        value = checkpoint_name(jnp.einsum("btd,dnh->btnh", x, weights["value"]), "value_proj")
    query = _positioned(plan, query, weights.get("query_norm"), where, "query_proj")
    key = _positioned(plan, key, weights.get("key_norm"), where, "key_proj")
    context = attention.attend(layout, query, key, value, where.segments)
    out = jnp.einsum("btnh,nhd->btd", context, weights["out"])
    return checkpoint_name(layout.constrain(out, rules.RESIDUAL), "out_proj")


def _positioned(plan: Plan, x: jax.Array, scale: jax.Array | None, where: Positions, name: str) -> jax.Array:
    """Normalize and rotate queries or keys. The name goes on the last value that the backward pass can start from."""
    if scale is None:
        return checkpoint_name(_rotate(x, where), name)
    return _rotate(_norm(plan, checkpoint_name(x, name), scale), where)


@jax.named_scope("mlp")
def _mlp(layout: Layout, x: jax.Array, weights: Params) -> jax.Array:
    if layout.plan.model.fused_mlp:
        both = checkpoint_name(jnp.einsum("btd,dgf->btgf", x, weights["wi"]), "mlpwi")
        gate, up = both[:, :, 0], both[:, :, 1]
    else:
        gate = checkpoint_name(x @ weights["wi_0"], "mlpwi_0")
        up = checkpoint_name(x @ weights["wi_1"], "mlpwi_1")
    activation = layout.constrain(jax.nn.silu(gate) * up, rules.HIDDEN)
    out = activation @ weights["wo"]
    return checkpoint_name(layout.constrain(out, rules.RESIDUAL), "mlpwo")


@jax.named_scope("norm")
def _norm(plan: Plan, x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    mean_square = jnp.mean(jnp.square(wide), axis=-1, keepdims=True)
    normed = (wide * jax.lax.rsqrt(mean_square + plan.settings.normalization_layer_epsilon)).astype(x.dtype)
    return normed * jax.lax.broadcast_to_rank(scale.astype(x.dtype), x.ndim)


def _frequencies(plan: Plan) -> np.ndarray:
    size, scaling = plan.model.head_dim, plan.model.traits.rope_scaling
    frequencies = plan.settings.rope_max_timescale ** (-np.arange(0, size, 2) / size)
    if scaling:
        unscaled_share: Any = 0.0
        if scaling.original_length:
            turns = scaling.original_length * frequencies / (2 * np.pi)
            low, high = scaling.low_frequency_factor, scaling.high_frequency_factor
            unscaled_share = np.interp(turns, [low, high], [0, 1])
        frequencies = frequencies * (unscaled_share + (1 - unscaled_share) / scaling.factor)
    return frequencies.astype(np.float32)


def _rotations(plan: Plan, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each is [batch, length, 1, 2, head_dim / 2]: a head's two halves turn into each other."""
    angles = positions.astype(jnp.float32)[:, :, None, None, None] * _frequencies(plan).reshape(1, 1, 1, 1, -1)
    cos, sin = jnp.cos(angles).astype(plan.settings.dtype), jnp.sin(angles).astype(plan.settings.dtype)
    return jnp.concatenate([cos, cos], axis=3), jnp.concatenate([-sin, sin], axis=3)


@jax.named_scope("rope")
def _rotate(x: jax.Array, where: Positions) -> jax.Array:
    halves = x.reshape(*x.shape[:3], 2, -1)
    return (halves * where.cos + jnp.flip(halves, axis=3) * where.sin).reshape(x.shape)
