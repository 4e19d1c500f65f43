"""Plans are the expected ones, survive the partitioner, and run to the unsharded result here and on stock XLA."""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dtensor_lower
import random_programs
import step_models
from dtensor_dialect._jaxlib import ir
from dtensor_lower import Error, auto_shard
from dtensor_lower._verify.verify import Verifier
from dtensor_lower.runtime.jobs import run_all
from dtensor_lower.runtime.xla import run_partitioned_by_xla, run_per_device
from dtensor_passes.autoshard.search import LayoutSearch
from dtensor_passes.spmd.spmd_partition import SpmdPartition
from sharding_problems import lowered, mlp_step

X, WHOLE = ("x",), ((), ())


def check_values(plan, inputs=None):
    with plan.module.context, ir.Location.unknown():
        result = Verifier(plan.module, SpmdPartition(), 0, run_all).run(inputs, 1 << 40)
    assert result.ok, str(result)


def check_on_stock_xla(text, plan):
    """The annotated program gives what the original does."""
    shapes = [
        type_.shape for type_ in ir.SymbolTable(plan.module.operation)["main"].attributes["function_type"].value.inputs
    ]
    inputs = [np.random.default_rng(i).normal(0, 0.1, shape).astype(np.float32) for i, shape in enumerate(shapes)]
    results = run_partitioned_by_xla(str(plan.module), inputs, int(np.prod([*plan.mesh.values()])), shardy=True)
    for got, want in zip(results, run_per_device(text, [inputs])[0], strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-5)


def check_everything(text, plan):
    assert dtensor_lower.explain(plan.module).bytes_per_device == plan.bytes_per_device
    check_values(plan)
    check_on_stock_xla(text, plan)


def test_a_large_batch_becomes_data_parallel():
    plan = auto_shard(text := mlp_step(batch=2048, width=32, hidden=64), mesh={"x": 4})
    assert plan.in_shardings == (WHOLE, WHOLE, (X, ()))
    assert plan.bytes_per_device == 2 * (32 * 64 * 4) * 2 * 3 // 4
    check_everything(text, plan)


def test_a_wide_model_with_a_small_batch_becomes_tensor_parallel():
    plan = auto_shard(text := mlp_step(batch=8, width=128, hidden=1024), mesh={"x": 4})
    assert plan.in_shardings[:2] == plan.out_shardings == (((), X), (X, ()))
    check_everything(text, plan)


def test_a_tight_budget_shards_the_weights():
    text = mlp_step(batch=512, width=64, hidden=64, blocks=4)
    free = auto_shard(text, mesh={"x": 4})
    tight = auto_shard(text, mesh={"x": 4}, memory_budget=free.peak_bytes - 60_000)
    assert set(free.out_shardings) == {WHOLE}
    assert tight.in_shardings[:8] == tight.out_shardings
    assert sum(X in weight for weight in tight.out_shardings) >= 3
    assert tight.peak_bytes <= free.peak_bytes - 60_000
    assert tight.seconds >= 0.99 * free.seconds
    assert dtensor_lower.explain(tight.module).peak_bytes < dtensor_lower.explain(free.module).peak_bytes
    check_everything(text, tight)


def test_an_impossible_budget_is_refused_with_the_least_that_fits():
    text = mlp_step(batch=64, width=64, hidden=64)
    with pytest.raises(Error, match="no plan fits memory-budget=1024; the least that fits is") as refusal:
        auto_shard(text, mesh="x:4", memory_budget="1KiB")
    least = int(re.search(r"(\d+) bytes", str(refusal.value))[1])
    assert auto_shard(text, mesh="x:4", memory_budget=least).peak_bytes == least
    with pytest.raises(Error, match=f"is {least} bytes"):
        auto_shard(text, mesh="x:4", memory_budget=least - 1)


def test_no_layouts_are_searched_for_a_budget_below_the_arguments(monkeypatch):
    text = mlp_step(batch=64, width=64, hidden=64)
    with monkeypatch.context() as patch, pytest.raises(Error, match="the least that fits is") as refusal:
        patch.setattr(LayoutSearch, "_search", None)
        auto_shard(text, mesh="auto:4", memory_budget="1KiB")
    least = int(re.search(r"(\d+) bytes", str(refusal.value))[1])
    assert auto_shard(text, mesh="auto:4", memory_budget=least).peak_bytes <= least


