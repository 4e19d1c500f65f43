"""With a topology, plans are ordered so that matmuls hide their collectives."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import dtensor_lower
from dtensor_passes.machine.topology import PRESETS, Topology
from partitioning import array, assert_right, bytes_moved, collectives, exported, on, partitioned

ALL = ("x", "y")
WIDTH, BATCH = 64, 2048
WEIGHT_BYTES = 4 * WIDTH * WIDTH


@pytest.fixture
def machine(tmp_path):
    """Writes a topology file. By default a layer's matmul takes a little longer than the gather of its weight."""

    def write(**fields):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        path.write_text(json.dumps({"version": 1, "flops": 1e11, "latency": 1e-7, "bandwidth": 1e9, **fields}))
        return str(path)

    return write


def layer(x, w):
    return lax.with_sharding_constraint(jnp.tanh(x @ w), on(ALL))


def scanned(weights, x):
    return lax.scan(jax.checkpoint(lambda x, w: (layer(x, w), None), prevent_cse=False), x, weights)[0].sum()


def stacked_gradient(layers):
    weights = array((layers, WIDTH, WIDTH), None, ALL)
    return exported(jax.grad(scanned), weights, array((BATCH, WIDTH), ALL), out=weights.sharding)


def unrolled(weights, x):
    for w in weights:
        x = layer(x, w)
    return x.sum()


def unrolled_gradient(layers, *spec):
    weights = [array((WIDTH, WIDTH), *spec)] * layers
    return exported(jax.grad(unrolled), weights, array((BATCH, WIDTH), ALL), out=[on(*spec)] * layers)


def report(text, topology, **options):
    return dtensor_lower.explain(text, topology=topology, suggestions=0, **options)


def order(text, **options):
    """A letter for each dot, gather, reduce-scatter and all-reduce, with brackets around loops' bodies."""
    marks = {
        "D": r"stablehlo\.dot_general",
        "g": r"dtensor\.all_gather",
        "s": r"dtensor\.reduce_scatter",
        "r": r"dtensor\.all_reduce",
        "(": r"\} do \{",
        ")": r"stablehlo\.return.*,",
    }
    lines = partitioned(text, windowed_threshold=1 << 40, **options).splitlines()
    return "".join(letter for line in lines for letter, pattern in marks.items() if re.search(pattern, line))


@pytest.mark.parametrize("layers", [0, 1, 2, 3, 5])
def test_a_loop_over_layers_stays_right_and_moves_no_more(layers, machine):
    text, topology = stacked_gradient(layers), machine()
    if layers:
        assert_right(text, topology=topology)
    assert bytes_moved(text, topology=topology) <= 3 * layers * WEIGHT_BYTES * 7 / 8
    assert all(collective.trips_known for collective in report(text, topology).collectives)


def test_a_loop_fetches_the_next_layer_and_reduces_the_last_gradient(machine):
    text, topology = stacked_gradient(12), machine()
    assert order(text) == "(gD)(gDDsD)"
    assert re.fullmatch(r"g\(gD\)gD.*\(s.*g.*\)s.*s.*", order(text, topology=topology))
    assert order(text, topology=machine(achieved={"overlap": 0})) == order(text)
    plain, hiding = report(text, topology, share_limit=0), report(text, topology)
    assert hiding.exposed_seconds < 0.2 * plain.exposed_seconds
    assert hiding.step_seconds < 0.9 * plain.step_seconds


def test_a_loop_of_unknown_length_stays_as_it_is(machine):
    def some_layers(weights, x, count):
        return lax.fori_loop(0, count, lambda i, x: layer(x, weights[i]), x)

    arguments = array((4, WIDTH, WIDTH), None, ALL), array((BATCH, WIDTH), ALL), array((), dtype="int32")
    assert order(exported(some_layers, *arguments), topology=machine()) == "(gD)"


@pytest.mark.parametrize("is_timed", [False, True])
def test_a_gather_leaves_a_loop_of_unknown_length_that_does_not_change_it(machine, is_timed):
    def repeated(w, x, count):
        return lax.fori_loop(0, count, lambda _, x: layer(x, w), x)

    arguments = array((WIDTH, WIDTH), ALL), array((BATCH, WIDTH), ALL), array((), dtype="int32")
    assert order(exported(repeated, *arguments), **({"topology": machine()} if is_timed else {})) == "g(D)"


