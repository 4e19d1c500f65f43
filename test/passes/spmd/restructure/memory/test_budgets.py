"""`memory-budget`: values kept or computed again, parts of the batch, and the host's memory."""

import functools
import itertools
import json
import random
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P, lax

import dtensor_lower
import random_steps
from dtensor_lower import Error
from dtensor_passes.planners.dtypes import F32
from dtensor_passes.spmd.decide.search import Planner
from dtensor_passes.spmd.graph import Node, Region, Tensor, Value
from dtensor_passes.spmd.read.entry_functions import read_graphs
from dtensor_passes.spmd.read.prepare import prepare
from dtensor_passes.spmd.restructure.memory import trials
from dtensor_passes.spmd.restructure.memory.crossings import Crossing
from dtensor_passes.spmd.restructure.memory.keeping import Keeping
from dtensor_passes.spmd.restructure.memory.recipe import crossings_in, recomputing
from dtensor_passes.spmd.rules import RuleBook
from dtensor_passes.spmd.uses import BARRIER, depending_on
from partitioning import array, bytes_moved, exported, on, partitioned, verification

MESH = jax.sharding.AbstractMesh((2,), ("data",), (jax.sharding.AxisType.Auto,))


def layer(x, w):
    return x + jnp.tanh(x @ w[0]) @ w[1], None


def loss(weights, table, x, layer=layer, unroll=1):
    """Without `unroll` the layers are written out."""
    if unroll:
        x = lax.scan(layer, x, weights, unroll=unroll)[0]
    for i in range(0 if unroll else len(weights[0])):
        x = layer(x, [stack[i] for stack in weights])[0]
    return jax.nn.logsumexp(x @ table, -1).mean()


def shaped(*shape, spec=()):
    return jax.ShapeDtypeStruct(shape, "f4", sharding=NamedSharding(MESH, P(*spec)))


def program(layers=6, rows=512, words=8, stored=(), **options):
    weights = shaped(layers, 8, 32, spec=stored), shaped(layers, 32, 8, spec=stored)
    step = jax.value_and_grad(functools.partial(loss, **options), (0, 1))
    traced = jax.jit(step).trace(weights, shaped(8, words), shaped(rows, 8, spec=["data"]))
    return traced.lower(lowering_platforms=("cpu",)).as_text(debug_info=True)


def report(text, effort=0, **options):
    return dtensor_lower.explain(text, suggestions=0, effort=effort, **options)


def centred(x, w):
    return layer(x - x.mean(0), w)


@pytest.mark.parametrize("unroll", [1, 2, None])
def test_spare_memory_takes_the_place_of_a_checkpoint(unroll):
    plain = report(program(unroll=unroll)).flops_per_device
    text = program(layer=jax.checkpoint(layer), unroll=unroll)
    assert report(text).flops_per_device > 1.1 * plain, "without a budget the user's choice stands"
    assert report(text, memory_budget="1GiB").flops_per_device == plain


def test_a_second_run_waits_for_a_gradient_and_not_for_a_weight_that_is_cast_again():
    def mixed(x, w):
        return layer(x, [one.astype(jnp.bfloat16).astype("f4") for one in w])

    module = dtensor_lower.parse(program(6, layer=jax.checkpoint(mixed), unroll=None))
    with module.context, module.operation.location:
        (graph,) = read_graphs(prepare(module, None), book := RuleBook(), plain=True)
        (crossing,) = crossings_in(graph.body)
        body = recomputing(graph, book, [crossing], crossing.repeatable, {}).body
    on_rows = depending_on(body.arguments[-1:], body.nodes)
    awaited = [node.operands[0].node for node in body.nodes if node.name == BARRIER and node.is_built]
    assert len(awaited) > 2 and [node.label for node in awaited if node not in on_rows] == []


def test_a_checkpoint_is_seen_through_constraints_sorts_scatters_and_complex_numbers():
    def routed(x, w):
        x = lax.with_sharding_constraint(x, NamedSharding(MESH, P("data")))
        x = (x * (1 + 2j) * (3 - 1j)).imag / 5
        return layer((x + jnp.argsort(x) / 8).at[:, jnp.array([0, 3])].set(1), w)

    text = program(layer=jax.checkpoint(routed))
    plain = report(program(layer=routed)).flops_per_device
    assert report(text, memory_budget="1GiB").flops_per_device == plain < report(text).flops_per_device
    assert verification(text, effort=0, memory_budget=1 << 30).ok