def test_a_long_search_that_is_far_from_its_budget_tries_no_other_meshes(monkeypatch):
    monkeypatch.setattr("dtensor_passes.autoshard.search._LONG_WORK", 0)
    text, share = mlp_step(batch=64, width=64, hidden=64), 3 * (64 * 64 * 4) // 4
    with monkeypatch.context() as patch, pytest.raises(Error, match="the least that fits is") as refusal:
        patch.setattr(LayoutSearch, "_search", None)
        auto_shard(text, mesh="auto:4", memory_budget=share + 1)
    least = int(re.search(r"(\d+) bytes", str(refusal.value))[1])
    assert auto_shard(text, mesh="auto:4", memory_budget=least).peak_bytes <= least


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "the module has no mesh"),
        ({"mesh": "x:0"}, "expected at least 1"),
        ({"mesh": "x:2,x:2"}, "two axes named"),
        ({"mesh": "auto:999999999999"}, "the limit is"),
        ({"mesh": "x:2", "keep": "some"}, "expected none.boundary.all"),
        ({"mesh": "x:2", "memory_budget": -1}, "is '-1'; expected BYTES"),
        ({"mesh": "x:2", "memory_budget": 0}, "the least that fits is 32 bytes"),
        ({"mesh": "x:2", "time_limit": 0}, "expected a positive number"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(Error, match=message):
        auto_shard(lowered(jnp.tanh, (8,)), **options)


@pytest.mark.parametrize("mesh", [{"x": 1}, {'a "b", c:': 2, "é": 1}, dict.fromkeys("abcdef", 2)], ids=range(3))
def test_unusual_meshes(mesh):
    plan = auto_shard(lowered(jnp.dot, (64, 64), (64, 64)), mesh=mesh)
    assert plan.mesh == mesh
    assert dtensor_lower.explain(plan.module).replicated_flops == 0


def test_donated_weights_take_their_memory_once():
    kept, donated = (auto_shard(mlp_step(8, 256, 256, donate_argnums=d), mesh="x:2").peak_bytes for d in ((), 0))
    assert donated < kept


def test_an_automatic_mesh_is_the_best_of_its_shapes():
    text = mlp_step(batch=256, width=256, hidden=256)
    shapes = [auto_shard(text, mesh=mesh) for mesh in ("x:16", "x:2,y:8", "x:4,y:4")]
    chosen = auto_shard(text, mesh="auto:16")
    assert len(chosen.mesh) == 2
    assert chosen.seconds == min(plan.seconds for plan in shapes) < shapes[0].seconds


@pytest.mark.parametrize("slow", ["a", "b"])
def test_a_slow_axis_carries_less(tmp_path, slow):
    topology = {"version": 1, "flops": 1e9, "latency": 0, "bandwidth": 1e11, "axes": {slow: {"bandwidth": 1e10}}}
    (tmp_path / "t.json").write_text(json.dumps(topology))
    plan = auto_shard(mlp_step(256, 256, 512), mesh="a:2,b:2", topology=tmp_path / "t.json")
    collectives = dtensor_lower.explain(plan.module).collectives
    assert 0 < sum(c.bytes_per_device for c in collectives if slow in c.axes) < plan.bytes_per_device / 2


def test_latency_keeps_a_tiny_step_whole():
    assert auto_shard(mlp_step(8, 8, 8), mesh="x:4", topology="h100").bytes_per_device == 0


def test_the_batch_can_be_forced_onto_an_axis():
    text = mlp_step(batch=8, width=128, hidden=1024)
    assert "data" not in auto_shard(text, mesh="data:2,model:2").in_shardings[2][0]
    assert auto_shard(text, mesh="data:2,model:2", batch_axis="data").in_shardings[2][0] == ("data",)


def test_a_loop_body_counts_once_for_each_trip():
    def text(trips):
        return lowered(lambda x, w: jax.lax.fori_loop(0, trips, lambda _, x: x @ (x.T @ x) + w, x), (512, 8), (512, 8))

    few, many = (auto_shard(text(trips), mesh="x:4") for trips in (2, 20))
    assert many.bytes_per_device == 10 * few.bytes_per_device > 0
    check_everything(text(2), few)


def test_accumulated_gradients_are_reduced_once():
    def step(w, batches):
        gradient = jax.grad(lambda w, x: jnp.tanh(x @ w).sum())
        return w - jax.lax.scan(lambda total, x: (total + gradient(w, x), None), jnp.zeros_like(w), batches)[0]

    plan = auto_shard(text := lowered(step, (64, 2), (5, 256, 64)), mesh="x:4")
    assert plan.bytes_per_device == 2 * (64 * 2 * 4) * 3 // 4
    check_everything(text, plan)


def test_stock_xla_takes_a_scan_over_layers():
    def loss(weights, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0].sum()

    text = lowered(lambda weights, x: weights - 0.1 * jax.grad(loss)(weights, x), (3, 64, 64), (256, 64))
    check_everything(text, auto_shard(text, mesh="x:4"))


def test_the_boundary_is_even_where_the_inside_is_not():
    plan = auto_shard(text := lowered(lambda x, w: jnp.tanh(x @ w).sum(), (1001, 63), (63, 1001)), mesh="x:4")
    assert plan.in_shardings == (WHOLE, WHOLE) and '{"x"}' in str(plan.module)
    check_everything(text, plan)


def test_a_time_limit_gives_the_best_plan_so_far():
    with pytest.warns(UserWarning, match="stopped at its time limit"):
        plan = auto_shard(mlp_step(64, 32, 32), mesh="x:2,y:2", time_limit=1e-9)
    assert 0 < plan.gap <= 1
    check_values(plan)


def test_the_manual_s_example():
    text = (Path(__file__).parents[3] / "docs/examples/mlp_step.mlir").read_text()
    plan = auto_shard(text, mesh="model:4")
    assert plan.in_shardings == (WHOLE, ((), ("model",)), (("model",), ()))
    assert str(plan) in (Path(__file__).parents[3] / "docs/auto-sharding.md").read_text()


def test_planning_is_repeatable_and_leaves_its_argument_alone():
    module = dtensor_lower.parse(mlp_step(128, 128, 128, blocks=2))
    before = str(module)
    first, second = (str(auto_shard(module, mesh="x:2,y:2").module) for _ in range(2))
    assert first == second != before == str(module)


def test_many_layers_are_planned_like_few():
    few, many = (auto_shard(mlp_step(8, 128, 1024, blocks=blocks), mesh="x:4") for blocks in (2, 80))
    assert many.out_shardings == few.out_shardings * 40


@pytest.mark.parametrize("name", ["fsdp", "experts", "rnn", "embedding"])
def test_models_are_no_slower_than_with_their_own_annotations(name):
    case = step_models.build(name)
    text = jax.jit(case.step, **case.options).lower(case.parameters, *case.batch).as_text()
    plan = auto_shard(text, keep="boundary")
    ours, theirs = dtensor_lower.explain(plan.module), dtensor_lower.explain(text)
    assert ours.bytes_per_device == pytest.approx(plan.bytes_per_device, rel=0.05)
    assert ours.seconds + ours.flops_per_device / 1e12 <= 1.01 * (theirs.seconds + theirs.flops_per_device / 1e12)


@pytest.mark.parametrize("seed", range(1, 10))
def test_random_programs_keep_their_values_and_their_boundary(seed):
    module, inputs, _ = random_programs.program(seed)
    keep = ("all", "boundary", "none")[seed % 3]
    plan = auto_shard(module, keep=keep)
    check_values(plan, inputs)
    if keep != "none" and "sdy.mesh" not in str(module):
        assert boundary(plan.module) == boundary(module)


def boundary(module):
    copy = dtensor_lower.parse(str(module))
    dtensor_lower.PassManager.parse("spmd-partition").run(copy)
    return re.findall(r'dtensor.sharding = "(.*?)"', str(copy))


def test_a_results_annotation_binds_the_argument_that_it_replaces():
    text = """sdy.mesh @mesh = <["x"=2, "y"=2]>
    func.func @main(%a: tensor<4x8xf32>) -> (tensor<4x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>}) {
      return %a : tensor<4x8xf32>
    }"""
    plan = auto_shard(text, keep="boundary")
    assert plan.in_shardings == plan.out_shardings == ((X, ()),)
