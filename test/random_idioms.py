"""Random programs of the shapes that the partitioner rearranges, and of shapes that only look like those."""

import jax
import jax.numpy as jnp
from jax import lax

from random_ops import ORDERED, listed_in, ordered, total


@listed_in(ORDERED, 2)
def stencil(d, x):
    margins = [d.int(0, min(2, (n - 1) // 2)) for n in x.shape]

    def shifted(y):
        starts = [d.int(0, 2 * m) for m in margins]
        return y[tuple(slice(start, start + n - 2 * m) for start, n, m in zip(starts, x.shape, margins))]

    inside = x.at[tuple(slice(m, n - m) for n, m in zip(x.shape, margins))]
    y = shifted(x) * 2 - shifted(d.like(x))
    y = d.pick(lambda: y, lambda: y + d.like(y), lambda: y + d.new(y.shape[-1:]), lambda: y + shifted(x))()
    padded = lambda y: jnp.pad(y, [(m, m) for m in margins], constant_values=d.number(1)) if x.ndim else y  # noqa: E731
    return d.pick(inside.set, inside.add, inside.max, padded)(y)


@ordered
def flattened(d, x):
    x = x if x.ndim > 1 and d.flip() else d.new([d.setting.devices * d.int(1, 2) for _ in range(2)] + [2] * d.flip())
    rows, other = (y.reshape(-1, *x.shape[2:]) for y in (x, d.like(x)))
    return d.pick(
        lambda: jnp.bincount((rows.ravel() % 5).astype(jnp.int32), length=4),
        lambda: total(rows * other, (0,)),
        lambda: (rows * 2 + other).reshape(x.shape),
        lambda: (rows @ d.new((rows.shape[-1], 3))).reshape(*x.shape[:2], 3) if x.ndim == 3 else rows.max(0),
        lambda: total(lax.fori_loop(0, 2, lambda _, y: y * rows + other, d.pick(rows, jnp.ones_like(rows))), (0,)),
        lambda: total(rows * d.new((12, *x.shape[2:]))[d.known_indices(x.shape[:2], 12).ravel()], (0,)),
        lambda: total(jnp.concatenate([rows, other, d.new((3, *x.shape[2:]))]) * 2, (0,)),
        lambda: (rows.argmax(0), total(rows, (0,))),
        lambda: lax.top_k(d.new((2, d.size(), 16 * d.setting.devices)).reshape(2, -1).astype("f4") * 2, d.int(1, 2)),
        lambda: (rows + 1).reshape(x.shape[1], x.shape[0], *x.shape[2:]),
    )()


@ordered
def fused_projection(d, x):
    count, width = d.int(2, 3), d.setting.devices * d.int(1, 2)
    x, w, bias = d.new((d.int(12, 16), 2)), d.new((2, count * width)), d.new((count * width,))
    cut = d.pick(
        lambda y: jnp.split(y, count, 1),
        lambda y: [y[:, :width], y[:, -width:]],
        lambda y: [y.reshape(len(x), count, width)[:, i] for i in range(count)],
    )

    def convolved(x, w):
        return lax.conv_general_dilated(x[None], w[None], [1], "SAME", None, None, ("NWC", "WIO", "NWC"))[0]

    def grouped(x, w):
        return lax.ragged_dot(x, jnp.stack([w, -w]), jnp.array([5, 7], "i4"))

    product = d.pick(jnp.matmul, convolved, grouped) if x.dtype.name == "float32" else jnp.matmul

    def gated(x, w, bias):
        first, *_, last = cut(product(x, w) + bias)
        return first * last

    if x.dtype.kind != "f" or d.flip():
        return gated(x, w, bias)
    y, back = jax.vjp(gated, x, w, bias)
    return back(d.like(y))


@listed_in(ORDERED, 2)
def mapped(d, x):
    rows, w, reverse = d.new((d.setting.devices * d.int(1, 2) + d.pick(0, 0, 1), 8, 2)), d.new((2, 2)), d.flip()

    def scan(step, start, rows):
        return lax.scan(step, start, (rows, jnp.arange(len(rows), dtype=rows.dtype)), reverse=reverse)

    def grown(row):
        return lax.while_loop(lambda y: total(y, (0, 1)) < 40, lambda y: jnp.roll(y, 1, 0) + 1, row % 4)

    def in_chunks(rows, w):
        def trip(i, out):
            start = size * (len(rows) // size - 1 - i if reverse else i)
            return lax.dynamic_update_slice_in_dim(out, lax.dynamic_slice_in_dim(rows, start, size) @ w, start, 0)

        size = d.int(1, 2)
        return lax.fori_loop(0, len(rows) // size, trip, rows)

    def row_by_row():
        how, shift = d.pick("set", "add", "max"), d.pick(0, 0, 1)
        return lax.fori_loop(0, len(rows), lambda i, out: getattr(out.at[i + shift], how)(rows[i] @ w), d.like(rows))

    def extreme(state, two):
        return (d.pick(lax.max, lax.min)(state[0], two[0].max(0)), state[1] | (two[0] > 3).all()), None

    def gradient():
        y, back = jax.vjp(d.pick(in_chunks, lambda rows, w: lax.map(lambda row: (row @ w) * row, rows)), rows, w)
        return back(d.like(y))

    return d.pick(
        lambda: lax.map(lambda row: row @ w, rows),
        lambda: lax.map(lambda row: lax.map(lambda pair: pair @ w, row), rows),
        lambda: lax.map(grown, rows),
        lambda: lax.map(lambda i: rows[i] @ w, jnp.arange(len(rows))[:: -1 if reverse else 1]),
        lambda: scan(lambda i, two: (i + 2, two[0] * d.cast(i) + two[1]), 1, rows),
        lambda: scan(lambda sum_, two: (sum_ + total(two[0], (0,)), two[0]), w[0], rows),
        lambda: scan(lambda sum_, two: (sum_ + total(two[0], (0,)), sum_), w[0], rows),
        lambda: in_chunks(rows, w),
        row_by_row,
        lambda: jax.tree.map(d.cast, scan(extreme, (w[0], False), rows)[0]),
        gradient if rows.dtype.kind == "f" else lambda: lax.map(jnp.sort, rows),
    )()


@ordered
def chains(d, x):
    """Like iterations on the parts of one stack, which are so split alike. One may differ in a constant."""
    stack, scales, in_loop = d.new((d.int(2, 5), 12, 6)), d.new((5,)), d.flip()

    def iterate(y, scale, shift):
        def step(_, y):
            return jnp.sign((y @ y.T) @ y + scale) + shift

        return lax.fori_loop(0, 3, step, y) if in_loop else step(0, step(0, y))

    parts = [y + offset for offset in [d.new(stack.shape[1:])] for y in stack]
    if d.flip():
        parts = [y - joint for joint in [sum(y.max() for y in parts)] for y in parts]
    shared = d.pick(scales[0], None)
    return [iterate(y, scales[i] if shared is None else shared, d.pick(0, 0, 0, 1)) for i, y in enumerate(parts)]
