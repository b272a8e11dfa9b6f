"""Collectives written as Pallas TPU kernels, for `podfit kernels`.

podfit kernels --program examples/collectives.py:ring_all_gather -t v5e-8
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

TILE = (8, 128)
HBM = pl.BlockSpec(memory_space=pl.ANY)
VMEM = pl.BlockSpec(memory_space=pltpu.VMEM)
DMA, COUNT = pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR


def ring():
    """This device, the number of devices, and the neighbours on the left and the right."""
    me, size = lax.axis_index("x"), lax.axis_size("x")
    return me, size, (me + size - 1) % size, (me + 1) % size


def meet(*devices):
    """Returns once these devices have entered the kernel."""
    barrier = pltpu.get_barrier_semaphore()
    for device in devices:
        pl.semaphore_signal(barrier, device_id=(device,))
    pl.semaphore_wait(barrier, len(devices))


def send(src, dst, sent, received, device):
    return pltpu.make_async_remote_copy(src, dst, sent, received, device_id=(device,))


def ring_all_gather_kernel(x_ref, out_ref, sent, received):
    me, size, left, right = ring()
    meet(left, right)
    pltpu.sync_copy(x_ref.at[0], out_ref.at[me])

    @pl.loop(0, size - 1)
    def _(step):
        part = out_ref.at[(me + size - step) % size]
        # The left neighbour can run ahead, so each step has its own semaphore.
        copy = send(part, part, sent, received.at[step], right)
        copy.start()
        copy.wait_send()
        copy.wait_recv()


def bidirectional_all_gather_kernel(x_ref, out_ref, sent, received):
    me, size, left, right = ring()
    meet(left, right)
    pltpu.sync_copy(x_ref.at[0], out_ref.at[me])

    @pl.loop(0, size - 1)
    def _(step):
        top = out_ref.at[(me + size - step) % size, pl.ds(0, 8)]
        bottom = out_ref.at[(me + step) % size, pl.ds(8, 8)]
        rightwards = send(top, top, sent.at[0], received.at[0, step], right)
        leftwards = send(bottom, bottom, sent.at[1], received.at[1, step], left)
        rightwards.start()
        leftwards.start()
        rightwards.wait()
        leftwards.wait()


def reduce_scatter_kernel(x_ref, out_ref, inbox, sent, received, room):
    me, size, left, right = ring()
    meet(left, right)
    out_ref[0] = x_ref[left]

    @pl.loop(0, size - 1)
    def _(step):
        slot = step % 2
        copy = send(out_ref.at[0], inbox.at[slot], sent, received.at[slot], right)
        pl.when(step >= 2)(lambda: pl.semaphore_wait(room))
        copy.start()
        copy.wait_send()
        copy.wait_recv()
        out_ref[0] = inbox[slot] + x_ref[(me + 2 * size - 2 - step) % size]
        pl.when(step < size - 3)(lambda: pl.semaphore_signal(room, device_id=(left,)))


def all_reduce_kernel(x_ref, out_ref, passing, sent, received, room):
    _, size, left, right = ring()
    meet(left, right)
    out_ref[0] = passing[0] = x_ref[0]

    @pl.loop(0, size - 1)
    def _(step):
        full, empty = step % 2, 1 - step % 2
        pl.semaphore_signal(room, device_id=(left,))
        pl.semaphore_wait(room)
        copy = send(passing.at[full], passing.at[empty], sent, received.at[empty], right)
        copy.start()
        copy.wait_recv()
        out_ref[0] += passing[empty]
        copy.wait_send()


def all_to_all_kernel(x_ref, out_ref, sent, received):
    me, size, _, _ = ring()
    others = [(me + hop) % size for hop in range(1, size)]
    meet(*others)
    copies = [send(x_ref.at[other], out_ref.at[me], sent, received, other) for other in others]
    for copy in copies:
        copy.start()
    out_ref[me] = x_ref[me]
    for copy in copies:
        copy.wait()


def double_buffered_copy_kernel(x_ref, out_ref, buffers, loaded, stored):
    parts = x_ref.shape[0]

    def load(part):
        return pltpu.make_async_copy(x_ref.at[part], buffers.at[part % 2], loaded.at[part % 2])

    def store(part):
        return pltpu.make_async_copy(buffers.at[part % 2], out_ref.at[part], stored.at[part % 2])

    load(0).start()

    @pl.loop(0, parts)
    def _(part):
        pl.when(part > 0)(lambda: store(part - 1).wait())
        pl.when(part + 1 < parts)(lambda: load(part + 1).start())
        load(part).wait()
        store(part).start()

    store(parts - 1).wait()


def collective_matmul_kernel(x_ref, weights_ref, out_ref, passing, sent, received, room):
    """Multiplies each device's rows by this device's weights, while the next rows arrive."""
    me, size, left, right = ring()
    meet(left, right)
    passing[0] = x_ref[0]

    @pl.loop(0, size - 1)
    def _(step):
        now, later = step % 2, 1 - step % 2
        copy = send(passing.at[now], passing.at[later], sent, received.at[later], right)
        pl.when(step > 0)(lambda: pl.semaphore_wait(room))
        copy.start()
        out_ref[(me + size - step) % size] = passing[now] @ weights_ref[0]
        copy.wait()
        pl.when(step < size - 2)(lambda: pl.semaphore_signal(room, device_id=(left,)))

    out_ref[right] = passing[(size - 1) % 2] @ weights_ref[0]


def traced(devices, kernel, inputs, output, spec, scratch, interpret, communicates=True):
    """Every device has `inputs` and `output`, which are shapes."""
    mesh = Mesh(np.array(devices), ("x",))
    call = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(output, jnp.float32),
        in_specs=[spec] * len(inputs),
        out_specs=spec,
        scratch_shapes=scratch,
        compiler_params=pltpu.CompilerParams(collective_id=0 if communicates else None),
        interpret=interpret,
    )
    step = jax.shard_map(call, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    split = NamedSharding(mesh, P("x"))
    arrays = [jax.ShapeDtypeStruct((rows * mesh.size, *rest), jnp.float32, sharding=split) for rows, *rest in inputs]
    return jax.jit(step).trace(*arrays)


def ring_all_gather(devices, interpret=False):
    size = len(devices)
    scratch = [DMA, DMA((size - 1,))]
    return traced(devices, ring_all_gather_kernel, [(1, *TILE)], (size, *TILE), HBM, scratch, interpret)


def bidirectional_all_gather(devices, interpret=False):
    size = len(devices)
    scratch = [DMA((2,)), DMA((2, size - 1))]
    return traced(devices, bidirectional_all_gather_kernel, [(1, 16, 128)], (size, 16, 128), HBM, scratch, interpret)


def reduce_scatter(devices, interpret=False):
    scratch = [pltpu.VMEM((2, *TILE), jnp.float32), DMA, DMA((2,)), COUNT]
    return traced(devices, reduce_scatter_kernel, [(len(devices), *TILE)], (1, *TILE), VMEM, scratch, interpret)


def all_reduce(devices, interpret=False):
    scratch = [pltpu.VMEM((2, *TILE), jnp.float32), DMA, DMA((2,)), COUNT]
    return traced(devices, all_reduce_kernel, [(1, *TILE)], (1, *TILE), VMEM, scratch, interpret)


def all_to_all(devices, interpret=False):
    shape = (len(devices), *TILE)
    return traced(devices, all_to_all_kernel, [shape], shape, VMEM, [DMA, DMA], interpret)


def double_buffered_copy(devices, interpret=False):
    shape, scratch = (6, *TILE), [pltpu.VMEM((2, *TILE), jnp.float32), DMA((2,)), DMA((2,))]
    return traced(devices, double_buffered_copy_kernel, [shape], shape, HBM, scratch, interpret, communicates=False)


def collective_matmul(devices, interpret=False):
    inputs, output = [(1, *TILE), (1, 128, 128)], (len(devices), *TILE)
    scratch = [pltpu.VMEM((2, *TILE), jnp.float32), DMA, DMA((2,)), COUNT]
    return traced(devices, collective_matmul_kernel, inputs, output, VMEM, scratch, interpret)


def everything(devices):
    builders = (ring_all_gather, bidirectional_all_gather, reduce_scatter, all_reduce, all_to_all)
    return {build.__name__: build(devices) for build in (*builders, double_buffered_copy, collective_matmul)}
