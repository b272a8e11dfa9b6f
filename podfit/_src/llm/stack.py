"""Runs one layer after another over stacked weights: scanned or unrolled, under the remat policy."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from podfit._src.settings.plan import Plan

Weights = dict[str, jax.Array]
Layer = Callable[[jax.Array, Weights, Any], jax.Array]


def on_device(plan: Plan, weights: Any) -> Any:
    """Offloaded weights come over where they are used, so that one layer's are on the device at a time."""
    if plan.settings.parameter_memory_host_offload:
        return jax.device_put(weights, jax.memory.Space.Device)
    return weights


@jax.named_scope("layers")
def run(plan: Plan, layer: Layer, x: jax.Array, stacks: Weights, shared: Any) -> jax.Array:
    """Each layer fetches its own weights from the stacks, under remat, so that no slice is ever saved.

    Differentiating such a fetch would give every layer a gradient the size of the whole stack. So gradients
    flow to `outlets`, a slice for each layer, whose values are never read.
    """
    dtype = x.dtype

    @jax.custom_jvp
    def fetch(stacks: Weights, index: jax.Array, outlets: Weights) -> Weights:
        slices = {
            name: jax.lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)
            for name, stack in stacks.items()
        }
        return {name: on_device(plan, weight).astype(outlets[name].dtype) for name, weight in slices.items()}

    fetch.defjvp(lambda primals, tangents: (fetch(*primals), tangents[2]))

    def one_layer(x: jax.Array, stacks: Weights, index: jax.Array, outlets: Weights, shared: Any) -> jax.Array:
        weights = {name: weight.astype(dtype) for name, weight in fetch(stacks, index, outlets).items()}
        return layer(x, weights, shared)

    step, values, outlets = (_rematerialized(plan, one_layer), jax.lax.stop_gradient(stacks), on_device(plan, stacks))
    if plan.model.scanned:
        rows = (jnp.arange(plan.model.layers), outlets)
        return jax.lax.scan(lambda x, row: (step(x, values, *row, shared), None), x, rows)[0]
    # The barrier keeps the stacking of gradients out of the optimizer's kernels, which would grow with depth.
    slices = {name: jnp.unstack(jax.lax.optimization_barrier(stack.astype(dtype))) for name, stack in outlets.items()}
    step = jax.jit(step)  # traced and lowered once, however many layers there are
    for index in range(plan.model.layers):
        x = step(x, values, jnp.int32(index), {name: rows[index] for name, rows in slices.items()}, shared)
    return x


def _rematerialized(plan: Plan, layer: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    if plan.kept is None:
        return layer
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=plan.kept.on_device,
        names_which_can_be_offloaded=plan.kept.on_host,
        offload_src="device",
        offload_dst="pinned_host",
    )
    return jax.checkpoint(layer, policy=policy, prevent_cse=not plan.model.scanned)
