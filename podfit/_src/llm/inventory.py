"""The built-in model's state and activations, with their logical axes."""

import jax
import jax.numpy as jnp

from podfit._src import arrays
from podfit._src.llm import state, step
from podfit._src.llm.layout import Layout


def take(layout: Layout) -> arrays.Inventory:
    """Traces the train step, which records its activations."""
    layout, mesh = Layout(layout.plan, layout.mesh), dict(layout.mesh.shape)
    step.trace_train_step(layout, state.abstract_state(layout))
    held = tuple(
        arrays.Array(
            "/".join(map(str, keys)), it.shape, it.spec, mesh, it.dtype, _size(it.dtype), it.axes, on_host=it.on_host
        )
        for keys, it in jax.tree.leaves_with_path(state.declared(layout.plan))
    )
    passing = [
        arrays.Array(it.name, it.shape, it.spec, mesh, it.dtype, _size(it.dtype), it.axes) for it in layout.activations
    ]
    return arrays.Inventory(held, arrays.distinct(passing))


def _size(dtype: str) -> int:
    return jnp.dtype(dtype).itemsize
