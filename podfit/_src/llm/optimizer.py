"""Clipping, AdamW and its schedule. Hyperparameters are inputs of the step, so changing one compiles nothing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from podfit._src.settings.schema import Settings


class Hyperparameters(NamedTuple):
    learning_rate: Any
    final_fraction: Any
    warmup_steps: Any
    schedule_steps: Any
    b1: Any
    b2: Any
    epsilon: Any
    weight_decay: Any
    clipping_threshold: Any  # 0 turns clipping off

    @classmethod
    def of(cls, settings: Settings) -> "Hyperparameters":
        given = settings.learning_rate_schedule_steps
        steps = settings.steps if given == -1 else given
        values = cls(
            learning_rate=settings.learning_rate,
            final_fraction=settings.learning_rate_final_fraction,
            warmup_steps=int(steps * settings.warmup_steps_fraction),
            schedule_steps=steps,
            b1=settings.adam_b1,
            b2=settings.adam_b2,
            epsilon=settings.adam_eps,
            weight_decay=settings.adam_weight_decay,
            clipping_threshold=settings.gradient_clipping_threshold,
        )
        return cls(*map(np.float32, values))


def learning_rate(hyper: Hyperparameters, step: jax.Array) -> jax.Array:
    """A linear warm-up, a cosine decay to the final fraction, and zero after the schedule's end."""
    now = step.astype(jnp.float32)
    decayed = (now - hyper.warmup_steps) / jnp.maximum(hyper.schedule_steps - hyper.warmup_steps, 1)
    cosine = hyper.final_fraction + (1 - hyper.final_fraction) * (1 + jnp.cos(jnp.pi * decayed)) / 2
    share = jnp.where(now < hyper.warmup_steps, now / jnp.maximum(hyper.warmup_steps, 1), cosine)
    return jnp.where(now < hyper.schedule_steps, hyper.learning_rate * share, 0)


def adamw(settings: Settings, hyper: Hyperparameters, rate: Any) -> optax.GradientTransformation:
    mu_dtype = settings.mu_dtype or settings.weight_dtype
    return optax.adamw(rate, hyper.b1, hyper.b2, hyper.epsilon, mu_dtype=mu_dtype, weight_decay=hyper.weight_decay)


def clip(hyper: Hyperparameters, gradients: Any) -> tuple[Any, jax.Array]:
    """The clipped gradients, and their norm before."""
    norm = optax.tree.norm(optax.tree.cast(gradients, jnp.float32))
    threshold = hyper.clipping_threshold
    scale = jnp.where((threshold > 0) & (norm > threshold), threshold / norm, 1)
    return jax.tree.map(lambda gradient: gradient * scale.astype(gradient.dtype), gradients), norm
