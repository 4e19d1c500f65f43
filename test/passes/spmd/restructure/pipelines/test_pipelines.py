"""Loops over split layers give the unsharded values: as pipelines if they have a batch, or else with a remark."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib.mlir import ir

import dtensor_lower.jax
from dtensor_dialect import axes as ax
from dtensor_passes.planners.timetable import Timetable
from dtensor_passes.spmd.read.entry_functions import read_graphs
from dtensor_passes.spmd.read.prepare import prepare
from dtensor_passes.spmd.restructure.pipelines.candidates import Candidate, stacked_layers, with_stages
from dtensor_passes.spmd.restructure.pipelines.rewrite import Pipelines, Staging
from dtensor_passes.spmd.rules import RuleBook
from partitioning import array, assert_right, exported, partitioned, verification
from pipeline_programs import WIDTH, Program, dense, in_rounds, pipelines_in, rows, stacked, step, weights


@pytest.mark.parametrize(
    "batch, spec, asked, count",
    [(3, None, None, 3), (8, "other", 50, 8)],
)
def test_a_training_step_has_a_forward_and_a_backward_pipeline(batch, spec, asked, count):
    program = Program(step(stacked(dense)), weights(8), rows(batch, spec))
    assert program.check(microbatches=asked) == [(4, count, 1)] * 2


@pytest.mark.parametrize("count", [3, 9])
def test_nested_loops_are_interleaved(count):
    program = Program(step(in_rounds(dense)), ((3, 8, WIDTH, WIDTH), None, "stage"), rows(18, "other"))
    assert program.check(microbatches=count) == [(4, count, 3)] * 2


def test_rounds_that_do_more_than_run_their_layers_get_a_pipeline_each():
    model = stacked(lambda x, ws: jnp.sin(stacked(dense)(ws, x)))
    assert Program(model, ((2, 4, WIDTH, WIDTH), None, "stage"), rows()).check() == [(4, 8, 1)]


def test_attention_with_a_mask_dropout_recomputation_and_tensor_parallelism():
    def model(ws, x, keep):
        @jax.checkpoint
        def layer(carry, w):
            x, key = carry
            key, own = jax.random.split(key)
            q = (x.reshape(-1, WIDTH) @ w).reshape(*x.shape[:2], 2, -1)
            scores = jnp.where(keep[:, None, None, :] > -0.3, jnp.einsum("bshd,bthd->bhst", q, q), -1e4)
            y = jnp.einsum("bhst,bthd->bshd", jax.nn.softmax(scores), q).reshape(x.shape)
            return (x + y * jax.random.bernoulli(own, 0.7, x.shape), key), None

        return lax.scan(layer, (x, jax.random.key(1)), ws)[0][0]

    program = Program(step(model), weights(4, None, "other"), ((7, 3, WIDTH),), ((7, 3),))
    assert program.check(microbatches=4) == [(4, 4, 1)] * 2


def test_results_of_each_layer_sums_and_shared_weights():
    def model(ws, x, shared):
        def layer(carry, w):
            x, total, penalty = carry
            y = dense(dense(x, w), shared)
            return (y, total + jnp.mean(jnp.exp(y)) + 1, penalty * 0.5 + jnp.sum(w) + y.sum() / 9), (
                y,
                jnp.sum(y + 1, 0) + 3,
                w[0],
            )

        return lax.scan(layer, (x, 2.0, 1.0), ws)

    def with_gradients(*values):
        loss = lambda *values: sum(jnp.mean(leaf**2) for leaf in jax.tree.leaves(model(*values)))  # noqa: E731
        return model(*values), jax.grad(loss, argnums=(0, 1, 2))(*values)

    program = Program(with_gradients, weights(8), rows(10, "other"), ((WIDTH, WIDTH),))
    assert program.check(microbatches=3) == [(4, 3, 1)] * 3


def test_nan_from_idle_stages_and_padding_reaches_no_result():
    def layer(x, w):
        return dense(x / jnp.linalg.norm(x, axis=1, keepdims=True), w)

    assert Program(step(stacked(layer)), weights(), rows(7)).check(microbatches=3) == [(4, 3, 1)] * 2


def test_a_cache_that_each_layer_reads_and_writes():
    def model(ws, x, cache):
        def layer(i, state):
            x, cache = state
            y = dense(x + cache[i] * i, ws[i])
            return y, lax.dynamic_update_index_in_dim(cache, y, i, 0)

        return lax.fori_loop(0, 8, layer, (x, cache))

    assert Program(model, weights(8), rows(6), ((8, 6, WIDTH), "stage")).check() == [(4, 6, 1)]


def test_loops_and_branches_inside_a_layer():
    def model(ws, x):
        def layer(x, each):
            w, number = each
            x = lax.scan(lambda h, now: (jnp.tanh(h @ w + now),) * 2, x[0], x)[1]
            return lax.switch(number % 3, [jnp.sin, lambda x: x @ w, jnp.cos], x), None

        return lax.scan(layer, x, (ws, jnp.arange(4)))[0]

    assert Program(step(model), weights(), ((3, 6, WIDTH),)).check() == [(4, 6, 1)] * 2


def test_convolutions_lookups_and_sorts():
    def layer(x, w):
        y = lax.conv_general_dilated(
            x, w[:3, :4, None] * w[0, :4], (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
        )
        picked = jnp.take_along_axis(y, jnp.argsort(x, axis=1), axis=1)
        numbers = lax.broadcasted_iota(np.float32, x.shape, 0)
        return jnp.tanh(jnp.cumsum(picked, 1) + w[jnp.argmax(x, 2), :4] + numbers / 9)

    assert Program(step(stacked(layer)), weights(), ((10, 5, 4), "other")).check(microbatches=2) == [(4, 2, 1)] * 2


def test_a_pipeline_inside_a_loop_over_data_with_a_loss_that_is_spread_over_the_stages():
    def train(ws, xs):
        def model(ws, x):
            spread = NamedSharding(Mesh(np.array(jax.devices()).reshape(4, 2), ("stage", "other")), P("stage"))
            return lax.with_sharding_constraint(stacked(dense)(ws, x), spread)

        return lax.scan(lambda ws, x: (ws - step(model)(ws, x)[1][0], None), ws, xs)[0]

    assert Program(train, weights(), ((2, 8, WIDTH),)).check() == [(4, 8, 1)] * 2


def test_narrow_gradients_are_added_up_in_f32():
    """In bf16, adding 1 to 256 gives 256."""

    def count(ws, x):
        return lax.scan(lambda x, w: (x * w, lax.dot(jnp.sign(x) ** 2, jnp.sign(x) ** 2)), x, ws)[1]

    program = Program(count, ((4,), "stage"), ((512,),), dtype=jnp.bfloat16)
    assert program.check(microbatches=512) == [(4, 512, 1)]
    assert Program(step(stacked(dense)), weights(), rows(), dtype=jnp.bfloat16).check(0.05) == [(4, 8, 1)] * 2


def test_the_gradient_of_fp8_weights_is_rounded_only_when_it_is_whole():
    """Each micro-batch's term is too small for fp8, and would be rounded to 0."""

    def loss(ws, x):
        return lax.scan(lambda h, w: (h @ w.astype(jnp.float8_e4m3fn).astype("f4"), None), x, ws)[0].mean() / 16

    inputs = [np.tile(np.eye(16, dtype="f4"), (4, 1, 1)), np.ones((64, 16), "f4")]
    text = exported(jax.grad(loss), array((4, 16, 16), "y"), array((64, 16), "x"))
    assert jax.grad(loss)(*inputs).all() and "dtensor.pipeline" in partitioned(text, microbatches=8)
    assert_right(text, inputs, microbatches=8)


