"""Causal flash attention with packing, as Pallas kernels for GPUs.

A program takes one block of one head and loops over the blocks that it can see, so no score matrix is stored.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

# Finite, so that a block in which a row sees nothing gives no NaN. A later block scales it away.
_HIDDEN = -1e30
_TILE_BYTES = 16 * 2**10  # of one block of one operand: several must fit in an SM's shared memory


class Setup(NamedTuple):
    window: int | None
    residual_name: str
    interpret: bool


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attention(setup: Setup, query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array) -> jax.Array:
    return _forward(setup, query, key, value, segments)[0]


def _forward(
    setup: Setup, query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array
) -> tuple[jax.Array, Any]:
    specs = _Specs(query, key)
    context, logsumexp = _call(
        _forward_kernel,
        setup,
        specs,
        query.shape[2],
        in_specs=[specs.block_of_head, specs.its_kv_head, specs.its_kv_head, specs.segments],
        out_specs=[specs.block_of_head, specs.block_of_rows],
        out_shape=[jax.ShapeDtypeStruct(query.shape, query.dtype), specs.rows],
    )(query, key, value, segments)
    context, logsumexp = (checkpoint_name(array, setup.residual_name) for array in (context, logsumexp))
    return context, (query, key, value, segments, context, logsumexp)


def _backward(setup: Setup, saved: Any, d_context: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, None]:
    query, key, value, segments, context, logsumexp = saved
    specs = _Specs(query, key)
    delta = jnp.sum(context.astype(jnp.float32) * d_context.astype(jnp.float32), axis=-1).swapaxes(1, 2)
    operands = (query, d_context, logsumexp, delta, key, value, segments)
    d_query = _call(
        _d_query_kernel,
        setup,
        specs,
        query.shape[2],
        in_specs=[*[specs.block_of_head] * 2, *[specs.block_of_rows] * 2, *[specs.its_kv_head] * 2, specs.segments],
        out_specs=specs.block_of_head,
        out_shape=jax.ShapeDtypeStruct(query.shape, query.dtype),
    )(*operands)
    # Queries are grouped by their KV head, so that one program sums over the whole group.
    batch, length, kv_heads, head_dim = key.shape
    grouped = [array.reshape(batch, length, kv_heads, specs.group, head_dim) for array in operands[:2]]
    grouped += [array.reshape(batch, kv_heads, specs.group, length) for array in operands[2:4]]
    d_key, d_value = _call(
        _d_key_value_kernel,
        setup,
        specs,
        kv_heads,
        in_specs=[*[specs.its_group] * 2, *[specs.its_group_rows] * 2, *[specs.block_of_head] * 2, specs.segments],
        out_specs=[specs.block_of_head] * 2,
        out_shape=[jax.ShapeDtypeStruct(key.shape, key.dtype)] * 2,
    )(*grouped, key, value, segments)
    return d_query, d_key, d_value, None


attention.defvjp(_forward, _backward)


class _Specs:
    """What a program sees of each operand. The grid is (block, sequence, head)."""

    def __init__(self, query: jax.Array, key: jax.Array) -> None:
        self.batch, self.length, heads, head_dim = query.shape
        self.block = block = math.gcd(self.length, min(128, _TILE_BYTES // (head_dim * query.dtype.itemsize)))
        self.group = group = heads // key.shape[2]
        self.rows = jax.ShapeDtypeStruct((self.batch, heads, self.length), jnp.float32)
        self.block_of_head = pl.BlockSpec((None, block, None, head_dim), lambda i, b, h: (b, i, h, 0))
        self.block_of_rows = pl.BlockSpec((None, None, block), lambda i, b, h: (b, h, i))
        self.its_kv_head = pl.BlockSpec(
            (None, self.length, None, head_dim), lambda i, b, h: (b, 0, jax.lax.div(h, jnp.int32(group)), 0)
        )
        self.its_group = pl.BlockSpec((None, self.length, None, group, head_dim), lambda i, b, h: (b, 0, h, 0, 0))
        self.its_group_rows = pl.BlockSpec((None, None, group, self.length), lambda i, b, h: (b, h, 0, 0))
        self.segments = pl.BlockSpec((None, self.length), lambda i, b, h: (b, 0))


def _call(kernel: Callable[..., None], setup: Setup, specs: _Specs, heads: int, **shapes: Any) -> Callable[..., Any]:
    return pl.pallas_call(
        functools.partial(kernel, _Blocks(specs.block, specs.length, setup.window)),
        grid=(specs.length // specs.block, specs.batch, heads),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=setup.interpret,
        name=f"flash{kernel.__name__.removesuffix('_kernel')}",
        **shapes,
    )


class _Blocks(NamedTuple):
    size: int
    length: int
    window: int | None

    def at(self, index: Any) -> Any:
        return pl.ds(index * self.size, self.size)

    @property
    def reach(self) -> int:
        """How many blocks before its own a query can see into."""
        return pl.cdiv((self.window or self.length) - 1, self.size)

    def scores(self, query: jax.Array, key: jax.Array, query_block: Any, key_block: Any, segments: Any) -> jax.Array:
        offsets = jnp.arange(self.size, dtype=jnp.int32)
        distance = (query_block * self.size + offsets)[:, None] - (key_block * self.size + offsets)[None, :]
        visible = (distance >= 0) & (segments[self.at(query_block)][:, None] == segments[self.at(key_block)][None, :])
        if self.window:
            visible &= distance < self.window
        return jnp.where(visible, _dot(query, key.T) / math.sqrt(query.shape[-1]), _HIDDEN)


def _dot(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.dot(left.astype(right.dtype), right, preferred_element_type=jnp.float32)


def _forward_kernel(
    blocks: _Blocks, query: Any, key: Any, value: Any, segments: Any, context: Any, logsumexp: Any
) -> None:
    own, rows = pl.program_id(0), query[...]

    def add_block(block: Any, carry: Any) -> Any:
        weighted, peak, total = carry
        scores = blocks.scores(rows, key[blocks.at(block), :], own, block, segments)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights, decay = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        weighted = weighted * decay[:, None] + _dot(weights, value[blocks.at(block), :])
        return weighted, new_peak, total * decay + weights.sum(axis=1)

    zeros = jnp.zeros(blocks.size, jnp.float32)
    start = (jnp.zeros(rows.shape, jnp.float32), zeros + _HIDDEN, zeros)
    weighted, peak, total = jax.lax.fori_loop(jnp.maximum(own - blocks.reach, 0), own + 1, add_block, start)
    context[...] = (weighted / total[:, None]).astype(context.dtype)
    logsumexp[...] = peak + jnp.log(total)


def _d_query_kernel(
    blocks: _Blocks,
    query: Any,
    d_context: Any,
    logsumexp: Any,
    delta: Any,
    key: Any,
    value: Any,
    segments: Any,
    d_query: Any,
) -> None:
    own, rows, d_rows = pl.program_id(0), query[...], d_context[...]
    row_logsumexp, row_delta = logsumexp[...][:, None], delta[...][:, None]

    def add_block(block: Any, total: jax.Array) -> jax.Array:
        keys = key[blocks.at(block), :]
        weights = jnp.exp(blocks.scores(rows, keys, own, block, segments) - row_logsumexp)
        return total + _dot(weights * (_dot(d_rows, value[blocks.at(block), :].T) - row_delta), keys)

    total = jax.lax.fori_loop(
        jnp.maximum(own - blocks.reach, 0), own + 1, add_block, jnp.zeros(rows.shape, jnp.float32)
    )
    d_query[...] = (total / math.sqrt(rows.shape[-1])).astype(d_query.dtype)


def _d_key_value_kernel(
    blocks: _Blocks,
    query: Any,
    d_context: Any,
    logsumexp: Any,
    delta: Any,
    key: Any,
    value: Any,
    segments: Any,
    d_key: Any,
    d_value: Any,
) -> None:
    own, keys, values = pl.program_id(0), key[...], value[...]
    end = jnp.minimum(own + blocks.reach + 1, blocks.length // blocks.size)

    def add_block(head: Any, block: Any, totals: Any) -> Any:
        at = blocks.at(block)
        rows, d_rows = query[at, head, :], d_context[at, head, :]
        weights = jnp.exp(blocks.scores(rows, keys, block, own, segments) - logsumexp[head, at][:, None])
        d_scores = weights * (_dot(d_rows, values.T) - delta[head, at][:, None])
        return totals[0] + _dot(d_scores.astype(rows.dtype).T, rows), totals[1] + _dot(
            weights.astype(rows.dtype).T, d_rows
        )

    def add_head(head: Any, totals: Any) -> Any:
        return jax.lax.fori_loop(own, end, functools.partial(add_block, head), totals)

    key_total, value_total = jax.lax.fori_loop(0, query.shape[1], add_head, (jnp.zeros(keys.shape, jnp.float32),) * 2)
    d_key[...] = (key_total / math.sqrt(keys.shape[-1])).astype(d_key.dtype)
    d_value[...] = value_total.astype(d_value.dtype)