def in_chunks(x, w):
    chunk = jax.checkpoint(lambda x: layer(x, w)[0])
    return layer(lax.map(chunk, x.reshape(-1, 4, 8).swapaxes(0, 1)).swapaxes(0, 1).reshape(x.shape), w)


def recurrent(x, w):
    return layer(lax.scan(lambda h, row: (jnp.tanh(h + row), None), x, w[1][:3])[0], w)


def branching(x, w):
    return layer(lax.cond(w[0][0, 0] > 0, jnp.sin, jnp.cos, x), w)


@pytest.mark.parametrize("inner, unroll", [(in_chunks, 1), (recurrent, 1), (branching, None)])
def test_a_checkpoint_is_seen_through_loops_and_conditionals(inner, unroll):
    plain, text = (program(3, layer=one, unroll=unroll) for one in (inner, jax.checkpoint(inner)))
    roomy = report(text, memory_budget="1GiB")
    assert roomy.flops_per_device == report(plain).flops_per_device < report(text).flops_per_device
    assert verification(text, effort=0, memory_budget=1 << 30).ok


def test_loops_that_differ_in_their_trips_or_their_state_are_no_duplicates():
    def three(x, w):
        def run(trips, a, b):
            return lax.fori_loop(0, trips, lambda _, s: (jnp.sin(s[1]), s[0] / 2), (a, b))[0]

        return layer(run(2, x, -x) + run(3, x, -x) * 2 + run(2, -x, x) * 3, w)

    assert verification(program(2, layer=jax.checkpoint(three)), effort=0, memory_budget=1 << 30).ok


def test_the_trials_of_a_long_step_are_few_and_greedy(monkeypatch):
    text, efforts, plan = program(8, unroll=None), [], Planner.plan
    budget = report(text).peak_bytes * 2 // 3
    monkeypatch.setattr(Planner, "plan", lambda self, graph: efforts.append(self.effort) or plan(self, graph))
    monkeypatch.setattr(trials, "_LONG", 100)
    monkeypatch.setattr(trials, "_MOST_WORK", 100)
    assert report(text, effort=1, memory_budget=budget, topology="h100").peak_bytes <= budget
    assert efforts[-1] == 1 == sum(efforts) and len(efforts) <= 4


def test_ops_that_differ_only_in_their_regions_are_no_duplicates():
    def extremes(x, w):
        most, least = (lax.reduce(lax.stop_gradient(x), 0.0, pick, [1])[:, None] for pick in (larger, smaller))
        return layer(x * most + least, w)

    def larger(a, b):
        return lax.select(a > b, a, b)

    def smaller(a, b):
        return lax.select(a > b, b, a)

    assert verification(program(2, layer=jax.checkpoint(extremes)), effort=0, memory_budget=1 << 30).ok


def test_the_report_prices_what_a_checkpoint_computes_again():
    def products_again(text, **options):
        return sum(x.runs for x in report(text, **options).recomputed if x.op == "dot_general" and x.seconds > 0)

    text = program(layers=6, layer=jax.checkpoint(layer))
    assert [products_again(program()), products_again(text), products_again(text, memory_budget="1GiB")] == [0, 6, 0]
    page = report(text).to_html()
    assert "Memory over the step" in page and "Computed again" in page


@pytest.mark.parametrize("unroll", [1, 2, None])
def test_rows_that_meet_stay_whole_and_values_are_computed_again(unroll):
    text = program(layers=8, layer=centred, unroll=unroll)
    budget = report(text).peak_bytes * 2 // 3
    tight = report(text, memory_budget=budget)
    assert tight.peak_bytes <= budget and tight.recomputed and not tight.batch_parts
    assert verification(text, effort=0, memory_budget=budget).ok


