"""Seeded training steps that save memory, compared with `jax.jit`. Most get a random recipe, and some a real budget.

tools/dev python test/random_steps.py --first 100 --count 500
"""

import argparse
import functools
import random
import re
import traceback
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import NamedSharding, P, lax

import dtensor_lower
from dtensor_passes.spmd.restructure.memory import budget, cutting
from dtensor_passes.spmd.restructure.memory.recipe import Offloaded, Recipe, crossings_in, kept_values
from dtensor_passes.spmd.restructure.memory.trials import Fitted, Trials

WIDTH, WORDS, LENGTH = 8, 40, 4
POLICIES = [None, jax.checkpoint_policies.dots_saveable, jax.checkpoint_policies.dots_with_no_batch_dims_saveable]


def blocks(mesh):
    """What a layer may be made of. Each is a function of the activations, the layer's weights and its key."""

    def attention(x, w, key):
        return x + jax.nn.softmax(x @ w["a"][:, :WIDTH] @ x.mT) @ x

    def recurrence(x, w, key):
        cell = lambda h, x: (jnp.tanh(h @ w["shared"] + x),) * 2  # noqa: E731
        return lax.scan(cell, x[:, 0], x.swapaxes(0, 1))[1].swapaxes(0, 1)

    def kernel(x, w, key):
        """On CPUs the factorisation is a custom call."""
        return x + jnp.linalg.cholesky(x @ x.mT / WIDTH + 4 * jnp.eye(LENGTH)) @ x / 4

    def by_shard(x, w, key):
        local = lambda x, a: x + jnp.sin(x @ a)  # noqa: E731
        return jax.shard_map(local, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))(x, w["a"][:, :WIDTH])

    return [
        lambda x, w, key: x + jax.nn.gelu(x @ w["a"]) @ w["b"],
        lambda x, w, key: x + (jnp.tanh(x.reshape(-1, WIDTH) @ w["a"]) @ w["b"]).reshape(x.shape),
        lambda x, w, key: x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1) * w["b"][0],
        lambda x, w, key: jnp.where(jax.random.bernoulli(key, 0.8, x.shape), x, 0),
        lambda x, w, key: x + jnp.tanh(x @ w["shared"]),
        lambda x, w, key: x + (x.astype("f2") @ w["a"].astype("f2")).astype("f4")[..., :WIDTH] / 64,
        lambda x, w, key: lax.with_sharding_constraint(x, NamedSharding(mesh, P("data", None, "model"))),
        lambda x, w, key: lax.cond(w["a"][0, 0] > 0, lambda: jnp.sin(x @ w["shared"]), lambda: x),
        lambda x, w, key: x - x.mean((0, 1)),
        lambda x, w, key: x + jnp.roll(x, 1, 0) / 2,
        attention,
        recurrence,
        by_shard,
        kernel,
    ]


def heads():
    def masked(x, table, tokens):
        picked = jnp.take_along_axis(jax.nn.log_softmax(x @ table.T), tokens[..., None], -1)[..., 0]
        return -(picked * (tokens > 4)).sum() / (tokens > 4).sum()

    return [
        masked,
        masked,
        lambda x, table, tokens: jnp.sqrt(jnp.mean((x @ table.T) ** 2)),
        lambda x, table, tokens: -jnp.trace(jax.nn.log_softmax(x.mean(1) @ x[:, 0].T)),
    ]


def random_step(rng):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"))
    count, rows, is_stacked, is_reversed = rng.randint(2, 4), 2 * rng.choice([4, 6, 7]), *rng.choices([0, 1, 1], k=2)
    chosen = [blocks(mesh)[0], *rng.choices(blocks(mesh), [3] * 7 + [1] * 3 + [3, 1, 1, 1], k=rng.randint(1, 3))]
    head, rng_of_data = rng.choice(heads()), np.random.default_rng(rng.getrandbits(32))
    unroll, bits = rng.choice([1, 1, 2]), rng.choice(["threefry2x32", "unsafe_rbg"])
    rng.shuffle(chosen)

    def layer(shared, x, stacked):
        for block in chosen:
            x = block(x, {**stacked[0], "shared": shared}, stacked[1])
        return x, (jnp.abs(x).sum(), x[:, 0], lax.stop_gradient(x - 9).max())

    if rng.random() < 0.6:
        layer = jax.checkpoint(layer, prevent_cse=rng.random() < 0.5, policy=rng.choice(POLICIES))

    def loss(weights, tokens):
        x, one = weights["table"][tokens], functools.partial(layer, weights["shared"])
        stacked = weights["layers"], jax.random.split(jax.random.key(0, impl=bits), count)
        if is_stacked and count == 4 and unroll == 1:  # in two rounds
            one_round = functools.partial(lax.scan, one, reverse=not is_reversed)
            x, seen = lax.scan(one_round, x, jax.tree.map(lambda stack: stack.reshape(2, 2, *stack.shape[1:]), stacked))
        elif is_stacked:
            x, seen = lax.scan(one, x, stacked, reverse=not is_reversed, unroll=unroll)
        for i in range(0 if is_stacked else count):
            x, seen = one(x, jax.tree.map(lambda stack, i=i: stack[i], stacked))
        return head(x, weights["table"], tokens), seen

    def draw(*shape):
        spec = rng.choice([P(), P(*[None] * (len(shape) - 1), "model"), P(*[None] * (len(shape) - 2), "data")])
        return jax.device_put(rng_of_data.normal(0, 0.3, shape).astype("f4"), NamedSharding(mesh, spec))

    layers = {"a": draw(count, WIDTH, 2 * WIDTH), "b": draw(count, 2 * WIDTH, WIDTH)}
    weights = {"table": draw(WORDS, WIDTH), "shared": draw(WIDTH, WIDTH), "layers": layers}
    tokens = jax.device_put(rng_of_data.integers(0, WORDS, (rows, LENGTH)), NamedSharding(mesh, P("data")))
    return jax.value_and_grad(loss, has_aux=True), (weights, tokens)