def test_a_pipeline_in_bf16_is_as_close_to_f32_as_one_device_is():
    @jax.checkpoint
    def layer(x, w):
        kept = jax.random.bernoulli(jax.random.key(0), 0.9, x.shape)
        return x + jnp.where(kept, jnp.tanh(x @ w), 0)

    gradient = jax.grad(lambda ws, x: jnp.mean(stacked(layer)(ws, x).astype(np.float32) ** 2))
    program = Program(gradient, weights(8), rows(64, "other"), dtype=jnp.bfloat16)
    arguments = jax.device_put(program.inputs, [program.on("stage"), program.on("other")])
    pipelined = dtensor_lower.jax.jit(gradient, partition_options={"microbatches": 32})
    assert pipelines_in(pipelined.lower(*arguments).as_text()) == [(4, 32, 1)] * 2
    exact = jax.jit(gradient)(*(x.astype(np.float32) for x in program.inputs))
    ours, unsharded = (np.linalg.norm(np.float32(x) - exact) for x in (pipelined(*arguments), *program.expected))
    assert ours <= 1.25 * unsharded


def test_gradients_are_reduced_over_the_data_axis_once():
    def moved(count):
        program = Program(step(stacked(dense)), ((8, 64, 64), "stage"), ((4096, 64), "other"), dtype=jnp.bfloat16)
        found = dtensor_lower.explain(program.text, microbatches=count, suggestions=0).collectives
        return [one.trips for one in found if one.kind != "collective_permute" and "other" in one.axes]

    assert set(moved(16)) == {1}


