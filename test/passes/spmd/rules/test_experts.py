"""Tokens travel to their experts by all-to-all, however unevenly they are routed."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import dtensor_lower
from partitioning import array, assert_right, bytes_moved, collectives, on, partitioned

ALL, TOKENS, WIDTH, EXPERTS = ("x", "y"), 64, 32, 8
ROUTINGS = {
    "even": np.random.default_rng(0).integers(0, EXPERTS, (TOKENS, 2)),
    "crowded on the last": np.tile([7, 6], (TOKENS, 1)),
    "crowded on the first": np.random.default_rng(0).geometric(0.5, (TOKENS, 2)).clip(1, EXPERTS) - 1,
}


def dropless(w, x, chosen):
    order = jnp.argsort(chosen.ravel())
    y = jnp.tanh(lax.ragged_dot(x[order // 2], w, jnp.bincount(chosen.ravel(), length=EXPERTS)))
    return y[jnp.argsort(order)].reshape(len(x), 2, -1).sum(1)


def by_capacity(w, x, chosen):
    is_own = jax.nn.one_hot(chosen.ravel(), EXPERTS, dtype="i4")
    places = ((jnp.cumsum(is_own, 0) * is_own).sum(1) - 1).reshape(chosen.shape)
    slots = jnp.zeros((EXPERTS, chosen.size // EXPERTS, x.shape[1])).at[chosen, places].add(x[:, None], mode="drop")
    return jnp.tanh(slots @ w).at[chosen, places].get(mode="fill", fill_value=0).sum(1)


def training(layer, tokens=TOKENS, width=WIDTH):
    gradient = jax.grad(lambda *xs: (layer(*xs) ** 2).sum(), (0, 1))
    examples = array((EXPERTS, width, width), ALL), array((tokens, width), ALL), array((tokens, 2), ALL, dtype="i4")
    return jax.jit(gradient, out_shardings=on(ALL)).trace(*examples).lower(lowering_platforms=("tpu",)).as_text()


def grouped(w, x, sizes):
    return jax.vjp(lambda w, x: lax.ragged_dot(x, w, sizes), w, x)[1](x)


@pytest.mark.parametrize(("routing", "experts"), list(zip(ROUTINGS, [ALL, ALL, "y"])))
def test_matrices_hop_as_far_as_their_rows_lie(routing, experts):
    rows = ("y", "x") if experts == "y" else ALL
    examples = array((EXPERTS, 4, 4), experts), array((2 * TOKENS, 4), rows), array((EXPERTS,), dtype="i4")
    traced = jax.jit(grouped, out_shardings=(on(experts), on(rows))).trace(*examples)
    text, rng = traced.lower(lowering_platforms=("tpu",)).as_text(), np.random.default_rng(1)
    assert collectives(text).count("collective_permute") == 4
    sizes = np.bincount(ROUTINGS[routing].ravel()[1:], minlength=EXPERTS).astype("i4")
    assert_right(text, [*(rng.normal(size=x.shape).astype("f4") for x in examples[:2]), sizes])


@pytest.mark.parametrize("layer", [dropless, by_capacity])
def test_a_routed_layer_has_the_unsharded_gradient(layer):
    rng = np.random.default_rng(1)
    w, x = (rng.normal(size=shape).astype("f4") / 4 for shape in ((EXPERTS, WIDTH, WIDTH), (TOKENS, WIDTH)))
    assert_right(training(layer), [w, x, ROUTINGS["even"].astype("i4")])


@pytest.mark.parametrize("layer", [dropless, by_capacity])
def test_no_device_gets_all_tokens(layer):
    text, row = training(layer, 1 << 15, 512), 512 * 4
    there_and_back_twice = 4 * (1 << 16) // 8 * row
    assert bytes_moved(text) < 1.4 * there_and_back_twice
    assert "tensor<32768x512" not in partitioned(text) and "tensor<65536x512" not in partitioned(text)


def test_an_automatic_plan_keeps_tokens_inside_their_host():
    def step(w, x, routes):
        def loss(w):
            slots = jnp.einsum("gsec,gsd->egcd", routes, x)
            slots = jnp.einsum("egcf,efd->egcd", jnp.tanh(jnp.einsum("egcd,edf->egcf", slots, w[0])), w[1])
            return (jnp.einsum("gsec,egcd->gsd", routes, slots) ** 2).sum()

        return jax.tree.map(jnp.subtract, w, jax.grad(loss)(w))

    shapes = (8, 8192, 8192), (32, 4096, 8192), (32, 4096, 8, 1024)
    w, x, routes = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    text = jax.jit(step, donate_argnums=0).lower((w, w), x, routes).as_text()
    plan = dtensor_lower.auto_shard(text, mesh={"hosts": 4, "gpus": 8}, topology="dgx-h100")
    assert set(re.findall(r'all_to_all".*?axes = (\[.*?\])', partitioned(str(plan.module)))) == {'["gpus"]'}


def test_an_automatic_plan_for_256_gpus_needs_no_room_for_all_tokens():
    def step(w, x, chosen):
        return w - jax.grad(lambda w: (by_capacity(w, x, chosen) ** 2).sum())(w)

    tokens, mesh = 1 << 20, jax.sharding.AbstractMesh((32, 8), ALL, (jax.sharding.AxisType.Auto,) * 2)
    x, chosen = (
        jax.ShapeDtypeStruct((tokens, width), dtype, sharding=jax.NamedSharding(mesh, jax.P(ALL)))
        for width, dtype in ((4096, "f4"), (2, "i4"))
    )
    traced = jax.jit(step, donate_argnums=0).trace(jax.ShapeDtypeStruct((EXPERTS, 4096, 4096), "f4"), x, chosen)
    plan = dtensor_lower.auto_shard(traced.lower(lowering_platforms=("tpu",)).as_text(), topology="dgx-h100")
    assert plan.peak_bytes < tokens * 4096 * 4 / 8
