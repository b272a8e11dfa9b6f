"""Random kernels, and a search of all their states that shares no code with the checker.

A program is one list of operations a device, on `SLOTS` rows of one buffer:
("read" | "write", rows), ("signal", semaphore, device, amount), ("wait", semaphore, amount),
("copy", rows, device, rows, sent or None, received) and ("drain", semaphore, row count).
"""

import random

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

SLOTS, ROW_BYTES = 6, 8 * 128 * 4


def program(seed):
    return (_mixed if seed % 2 else _relay)(random.Random(seed))


def _relay(draw):
    """A read, a chain of signals and a DMA over what was read, among other signals that a wait could take instead."""
    lists, rows = [[], [], []], range(1)
    reader = me = draw.randrange(3)
    before = [(draw.randrange(3), draw.randrange(3), draw.randrange(2)) for _ in range(draw.randint(0, 1))]
    lists[reader].append(("read", rows))
    for _ in range(draw.randint(1, 3)):
        other, semaphore = draw.choice([each for each in range(3) if each != me]), draw.randrange(2)
        lists[me].append(("signal", semaphore, other, 1))
        lists[other].append(("wait", semaphore, 1))
        before += [(draw.randrange(3), other, semaphore)] * (draw.random() < 0.6)
        me = other
    if me != reader:
        lists[me] += [("copy", range(1, 2), reader, rows, 0, 0), ("drain", 0, 1)]
        lists[reader].append(("drain", 0, 1))
    for sender, owner, semaphore in before:
        lists[sender].insert(draw.randrange(len(lists[sender]) + 1), ("signal", semaphore, owner, 1))
        lists[owner].insert(draw.randint(len(lists[owner]) // 2, len(lists[owner])), ("wait", semaphore, 1))
    return lists


def _mixed(draw):
    """Made along one valid schedule, so that most neither hang nor leak, and then sometimes disturbed."""
    devices = draw.choice((1, 2, 2, 3, 3))
    lists, owed, touched = [[] for _ in range(devices)], [], []

    def rows(count):
        start = draw.randrange(SLOTS + 1 - count)
        return range(start, start + count)

    for _ in range(draw.randint(4, 14)):
        me, other, luck = draw.randrange(devices), draw.randrange(devices), draw.random()
        if owed and luck < 0.35:
            owner, operation, freed = owed.pop(draw.randrange(len(owed)))
            lists[owner].append(operation)
            touched += [(owner, freed)] * bool(freed)
        elif luck < 0.55:
            semaphore, amount = draw.randrange(2), draw.choice((1, 1, 2))
            lists[me].append(("signal", semaphore, other, amount))
            owed += [(other, ("wait", semaphore, part), None) for part in draw.choice(([amount], [1] * amount))]
        elif luck < 0.8 and sum(each[0] == "copy" for its in lists for each in its) < 4:
            count = draw.choice((1, 1, 2))
            src, dst, sent, received = rows(count), rows(count), draw.randrange(3), draw.randrange(3)
            if other == me and set(src) & set(dst):
                continue
            lists[me].append(("copy", src, other, dst, sent if other != me else None, received))
            owed += [(other, ("drain", received, count), dst)] + [(me, ("drain", sent, count), src)] * (other != me)
        else:
            me, where = draw.choice(touched) if touched and draw.random() < 0.8 else (me, rows(1))
            lists[me].append((draw.choice(("read", "write")), where))
    draw.shuffle(owed)
    for owner, operation, _ in owed:
        lists[owner].append(operation)
    victim, luck = draw.choice(lists), draw.random()
    if victim and luck < 0.25:
        moved = victim.pop(draw.randrange(len(victim)))
        if luck < 0.18:
            victim.insert(draw.randrange(len(victim) + 1), moved)
    return lists


def traced(lists):
    def kernel(out_ref, buffer, counts, dmas):
        def part(rows):
            return buffer.at[pl.ds(rows.start, len(rows))]

        def run(operations, me):
            for name, *rest in operations:
                if name == "read":
                    out_ref[...] = part(rest[0])[...].sum(0)
                elif name == "write":
                    part(rest[0])[...] = jnp.zeros((len(rest[0]), 8, 128))
                elif name == "signal":
                    pl.semaphore_signal(counts.at[rest[0]], rest[2], device_id=(rest[1],))
                elif name == "wait":
                    pl.semaphore_wait(counts.at[rest[0]], rest[1])
                elif name == "drain":
                    pltpu.make_async_copy(part(range(rest[1])), part(range(rest[1])), dmas.at[rest[0]]).wait()
                elif rest[1] == me:
                    pltpu.async_copy(part(rest[0]), part(rest[2]), dmas.at[rest[4]])
                else:
                    src, device, dst, sent, received = rest
                    pltpu.async_remote_copy(part(src), part(dst), dmas.at[sent], dmas.at[received], (device,))

        for me, operations in enumerate(lists):
            pl.when(jax.lax.axis_index("x") == me)(lambda operations=operations, me=me: run(operations, me))

    scratch = [
        pltpu.VMEM((SLOTS, 8, 128), jnp.float32),
        pltpu.SemaphoreType.REGULAR((2,)),
        pltpu.SemaphoreType.DMA((3,)),
    ]
    call = pl.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct((8, 128), jnp.float32), scratch_shapes=scratch)
    mesh = AbstractMesh((len(lists),), ("x",))
    return jax.jit(jax.shard_map(call, mesh=mesh, in_specs=(), out_specs=P("x"), check_vma=False)).trace()


def codes(lists):
    found = _search(lists, in_order=False)
    if "race" in found and "race" not in _search(lists, in_order=True):
        return found - {"race"} | {"relies_on_dma_order"}
    return found


WAITING, QUEUED, READING, WRITING, DONE = range(5)


def _search(lists, in_order):
    """Visits every state. A copy counts all but one of its bytes when it begins, and that one when it is done."""
    copies = [(me, at) for me, its in enumerate(lists) for at, each in enumerate(its) if each[0] == "copy"]

    def count(positions, phases, device, kind, semaphore):
        total = 0
        for me, its in enumerate(lists):
            for name, *rest in its[: positions[me]]:
                if (name, kind) == ("signal", "wait") and rest[:2] == [semaphore, device]:
                    total += rest[2]
                elif (name, me, rest[0]) == (kind, device, semaphore):
                    total -= rest[1] * (ROW_BYTES if kind == "drain" else 1)
        for (me, at), phase in zip(copies, phases, strict=True):
            _, src, other, _, sent, received = lists[me][at]
            for end, whole_at in (((me, sent), WRITING), ((other, received), DONE)):
                if kind == "drain" and end == (device, semaphore) and phase >= READING:
                    total += len(src) * ROW_BYTES - (phase < whole_at)
        return total

    def busy(positions, phases):
        for me, its in enumerate(lists):
            if positions[me] == len(its):  # leaving the kernel gives up all its memory
                yield ("core", me), me, range(SLOTS), True
            elif (operation := its[positions[me]])[0] in ("read", "write"):
                yield ("core", me), me, operation[1], operation[0] == "write"
        for (me, at), phase in zip(copies, phases, strict=True):
            _, src, other, dst, _, _ = lists[me][at]
            if phase == READING:
                yield (me, at), me, src, False
            if phase in (READING, WRITING):
                yield (me, at), other, dst, True

    def successors(positions, phases):
        for me, its in enumerate(lists):
            if positions[me] < len(its):
                name, *rest = its[positions[me]]
                needed = rest[1] * (ROW_BYTES if name == "drain" else 1) if name in ("wait", "drain") else None
                if needed is None or count(positions, phases, me, name, rest[0]) >= needed:
                    started = [
                        QUEUED if copy == (me, positions[me]) else it for copy, it in zip(copies, phases, strict=True)
                    ]
                    yield (*positions[:me], positions[me] + 1, *positions[me + 1 :]), tuple(started)
        for number, ((me, at), phase) in enumerate(zip(copies, phases, strict=True)):
            ahead = [
                phases[n]
                for n, (who, where) in enumerate(copies[:number])
                if who == me and lists[me][where][2] == lists[me][at][2]
            ]
            if phase in (READING, WRITING) or (phase == QUEUED and not (in_order and set(ahead) - {DONE})):
                yield positions, (*phases[:number], phase + 1, *phases[number + 1 :])

    found, start = set(), ((0,) * len(lists), (WAITING,) * len(copies))
    seen, stack = {start}, [start]
    while stack:
        state = stack.pop()
        uses = list(busy(*state))
        for who, device, rows, writes in uses:
            if writes and any(who != o[0] and device == o[1] and set(rows) & set(o[2]) for o in uses):
                found.add("race")
        following = set(successors(*state))
        if not following and state[0] != tuple(map(len, lists)):
            found.add("deadlock")
        elif not following and any(
            count(*state, me, kind, n) for me in range(len(lists)) for kind in ("wait", "drain") for n in range(3)
        ):
            found.add("semaphore_leak")
        stack += following - seen
        seen |= following
    return found