@pytest.mark.parametrize(
    "layer, cause",
    [
        (lambda x, w: dense(x - x.mean(0), w), "'stablehlo.reduce' reduces over the batch"),
        (lambda x, w: dense(x - x.max(0), w), "'stablehlo.reduce' reduces over the batch"),
        (lambda x, w: dense(jnp.cumsum(x, 0), w), "meet in 'stablehlo.reduce_window'"),
        (lambda x, w: dense(x[::-1], w), "meet in 'stablehlo.reverse'"),
        (lambda x, w: dense(jnp.roll(x, 1, 0), w), "meet in"),
        (lambda x, w: dense(x.T, w), "meet in"),
        (lambda x, w: dense(x.at[2].set(0), w), "meet in"),
        (lambda x, w: dense(x[jnp.argmax(x, 1)], w), "meet in"),
        (lambda x, w: lax.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, x @ w), "reduces over the batch"),
    ],
)
def test_where_rows_meet_the_layers_are_fetched(layer, cause):
    assert cause in Program(stacked(layer), weights(), rows()).remarks()


def test_batch_statistics_keep_their_values():
    assert not Program(stacked(lambda x, w: dense(x - x.mean(0), w)), weights(), rows()).check()


def test_a_loop_over_some_of_the_layers_is_left_alone():
    program = Program(lambda ws, x: lax.fori_loop(1, 4, lambda i, x: dense(x, ws[i]), x), weights(), rows())
    assert "each layer once" in program.remarks()


def test_an_axis_that_also_splits_the_batch_is_no_stage_axis():
    assert '"stage" also splits other values' in Program(stacked(dense), weights(), rows(8, "stage")).remarks()


def test_of_two_axes_on_the_layers_the_one_that_splits_nothing_else_is_taken():
    both = (8, WIDTH, WIDTH), ("stage", "other")
    assert Program(stacked(dense), both, rows(8)).check() == [(8, 8, 1)]
    assert Program(stacked(dense), both, rows(8, "other")).check() == [(4, 4, 1)]


def test_xla_shardings_in_place_of_shardy_annotations():
    program = Program(step(stacked(dense)), weights(8, None, "other"), rows(6), shardy=False)
    if "sdy." in program.text:
        pytest.skip("this JAX writes only Shardy's annotations")
    assert program.check(effort=1) == [(4, 6, 1)] * 2


def test_verification_compares_with_the_unsharded_run():
    result = verification(Program(stacked(dense), weights(), rows()).text)
    assert result.ok and "unsharded run" in str(result)


def test_the_example_in_the_manual():
    page = (Path(__file__).parents[5] / "docs/pipelines.md").read_text()
    names = {"jax": jax, "jnp": jnp, "np": np, "Mesh": Mesh, "NamedSharding": NamedSharding, "P": P}
    example = page.split("```python")[1].split("```")[0].replace("enable():", "enable(fallback=False) as switch:")
    exec("import dtensor_lower.jax\n" + example, names)
    expected = jax.grad(names["loss"])(*jax.device_get((names["weights"], names["x"])))
    np.testing.assert_allclose(names["gradient"], expected, rtol=1e-4)
    handed_on = [one.trips for one in names["switch"].programs[-1].explain().collectives if "next stage" in one.reason]
    assert handed_on == [8 + 4 - 1] * 2


def test_a_topology_chooses_the_count():
    def count(width, batch):
        spec = jax.ShapeDtypeStruct
        program = Program(stacked(dense), weights(), rows())
        arguments = (
            spec((8, width, width), jnp.bfloat16, sharding=program.on("stage")),
            spec((batch, width), jnp.bfloat16),
        )
        return pipelines_in(partitioned(exported(stacked(dense), *arguments), topology="dgx-a100", effort=0))[0][1]

    assert count(64, 64) == 1
    assert 32 <= count(8192, 1 << 18) <= 1024


def test_candidates_name_the_stacks_of_a_module_without_annotations():
    def train(ws, x, moment):
        moment = moment * 0.9 + step(in_rounds(dense))(ws, x)[1][0]
        return x.sum(), moment, ws - moment

    stack = np.zeros((2, 6, WIDTH, WIDTH), np.float32)
    module = dtensor_lower.parse(jax.jit(train).lower(stack, stack[0, 0, :5], stack).as_text())
    with module.context, ir.Location.unknown():
        (graph,) = read_graphs(prepare(module, 2, propagate=False), RuleBook(), plain=True)
    assert stacked_layers(graph) == Candidate(6, 2, 5, {0: 1, 2: 1})
    staged = with_stages(graph, RuleBook(), stacked_layers(graph), ax.strided(2, 2))
    (pipeline,) = Pipelines(staged, Staging("1f1b", 5)).found
    assert pipeline.table == Timetable("1f1b", 2, 5, 2)
