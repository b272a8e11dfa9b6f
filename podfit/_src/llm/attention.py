"""Causal attention within packed documents, by the kernel that the plan chose.

Queries are [batch, length, heads, head_dim]. Keys and values have fewer heads or as many.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from podfit._src.llm import chunks
from podfit._src.llm.chunks import CONTEXT, Inputs, Mask
from podfit._src.llm.layout import Layout
from podfit._src.settings import rules
from podfit._src.settings.plan import Plan


def attend(
    layout: Layout,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array | None,
    sinks: jax.Array | None,
    window: int | None,
) -> jax.Array:
    """A head's sink is one more score, which takes a share of the softmax and has no value."""
    plan = layout.plan
    # The partitioner cannot see into a kernel, so each device gets its own sequences and heads.
    batch, length, heads, _ = spec = layout.spec(rules.HEADS)
    specs = (spec, spec, spec, PartitionSpec(batch, length), PartitionSpec(heads))
    local = _over_heads if plan.context_axes and plan.chunks == 1 else _on_one_device
    return layout.per_device(functools.partial(local, plan, window), specs, spec)(query, key, value, segments, sinks)


def _over_heads(
    plan: Plan,
    window: int | None,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array | None,
    sinks: jax.Array | None,
) -> jax.Array:
    """Ulysses: trade a part of every head's sequence for the whole of a few heads'."""
    axes = plan.context_axes
    query, key, value = (jax.lax.all_to_all(array, axes, 2, 1, tiled=True) for array in (query, key, value))
    if segments is not None:
        segments = jax.lax.all_gather(segments, axes, axis=1, tiled=True)
    if sinks is not None:
        sinks = sinks.reshape(plan.ways(axes), -1)[jax.lax.axis_index(axes)]
    context = _on_one_device(plan, window, query, key, value, segments, sinks)
    return jax.lax.all_to_all(context, axes, 1, 2, tiled=True)


def _on_one_device(
    plan: Plan,
    window: int | None,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array | None,
    sinks: jax.Array | None,
) -> jax.Array:
    inputs = Inputs(query, key, value, segments, segments)
    if plan.attention == "cudnn":
        return _cudnn(window, inputs)
    if plan.attention == "dot_product" and plan.chunks == 1:
        return _dot_product(Mask(0, window), inputs, sinks)
    if plan.attention == "splash":
        from podfit._src.llm import splash

        if plan.chunks == 1:
            return splash.attention(plan, Mask(0, window), inputs, sinks)
        kernel = chunks.Kernel(functools.partial(splash.forward, plan), functools.partial(splash.backward, plan))
    elif plan.attention == "pallas_flash":
        from podfit._src.llm import flash

        both: Any = (
            functools.partial(each, interpret=plan.platform == "cpu") for each in (flash.forward, flash.backward)
        )
        kernel = chunks.Kernel(*both)
    else:
        kernel = chunks.Kernel(_plain_forward, _plain_backward)
    axes = plan.context_axes if plan.chunks > 1 else ()
    setup = chunks.Setup(kernel, window, axes, ring=plan.settings.context_parallel_strategy == "ring")
    return chunks.attention(setup, inputs, sinks)


def _scores(mask: Mask, inputs: Inputs) -> jax.Array:
    """[batch, KV heads, group, queries, keys]."""
    batch, length, _, head_dim = inputs.query.shape
    grouped = inputs.query.reshape(batch, length, inputs.key.shape[2], -1, head_dim) / math.sqrt(head_dim)
    scores = jnp.einsum("btkgh,bskh->bkgts", grouped, inputs.key)
    visible = mask.visible(jnp.arange(length)[:, None] - jnp.arange(length)[None, :])[None]
    if inputs.query_segments is not None and inputs.key_segments is not None:
        visible = visible & (inputs.query_segments[:, :, None] == inputs.key_segments[:, None, :])
    return jnp.where(visible[:, None, None], scores, jnp.finfo(scores.dtype).min).astype(jnp.float32)


def _weighted(probabilities: jax.Array, inputs: Inputs) -> jax.Array:
    context = jnp.einsum("bkgts,bskh->btkgh", probabilities.astype(inputs.value.dtype), inputs.value)
    return context.reshape(*inputs.query.shape[:3], -1)


def _dot_product(mask: Mask, inputs: Inputs, sinks: jax.Array | None) -> jax.Array:
    scores = _scores(mask, inputs)
    if sinks is None:
        return checkpoint_name(_weighted(jax.nn.softmax(scores), inputs), CONTEXT)
    sinks = sinks.astype(jnp.float32).reshape(1, *scores.shape[1:3], 1, 1)
    log_total = jnp.logaddexp(jax.nn.logsumexp(scores, axis=-1, keepdims=True), sinks)
    return checkpoint_name(_weighted(jnp.exp(scores - log_total), inputs), CONTEXT)


def _plain_forward(mask: Mask, inputs: Inputs) -> chunks.Result:
    scores = _scores(mask, inputs)
    log_total = jax.nn.logsumexp(scores, axis=-1)
    return chunks.Result(_weighted(jax.nn.softmax(scores), inputs), log_total.reshape(len(scores), -1, scores.shape[3]))


def _plain_backward(mask: Mask, inputs: Inputs, result: chunks.Result, d_context: jax.Array) -> chunks.Gradients:
    def share(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        """Its gradient is what these keys add to that of the whole softmax."""
        own = inputs._replace(query=query, key=key, value=value)
        scores = _scores(mask, own)
        by_row = (*scores.shape[:4], 1)
        probabilities = jnp.exp(scores - result.log_total.reshape(by_row))
        gain = jnp.sum(_weighted(probabilities, own) * d_context, dtype=jnp.float32)
        return gain - jnp.sum(probabilities * chunks.row_products(result.context, d_context).reshape(by_row))

    return jax.grad(share, (0, 1, 2))(*inputs[:3])


def _cudnn(window: int | None, inputs: Inputs) -> jax.Array:
    query, key, value, segments, _ = inputs
    same_document = None if segments is None else (segments[:, :, None] == segments[:, None, :])[:, None]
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
