"""One small kernel for each feature of Pallas on TPUs, with its inputs and what plain JAX gives for them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

X = np.arange(32 * 128, dtype=np.float32).reshape(32, 128)
LIKE_X = jax.ShapeDtypeStruct(X.shape, X.dtype)
ROWS = pl.BlockSpec((8, 128), lambda i, *_: (i, 0))
PARAMETERS = {
    "dimension_semantics": ("parallel",),
    "vmem_limit_bytes": 5 * 2**20,
    "flags": {"XLA_TPU_FORCE_LP_LLO_SCHEDULER": True},
    "allow_input_fusion": (True,),
    "internal_scratch_in_bytes": 4096,
    "serialization_format": 1,
}


def double(x_ref, out_ref):
    out_ref[...] = 2 * x_ref[...]


def doubling(name, interpret, **keywords):
    keywords = {"grid": (4,), "in_specs": [ROWS], "out_specs": ROWS} | keywords
    return pl.pallas_call(double, LIKE_X, name=name, interpret=interpret, **keywords)


def booleans(interpret):
    def negate(x_ref, out_ref):
        out_ref[...] = ~x_ref[...]

    call = pl.pallas_call(negate, jax.ShapeDtypeStruct(X.shape, bool), name="booleans", interpret=interpret)
    return call, (X % 3 == 0,), jnp.logical_not


def keys(interpret):
    def draw(key_ref, out_ref):
        out_ref[...] = jax.random.uniform(key_ref[...], X.shape)

    call = pl.pallas_call(draw, LIKE_X, name="keys", interpret=interpret)
    return lambda seed: call(jax.random.key(seed)), (7,), lambda seed: jax.random.uniform(jax.random.key(seed), X.shape)


def dynamic_grid(interpret):
    return lambda x, steps: doubling("dynamic_grid", interpret, grid=(steps,))(x), (X, 4), lambda x, steps: 2 * x


def scalar_prefetch(interpret):
    picked = pl.BlockSpec((8, 128), lambda i, order: (order[i], 0))
    spec = pltpu.PrefetchScalarGridSpec(1, grid=(4,), in_specs=[picked], out_specs=ROWS)

    def gather(order_ref, x_ref, out_ref):
        out_ref[...] = x_ref[...]

    call = pl.pallas_call(gather, LIKE_X, grid_spec=spec, name="scalar_prefetch", interpret=interpret)
    return call, (np.array([2, 0, 3, 1], np.int32), X), lambda order, x: x.reshape(4, 8, 128)[order].reshape(X.shape)


def aliases(interpret):
    return doubling("aliases", interpret, input_output_aliases={0: 0}), (X,), lambda x: 2 * x


def aliases_and_dynamic_grid(interpret):
    def call(x, steps):
        return doubling("aliases_and_dynamic_grid", interpret, grid=(steps,), input_output_aliases={0: 0})(x)

    return call, (X, 3), lambda x, steps: jnp.asarray(x).at[: 8 * steps].multiply(2)


def parameters(interpret):
    known = {field.name for field in dataclasses.fields(pltpu.CompilerParams)}
    chosen = pltpu.CompilerParams(**{name: value for name, value in PARAMETERS.items() if name in known})
    cost = pl.CostEstimate(flops=4096, transcendentals=7, bytes_accessed=32768)
    return doubling("parameters", interpret, compiler_params=chosen, cost_estimate=cost), (X,), lambda x: 2 * x


def debugged(interpret):
    return doubling("debugged", interpret, debug=True), (X,), lambda x: 2 * x


def on_cores(interpret):
    def call(x):
        def halves(x_ref, out_ref, buffer):
            rows = pl.ds(jax.lax.axis_index("core") * 16, 16)
            pltpu.sync_copy(x_ref.at[rows], buffer)
            buffer[...] *= 2
            pltpu.sync_copy(buffer, out_ref.at[rows])

        make = getattr(pltpu, "create_tensorcore_mesh", None) or pltpu.TensorCoreMesh
        mesh = make(axis_name="core", num_cores=2)
        how = interpret and pltpu.InterpretParams(num_cores_or_threads=2)
        scratch = [pltpu.VMEM((16, 128), jnp.float32)]
        return pl.kernel(halves, LIKE_X, mesh=mesh, scratch_types=scratch, name="on_cores", interpret=how)(x)

    return call, (X,), lambda x: 2 * x


FEATURES = [
    booleans,
    keys,
    dynamic_grid,
    scalar_prefetch,
    aliases,
    aliases_and_dynamic_grid,
    parameters,
    debugged,
    on_cores,
]


def build(devices):
    steps = {}
    for feature in FEATURES:
        call, arguments, _ = feature(False)
        steps[feature.__name__] = jax.jit(call).trace(*arguments)
    return steps
