"""The train step, and the programs that `check` compiles for a built-in model."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding

from podfit._src.llm import optimizer
from podfit._src.llm import state as state_lib
from podfit._src.llm.layout import Layout, make_mesh, partition_spec
from podfit._src.llm.loss import Batch, loss_and_gradients
from podfit._src.llm.optimizer import Hyperparameters
from podfit._src.llm.state import State
from podfit._src.settings.plan import Plan


class Metrics(NamedTuple):
    loss: jax.Array
    gradient_norm: jax.Array
    learning_rate: jax.Array


def build(devices: Sequence[Any], plan: Plan) -> dict[str, jax.stages.Traced]:
    layout = Layout(plan, make_mesh(plan, devices))
    state = state_lib.abstract_state(layout)
    return {"train_step": trace_train_step(layout, state), "init": _trace_init(layout, state)}


def abstract_batch(layout: Layout) -> Batch:
    plan = layout.plan
    sharding = NamedSharding(layout.mesh, partition_spec(((), *plan.input_spec(plan.mesh.sizes))))
    shape = (plan.accumulation, plan.microbatch, plan.settings.max_target_length)
    return Batch(*[jax.ShapeDtypeStruct(shape, jnp.int32, sharding=sharding)] * len(Batch._fields))


def trace_train_step(layout: Layout, abstract: State) -> jax.stages.Traced:
    plan, settings = layout.plan, layout.plan.settings
    shardings = jax.tree.map(lambda leaf: leaf.sharding, abstract)

    def train_step(state: State, batch: Batch, hyper: Hyperparameters) -> tuple[State, Metrics]:
        rng = jax.random.fold_in(jax.random.wrap_key_data(state.rng, impl=state_lib.generator(plan)), state.step)
        loss, gradients = loss_and_gradients(layout, state.params, batch)
        with jax.named_scope("optimizer"):
            gradients, norm = optimizer.clip(hyper, optax.tree.cast(gradients, settings.grad_dtype))
            rate = optimizer.learning_rate(hyper, state.step)
            params, opt_state = _fetched(
                (state.params, state.opt_state), (shardings.params, shardings.opt_state), after=norm
            )
            updates, opt_state = optimizer.adamw(settings, hyper, rate).update(gradients, opt_state, params)
            params = optax.apply_updates(params, updates)
            opt_state = jax.tree.map(lambda new, old: new.astype(old.dtype), opt_state, abstract.opt_state)
        return State(state.step + 1, jax.random.key_data(rng), params, opt_state), Metrics(loss, norm, rate)

    scalar = jax.ShapeDtypeStruct((), jnp.float32, sharding=layout.sharding())
    hyper = Hyperparameters(*[scalar] * len(Hyperparameters._fields))
    jitted = jax.jit(train_step, donate_argnums=0, out_shardings=(shardings, layout.sharding()), keep_unused=True)
    return jitted.trace(abstract, abstract_batch(layout), hyper)


def _fetched(tree: Any, shardings: Any, after: jax.Array) -> Any:
    """Bring offloaded arrays to the device. Left to itself, the compiler does so before the forward pass."""

    def fetch(array: jax.Array, sharding: NamedSharding) -> jax.Array:
        if sharding.memory_kind != "pinned_host":
            return array
        return jax.device_put(jax.lax.optimization_barrier((array, after))[0], jax.memory.Space.Device)

    return jax.tree.map(fetch, tree, shardings)


def _trace_init(layout: Layout, abstract: State) -> jax.stages.Traced:
    """The worst moment of initialisation: the largest weights are made beside all the others.

    The optimizer's state comes after them. It is zeros, which take no scratch, and the train step holds it too.
    """
    weights = layout.plan.model.all_weights()
    in_all = max(weights, key=lambda weight: math.prod(weight.shape))
    on_one = max(weights, key=lambda weight: math.prod(layout.sharding(weight.axes).shard_shape(weight.shape)))
    impl, dtype = state_lib.generator(layout.plan), layout.plan.settings.weight_dtype
    largest = list(dict.fromkeys([in_all, on_one]))

    def init(params: Any, seed: jax.Array) -> list[jax.Array]:
        return [state_lib.first_value(impl, dtype, weight, seed, seed) for weight in largest]

    seed = jax.ShapeDtypeStruct((), jnp.uint32, sharding=layout.sharding())
    shardings = [layout.sharding(weight.axes) for weight in largest]
    return jax.jit(init, out_shardings=shardings, keep_unused=True).trace(abstract.params, seed)
