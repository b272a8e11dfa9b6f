"""Plain JAX: a residual MLP under FSDP, with Adam.

podfit check --program examples/step.py:build -t h100-8 batch=32
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def build(devices, batch=8, length=4096, width=4096, layers=16, remat=False):
    mesh = Mesh(np.array(devices), ("fsdp",))
    optimizer = optax.adam(1e-3)

    def abstract(shape, dtype, *axes):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec(*axes)))

    def layer(x, weights):
        hidden = jax.nn.gelu(x @ weights["up"].astype(x.dtype))
        return x + hidden @ weights["down"].astype(x.dtype), None

    def loss(params, x):
        y, _ = jax.lax.scan(jax.checkpoint(layer) if remat else layer, x, params)
        return jnp.mean(jnp.square(y.astype(jnp.float32)))

    def train_step(params, opt_state, x):
        updates, opt_state = optimizer.update(jax.grad(loss)(params, x), opt_state)
        return optax.apply_updates(params, updates), opt_state

    def sharded(leaf):
        return abstract(leaf.shape, leaf.dtype, *([None, "fsdp"] if leaf.ndim else []))

    params = {
        "up": abstract((layers, width, 4 * width), jnp.float32, None, "fsdp"),
        "down": abstract((layers, 4 * width, width), jnp.float32, None, "fsdp"),
    }
    opt_state = jax.tree.map(sharded, jax.eval_shape(optimizer.init, params))
    x = abstract((batch, length, width), jnp.bfloat16, "fsdp")
    return jax.jit(train_step, donate_argnums=(0, 1)).trace(params, opt_state, x)
