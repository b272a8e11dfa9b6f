"""Seeded random programs of gathers, scatters, reductions and control flow, with indices in and out of range."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

INDEX_TYPES = (np.int32, np.int32, np.int8, np.uint8, np.uint32)


def _addressing(random, shape):
    """Any mix of batching, collapsed, indexed and whole dimensions. Returns the parts that both operations need."""
    rank = len(shape)
    batching = (int(random.integers(rank)),) if rank > 1 and random.random() < 0.4 else ()
    free = [at for at in range(rank) if at not in batching]
    indexed = tuple(map(int, random.permutation(free)[: random.integers(1, len(free) + 1)]))
    collapsed = tuple(at for at in free if random.random() < 0.4)
    sizes = [
        1 if at in (*batching, *collapsed) else size if random.random() < 0.5 else int(random.integers(1, size + 1))
        for at, size in enumerate(shape)
    ]
    batch = [int(size) for size in random.integers(1, 5, random.integers(0, 3))]
    paired = (int(random.integers(len(batch) + 1)),) if batching else ()
    for at, place in zip(batching, paired, strict=True):
        batch.insert(place, shape[at])
    window = [sizes[at] for at in free if at not in collapsed]
    axes = tuple(sorted(map(int, random.permutation(len(batch) + len(window))[: len(window)])))
    rest, spans = iter(batch), iter(window)
    moved = [next(spans if axis in axes else rest) for axis in range(len(batch) + len(window))]
    dtype = INDEX_TYPES[random.integers(len(INDEX_TYPES))]
    indices = random.integers(-1, 4, (*batch, len(indexed))).astype(dtype)
    wild = random.choice([np.iinfo(dtype).min, np.iinfo(dtype).max, 100], indices.shape).astype(dtype)
    indices = np.where(random.random(indices.shape) < 0.1, wild, indices)
    return (axes, collapsed, indexed, batching, paired), tuple(sizes), moved, indices


def gather(random, shape):
    numbers, sizes, _, indices = _addressing(random, shape)
    mode = random.choice(["promise_in_bounds", "clip", "fill"])
    fill = {"fill_value": 7} if mode == "fill" else {}
    return lambda x, at: lax.gather(x, at, lax.GatherDimensionNumbers(*numbers), sizes, mode=mode, **fill), [indices]


def scatter(random, shape):
    numbers, _, moved, indices = _addressing(random, shape)
    kind = random.choice([lax.scatter, lax.scatter_add, lax.scatter_mul, lax.scatter_min, lax.scatter_max])
    # Which of two writes to one place wins is not defined, so they write the same.
    updates = np.full(moved, 5) if kind is lax.scatter else random.integers(-2, 3, moved)
    mode = random.choice(["drop", "drop", "promise_in_bounds", "clip"])

    def run(x, at, updates):
        return kind(x, at, updates.astype(x.dtype), lax.ScatterDimensionNumbers(*numbers), mode=mode)

    return run, [indices, updates.astype(np.int32)]


def dynamic_slices(random, shape):
    sizes = [int(random.integers(1, size + 1)) for size in shape]
    dtype = INDEX_TYPES[random.integers(len(INDEX_TYPES))]
    starts = random.integers(-9, 9, (2, len(shape))).astype(dtype)
    return lambda x, at: lax.dynamic_update_slice(x, lax.dynamic_slice(x, list(at[0]), sizes), list(at[1])), [starts]


def reduction(random, shape):
    kinds = [jnp.sum, jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.cumsum, jnp.any, jnp.sort, jnp.argsort, lax.cummax]
    kind, axis = kinds[random.integers(len(kinds))], int(random.integers(len(shape)))
    return lambda x: kind(x, axis=axis).astype(x.dtype), []


def control_flow(random, shape):
    (inner, more), kind = random.choice([scatter, dynamic_slices])(random, shape), random.integers(4)

    def run(x, count, *more):
        def body(x):
            return inner(x, *more) + 1

        if kind == 0:
            return lax.fori_loop(0, count, lambda _, x: body(x), x)
        if kind == 1:
            return lax.cond(x.sum() > count, body, jnp.negative, x)
        if kind == 2:
            return lax.switch(count - 1, [body, jnp.flip, jnp.abs], x)
        return lax.scan(lambda x, _: (body(x), x.max(0)), x, length=3)[1]

    return run, [np.int32(random.integers(5)), *more]


def _chain(random, x):
    """Two operations, of which the second reads the first."""
    parts, like = [], x
    for _ in range(2):
        if like.shape:
            kinds = [gather, gather, scatter, scatter, dynamic_slices, reduction, reduction, control_flow]
            parts.append(random.choice(kinds)(random, like.shape))
            like = jax.eval_shape(parts[-1][0], like, *parts[-1][1])
    steps = [step for step, _ in parts]

    def run(x, more):
        return functools.reduce(lambda x, pair: pair[0](x, *pair[1]), zip(steps, more, strict=True), x)

    return run, (x, [more for _, more in parts])


def program(seed, chains):
    """A function and its one argument. Values are small whole numbers, so the results must be equal to the bit."""
    random = np.random.default_rng(seed)
    shapes = [random.integers(2, 7, random.integers(1, 4)) for _ in range(chains)]
    arrays = [random.integers(-4, 5, shape).astype(random.choice([np.float32, np.int32])) for shape in shapes]
    functions, arguments = zip(*(_chain(random, x) for x in arrays), strict=True)
    return lambda given: [run(*each) for run, each in zip(functions, given, strict=True)], list(arguments)
