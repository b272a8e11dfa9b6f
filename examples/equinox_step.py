"""Equinox: an MLP on one device, with SGD.

podfit check --program examples/equinox_step.py:build -t h100-1 batch=65536
"""

import equinox as eqx
import jax
import jax.numpy as jnp


def build(devices, batch=1024, width=4096, depth=4):
    shapes = eqx.filter_eval_shape(eqx.nn.MLP, width, 1, width, depth, key=jax.random.key(0))
    params, static = eqx.partition(shapes, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))

    def loss(params, x, y):
        predictions = jax.vmap(eqx.combine(params, static))(x)
        return jnp.mean(jnp.square(predictions - y))

    def train_step(params, x, y):
        gradients = jax.grad(loss)(params, x, y)
        return jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, params, gradients)

    x = jax.ShapeDtypeStruct((batch, width), jnp.float32)
    y = jax.ShapeDtypeStruct((batch, 1), jnp.float32)
    return jax.jit(train_step, donate_argnums=0).trace(params, x, y)