def fitted(trials, recipe):
    rewritten = recipe.applied_to(trials.written.graph, trials.step.book)
    return Fitted(recipe, rewritten, trials._plan(rewritten, None))


def random_recipe(rng, trials):
    """Any legal one, however slow."""
    graph, book = trials.written.graph, trials.step.book

    def priced(recipe):
        form = fitted(trials, recipe)
        return form.graph, crossings_in(form.graph.body), trials.prices(form)

    recipe = Recipe()
    for propose in (cutting.batch_parts, lambda *priced: [cutting.wide_parts(*priced, 64)]):
        if rng.random() < 0.6 and (parts := next(iter(propose(*priced(recipe))), None)):
            recipe = Recipe((*recipe.parts, parts._replace(rows=rng.randrange(1, parts.batch // parts.shards))))
    cut, _, prices = priced(recipe) if rng.random() < 0.3 else (recipe.applied_to(graph, book), None, None)
    share, crossings, again = rng.choice([0, 0.5, 0.9, 1]), crossings_in(cut.body), []
    for crossing in crossings:
        for node in crossing.forward:
            if node in crossing.repeatable and (rng.random() < share or set(node.results) & crossing.never_kept):
                again.append(node)
    shardings = [prices.placed(value)[1] for value in kept_values(crossings, set(again))] if prices else []
    offloaded = [Offloaded.of(i, x) for i, x in enumerate(shardings) if Offloaded.can_spell(x) and rng.random() < 0.5]
    return Recipe(recipe.parts, tuple(node.position for node in again), tuple(offloaded))


def by_a_random_recipe(rng, step, arguments):
    recipes = []

    def fit(step, limit, is_final):
        trials = Trials(step, limit)
        recipes.append(Recipe.from_json(random_recipe(rng, trials).to_json()))
        return fitted(trials, recipes[0])

    with mock.patch.object(budget, "fit", fit):
        got = dtensor_lower.jax.jit(step, partition_options={"memory_budget": "1TiB", "effort": 0})(*arguments)
    parts, again, offloaded = recipes[0]
    return got, {"parts": len(parts), "again": len(again), "offloaded": len(offloaded)}


def by_the_search(rng, step, arguments):
    """Under a share of its peak, or under the least budget that the refusal names."""

    def under(limit):
        function = dtensor_lower.jax.jit(step, partition_options={"memory_budget": limit, "effort": 0})
        return function, function.explain(*arguments)

    try:
        function, report = under(limit := int(under(None)[1].peak_bytes * rng.uniform(0.3, 1)))
    except dtensor_lower.Error as error:
        function, report = under(limit := int(re.search(r"the least that fits is (\d+)", error.message)[1]))
    assert report.peak_bytes <= limit
    return function(*arguments), {"parts": len(report.batch_parts), "again": len(report.recomputed)}


def check(seed):
    """Raises if a value differs. Gives how often each means of saving memory was used."""
    step, arguments = random_step(rng := random.Random(seed))
    got, means = (by_the_search if seed % 10 == 9 else by_a_random_recipe)(rng, step, arguments)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(jax.jit(step)(*arguments)), strict=True):
        np.testing.assert_allclose(ours, theirs, 0, 3e-3 * np.abs(theirs).max() + 1e-6)
    return means


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=1)
    flags = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_disable_most_optimizations", True)
    for seed in range(flags.first, flags.first + flags.count):
        try:
            print(seed, "ok:", check(seed), flush=True)
        except Exception:
            print(seed, traceback.format_exc(-3), flush=True)
        jax.clear_caches()
