"""JAX's splash attention, the flash kernel of a TPU."""

import functools
import math
from typing import Any

import jax
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from podfit._src import jax_private
from podfit._src.llm.chunks import CONTEXT, Gradients, Inputs, Mask, Result
from podfit._src.settings.attention import splash_blocks
from podfit._src.settings.plan import Plan


def attention(plan: Plan, mask: Mask, inputs: Inputs, sinks: jax.Array | None) -> jax.Array:
    kernel = _kernel(plan, mask, inputs, residual_checkpoint_name=CONTEXT)
    return jax.vmap(functools.partial(kernel, sinks=sinks))(*_operands(inputs)).swapaxes(1, 2)


def forward(plan: Plan, mask: Mask, inputs: Inputs) -> Result:
    context, (log_total,) = jax.vmap(_kernel(plan, mask, inputs, save_residuals=True))(*_operands(inputs))
    return Result(context.swapaxes(1, 2), log_total)


def backward(plan: Plan, mask: Mask, inputs: Inputs, result: Result, d_context: jax.Array) -> Gradients:
    kernel = functools.partial(jax_private.splash_gradients, _kernel(plan, mask, inputs))
    given = result.context.swapaxes(1, 2), result.log_total, d_context.swapaxes(1, 2)
    d_query, d_key, d_value = (each.swapaxes(1, 2) for each in jax.vmap(kernel)(*_operands(inputs), *given))
    return d_query / math.sqrt(d_query.shape[-1]), d_key, d_value


def _operands(inputs: Inputs) -> tuple[Any, ...]:
    query, key, value, query_segments, key_segments = inputs
    heads_first = (array.swapaxes(1, 2) for array in (query / math.sqrt(query.shape[-1]), key, value))
    if query_segments is None or key_segments is None:
        return *heads_first, None
    return *heads_first, splash.SegmentIds(query_segments, key_segments)


def _kernel(plan: Plan, mask: Mask, inputs: Inputs, **keywords: Any) -> Any:
    _, length, heads, _ = inputs.query.shape
    shape = (length, length)
    head = splash.CausalMask(shape, mask.offset)
    return splash.make_splash_mha_single_device(
        splash.MultiHeadMask(
            [splash.LocalMask(shape, (mask.window - 1, 0), mask.offset) if mask.window else head] * heads
        ),
        block_sizes=splash.BlockSizes(
            **splash_blocks(plan.settings, length),  # type: ignore[arg-type]
            use_fused_bwd_kernel=plan.settings.sa_use_fused_bwd_kernel,
        ),
        interpret=plan.platform == "cpu",
        **keywords,
    )