def test_a_weight_is_fetched_around_the_barrier_of_its_trip(machine):
    def guarded(weights, x):
        return lax.scan(lambda x, w: (layer(*lax.optimization_barrier((x, w))), None), x, weights)[0]

    text = exported(guarded, array((4, WIDTH, WIDTH), None, ALL), array((BATCH, WIDTH), ALL))
    assert order(text, topology=machine()) == "g(gD)D"
    assert_right(text, topology=machine())


def test_loops_with_other_state_stay_right(machine):
    """Weights come in reverse, values swap places, a constant is carried, and an outer loop adds up gradients."""

    def inner(weights, shared, x):
        def trip(state, w):
            x, before, _ = state
            return (layer(layer(x, w), shared) + before, x, jnp.float32(2)), (x.T @ x)[::-1]

        (x, before, two), products = lax.scan(trip, (x, x, jnp.float32(1)), weights, reverse=True)
        return (x * before).mean() * two + products.mean()

    def step(weights, shared, xs):
        def add(total, x):
            return jax.tree.map(jnp.add, total, jax.grad(inner, (0, 1))(weights, shared, x)), None

        return lax.scan(add, (weights, shared), xs)[0]

    arguments = array((4, WIDTH, WIDTH), None, ALL), array((WIDTH, WIDTH)), array((2, BATCH, WIDTH), None, ALL)
    text, topology = exported(step, *arguments, out=(on(None, ALL), on())), machine()
    assert order(text, topology=topology).count("D") > order(text).count("D")
    assert_right(text, topology=topology)
    assert report(text, topology).step_seconds < 1.001 * report(text, topology, share_limit=0).step_seconds


def test_unrolled_layers_start_their_gathers_early(machine):
    text, topology = exported(unrolled, [array((WIDTH, WIDTH), ALL)] * 4, array((BATCH, WIDTH), ALL)), machine()
    assert order(text) == "gDgDgDgDr"
    assert order(text, topology=topology) == "ggDgDgDDr"
    assert order(text, topology=topology, share_limit=WEIGHT_BYTES - 1) == "gDgDgDgDr"
    assert_right(unrolled_gradient(4, ALL), topology=topology)


@pytest.mark.parametrize("weights", [1, 3, 8])
def test_hiding_spends_no_more_than_the_limit(weights, machine):
    topology, limit = machine(bandwidth=3e8), weights * WEIGHT_BYTES
    text = stacked_gradient(8)
    lean = report(text, topology, share_limit=0).peak_bytes
    assert report(text, topology, share_limit=limit).peak_bytes <= 1.2 * lean + 2 * limit


@pytest.mark.long
def test_auto_sharding_spends_what_its_budget_leaves(machine):
    text, topology = stacked_gradient(8), machine()
    tight = report(text, topology, share_limit=0).peak_bytes + WEIGHT_BYTES
    for budget in (tight, 1 << 30):
        planned = dtensor_lower.auto_shard(text, topology=topology, memory_budget=budget).module
        assert report(planned, topology).peak_bytes <= budget
    assert order(str(planned), topology=topology).count("D") > order(text).count("D")


def test_the_topology_sizes_combined_collectives(machine):
    text = unrolled_gradient(8)
    counts = [len(collectives(text, topology=machine(latency=latency))) for latency in (1e-8, 3e-6, 1e-3)]
    assert counts[0] == 8 > counts[1] > counts[2] == 1
    apart = "optimize-collectives{combine-bytes=0}"
    assert partitioned(text, "optimize-collectives{combine-bytes=1MiB}").count("all_reduce") == 1
    assert partitioned(text, apart).count("all_reduce") == 8


def test_no_layer_waits_for_the_weights_of_a_later_one(machine):
    """Their sizes would let the gathers be combined, but each is hidden behind the layer before it."""
    text = exported(unrolled, [array((WIDTH, WIDTH), ALL)] * 6, array((BATCH, WIDTH), ALL))
    module = partitioned(text, topology=machine(flops=1e10, latency=1e-5), windowed_threshold=1 << 40)
    first = next(line for line in module.splitlines() if "all_gather" in line)
    assert first.count("%arg") == 1
    assert collectives(text, topology=machine(flops=1e15, latency=1e-4)).count("all_gather") == 1


def test_a_topology_survives_being_recorded(machine):
    levels = [{"devices": 4, "bandwidth": 1e8, "hierarchical": False}]
    loaded = Topology.load(machine(axes={"x": {"latency": 1}}, levels=levels, flops_by_bits={"16": 3}, launch=1e-6))
    for topology in (loaded, *PRESETS.values()):
        again = Topology.from_text(topology.to_text())
        assert vars(again) | {"name": topology.name} == vars(topology)


