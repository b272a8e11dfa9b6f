"""Matmuls whose operands are rounded to 8 bits, in the backward pass too. Scales come from the values at hand."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import qwix


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def einsum(kind: str, formula: str, x: jax.Array, weight: jax.Array) -> jax.Array:
    return _product(kind, formula, x, weight, jnp.float8_e4m3fn)


def _forward(kind: str, formula: str, x: jax.Array, weight: jax.Array) -> tuple[jax.Array, Any]:
    return _product(kind, formula, x, weight, jnp.float8_e4m3fn), (x, weight)


def _backward(kind: str, formula: str, saved: Any, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, weight = saved
    of_x, of_weight, of_result = formula.replace("->", ",").split(",")
    # Gradients span a wider range, so in fp8 they trade a bit of precision for it.
    return (
        _product(kind, f"{of_result},{of_weight}->{of_x}", gradient, weight, jnp.float8_e5m2),
        _product(kind, f"{of_result},{of_x}->{of_weight}", gradient, x, jnp.float8_e5m2),
    )


einsum.defvjp(_forward, _backward)


def _product(kind: str, formula: str, left: jax.Array, right: jax.Array, fp8_of_left: Any) -> jax.Array:
    of_left, of_right, kept = formula.replace("->", ",").split(",")

    def rounded(array: jax.Array, letters: str, fp8: Any) -> Any:
        if kind == "fp8":  # one scale for the whole array, which is what a GPU's fp8 matmul takes
            return qwix.quantize(array, fp8)
        return qwix.quantize(array, jnp.int8, channelwise_axes=[at for at, name in enumerate(letters) if name in kept])

    operands = rounded(left, of_left, fp8_of_left), rounded(right, of_right, jnp.float8_e4m3fn)
    return qwix.einsum(formula, *operands).astype(left.dtype)
