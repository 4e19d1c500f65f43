"""The lists of ops for random programs, and the basic ops. The other `random_*` modules add further families.

Each takes a `Draw` and an array, and returns arrays. Its decorator says which programs may use it.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

MOVES, ARITHMETIC, ORDERED, LAST_OF_MOVES, LAST = [], [], [], [], []


def listed_in(ops, weight=1):
    def decorate(function):
        ops.extend([function] * weight)
        return function

    return decorate


moves = listed_in(MOVES)  # It hands on elements of any type as they are.
arithmetic = listed_in(ARITHMETIC)  # It keeps whole numbers whole, complex ones too.
ordered = listed_in(ORDERED)  # It keeps whole numbers whole, and needs them to be real.
last = listed_in(LAST)  # It ends a program of real whole numbers, since its result is something else.


def total(x, dims):
    """Unlike `jnp.sum`, it keeps a narrow type."""
    return lax.reduce(x, np.zeros((), x.dtype), lax.add, dims)


def extremes(x):
    if jnp.issubdtype(x.dtype, jnp.integer):
        return np.array([jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max], x.dtype)
    return np.array([-np.inf, np.inf], x.dtype)


@ordered
def elementwise(d, x):
    y = d.like(x)
    return d.pick(
        lambda: x + y,
        lambda: x - y,
        lambda: -x,
        lambda: x * 2,
        lambda: x + 3,
        lambda: jnp.maximum(x, y) * jnp.sign(y),
        lambda: jnp.where(x > y, x, 1),
        lambda: lax.clamp(d.number(-2), x, d.number(2)),
        lambda: (x.astype(jnp.int32) // 2).astype(x.dtype),
        lambda: x + lax.broadcasted_iota(x.dtype, x.shape, d.int(0, x.ndim - 1)) if x.ndim else x,
        lambda: x + d.number(np.arange(x.size).reshape(x.shape) % 5),
        lambda: lax.bitcast_convert_type(x.astype(jnp.int32), jnp.uint8).astype(x.dtype),
        lambda: lax.optimization_barrier((x, y))[0],
    )()


@arithmetic
def broadcast(d, x):
    if x.ndim > 3:
        return x
    dim = d.int(0, x.ndim)
    wide = jnp.broadcast_to(jnp.expand_dims(x, dim), (*x.shape[:dim], d.size(), *x.shape[dim:]))
    return wide + d.like(wide) if d.flip() else wide


@moves
def transpose(d, x):
    return x.transpose(d.order(x.ndim))


@moves
def reshape(d, x):
    shape, left = [], x.size
    while len(shape) < d.int(0, 3):
        shape.append(d.pick(*(n for n in range(1, left + 1) if left % n == 0)))
        left //= shape[-1]
    return x.reshape(*shape, left)


@arithmetic
def dot(d, x):
    order = d.order(x.ndim)
    cut = sorted(d.int(0, x.ndim) for _ in range(2))
    batch, summed = order[: cut[0]], order[cut[0] : cut[1]]
    if d.int(0, 7) == 0 and len(summed) + len(batch) >= x.ndim - 1:
        return lax.dot_general(x, x, ((summed, summed), (batch, batch)))
    shape = [x.shape[i] for i in batch + summed] + list(d.shape(d.int(0, min(2, 4 - x.ndim + len(summed)))))
    mixed = d.order(len(shape))
    y = d.new([shape[i] for i in mixed])
    theirs = [mixed.index(i) for i in range(len(batch + summed))]
    numbers = ((summed, theirs[len(batch) :]), (batch, theirs[: len(batch)]))
    z = lax.dot_general(x, y, numbers) if d.flip() else lax.dot_general(y, x, [pair[::-1] for pair in numbers])
    return d.pick(lambda: z, lambda: total(z * 2, d.subset(z.ndim)), lambda: z + d.like(z))()


def add_and_min(a, b):
    return a[0] + b[0], lax.min(a[1], b[1])


@ordered
def reduce(d, x):
    dims = d.subset(x.ndim)
    return d.pick(
        lambda: total(x, dims) + total(d.like(x), dims),
        lambda: lax.reduce(x, d.number(5), lax.add, dims),
        lambda: lax.reduce(x, d.new(()), lax.max, dims),
        lambda: x.min(dims),
        lambda: jnp.where(x > 2, -1.0, 1.0).prod(dims),
        lambda: (x > 1).any(dims),
        lambda: (x != 3).all(dims),
        lambda: lax.reduce(x.astype(jnp.int32), 0, lax.bitwise_xor, dims),
        lambda: lax.reduce(x.astype(jnp.int32), -1, lax.bitwise_and, dims),
        lambda: x.argmax(dims[0]) if dims else x,
        lambda: lax.reduce((x, d.like(x)), (d.number(1), d.number(9)), add_and_min, dims),
    )()


def window(d, size, most=4):
    """Kernel size, stride, padding, base and kernel dilation, with at least one output."""
    while True:
        kernel, stride, base, dilation = (
            d.int(1, most),
            d.pick(1, 1, 2, 3),
            d.pick(1, 1, 1, 2, 3),
            d.pick(1, 1, 1, 2, 4),
        )
        padding = d.pick((0, 0), (d.int(0, 3), d.int(0, 3)), (d.int(-2, 3), d.int(-2, 3)))
        spread = (size - 1) * base + 1
        if spread + sum(padding) >= (kernel - 1) * dilation + 1 and spread + sum(min(p, 0) for p in padding) > 0:
            return kernel, stride, padding, base, dilation


@ordered
def pool(d, x):
    if not x.ndim:
        return x
    windowed = d.subset(x.ndim)[:2]
    windows = [window(d, n) if i in windowed else (1, 1, (0, 0), 1, 1) for i, n in enumerate(x.shape)]
    if all(w[:2] == (1, 1) for w in windows):  # XLA aborts on a window of one element that only crops.
        windows = [(1, 1, tuple(max(p, 0) for p in padding), *rest) for _, _, padding, *rest in windows]
    init, combine = d.pick((d.number(0), lax.add), (extremes(x)[0], lax.max))
    return jnp.maximum(lax.reduce_window(x, init, combine, *zip(*windows)), d.number(-9 if x.dtype.kind != "u" else 0))


@ordered
def pool_gradient(d, x):
    if not x.ndim or x.dtype.kind != "f":
        return x
    windowed = d.subset(x.ndim)[:2]
    kernel = [d.int(1, min(n, 4)) if i in windowed else 1 for i, n in enumerate(x.shape)]
    strides = [d.int(1, 3) if i in windowed else 1 for i in range(x.ndim)]
    init, combine = d.pick((-np.inf, lax.max), (np.inf, lax.min))
    padding = d.pick("SAME", "VALID")
    y, back = jax.vjp(lambda v: lax.reduce_window(v, init, combine, kernel, strides, padding), x)
    return back(d.like(y))[0]


@ordered
def convolution(d, x):
    x = x if x.ndim in (3, 4) else d.new(d.shape(d.int(3, 4)))
    rank, (batch, features, *spatial) = x.ndim - 2, x.shape
    groups = {"feature": 1, "batch": 1}
    if kind := d.pick(None, None, "feature", "batch"):
        size = features if kind == "feature" else batch
        groups[kind] = d.pick(*(n for n in range(1, size + 1) if size % n == 0))
    gradient = d.int(0, 2) == 0
    kernel, strides, padding, base, dilation = zip(*(window(d, n, n + 1 if gradient else 4) for n in spatial))
    y = d.new((math.prod(groups.values()) * d.int(1, 4), features // groups["feature"], *kernel))
    orders = [d.order(rank + 2) if d.flip() else list(range(rank + 2)) for _ in range(3)]
    numbers = lax.ConvDimensionNumbers(*(tuple(np.argsort(order).tolist()) for order in orders))
    padding = list(padding)
    for i, (low, high) in enumerate(padding):
        if jax.__version_info__ < (0, 11) and base[i] == 1 and low < 0 < high:  # The reference would be wrong.
            x, padding[i] = lax.slice_in_dim(x, -low, None, axis=2 + i), (0, high)
    x, y = x.transpose(orders[0]), y.transpose(orders[1])
    return lax.conv_general_dilated(x, y, strides, padding, base, dilation, numbers, *groups.values())


@moves
def slice_(d, x):
    bounds = [sorted((d.int(0, n - 1), d.int(0, n - 1))) if d.flip() else (0, n - 1) for n in x.shape]
    return lax.slice(x, [a for a, _ in bounds], [b + 1 for _, b in bounds], [d.pick(1, 1, 1, 2, 3) for _ in x.shape])


@moves
def pad(d, x):
    edges = [(d.int(-(n - 1) // 2 + (n % 2 == 0), 4), d.int(-((n - 1) // 2), 4), d.pick(0, 0, 1, 2)) for n in x.shape]
    value = d.new(()) if d.flip() else d.number(d.pick(0, 1))
    return lax.pad(x, value, [edge if d.flip() else (0, 0, 0) for edge in edges])


@moves
def concatenate(d, x):
    if not x.ndim:
        return x
    dim = d.int(0, x.ndim - 1)
    others = [d.new((*x.shape[:dim], d.size(), *x.shape[dim + 1 :])) for _ in range(d.int(1, 2))]
    edges = [(d.int(0, 2), d.int(0, 2)) if i == dim or d.flip() else (0, 0) for i in range(x.ndim)]
    return d.pick(
        lambda: jnp.concatenate([others[0], x, *others[1:]], dim),
        lambda: jnp.concatenate([x, x], dim),
        lambda: jnp.roll(x, d.int(1, 9), dim),
        lambda: jnp.pad(x, edges, d.pick("wrap", "reflect", "edge")),
        lambda: lax.slice_in_dim(jnp.pad(x, edges, constant_values=d.number(1)), 0, x.shape[dim], axis=dim),
    )()


@moves
def reverse(d, x):
    return lax.rev(x, d.subset(x.ndim))


@moves
def negate(d, x):
    is_signed = jnp.issubdtype(x.dtype, jnp.number) and d.number(-1) != d.number(1) and d.number(-1).real < 0
    return lax.neg(x) if is_signed else x


@moves
def select(d, x):
    return lax.select(d.indices(d.pick(x.shape, ()), 2) > 0, x, d.like(x))


@moves
def repeat(d, x):
    return lax.broadcast(x, (d.int(1, 4),)) if x.ndim < 4 else x


@ordered
def cumulative(d, x):
    kind = d.pick(lax.cumsum, lax.cumsum, lax.cummax, lax.cummin)
    return kind(x, d.dim(x), reverse=d.flip()) if x.ndim else x


@ordered
def ragged_dot(d, x):
    x = x if x.ndim == 2 else d.new(d.shape(2))
    groups, columns = d.int(1, 4), d.size()
    sizes = jnp.clip(d.indices((groups,), x.shape[0] // groups + 1), 0, x.shape[0] // groups)
    if d.flip():
        return lax.ragged_dot(x, d.new((groups, x.shape[1], columns)), sizes)
    numbers = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
    return lax.ragged_dot_general(x, d.new((x.shape[0], columns)), sizes, numbers)


@listed_in(ORDERED, 2)
def sort(d, x):
    if not x.ndim:
        return x
    dim = d.int(0, x.ndim - 1)
    keys = x.astype(jnp.int32)
    turned = d.pick(lambda y: y, lambda y: lax.rev(y, (dim,)))
    operands = (keys, lax.broadcasted_iota(jnp.int32, x.shape, dim), d.like(x))[: d.int(1, 3)]
    results = lax.sort(list(map(turned, operands)), dim, True)
    results = list(map(turned, results)) if d.flip() else results
    results = [-results[0].astype(jnp.int16), *results[1:]] if d.flip() else results
    k = d.int(1, x.shape[dim])
    return d.pick(
        lambda: results,
        lambda: [lax.slice_in_dim(result, 0, k, axis=dim) for result in results],
        lambda: [lax.slice_in_dim(result, -k, None, d.int(1, 2), dim) for result in results],
        lambda: lax.index_in_dim(results[-1], -k, dim),
        lambda: [lax.slice_in_dim(d.pick(*results), *end, axis=dim) for end in ((0, 1 + k // 3), (-1 - k // 4, None))],
        lambda: lax.top_k(d.pick(keys, jnp.where(x > 0, x.astype(jnp.float32), -np.inf)), d.int(1, x.shape[-1]))[1],
        lambda: lax.top_k(keys, d.int(1, x.shape[-1])),
    )()


@ordered
def approximate_top_k(d, x):
    """It is exact on CPUs. The keys differ along the dimension, since ties may come in any order."""
    if not x.ndim or not x.size:
        return x
    dim, d.platform = d.dim(x), "cpu"
    keys = (x > 0) * np.float32(x.shape[dim]) + lax.broadcasted_iota(np.float32, x.shape, dim)
    return d.pick(lax.approx_max_k, lax.approx_min_k)(keys, d.int(1, x.shape[dim]), dim)


@ordered
def random_bits(d, x):
    key = jax.random.key(d.indices((), 9), impl=d.pick("rbg", "threefry2x32") if d.int(0, 5) == 0 else "rbg")
    return x + (jax.random.bits(key, x.shape) % 4).astype(x.dtype)


@arithmetic
def empty(d, x):
    if not x.ndim:
        return x
    nothing = lax.slice_in_dim(x, 0, 0, axis=0)
    return lax.concatenate([nothing, x], 0) + total(nothing, (0,))


@moves
def offloaded(d, x):
    view = d.pick(lambda _, y: y.ravel(), slice_, transpose)
    return jax.device_put(view(d, jax.device_put(x, jax.memory.Space.Host)), jax.memory.Space.Device)
