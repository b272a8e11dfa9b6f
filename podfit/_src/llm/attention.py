"""Causal attention within packed documents, by the kernel that the plan chose.

Queries are [batch, length, heads, head_dim]. Keys and values have fewer heads or as many.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from podfit._src.llm.layout import Layout
from podfit._src.settings import rules
from podfit._src.settings.attention import splash_blocks
from podfit._src.settings.plan import Plan

CONTEXT = "context"  # the name under which a remat policy keeps the result


def attend(layout: Layout, query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array | None) -> jax.Array:
    plan = layout.plan
    if plan.attention == "dot_product":
        query, key, value = (layout.constrain(array, rules.HEADS) for array in (query, key, value))
        return _dot_product(plan, query, key, value, segments)
    # The partitioner cannot see into a kernel, so each device gets its own sequences and heads.
    kernel = {"pallas_flash": _pallas_flash, "splash": _splash, "cudnn": _cudnn}[plan.attention]
    heads = layout.spec(rules.HEADS)
    return jax.shard_map(
        functools.partial(kernel, plan),
        mesh=layout.mesh,
        in_specs=(heads, heads, heads, PartitionSpec(heads[0])),
        out_specs=heads,
        check_vma=False,
    )(query, key, value, segments)


def _dot_product(
    plan: Plan, query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array | None
) -> jax.Array:
    batch, length, _, head_dim = query.shape
    grouped = query.reshape(batch, length, key.shape[2], -1, head_dim) / math.sqrt(head_dim)
    scores = jnp.einsum("btkgh,bskh->bkgts", grouped, key)
    distance = jnp.arange(length)[:, None] - jnp.arange(length)[None, :]
    visible = ((distance >= 0) & (distance < (plan.model.traits.sliding_window or length)))[None]
    if segments is not None:
        visible = visible & (segments[:, :, None] == segments[:, None, :])
    scores = jnp.where(visible[:, None, None], scores, jnp.finfo(scores.dtype).min)
    probabilities = jax.nn.softmax(scores.astype(jnp.float32)).astype(value.dtype)
    context = jnp.einsum("bkgts,bskh->btkgh", probabilities, value)
    return checkpoint_name(context.reshape(query.shape), CONTEXT)


def _cudnn(plan: Plan, query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array | None) -> jax.Array:
    same_document = None if segments is None else (segments[:, :, None] == segments[:, None, :])[:, None]
    window = plan.model.traits.sliding_window
    context = jax.nn.dot_product_attention(
        query,
        key,
        value,
        mask=same_document,
        is_causal=True,
        local_window_size=(window - 1, 0) if window else None,
        implementation="cudnn",
    )
    return checkpoint_name(context, CONTEXT)


def _pallas_flash(
    plan: Plan, query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array | None
) -> jax.Array:
    from podfit._src.llm import flash

    if segments is None:
        segments = jnp.ones(query.shape[:2], jnp.int32)
    setup = flash.Setup(plan.model.traits.sliding_window, CONTEXT, interpret=plan.platform == "cpu")
    return flash.attention(setup, query, key, value, segments)


def _splash(plan: Plan, query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array | None) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, head_dim = query.shape
    window = plan.model.traits.sliding_window
    mask = splash.LocalMask((length, length), (window - 1, 0), 0) if window else splash.CausalMask((length, length))
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(
            **splash_blocks(plan.settings),  # type: ignore[arg-type]
            use_fused_bwd_kernel=plan.settings.sa_use_fused_bwd_kernel,
        ),
        residual_checkpoint_name=CONTEXT,
        interpret=plan.platform == "cpu",
    )
    heads_first = (array.swapaxes(1, 2) for array in (query / math.sqrt(head_dim), key, value))
    context = jax.vmap(kernel)(*heads_first, None if segments is None else splash.SegmentIds(segments, segments))
    return context.swapaxes(1, 2)  # type: ignore[union-attr]