@pytest.mark.parametrize("stored", [(), (None, "data")])
def test_parts_of_the_batch_reduce_their_gradients_once(stored):
    text = program(rows=2048, stored=stored)
    whole = report(text, effort=1)
    parts = report(text, effort=1, memory_budget=whole.peak_bytes // 6)
    assert parts.batch_parts and parts.peak_bytes <= whole.peak_bytes // 6
    assert parts.bytes_per_device == whole.bytes_per_device


@pytest.mark.parametrize("unroll", [1, None])
def test_parts_go_through_a_shard_map_and_a_maximum(unroll):
    def by_shard(x, w):
        def local(x, w):
            return layer(x + lax.ppermute(x, "data", [(0, 1), (1, 0)]) * lax.axis_index("data"), w)[0]

        x = jax.shard_map(local, mesh=MESH, in_specs=(P("data"), P()), out_specs=P("data"))(x, w)
        return x, lax.stop_gradient(x - 99).max()

    def loss(weights, x):
        x, largest = lax.scan(by_shard, x, weights, unroll=unroll or 3)
        return (x * x).mean(), largest

    traced = jax.jit(jax.grad(loss, has_aux=True)).trace(
        (shaped(3, 8, 32), shaped(3, 32, 8)), shaped(1022, 8, spec=["data"])
    )
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    whole = report(text)
    parts = report(text, memory_budget=(budget := whole.peak_bytes // 5))
    assert parts.batch_parts and verification(text, effort=0, memory_budget=budget).ok


def test_only_the_loss_is_cut_if_the_layers_cannot_be():
    text = program(layers=2, words=1024, layer=centred)
    budget = report(text).peak_bytes // 4
    assert report(text, memory_budget=budget).batch_parts
    assert verification(text, effort=0, memory_budget=budget).ok


def test_a_step_without_a_backward_pass_is_cut_from_end_to_end():
    def predict(weights, table, x):
        return (lax.scan(layer, x, weights)[0] @ table).argmax(-1)

    text = exported(predict, (array((2, 8, 256)), array((2, 256, 8))), array((8, 256)), array((2048, 8), "x"))
    budget = report(text).peak_bytes // 5
    assert report(text, memory_budget=budget).batch_parts
    assert verification(text, effort=0, memory_budget=budget).ok


def test_the_least_budget_is_that_of_computing_again_where_parts_save_little():
    """A loss that balances experts needs the means of the whole forward pass, so only the backward pass can be cut."""

    def balanced(weights, x):
        def routed(x, w):
            return layer(x, w)[0], (jax.nn.softmax(x).mean(0) * (x > 0).mean(0)).sum()

        x, balances = lax.scan(routed, x, weights)
        return (x * x).mean() + balances.sum()

    text = exported(jax.grad(balanced), (array((12, 8, 32)), array((12, 32, 8))), array((2048, 8), "x"))
    assert least_named(text) < report(text).peak_bytes / 3


def test_a_kernel_is_run_again_or_kept():
    def call(name, x, *others):
        def on_shards(x, *others):
            return jax.ffi.ffi_call(name, jax.ShapeDtypeStruct(x.shape, x.dtype))(x, *others)

        return jax.shard_map(on_shards, mesh=MESH, in_specs=P("data"), out_specs=P("data"), check_vma=False)(x, *others)

    kernel = jax.custom_vjp(functools.partial(call, "forward"))
    kernel.defvjp(lambda x: (call("forward", x), x), lambda x, dy: (call("backward", x, dy),))

    def with_kernel(x, w):
        return x + kernel(x @ w[0]) @ w[1], None

    plain, checkpointed = program(12, layer=with_kernel), program(12, layer=jax.checkpoint(with_kernel))
    cases = [(plain, None), (plain, report(plain).peak_bytes // 3), (checkpointed, None), (checkpointed, 1 << 30)]
    options = {"effort": 0, "topology": "h100"}
    runs = [str(partitioned(text, memory_budget=budget, **options)).count("@forward(") for text, budget in cases]
    assert runs == [1, 2, 2, 1]


def test_a_small_gain_is_not_worth_the_last_quarter_of_a_gpu(tmp_path):
    text, machine = program(words=512), tmp_path / "machine.json"
    rates = {"version": 1, "flops": 1e9, "latency": 0, "bandwidth": 1e10, "memory_bandwidth": 1e12}

    def peak(**fields):
        machine.write_text(json.dumps(rates | fields))
        return report(text, memory_budget="1GiB", topology=machine).peak_bytes

    quickest = peak()
    assert peak(memory_bytes=quickest / 0.7) == quickest
    assert peak(memory_bytes=quickest / 0.9) <= 0.75 * quickest / 0.9


def test_room_is_spent_on_shardings_too():
    """The head is gathered in each trip of the loop, unless a device may hold all of it."""

    def chunked(head, x):
        chunk = jax.checkpoint(lambda x: jax.nn.logsumexp(x @ head, -1).sum())
        return lax.scan(lambda total, x: (total + chunk(x), None), 0.0, x.reshape(8, 64, -1, 4096).swapaxes(0, 1))[0]

    rows = ("x", "y")
    text = exported(jax.grad(chunked), array((4096, 32000), rows), array((65536, 4096), rows), out=on(rows))
    assert bytes_moved(text, memory_budget=70 << 30) < bytes_moved(text) / 2


def test_a_sum_is_rounded_only_when_it_is_whole():
    """Each part's term of a weight's gradient is too small for fp8, and would be rounded to 0."""

    def step(weights, x):
        cast = lambda h, w: (h @ w.astype(jnp.float8_e4m3fn).astype("f4"), None)  # noqa: E731
        return jax.grad(lambda weights: lax.scan(cast, x, weights)[0].sum() / x.size / 16)(weights)

    rows = NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "data"), P("data"))
    arguments = np.tile(np.eye(16, dtype="f4"), (4, 1, 1)), jax.device_put(np.ones((2048, 16), "f4"), rows)
    tight = dtensor_lower.jax.jit(step, partition_options={"memory_budget": "128KiB"})
    assert tight.explain(*arguments).batch_parts[0] >= 4
    np.testing.assert_array_equal(tight(*arguments), np.full((4, 16, 16), 2.0**-8))


@pytest.mark.parametrize("door", ["jit", "switch", "plan"])
def test_a_step_on_one_device_meets_its_budget(door):
    def step(*arguments):
        return jax.grad(loss)(*arguments)

    weights = np.full((6, 8, 32), 0.01, "f4"), np.full((6, 32, 8), 0.02, "f4")
    arguments, options = (weights, np.eye(8, dtype="f4"), np.tri(2048, 8, dtype="f4")), {"memory_budget": 400_000}
    if door == "switch":
        with dtensor_lower.jax.enable(partition_options=options):
            compiled = jax.jit(step).lower(*arguments).compile()
    elif door == "plan":
        plan = dtensor_lower.jax.auto_shard(step, *arguments, mesh={"x": 1}, **options)
        compiled = plan.apply(step).lower(*arguments).compile()
    else:
        compiled = dtensor_lower.jax.jit(step, partition_options=options).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 400_000
    np.testing.assert_allclose(compiled(*arguments)[0], jax.jit(jax.grad(loss))(*arguments)[0], 1e-3, 1e-6)


def test_effects_happen_once():
    seen = []

    def noisy(x, w):
        jax.debug.callback(seen.append, w[0][0, 0])
        return layer(x, w)

    step = jax.grad(functools.partial(loss, layer=noisy))
    rows = NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "data"), P("data"))
    weights = np.full((8, 8, 32), 0.01, "f4"), np.full((8, 32, 8), 0.01, "f4")
    arguments = weights, np.eye(8, dtype="f4"), jax.device_put(np.ones((512, 8), "f4"), rows)
    budget = dtensor_lower.jax.jit(step).explain(*arguments).peak_bytes // 2
    jax.block_until_ready(dtensor_lower.jax.jit(step, partition_options={"memory_budget": budget})(*arguments))
    jax.effects_barrier()
    assert len(seen) == 8


def least_named(text, budget=1000, **options):
    with pytest.raises(Error, match=rf"memory-budget={budget};.* holds .*\d+ in the (arguments|results)") as refusal:
        report(text, memory_budget=budget, **options)
    return int(re.search(r"the least that fits is (\d+)", str(refusal.value))[1])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({}, {}),
        ({"rows": 8, "stored": (None, "data")}, {"effort": 1}),
        pytest.param(
            {"layer": centred, "unroll": None, "stored": (None, "data"), "rows": 128},
            {"effort": 1},
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_refusal_names_a_budget_that_is_met_and_little_less_is_not(model, options):
    least = least_named(text := program(**model), **options)
    assert report(text, memory_budget=least, **options).peak_bytes <= least < 0.8 * report(text).peak_bytes
    assert least_named(text, least * 95 // 100, **options) == least


def test_a_budget_that_is_far_off_is_refused_without_a_search(monkeypatch):
    text, tried, recompute = program(8, layer=centred, unroll=None), [], trials.Trials.recompute
    monkeypatch.setattr(trials, "_LONG", 100)
    monkeypatch.setattr(trials.Trials, "recompute", lambda self, *x: tried.append(self.budget) or recompute(self, *x))
    least = least_named(text)
    assert least_named(text, least // 4) == least and set(tried) == {0}, "only the leanest forms are tried"


def test_without_room_for_whole_gradients_each_part_reduces_its_own():
    text = program(24, rows=2048, stored=(None, "data"))
    tight = report(text, effort=1, memory_budget=least_named(text, effort=1))
    assert tight.batch_parts and tight.bytes_per_device > 2 * report(text, effort=1).bytes_per_device


@pytest.mark.parametrize("unroll", [1, pytest.param(None, marks=pytest.mark.long)])
def test_kept_values_go_to_the_host_only_where_a_link_hides_that(unroll, tmp_path):
    text, machine = program(layers=8, rows=4096, layer=centred, unroll=unroll), tmp_path / "machine.json"
    rates = {"version": 1, "flops": 1e9, "latency": 0, "bandwidth": 1e10, "memory_bandwidth": 1e12}
    options = {"memory_budget": report(text).peak_bytes * 2 // 3, "topology": machine}
    machine.write_text(json.dumps(rates))
    without = report(text, **options)
    machine.write_text(json.dumps(rates | {"host_bandwidth": 1e10}))
    with_host = report(text, **options)
    assert without.host_bytes == 0 < with_host.host_bytes and with_host.step_seconds < 0.95 * without.step_seconds
    assert verification(text, effort=0, **options).ok
    half = with_host.host_bytes // 2
    machine.write_text(json.dumps(rates | {"host_bandwidth": 1e10, "host_memory_bytes": 4 * half}))
    assert report(text, **options).host_bytes <= half and report(text, host_budget=0, **options).host_bytes == 0


def test_the_least_budget_counts_on_the_host(tmp_path):
    def least(**link):
        machine.write_text(json.dumps({"version": 1, "flops": 1e9, "latency": 0, "bandwidth": 1e10, **link}))
        return least_named(text, topology=machine)

    text, machine = program(layers=32, rows=4096, layer=centred), tmp_path / "machine.json"
    assert least(host_bandwidth=1e10) < 0.8 * least()


def test_no_wait_holds_a_value_on_its_way_into_the_hosts_stack():
    """XLA's GPU compiler would crash."""

    def offloading(weights, x):
        def keeping(x, w):
            kept = jax.device_put(x.reshape(-1, 8, 4096), jax.memory.Space.Host)
            return layer(x, w)[0], kept

        return lax.scan(keeping, x, weights)

    rows = ("x", "y")
    weights = array((8, 4096, 8192), None, rows), array((8, 8192, 4096), None, rows)
    traced = jax.jit(offloading).trace(weights, array((65536, 4096), rows))
    text = partitioned(traced.lower(lowering_platforms=("cuda",)).as_text(), topology="dgx-h100")
    barriers = "".join(line for line in text.splitlines() if "optimization_barrier" in line)
    assert barriers and "1024x8x4096xf32>" in text and "1024x8x4096xf32>" not in barriers


@pytest.mark.parametrize("seed", range(30))
def test_the_selection_is_the_quickest_for_its_bytes(seed):
    """Against all subsets of the ops of a small random pass."""
    rng, values, nodes = random.Random(seed), [Value(Tensor.of((), F32), None)], []
    for position in range(8):
        nodes.append(node := Node("op", None, rng.sample(values, min(len(values), rng.randint(1, 2)))))
        node.position, node.results = position, [Value(values[0].tensor, None, node)]
        values += node.results
    sizes, seconds = ({item: rng.choice([1, 3, 10, 30]) for item in items} for items in (values, nodes))
    passes = {"forward": nodes, "backward": [Node("op", None, rng.sample(values, 4))]}
    crossing = Crossing(region=Region([], nodes, []), own=set(values), first={}, repeatable=set(nodes), **passes)

    def figures(again):
        ops, kept = crossing.closure(crossing.needed, set(again))
        return sum(map(seconds.get, ops)), sum(map(sizes.get, kept))

    every = [figures(again) for count in range(9) for again in itertools.combinations(nodes, count)]
    keeping = Keeping([crossing], SimpleNamespace(bytes_of=sizes.get, running=seconds.get, keeping=lambda *_: 0))
    least = min(size for _, size in every)
    assert keeping.smallest.bytes <= 1.1 * least and figures(keeping.quickest.again)[0] == 0
    limit = rng.randint(int(keeping.smallest.bytes), int(keeping.quickest.bytes))
    time, size = figures((selection := keeping.within(limit)).again)
    assert size == selection.bytes <= limit
    assert time <= min((other for other, fewer in every if 1.1 * fewer <= size), default=time)


@pytest.mark.parametrize("seed", [3, pytest.param(7, marks=pytest.mark.long)])
def test_random_steps_keep_their_values_under_any_recipe(seed):
    means = random_steps.check(seed)
    assert means["parts"] and means["offloaded"]
