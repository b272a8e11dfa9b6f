"""Programs with Pallas kernels, for `podfit kernels`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

HBM = pl.BlockSpec(memory_space=pl.ANY)
DMA = pltpu.SemaphoreType.DMA


def array(*shape, dtype=jnp.float32, **more):
    return jax.ShapeDtypeStruct(shape, dtype, **more)


def on_each(devices, function, *shape):
    mesh = Mesh(np.array(devices), ("x",))
    step = jax.shard_map(function, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    return jax.jit(step).trace(array(shape[0] * mesh.size, *shape[1:], sharding=NamedSharding(mesh, P("x"))))


def add_kernel(x_ref, y_ref, out_ref):
    out_ref[...] = x_ref[...] + y_ref[...]


def add(devices, size=4096, block=None, limit=None):
    spec = pl.BlockSpec(tuple(block), lambda i, j: (i, j)) if block else pl.BlockSpec()
    call = pl.pallas_call(
        add_kernel,
        out_shape=array(size, size),
        grid=(size // block[0], size // block[1]) if block else (),
        in_specs=[spec, spec],
        out_specs=spec,
        compiler_params=pltpu.CompilerParams(vmem_limit_bytes=limit),
    )
    return jax.jit(call).trace(array(size, size), array(size, size))


def two_sizes(devices):
    return {"small": add(devices, 128), "large": add(devices, 256)}


def without_shard_map(devices):
    x = array(1024, 128, sharding=NamedSharding(Mesh(np.array(devices), ("x",)), P("x")))
    return jax.jit(lambda x: pl.pallas_call(add_kernel, out_shape=array(1024, 128))(x, x)).trace(x)  # not in shard_map


def unsupported(devices):
    def sorting(x_ref, out_ref):
        out_ref[...] = lax.cumlogsumexp(x_ref[...], 1)  # Mosaic lacks it

    return jax.jit(pl.pallas_call(sorting, out_shape=array(8, 128))).trace(array(8, 128))


def nested(devices):
    """A forward and a backward kernel inside a custom gradient, remat, scan, shard_map and jit."""

    def forward_kernel(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    def backward_kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] + x_ref[...]

    @jax.custom_vjp
    def double(x):
        return pl.pallas_call(forward_kernel, out_shape=array(*x.shape))(x)

    double.defvjp(lambda x: (double(x), None), lambda _, g: (pl.pallas_call(backward_kernel, array(*g.shape))(g),))

    def loss(x):
        layer = jax.checkpoint(lambda x, _: (jnp.sin(jax.jit(double)(x)), None))
        return lax.scan(layer, x, length=4)[0].sum()

    return on_each(devices, jax.grad(loss), 8, 128)


def ring_copy(devices, fault="", calls=1, ids=(0,), looped=False, second_barrier=False, interpret=False):
    def ring_kernel(x_ref, out_ref, inbox, sent, received):
        me, size = lax.axis_index("x"), lax.axis_size("x")
        left, right = (me + size - 1) % size, (me + 1) % size

        def meet(semaphore):
            pl.semaphore_signal(semaphore, device_id={"x": left})
            if fault != "no signal":
                pl.semaphore_signal(semaphore, device_id={"x": right})
            pl.semaphore_wait(semaphore, 2)  # for both neighbours

        meet(pltpu.get_barrier_semaphore())
        if second_barrier:
            pl.run_scoped(meet, pltpu.SemaphoreType.REGULAR)
        copy = pltpu.make_async_remote_copy(x_ref, inbox, sent, received, device_id={"x": right})
        copy.start()  # to the right
        if fault == "early read":
            out_ref[...] = inbox[...]  # too early
        copy.wait()
        out_ref[...] = inbox[...]

    def once(x, collective_id):
        return pl.pallas_call(
            ring_kernel,
            out_shape=array(8, 128),
            scratch_shapes=[pltpu.VMEM((8, 128), jnp.float32), DMA, DMA],
            compiler_params=pltpu.CompilerParams(collective_id=collective_id),
            interpret=pltpu.InterpretParams() if interpret else False,
        )(x)

    def step(x):
        if looped:
            return lax.fori_loop(0, calls, lambda _, x: once(x, ids[0]), x)
        return functools.reduce(once, [ids[call % len(ids)] for call in range(calls)], x)

    return on_each(devices, step, 8, 128)


def pipelined(devices):
    def reversing(steps, in_place):
        def kernel(x_ref, out_ref):
            def part(index_map):
                return pl.BlockSpec((8, 128), lambda i: (index_map(i), 0))

            specs = {"in_specs": [part(lambda i: steps - 1 - i)] * 2, "out_specs": [part(lambda i: i)]}
            pltpu.emit_pipeline(add_kernel, grid=(steps,), **specs)(x_ref, out_ref if in_place else x_ref, out_ref)

        rows = array(8 * steps, 128)
        return jax.jit(pl.pallas_call(kernel, rows, in_specs=[HBM], out_specs=HBM)).trace(rows)

    return {"long": reversing(2000, False), "in_place": reversing(8, True)}


def splash(devices):
    from jax.experimental.pallas.ops.tpu import splash_attention as ops

    mask = ops.MultiHeadMask([ops.CausalMask((1024, 1024))] * 4)
    attend = ops.make_splash_mha_single_device(mask)
    x = array(4, 1024, 128, dtype=jnp.bfloat16)
    return jax.jit(jax.grad(lambda *qkv: attend(*qkv).sum(), (0, 1, 2))).trace(x, x, x)


def flash(devices):
    from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

    x = array(2, 2, 512, 128, dtype=jnp.bfloat16)
    return jax.jit(jax.grad(lambda *qkv: flash_attention(*qkv, causal=True).sum(), (0, 1, 2))).trace(x, x, x)


def grouped_matmul(devices):
    from jax.experimental.pallas.ops.tpu.megablox import gmm

    def loss(rows, matrices, group_sizes):
        return gmm(rows, matrices, group_sizes).sum()

    return jax.jit(jax.value_and_grad(loss, (0, 1))).trace(
        array(512, 256), array(4, 256, 256), array(4, dtype=jnp.int32)
    )


def paged(devices, megacore_mode=None):
    from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention

    def attend(query, keys, values, lengths, pages):
        return paged_attention(
            query, keys, values, lengths, pages, pages_per_compute_block=2, megacore_mode=megacore_mode
        )

    cache = array(2, 16, 16, 128)
    return jax.jit(attend).trace(
        array(2, 16, 128), cache, cache, array(2, dtype=jnp.int32), array(2, 4, dtype=jnp.int32)
    )


def all_gather(devices):
    from jax.experimental.pallas.ops.tpu.all_gather import all_gather

    mesh = Mesh(np.array(devices), ("x",))
    x = array(16 * mesh.size, 128, sharding=NamedSharding(mesh, P("x")))
    return jax.jit(lambda x: all_gather(x, mesh=mesh, axis_name="x")).trace(x)


def shipped(devices):
    return {build.__name__: build(devices) for build in (splash, flash, grouped_matmul, paged, all_gather)}
