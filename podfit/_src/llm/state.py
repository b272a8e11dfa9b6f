"""The training state: its shapes, its shardings and its first values."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from podfit._src.llm import optimizer
from podfit._src.llm.layout import Layout
from podfit._src.llm.model import Params
from podfit._src.settings.architecture import Weight
from podfit._src.settings.plan import Plan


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
    rng = jax.eval_shape(lambda: _first_rng(layout.plan, 0))
    return State(replicated(jax.ShapeDtypeStruct((), jnp.int32)), replicated(rng), params, opt_state)


def generator(plan: Plan) -> str:
    # On TPU, MaxText's generator: the chip's own, which needs far less time and memory than threefry.
    return "unsafe_rbg" if plan.platform == "tpu" else "threefry2x32"


def _first_rng(plan: Plan, seed: int) -> jax.Array:
    return jax.random.key_data(jax.random.key(seed, impl=generator(plan)))


def first_value(plan: Plan, weight: Weight, seed: jax.Array, index: jax.Array) -> jax.Array:
    """One weight. They are made one at a time, so initialisation needs scratch for one only."""
    if weight.fan_in is None:
        return jnp.ones(weight.shape, plan.settings.weight_dtype)
    key = jax.random.fold_in(jax.random.key(seed, impl=generator(plan)), index)
    random = jax.random.normal(key, weight.shape, jnp.float32)
    return (random / math.sqrt(weight.fan_in)).astype(plan.settings.weight_dtype)


def initial_state(layout: Layout, seed: int) -> State:
    abstract = abstract_state(layout)
    weights, tree = jax.tree.flatten(layout.plan.model.weights())

    @functools.cache
    def maker(weight: Weight) -> Any:
        return jax.jit(functools.partial(first_value, layout.plan, weight), out_shardings=layout.sharding(weight.axes))

    values = [
        jax.device_put(maker(weight)(jnp.uint32(seed), jnp.uint32(index)), like.sharding)
        for index, (weight, like) in enumerate(zip(weights, jax.tree.leaves(abstract.params), strict=True))
    ]
    step, opt_state = jax.tree.map(_zeros, (abstract.step, abstract.opt_state))
    rng = jax.device_put(_first_rng(layout.plan, seed), abstract.rng.sharding)
    return State(step, rng, jax.tree.unflatten(tree, values), opt_state)


def _zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
    zeros = jnp.zeros(like.shape, like.dtype, device=like.sharding.with_memory_kind("device"))
    return jax.device_put(zeros, like.sharding)
