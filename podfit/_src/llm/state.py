"""The training state: its shapes, its shardings and its first values."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from podfit._src.llm import optimizer
from podfit._src.llm.layout import Layout
from podfit._src.llm.model import Params
from podfit._src.settings.architecture import Weight
from podfit._src.settings.plan import Plan

MADE_ON_THE_HOST = 2**20  # elements: NumPy makes an array this small sooner than XLA compiles its generator


class State(NamedTuple):
    step: Any
    rng: Any  # a key's data
    params: Params
    opt_state: Any


def abstract_state(layout: Layout) -> State:
    settings, weights = layout.plan.settings, layout.plan.model.weights()

    def placed(weight: Weight, dtype: Any, on_host: bool) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(weight.shape, dtype, sharding=layout.sharding(weight.axes, on_host=on_host))

    def replicated(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=layout.sharding())

    params = jax.tree.map(lambda w: placed(w, settings.weight_dtype, settings.parameter_memory_host_offload), weights)
    transformation = optimizer.adamw(settings, optimizer.Hyperparameters.of(settings), 0.0)
    unplaced = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, settings.weight_dtype), weights)
    opt_state = optax.tree.map_params(
        transformation,
        lambda moment, weight: placed(weight, moment.dtype, settings.optimizer_memory_host_offload),
        jax.eval_shape(transformation.init, unplaced),
        weights,
        transform_non_params=replicated,
    )
    rng = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0, impl=generator(layout.plan))))
    return State(replicated(jax.ShapeDtypeStruct((), jnp.int32)), replicated(rng), params, opt_state)


def generator(plan: Plan) -> str:
    # On TPU, MaxText's generator: the chip's own, which needs far less time and memory than threefry.
    return "unsafe_rbg" if plan.platform == "tpu" else "threefry2x32"


def first_value(impl: str, dtype: Any, weight: Weight, seed: Any, index: Any) -> jax.Array:
    """One weight. They are made one at a time, so initialisation needs scratch for one only."""
    if weight.fan_in is None:
        return jnp.ones(weight.shape, dtype)
    key = jax.random.fold_in(jax.random.key(seed, impl=impl), index)
    random = jax.random.normal(key, weight.shape, jnp.float32)
    return (random / math.sqrt(weight.fan_in)).astype(dtype)


def initial_state(layout: Layout, seed: int, params: Params | None = None) -> State:
    abstract = abstract_state(layout)
    if params is None:
        weights, tree = jax.tree.flatten(layout.plan.model.weights())
        pairs = enumerate(zip(weights, jax.tree.leaves(abstract.params), strict=True))
        values = [_first(layout, weight, like, seed, index) for index, (weight, like) in pairs]
        params = jax.tree.unflatten(tree, values)
    step, opt_state = jax.tree.map(_zeros, (abstract.step, abstract.opt_state))
    rng = np.random.default_rng(seed).integers(2**32, size=abstract.rng.shape)
    return State(step, from_host(rng, abstract.rng), params, opt_state)


def from_host(values: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Each process puts its own part of `values` on its devices."""
    return jax.make_array_from_callback(like.shape, like.sharding, lambda at: np.asarray(values[at], like.dtype))


def _first(layout: Layout, weight: Weight, like: jax.ShapeDtypeStruct, seed: int, index: int) -> jax.Array:
    if like.size > MADE_ON_THE_HOST:
        make = jax.jit(first_value, static_argnums=(0, 1, 2), out_shardings=layout.sharding(weight.axes))
        value = make(generator(layout.plan), like.dtype, weight, np.uint32(seed), np.uint32(index))
        return jax.device_put(value, like.sharding)
    if weight.fan_in is None:
        return from_host(np.ones(like.shape), like)
    return from_host(np.random.default_rng([seed, index]).standard_normal(like.shape) / math.sqrt(weight.fan_in), like)


def _zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
    if like.size <= MADE_ON_THE_HOST:
        return from_host(np.zeros(like.shape, like.dtype), like)
    zeros = jnp.zeros(like.shape, like.dtype, device=like.sharding.with_memory_kind("device"))
    return jax.device_put(zeros, like.sharding)
