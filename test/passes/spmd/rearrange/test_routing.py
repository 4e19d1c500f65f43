"""Sorted rows are dealt into slots, and give the unsharded values however they are routed."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import dtensor_lower
from dtensor_passes.spmd.materialize.site import Site
from partitioning import array, assert_right, partitioned, verification

ALL, TOKENS, EXPERTS = ("x", "y"), 2048, 8
FORWARD = (EXPERTS, 4, 256), (EXPERTS, 256, 4), (TOKENS, 4)
ROUTINGS = {
    "even": np.random.default_rng(0).integers(0, EXPERTS, (TOKENS, 2)),
    "all to one": np.full((TOKENS, 2), 6),
    "crowded, and out of range": np.random.default_rng(0).geometric(0.3, (TOKENS, 2)) - 2,
}


def experts(up, down, rows, sizes):
    return lax.ragged_dot(jnp.tanh(lax.ragged_dot(rows, up, sizes)), down, sizes)


def by_indexing(up, down, x, chosen):
    order = jnp.argsort(chosen.ravel())
    y = experts(up, down, x[order // 2], jnp.bincount(chosen.ravel(), length=len(up)))
    return y[jnp.argsort(order)].reshape(len(x), 2, -1).sum(1)


def by_taking(up, down, x, chosen):
    """As MaxText does, whose gradient of a permutation sorts it again."""

    @jax.custom_vjp
    def permuted(x, order):
        return jnp.take(x, order, 0)

    permuted.defvjp(lambda x, order: (permuted(x, order), order), lambda order, g: (g[jnp.argsort(order)], None))
    order = jnp.argsort(chosen.ravel())
    y = experts(up, down, permuted(jnp.repeat(x, 2, 0), order), jnp.bincount(chosen.ravel(), length=len(up)))
    return permuted(y, jnp.argsort(order)).reshape(len(x), 2, -1).sum(1)


def by_summing(up, down, x, chosen):
    keys, order = lax.sort_key_val(chosen.ravel(), jnp.arange(chosen.size))
    y = experts(up, down, x[order // 2], jnp.bincount(keys, length=len(up))) + down[:, 0][keys]
    return jax.ops.segment_sum(y, order // 2, len(x))


def by_top_k(up, down, x, _):
    gates, chosen = lax.top_k(x[:, : len(up)], 2)
    order = jnp.argsort(chosen.ravel())
    y = experts(up, down, x[order // 2], jax.nn.one_hot(chosen, len(up), dtype="i4").sum((0, 1)))
    return (y[jnp.zeros_like(order).at[order].set(jnp.arange(order.size)).reshape(-1, 2)] * gates[..., None]).sum(1)


def with_other_sizes(up, down, x, chosen):
    """The groups are not those of the keys, and a mask goes by the place among all sorted rows."""
    order = jnp.argsort(chosen.ravel())
    y = experts(up, down, x[order // 2], jnp.bincount(chosen[5:].ravel() ^ 1, length=len(up)))
    y = jnp.where(jnp.arange(len(y))[:, None] % 3 > 0, y, 1)
    return jnp.zeros_like(y).at[order].set(y, unique_indices=True).reshape(len(x), 2, -1).sum(1)


def training(layer, width=8, split=ALL):
    shapes = (EXPERTS, width, 256), (EXPERTS, 256, width)
    examples = *(array(s, split) for s in shapes), array((TOKENS, width), ALL), array((TOKENS, 2), ALL, dtype="i4")
    gradient = jax.grad(lambda *xs: (layer(*xs) ** 2).sum(), (0, 1, 2))
    jitted = jax.jit(gradient, keep_unused=True, out_shardings=tuple(x.sharding for x in examples[:3]))
    return jitted.trace(*examples).lower(lowering_platforms=("tpu",)).as_text(), examples


@pytest.mark.parametrize(
    ("layer", "routing", "split"),
    [
        (by_indexing, "all to one", ALL),
        (by_taking, "even", "x"),
        (by_summing, "crowded, and out of range", "y"),
        (with_other_sizes, "crowded, and out of range", ALL),
    ],
)
def test_the_gradient_is_the_unsharded_one(layer, routing, split):
    text, examples = training(layer, split=split)
    assert "dtensor.rare" in partitioned(text)
    inputs = [np.random.default_rng(1).normal(0, 1 / 8, x.shape).astype("f4") for x in examples[:3]]
    assert_right(text, [*inputs, ROUTINGS[routing].astype("i4")])


@pytest.mark.parametrize("layer", [by_indexing, by_taking, by_summing, by_top_k])
def test_rows_travel_there_and_back_once_and_no_device_sorts_all(layer):
    text = partitioned(training(layer, width=256)[0])
    there_and_back_twice = 4 * (2 * TOKENS // 8) * 256 * 4 * 7 / 8
    assert dtensor_lower.explain(text).bytes_per_device < 1.3 * there_and_back_twice
    assert f"tensor<{2 * TOKENS}x256x" not in text
    assert set(re.findall(r'"stablehlo.sort".*?\}\) : \(tensor<(\w+)>', text, re.DOTALL)) == {"1x640xi32"}


def inverted_by_adding(up, down, x, chosen):
    order = jnp.argsort(chosen.ravel())
    y = experts(up, down, x[order // 2], jnp.bincount(chosen.ravel(), length=len(up)))
    return y[jnp.zeros_like(order).at[order].add(jnp.arange(order.size))]


def sorted_afterwards(up, down, x, chosen):
    y = experts(up, down, x[chosen.ravel()], jnp.full(len(up), chosen.size // len(up)))
    return jnp.zeros_like(y).at[jnp.argsort(chosen.ravel())].set(y)


def forward(layer):
    traced = jax.jit(layer).trace(*(array(s, ALL) for s in FORWARD), array((TOKENS, 2), ALL, dtype="i4"))
    return traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("layer", [inverted_by_adding, sorted_afterwards])
def test_rows_that_are_not_known_to_be_sorted_and_unsorted_get_no_slots(layer):
    assert "dtensor.filled" not in partitioned(forward(layer))


def test_padding_tokens_need_no_hop(monkeypatch):
    monkeypatch.setattr(Site, "shift", lambda site, x, *_: x)  # A row that waits for a hop now meets the wrong matrix.
    text, rng = forward(by_indexing), np.random.default_rng(2)
    assert "dtensor.rare" in partitioned(text)
    inputs = [rng.normal(0, 1 / 8, shape).astype("f4") for shape in FORWARD]
    assert_right(text, [*inputs, np.where(rng.random((TOKENS, 1)) < 0.5, ROUTINGS["even"], EXPERTS).astype("i4")])


def test_slots_can_be_verified_one_op_at_a_time():
    result = verification(forward(by_indexing), max_bytes=1 << 14)
    assert result.ok and result.checked
    assert any("ragged_dot" in line and "no unsharded form" in line for line in result.skipped)


def planned(hosts):
    def step(weights, x, chosen):
        return jax.tree.map(jnp.subtract, weights, jax.grad(lambda w: by_indexing(*w, x, chosen).sum() ** 2)(weights))

    shapes = (EXPERTS, 4096, 8192), (EXPERTS, 8192, 4096), (hosts << 15, 4096)
    *weights, x = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    traced = jax.jit(step, donate_argnums=0).trace(weights, x, jax.ShapeDtypeStruct((len(x), 2), "i4"))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    return dtensor_lower.auto_shard(text, mesh={"hosts": hosts, "gpus": 8}, topology="dgx-h100")


def test_an_automatic_plan_keeps_rows_in_their_host_and_needs_no_more_room_on_more_hosts():
    few, many = planned(2), planned(32)
    assert many.peak_bytes < 1.05 * few.peak_bytes
    assert set(re.findall(r'all_to_all".*?axes = (\[.*?\])', partitioned(str(many.module)))) == {'["gpus"]'}