@pytest.mark.parametrize("value", ['"{"', "1", '"[]"', r'"{\22version\22: 1}"'])
def test_a_damaged_record_is_an_error(value):
    module = dtensor_lower.parse(f"module attributes {{dtensor.plan = {value}}} {{ func.func @main() {{ return }} }}")
    with pytest.raises(dtensor_lower.Error, match=r"the module's dtensor\.plan"):
        dtensor_lower.PassManager.parse("spmd-partition").run(module)


def two_products(x, first, second):
    """The activations between them are gathered, and the result is reduce-scattered: nothing else can hide those."""
    x = lax.with_sharding_constraint(x, on(ALL))
    return lax.with_sharding_constraint(lax.with_sharding_constraint(x @ first, on(None, ALL)) @ second, on(ALL))


@pytest.mark.parametrize("variant", [{}, {"windowed_unroll": True}, {"windowed_bidirectional": True}], ids=str)
def test_the_forecast_chooses_windowed_einsums(variant, machine):
    arguments = array((256, 64), ALL), array((64, 1024), None, ALL), array((1024, 64), ALL)
    text, topology = exported(two_products, *arguments), machine()
    assert set(collectives(text, topology=topology, **variant)) == {"collective_permute"}
    assert_right(text, topology=topology, **variant)
    plain = report(text, topology, windowed_threshold=1 << 40)
    assert report(text, topology, **variant).step_seconds < 0.9 * plain.step_seconds
    assert "collective_permute" not in collectives(text, topology=machine(latency=1e-4), **variant)


@pytest.mark.parametrize("shape", [(64, 512), (61, 509)])
@pytest.mark.parametrize(
    ("operand", "result", "stages"),
    [
        ((ALL,), (), ["reduce_scatter", "all_reduce", "all_gather"]),
        ((ALL,), (ALL,), ["reduce_scatter"] * 2),
        ((None, ALL), (), ["all_gather"] * 2),
        ((None, "y", "x"), (), ["all_gather"] * 2),
    ],
)
def test_a_collective_is_split_where_the_back_end_runs_one_ring(operand, result, stages, shape, machine):
    def summed(x):
        return lax.with_sharding_constraint(x[:, : shape[0], : shape[1]].sum(0), on(*result))

    def hosts(hierarchical):
        return machine(levels=[{"devices": 4, "bandwidth": 2e8, "hierarchical": hierarchical}])

    text, flat = exported(summed, array((8, 64, 512), *operand)), hosts(False)
    assert_right(text, topology=flat)
    if shape == (64, 512):
        found = report(text, flat).collectives
        assert [collective.kind for collective in found] == stages
        assert all(len(collective.axes) == 1 for collective in found)
        assert len(collectives(text, topology=hosts(True))) == 1


@pytest.mark.parametrize("index", [-3, 1, 9])
def test_a_layer_is_stored_at_its_plain_index(index):
    """XLA's collective pipeliner cannot follow an index through a clamp, so the update must do its own clamping."""

    def store(stack, layer, index):
        stored = lax.dynamic_update_slice(stack, layer, (index, 0, 0), allow_negative_indices=False)
        return lax.with_sharding_constraint(lax.with_sharding_constraint(stored, on(None, "x")), on("y", "x"))

    text = exported(store, array((4, 8, 8), None, "x"), array((1, 8, 8), None, "x"), array((), dtype="int32"))
    assert "clamp" not in partitioned(text)
    values = np.arange(320, dtype=np.float32).reshape(5, 8, 8)
    assert_right(text, [values[:4], values[4:], np.int32(index)])


def test_jit_hides_communication_and_gives_the_same_gradient(machine):
    weights = jax.device_put(np.random.default_rng(0).normal(0, 0.1, (4, WIDTH, WIDTH)), on(None, ALL))
    x = jax.device_put(np.random.default_rng(1).normal(0, 1, (BATCH, WIDTH)), on(ALL))
    step = dtensor_lower.jax.jit(jax.grad(scanned), partition_options={"topology": machine()})
    assert step.explain(weights, x).hidden_seconds > 0
    np.testing.assert_allclose(step(weights, x), jax.jit(jax.grad(scanned))(weights, x), rtol=1e-3, atol=1e-3)
