"""Cross-entropy over packed sequences, and its gradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from podfit._src.llm import model
from podfit._src.llm.layout import Layout
from podfit._src.llm.model import Params


class Batch(NamedTuple):
    """Each is [accumulation steps, sequences, length]."""

    inputs: Any
    targets: Any
    positions: Any
    segments: Any  # documents count from 1; 0 is padding, which has no loss


def loss_and_gradients(layout: Layout, params: Params, batch: Batch) -> tuple[jax.Array, Params]:
    """The mean over all the batch's real tokens."""
    tokens = jnp.maximum(jnp.sum(batch.segments != 0), 1).astype(jnp.float32)

    def one_pass(microbatch: Batch) -> tuple[jax.Array, Params]:
        loss, gradients = jax.value_and_grad(lambda params: _summed_loss(layout, params, microbatch) / tokens)(params)
        return loss, model.on_device(layout.plan, gradients)

    if layout.plan.accumulation == 1:
        return one_pass(jax.tree.map(lambda array: array[0], batch))

    def accumulate(totals: tuple[jax.Array, Params], microbatch: Batch) -> tuple[tuple[jax.Array, Params], None]:
        return jax.tree.map(jnp.add, totals, one_pass(microbatch)), None

    zeros = jax.tree.map(
        lambda weight: layout.constrain(jnp.zeros(weight.shape, layout.plan.settings.weight_dtype), weight.axes),
        layout.plan.model.weights(),
    )
    return jax.lax.scan(accumulate, (jnp.zeros((), jnp.float32), zeros), batch)[0]


def _summed_loss(layout: Layout, params: Params, batch: Batch) -> jax.Array:
    settings = layout.plan.settings
    hidden = model.hidden_states(
        layout, params, batch.inputs, batch.positions, batch.segments if settings.packing else None
    )
    table = model.output_table(layout.plan, params)
    # Transposed, this finishes the table's gradient before the layers' begin, so the logits can be freed.
    hidden, table = jax.lax.optimization_barrier((hidden, table))
    rows = (hidden, batch.targets, batch.segments != 0)
    if settings.num_vocab_tiling == 1:
        return _cross_entropy(layout, table, *rows)

    def tiled(array: jax.Array) -> jax.Array:
        return array.reshape(len(array), settings.num_vocab_tiling, -1, *array.shape[2:]).swapaxes(0, 1)

    # Only one tile's logits exist at a time, in the backward pass too.
    of_tile = jax.checkpoint(lambda tile: _cross_entropy(layout, table, *tile), prevent_cse=False)
    return jax.lax.map(of_tile, jax.tree.map(tiled, rows)).sum()


@jax.named_scope("loss")
def _cross_entropy(
    layout: Layout, table: jax.Array, hidden: jax.Array, targets: jax.Array, counted: jax.Array
) -> jax.Array:
    logits = model.logits_of(layout, table, hidden)
    # A comparison, not a gather, so that a sharded vocabulary stays sharded.
    is_target = targets[..., None] == jax.lax.broadcasted_iota(targets.dtype, logits.shape, 2)
    target_logits = jnp.sum(jnp.where(is_target, logits, 0), axis=-1)
    log_total = jax.nn.logsumexp(logits, axis=-1)
    return jnp.sum(jnp.where(counted, log_total - target_logits, 0))
