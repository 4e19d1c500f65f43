"""Random attention kernels and grouped products, at sizes at which rings and hops can pay."""

import jax
import jax.numpy as jnp
from jax import lax

from random_kernels import kernel
from random_ops import LAST, ORDERED, listed_in


@listed_in(LAST, 4)
def attention(d, x):
    if d.setting.plain:
        return x
    d.is_exact, causal, tiles = False, d.flip(), min(6, d.pick(d.setting.devices, *d.setting.mesh))
    keys = tiles * tiles * d.int(1, 2) + d.pick(0, 0, 0, 1)
    queries, batch, heads = keys if causal else d.pick(keys, 1, tiles, 2 * keys), d.pick(1, 1, 2, 3), d.pick(1, 1, 2)
    q, d_out = (d.new((batch, queries, heads * n, 2)).astype("f4") % 3 for n in [d.int(1, 2)] * 2)
    k, v = (d.new((batch, keys, heads, 2)).astype("f4") % 3 for _ in range(2))
    segments = [
        jnp.broadcast_to(jnp.arange(n) * count // n, (batch, n)) for count in [d.int(1, 3)] for n in (queries, keys)
    ]
    name, inputs = "causal_attend" if causal else "attend", (q, k, v, *(x.astype("i4") for x in segments))
    out, logs = kernel(name, *inputs)
    return kernel(f"{name}_backward", *inputs, out, logs, d_out) if d.flip() else (out, logs)


def _choices(d, tokens, experts):
    """An expert for each token: spread, crowded on the first ones, or in order."""
    drawn = d.indices((tokens,), 8 * experts) % experts
    return d.pick(drawn, drawn, drawn * drawn // experts // 2, jnp.sort(drawn)[:: d.pick(1, -1)])


@listed_in(ORDERED, 2)
def grouped_products(d, x):
    rows, groups = d.new((d.setting.devices * d.int(2, 6), 6)), d.pick(d.setting.devices, *d.setting.mesh) * d.int(1, 2)
    sizes = jnp.bincount(_choices(d, len(rows) - d.pick(0, 0, 1), groups), length=groups).astype("i4")
    if d.flip():
        return lax.ragged_dot(rows, d.new((groups, 6, 2)), sizes)
    numbers = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
    return lax.ragged_dot_general(rows, d.new((len(rows), 2)), sizes, numbers)


@listed_in(LAST, 3)
def sorted_experts(d, x):
    """With so many rows, and so large matrices, that the rows may be dealt into slots."""
    devices = d.setting.devices
    if devices > 8 or d.dtype.name != "float32" or d.platform:
        return x
    d.platform = "tpu"  # For CPUs, JAX writes dense products.
    k, experts, width = d.int(1, 2), devices * d.int(1, 2), d.pick(2, 160, 160, 161)
    rows = 2 * devices * (32 * devices + d.int(0, 3))
    chosen, ways = _choices(d, rows, experts + d.int(0, 1)) - d.pick(0, 0, 1), [d.int(0, 2) for _ in range(4)]

    def layer(tokens, gates, up, down, bias):
        keys, order = lax.sort_key_val(chosen, jnp.arange(rows))
        sizes = jnp.bincount([chosen, keys, chosen[1:]][ways[0]], length=experts)
        y = [tokens[order // k], jnp.take(jnp.repeat(tokens, k, 0), order, 0), tokens[order % len(tokens)]][ways[1]]
        y = lax.ragged_dot(y, up, sizes)
        y = [jnp.maximum(y, 0), y + bias[keys], jnp.roll(y, 1, 1) + jnp.arange(rows)[:, None] % 2][ways[2]]
        y = lax.ragged_dot(y, down, sizes) * gates[order][:, None]
        back = [y[jnp.argsort(order)], jnp.zeros_like(y).at[order].set(y, unique_indices=True)]
        return [*back, jax.ops.segment_sum(y, order // k, len(tokens))][ways[3]]

    shapes = (rows // k, 2), (rows,), (experts, 2, width), (experts, width, 2), (experts, width)
    inputs = [d.new(shape) for shape in shapes]
    if d.flip():
        return layer(*inputs)
    y, back = jax.vjp(layer, *inputs)
    return back(d.new(y.shape))
