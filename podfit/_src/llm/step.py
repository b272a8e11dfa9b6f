"""The train step, and the programs that `check` compiles for a built-in model."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding

from podfit._src.llm import optimizer, trained
from podfit._src.llm import state as state_lib
from podfit._src.llm.layout import Layout, make_mesh
from podfit._src.llm.loss import Batch, loss_and_gradients
from podfit._src.llm.optimizer import Hyperparameters
from podfit._src.llm.state import State
from podfit._src.settings import weights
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
    sharding = layout.sharding_of(((), *plan.input_spec()))
    shape = (plan.accumulation, plan.microbatch, plan.settings.max_target_length)
    return Batch(*[jax.ShapeDtypeStruct(shape, jnp.int32, sharding=sharding)] * len(Batch._fields))


def trace_train_step(layout: Layout, abstract: State) -> jax.stages.Traced:
    plan, settings = layout.plan, layout.plan.settings
    shardings = jax.tree.map(lambda leaf: leaf.sharding, abstract)

    changing = trained.part(plan, shardings.params), shardings.opt_state

    def for_the_update(tree: Any) -> Any:
        if not settings.shard_optimizer_over_data:
            return tree
        declared = trained.part(plan, weights.tree(plan.model))
        return jax.tree.map(lambda array, it: layout.place(array, state_lib.update_spec(plan, it)), tree, declared)

    def update(hyper: Hyperparameters, rate: jax.Array, gradients: Any, params: Any, opt_state: Any) -> tuple[Any, Any]:
        updates, new = optimizer.transformation(plan, hyper, rate).update(gradients, opt_state, params)
        return optax.apply_updates(params, updates), jax.tree.map(lambda it, old: it.astype(old.dtype), new, opt_state)

    def train_step(state: State, batch: Batch, hyper: Hyperparameters) -> tuple[State, Metrics]:
        rng = jax.random.fold_in(jax.random.wrap_key_data(state.rng, impl=state_lib.generator(plan)), state.step)
        loss, gradients = loss_and_gradients(layout, state.params, batch)
        with jax.named_scope("optimizer"):
            gradients = for_the_update(optax.tree.cast(gradients, settings.grad_dtype))
            gradients, norm = optimizer.clip(hyper, gradients)
            rate = optimizer.learning_rate(hyper, state.step)
            params, opt_state = _fetched((trained.part(plan, state.params), state.opt_state), changing, after=norm)
            results = jax.tree.map(lambda sharding: sharding.with_memory_kind("device"), changing)
            params, opt_state = layout.partitioned(update, results)(
                hyper, rate, gradients, for_the_update(params), opt_state
            )
        params = trained.merged(state.params, params)
        return State(state.step + 1, jax.random.key_data(rng), params, opt_state), Metrics(loss, norm, rate)

    scalar = jax.ShapeDtypeStruct((), jnp.float32, sharding=layout.sharding())
    hyper = jax.tree.map(lambda _: scalar, Hyperparameters.of(settings))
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
    declared = weights.by_path(layout.plan.model).values()
    in_all = max(declared, key=lambda weight: weight.size)
    on_one = max(declared, key=lambda weight: math.prod(layout.sharding(weight.axes).shard_shape(weight.shape)))
    impl, dtype = state_lib.generator(layout.plan), layout.plan.settings.weight_dtype
    largest = list(dict.fromkeys([in_all, on_one]))

    def init(params: Any, seed: jax.Array) -> list[jax.Array]:
        return [
            state_lib.first_value(impl, dtype, weight, layout.result(weight.axes), seed, seed) for weight in largest
        ]

    seed = jax.ShapeDtypeStruct((), jnp.uint32, sharding=layout.sharding())
    shardings = [layout.sharding(weight.axes) for weight in largest]
    return jax.jit(init, out_shardings=shardings, keep_unused=True).trace(abstract.params, seed)
