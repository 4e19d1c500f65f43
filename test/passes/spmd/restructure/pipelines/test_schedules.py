"""A forward loop, the loss and the backward loop become one pipeline, whose memory does not grow with the batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import dtensor_lower
import random_pipelines
from dtensor_dialect.walk import all_ops, ops_named
from dtensor_lower.runtime import xla
from dtensor_passes.spmd.read import propagate
from partitioning import exported, lowered, partitioned
from pipeline_programs import WIDTH, Program, dense, in_rounds, rows, schedules_in, stacked, step, weights
from random_programs import XLA_OPTIONS


def language_model(ws, table, x):
    """A tied embedding, a mean over a mask, clipping and an update."""
    tokens = (jnp.abs(x) * 9).astype(np.int32) % len(table)

    def loss(ws, table):
        logits = jax.nn.log_softmax(stacked(lambda x, w: x + jax.nn.gelu(x @ w))(ws, table[tokens]) @ table.T)
        each = jnp.take_along_axis(logits, jnp.roll(tokens, -1, 1)[..., None], -1)[..., 0]
        return -(each * (tokens > 0)).sum() / (tokens > 0).sum()

    value, gradients = jax.value_and_grad(loss, (0, 1))(ws, table)
    norm = jnp.sqrt(sum(jnp.sum(g * g) for g in gradients))
    return value, [old - g / jnp.maximum(norm, 0.1) for old, g in zip((ws, table), gradients)]


def large(function, width, batch, layers=8, data=None):
    """The text of a step on bf16 weights that are split into four stages."""
    on = Program(stacked(dense), weights(), rows()).on
    ws = jax.ShapeDtypeStruct((layers, width, width), jnp.bfloat16, sharding=on("stage"))
    return exported(function, ws, jax.ShapeDtypeStruct((*batch, width), jnp.bfloat16, sharding=on(data)))


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
def test_a_language_model_whose_batch_does_not_divide(schedule):
    program = Program(language_model, weights(8), ((12, WIDTH),), ((14, 3), "other"))
    assert program.check(schedule=schedule, microbatches=4) == [(4, 4, 1)]


def test_eight_times_the_microbatches_take_little_more_memory():
    def memory(count):
        program = Program(language_model, weights(8), ((12, WIDTH),), ((2 * count, 32),))
        text = lowered(program.text, schedule="1f1b", microbatches=count, effort=0)
        return xla._compile(text, 1, 8, overrides=XLA_OPTIONS).get_compiled_memory_stats().temp_size_in_bytes

    assert memory(64) <= 1.33 * memory(8)


def test_rounds_that_share_a_weight_are_interleaved():
    def model(ws, shared, x):
        return in_rounds(lambda x, w: dense(dense(x, w), shared))(ws, x)

    program = Program(step(model), ((2, 4, WIDTH, WIDTH), None, "stage"), ((WIDTH, WIDTH),), rows(6))
    assert program.check(schedule="zero-bubble") == [(4, 6, 2)]


def test_no_permute_is_left_in_a_branch_that_only_some_stages_take():
    """The shift needs one, and the threshold asks for a loop of them. Either would wait for idle stages forever."""

    def layer(x, w):
        return lax.with_sharding_constraint(dense(jnp.roll(x, 1, 1), w), on(None, "other"))

    on = Program(stacked(dense), weights(), rows()).on
    program = Program(step(stacked(layer)), weights(4, None, "other"), ((4, 6, WIDTH), None, "other"))
    module = dtensor_lower.parse(partitioned(program.text, schedule="1f1b", windowed_threshold=0, effort=0))
    jobs = [op for op in ops_named(module, {"stablehlo.case"}) if "dtensor.job" in op.attributes]
    inside = {op.name for job in jobs for op in all_ops(job)}
    assert "dtensor.all_gather" in inside and inside.isdisjoint(("dtensor.collective_permute", "stablehlo.while"))
    assert program.check(schedule="1f1b", windowed_threshold=0) == [(4, 4, 1)]


@pytest.mark.parametrize(
    "loss, cause",
    [
        (lambda y: jnp.sqrt(jnp.sum(y * y)), "the backward pass needs what 'stablehlo.reduce' makes of all rows"),
        (lambda y: jnp.sum(jnp.tanh(y @ y.T)), "the rows of the batch meet in"),
    ],
)
def test_a_loss_that_joins_rows_keeps_the_loops_apart(loss, cause):
    program = Program(jax.grad(lambda ws, x: loss(stacked(dense)(ws, x))), weights(), rows())
    assert f"forward before any goes backward, because {cause}" in program.remarks(pipelines=2)
    with pytest.raises(dtensor_lower.Error, match=f"cannot have schedule=1f1b, because {cause}"):
        partitioned(program.text, schedule="1f1b")


def picked_by_arange(logits, labels):
    logp, (batch, length) = jax.nn.log_softmax(logits), labels.shape
    flat = logp.reshape(batch * length, -1)[jnp.arange(batch * length), labels.ravel()]
    boxed = logp[jnp.arange(batch)[:, None], jnp.arange(length), labels]
    return -flat.mean() - boxed.sum() / 9 - logp[np.arange(batch), 0, labels[:, 0]].mean(), ()


def smoothed_with_a_z_loss_and_a_mask(logits, labels):
    shifted = logits - lax.stop_gradient(logits.max(-1, keepdims=True))
    z, mask = jax.nn.logsumexp(shifted, -1), labels > 0
    each = z - jnp.einsum("bsv,bsv->bs", shifted, 0.9 * jax.nn.one_hot(labels, 12) + 0.1 / 12) + 0.1 * z**2
    last = jax.vmap(lambda row, label: row[label])(logits[:, -1], labels[:, -1])
    return jnp.where(mask, each, 0)[:, :-1].sum() / jnp.maximum(mask.sum(), 1) - jnp.mean(last, where=mask[:, 0]), ()


def with_metrics(logits, labels):
    loss, guess = -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean(), logits.argmax(-1)
    among_best = (lax.top_k(logits, 3)[1] == labels[..., None]).any(-1).mean()
    extremes = (logits - 99).max(), (logits + 99).min((0, 1)), (-guess - 1).max(), guess.astype(np.uint8).min()
    flags = jnp.isfinite(logits).all(), (logits > 0).all(), (logits > 0).any(), (logits > 99).any()
    metrics = (guess == labels).mean(), among_best, jnp.exp(loss), jnp.bincount(guess.ravel(), length=12)
    return loss, (*extremes, *flags, *metrics, jnp.linalg.norm(logits))


@pytest.mark.parametrize("head", [picked_by_arange, smoothed_with_a_z_loss_and_a_mask, with_metrics])
def test_the_usual_ways_to_write_a_loss(head):
    def loss(ws, table, x):
        y, largest = lax.scan(lambda x, w: (dense(x, w), lax.stop_gradient(x - 9).max()), x, ws)
        value, metrics = head(y @ table.T, (jnp.abs(x[..., 0]) * 20).astype(np.int32) % 12)
        return value, (largest, [one.astype(np.float32) for one in metrics])

    gradient = jax.value_and_grad(loss, (0, 1), has_aux=True)
    program = Program(gradient, weights(), ((12, WIDTH),), ((14, 3, WIDTH), "other"))
    assert program.check(schedule="1f1b", microbatches=3) == [(4, 3, 1)]


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zero-bubble"])
def test_auto_sharding_takes_a_schedule(schedule):
    program = Program(step(stacked(dense)), weights(), rows(4))
    planned = str(dtensor_lower.auto_shard(program.text, schedule=schedule).module)
    assert set(schedules_in(partitioned(planned))) == {schedule}


def test_auto_sharding_refuses_a_schedule_that_the_loss_cannot_have():
    program = Program(jax.grad(lambda ws, x: jnp.linalg.norm(stacked(dense)(ws, x))), weights(), rows(4))
    with pytest.raises(dtensor_lower.Error, match="cannot have schedule=1f1b"):
        dtensor_lower.auto_shard(program.text, schedule="1f1b")


def test_a_scan_that_is_unrolled_in_part_with_a_loss_in_chunks_of_the_sequence():
    def loss(ws, table, x):
        y = lax.scan(lambda x, w: (dense(x, w), None), x, ws, unroll=2)[0]
        chunk = jax.checkpoint(lambda total, y: (total + jax.nn.logsumexp(y @ table.T, -1).sum(), None))
        return lax.scan(chunk, 0.0, y.swapaxes(0, 1))[0] / y.size

    program = Program(jax.value_and_grad(loss, (0, 1)), weights(8), ((12, WIDTH),), ((6, 3, WIDTH),))
    assert program.check(schedule="1f1b", microbatches=3) == [(4, 3, 1)]


def with_running_extremes(decay):
    def loss(ws, x):
        def chunk(state, y):
            (total, high, low, seen), z = state, lax.stop_gradient(y)
            high, low = jnp.maximum(decay(high), (z - 9).max()), jnp.minimum((z + 9).min(0), low)
            return (total + jnp.sum(y * y), high, low, seen | (z > 0.99).any(0)), high

        start = np.float32(0), np.float32(-99), jnp.full(WIDTH, 99, "f4"), jnp.zeros(WIDTH, bool)
        (total, *extremes), history = lax.scan(chunk, start, stacked(dense)(ws, x).swapaxes(0, 1))
        return total, [one.astype(np.float32) for one in (*extremes, history)]

    return Program(jax.value_and_grad(loss, has_aux=True), weights(), ((14, 3, WIDTH), "other"))


def test_a_loss_in_chunks_may_keep_running_extremes():
    assert with_running_extremes(lambda high: high).check(schedule="1f1b", microbatches=3) == [(4, 3, 1)]
    with pytest.raises(dtensor_lower.Error, match="cannot have schedule=1f1b"):
        partitioned(with_running_extremes(jnp.negative).text, schedule="1f1b")


def test_a_shard_map_after_the_layers_is_named_as_the_cause():
    def loss(ws, x):
        y = stacked(dense)(ws, x)
        return y.sum(), jax.shard_map(jnp.sin, mesh=mesh, in_specs=spec, out_specs=spec)(y)

    mesh, spec = Program(stacked(dense), weights(), rows()).mesh, jax.P("other")
    with pytest.raises(dtensor_lower.Error, match=r"schedule=1f1b, because .* is tied to devices"):
        partitioned(Program(jax.grad(loss, has_aux=True), weights(), rows()).text, schedule="1f1b")


def test_a_checkpoint_around_the_whole_loop_keeps_its_first_run_apart():
    program = Program(step(jax.checkpoint(stacked(dense))), weights(), rows())
    with pytest.raises(dtensor_lower.Error, match="schedule=1f1b, because its backward loop reads no layer"):
        partitioned(program.text, schedule="1f1b")


def test_gradients_stay_unreduced_through_the_ticks():
    def loss(ws, x):
        return jnp.mean((stacked(dense)(ws, x) @ ws[0]).astype(np.float32) ** 2)

    text = large(jax.grad(loss), 64, [4096], data="other")
    found = dtensor_lower.explain(text, schedule="zero-bubble", microbatches=8, suggestions=0).collectives
    assert {one.trips for one in found if one.kind != "collective_permute" and "other" in one.axes} == {1}


def test_the_simulator_chooses_the_schedule():
    def chosen(batch, microbatches):
        text = large(lambda ws, x: step(stacked(dense))(ws, x)[1][0], 8192, [batch], layers=32)
        return schedules_in(partitioned(text, topology="dgx-a100", microbatches=microbatches, effort=0))

    assert chosen(1 << 15, 4) == ["zero-bubble"]
    assert chosen(1 << 20, 128) == ["1f1b"]


def test_the_report_names_and_draws_the_schedule():
    text = large(step(stacked(dense)), 1024, [4096])
    options = {"topology": "dgx-a100", "schedule": "zero-bubble", "microbatches": 4, "effort": 0, "suggestions": 0}
    report = dtensor_lower.explain(text, **options)
    assert "zero-bubble" in str(report)
    page = report.to_html()
    assert all(page.count(f'<i class="{style}" style') == 4 * 4 for style in ("forward", "backward", "weights"))


def test_the_work_grows_linearly_with_the_pipelines(monkeypatch):
    def work(count):
        def train(ws, x):
            for _ in range(count):
                ws = ws - step(stacked(dense))(ws, x)[1][0]
            return ws

        calls.clear()
        text = partitioned(Program(train, weights(), rows()).text, schedule="1f1b", effort=0)
        assert schedules_in(text) == ["1f1b"] * count
        return len(calls)

    calls, rank = [], propagate._rank
    monkeypatch.setattr(propagate, "_rank", lambda edge: calls.append(edge) or rank(edge))
    assert work(8) <= 4.2 * work(2)


def test_a_random_step():
    assert random_pipelines.check(8) == ["gpipe", "1f1b", "zero-bubble"]


def test_a_budget_takes_the_lean_schedule_and_then_chooses_what_is_kept():
    def report(layer, budget):
        text = large(lambda ws, x: step(stacked(layer))(ws, x)[1][0], 256, [1 << 14], layers=32)
        found = dtensor_lower.explain(
            text, topology="a100", memory_budget=budget, microbatches=16, effort=0, suggestions=0
        )
        assert found.peak_bytes <= budget
        return found

    def deep(x, w):
        return x + jnp.tanh(jnp.tanh(x @ w) @ w) @ w

    roomy = report(jax.checkpoint(deep), 1 << 32)
    tight = report(deep, 56 << 20)
    assert "1f1b" in str(tight) and tight.recomputed
    assert roomy.flops_per_device < tight.flops_per_device


@pytest.mark.parametrize("reverse", [False, True])
def test_a_budget_chooses_what_interleaved_layers_keep(reverse):
    def program(wrap):
        def layer(x, each):
            return dense(x, each[0]) * each[1], None

        def one_round(x, ws):
            return lax.scan(wrap(layer), x, (ws, jnp.arange(4) / 4 + 0.5), reverse=reverse)

        model = step(lambda ws, x: lax.scan(one_round, x, ws, reverse=reverse)[0])
        return Program(model, ((2, 4, WIDTH, WIDTH), None, "stage"), rows(64))

    def flops(program, **options):
        return dtensor_lower.explain(program.text, suggestions=0, effort=0, **staging, **options).flops_per_device

    staging, checkpointed = {"schedule": "1f1b", "microbatches": 4}, program(jax.checkpoint)
    assert flops(checkpointed, memory_budget=1 << 30) == flops(program(lambda layer: layer)) < flops(checkpointed)
    assert checkpointed.check(memory_budget=1 << 30, **staging) == [(4, 4, 2)]
