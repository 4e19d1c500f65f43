"""`dtensor_lower.jax.auto_shard`, and the plans that it gives."""

import contextlib
import functools
import json
import re
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.experimental import pallas as pl
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, AxisType, Mesh

import dtensor_lower
from dtensor_lower import Error, PassManager, collectives
from dtensor_lower.jax import _internals, auto_shard, jit, load_plan
from dtensor_passes.spmd.decide.search import Planner
from jax_settings import using_shardy
from partitioning import verification

DEVICES = np.array(jax.devices())
MESH = Mesh(DEVICES.reshape(2, 4), ("x", "y"))


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / 8


def mlp(weights, x):
    return {"y": jnp.tanh(x @ weights["up"]) @ weights["down"]}


WEIGHTS, X = {"up": normal(64, 512), "down": normal(512, 64)}, normal(8, 64)
Y = np.tanh(X @ WEIGHTS["up"]) @ WEIGHTS["down"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Gives a plan back from a file. From then on a search fails the test."""

    def reload(plan):
        plan.save(tmp_path / "plan.json")
        monkeypatch.setattr(Planner, "plan", None)
        loaded = load_plan(tmp_path / "plan.json")
        assert (str(loaded), loaded.mesh) == (str(plan), plan.mesh)
        return loaded

    return reload


def test_it_splits_what_does_not_fit():
    plan = auto_shard(mlp, WEIGHTS, X, mesh=MESH, memory_budget="64KiB")
    assert all(not sharding.is_fully_replicated for sharding in plan.in_shardings[0].values())
    assert plan.peak_bytes <= 64 << 10
    applied = plan.apply(mlp)
    result = applied(*plan.place(WEIGHTS, X))
    np.testing.assert_allclose(result["y"], Y, 1e-4, 1e-5)
    assert result["y"].sharding == plan.out_shardings["y"]
    assert applied.explain(WEIGHTS, X).bytes_per_device == plan.bytes_per_device
    with pytest.raises(Error, match=r"found args\[1\] of type float32\[4,64\], where the plan has .*\[8,64\]"):
        plan.apply(mlp)(WEIGHTS, X[:4])


@pytest.mark.parametrize("mesh", [{"data": 16, "model": 4}, AbstractMesh((16, 4), ("data", "model"))])
def test_devices_that_do_not_exist(mesh):
    w = jax.ShapeDtypeStruct((1024, 1024), np.float32)
    plan = auto_shard(jnp.matmul, w, w, mesh=mesh, memory_budget="2MiB")
    assert plan.peak_bytes <= 2 << 20 and plan.mesh.size == 64
    assert plan.apply(jnp.matmul).explain(w, w).bytes_per_device == plan.bytes_per_device


def with_explicit_axes(scale, weights, x):
    return scale * jnp.dot(jnp.tanh(x @ weights["up"]), weights["down"], out_sharding=P("x"))


@pytest.mark.parametrize(("mesh", "keep"), [("auto:8", "none"), (MESH, "all")])
def test_explicit_axes(mesh, keep, stored):
    with jax.set_mesh(Mesh(MESH.devices, MESH.axis_names, (AxisType.Explicit,) * 2)):
        examples = jax.device_put((WEIGHTS, X), ({"up": P(None, "y"), "down": P("y")}, P("x")))
        plan = stored(auto_shard(with_explicit_axes, 2, *examples, mesh=mesh, keep=keep, static_argnums=0))
        got = plan.apply(with_explicit_axes)(2, *plan.place(WEIGHTS, X))
    np.testing.assert_allclose(got, 2 * Y, 1e-4, 1e-5)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("on_a_laptop", [False, True])
def test_a_shard_map_that_names_the_current_mesh(kind, on_a_laptop, stored):
    def centred(mesh, x):
        x = jax.sharding.reshard(x, P("x", "y")) if mesh.explicit_axes else x
        specs = {"in_specs": P("x", "y"), "out_specs": P("x", "y")}
        return jax.shard_map(lambda block: block - jax.lax.pmean(block, "x"), mesh=mesh, **specs)(x)

    real = Mesh(MESH.devices, MESH.axis_names, (kind,) * 2)
    planned_on = AbstractMesh(real.axis_sizes, real.axis_names, real.axis_types) if on_a_laptop else real
    with jax.sharding.use_abstract_mesh(planned_on.abstract_mesh):
        plan = auto_shard(functools.partial(centred, planned_on), X, mesh=MESH)
    step = stored(plan).apply(functools.partial(centred, real))
    with jax.set_mesh(real) if on_a_laptop else contextlib.nullcontext():
        got = step(X)
    np.testing.assert_allclose(got, np.concatenate([X[:4] - X[4:], X[4:] - X[:4]]) / 2, 1e-5, 1e-6)


@pytest.mark.parametrize("mesh", ["auto:8", MESH])
def test_a_function_whose_mesh_has_another_order(mesh, stored):
    own = NamedSharding(Mesh(DEVICES[[3, 1, 7, 5, 0, 2, 4, 6]].reshape(4, 2), ("a", "b")), P("a", "b"))

    def f(weights, x):
        return mlp(weights, jax.lax.with_sharding_constraint(x, own))["y"]

    plan = stored(auto_shard(f, WEIGHTS, X, mesh=mesh, keep="none"))
    np.testing.assert_allclose(plan.apply(f)(*plan.place(WEIGHTS, X)), Y, 1e-4, 1e-5)


def test_state_on_the_host_stays_there(stored):
    def step(w, momentum):
        momentum = 0.9 * jax.device_put(momentum, jax.memory.Space.Device) + w
        return w - momentum, jax.device_put(momentum, jax.memory.Space.Host)

    on_host = jax.device_put(X, NamedSharding(MESH, P("x"), memory_kind="pinned_host"))
    plan = auto_shard(step, X, on_host, mesh=MESH, keep="none")
    assert [one.memory_kind for one in plan.in_shardings + plan.out_shardings] == ["device", "pinned_host"] * 2
    assert "on the host" in str(plan)
    abstract = auto_shard(step, X, on_host, mesh=MESH.abstract_mesh, keep="none")
    assert abstract.apply(step).explain(X, on_host).peak_bytes == abstract.peak_bytes
    w, momentum = stored(plan).apply(step)(*plan.place(X, on_host))
    assert momentum.sharding.memory_kind == "pinned_host"
    np.testing.assert_allclose(w, -0.9 * X, 1e-5, 1e-6)


def test_a_number_may_come_as_an_array():
    def scaled(x, rate):
        return x * rate

    step = auto_shard(scaled, X, 0.5, mesh=MESH).apply(scaled)
    for rate in (0.25, np.float32(0.25)):
        np.testing.assert_array_equal(step(X, rate), X / 4)


def test_kernels_are_lowered_for_the_platform_of_the_topology():
    def double(a, out):
        out[...] = 2 * a[...]

    def call(a):
        return pl.pallas_call(double, out_shape=jax.ShapeDtypeStruct(a.shape, a.dtype))(a)

    def attention(q):
        return jax.nn.dot_product_attention(q, q, q, is_causal=True, implementation="cudnn").sum()

    mesh = AbstractMesh((8,), ("data",))
    kernel = jax.shard_map(call, mesh=mesh, in_specs=P("data"), out_specs=P("data"), check_vma=False)
    for f, shape, topology, target in (
        (kernel, (1024, 128), "tpu-v5p", "tpu_custom_call"),
        (jax.grad(attention), (8, 128, 8, 64), "dgx-h100", "__cudnn$fmhaSoftmaxBackward"),
    ):
        x = jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, P("data")))
        plan = auto_shard(f, x, mesh=mesh, topology=topology)
        assert plan.bytes_per_device == 0 and target in str(plan.apply(f).module(x))


@pytest.mark.parametrize("variant", ["plain", "bias and lengths"])
def test_cudnn_attention_is_split_as_the_plan_chooses(variant):
    """Each device's calls are those that JAX itself makes for its shards."""

    def gradients(q, k, bias, lengths):
        more = {} if variant == "plain" else {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
        attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn", **more)
        return jax.grad(lambda q, k, bias: attend(q, k, k, bias if more else None).sum(), (0, 1, 2))(q, k, bias)

    def shapes(batch, groups):
        q, k, bias = (batch, 2048, 2 * groups, 64), (batch, 2048, groups, 64), (1, 2 * groups, 2048, 2048)
        return *(jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in (q, k, bias)), jax.ShapeDtypeStruct((batch,), jnp.int32)

    def kernels(text):
        return re.findall(r'(__cudnn\$\w+)"?\(.*(backend_config = "[^"]*").* : (\(.*)', str(text))

    plan = auto_shard(gradients, *shapes(68, 4), mesh={"x": 4, "y": 4}, topology="dgx-h100")
    module = plan.apply(gradients).module(*shapes(68, 4))
    PassManager.parse("spmd-partition").run(module)
    with _internals.imagined_cudnn((9, 0)):
        expected = jax.jit(gradients).trace(*shapes(17, 1)).lower(lowering_platforms=("cuda",)).as_text()
    assert len(kernels(expected)) == 2 and kernels(module) == kernels(expected)
    sums = [op.operands[0].type.shape for op in collectives(module) if op.reduce_op]
    assert sums == ([] if variant == "plain" else [[1, 2, 2048, 2048]]), "the bias's gradient is summed over the batch"


def test_cudnn_attention_runs_on_the_micro_batches_of_a_pipeline():
    def layer(x, w):
        return jax.nn.dot_product_attention(x @ w, x, x, implementation="cudnn"), None

    mesh, options = AbstractMesh((2,), ("stage",)), {"topology": "dgx-h100", "microbatches": 4}
    w = jax.ShapeDtypeStruct((2, 64, 64), jnp.bfloat16, sharding=NamedSharding(mesh, P("stage")))
    x = jax.ShapeDtypeStruct((12, 128, 2, 64), jnp.bfloat16, sharding=NamedSharding(mesh, P()))
    module = jit(lambda w, x: jax.lax.scan(layer, x, w)[0], partition_options=options).module(w, x)
    PassManager.parse("spmd-partition{microbatches=4}").run(module)
    assert re.findall(r"__cudnn.* : \(tensor<(\w+)>", str(module)) == ["3x128x2x64xbf16"]


@pytest.mark.parametrize("is_constrained", [False, True])
def test_a_plan_with_a_custom_partitioning_applies(is_constrained):
    double = custom_partitioning(lambda a: a * 2)
    double.def_partition(
        lambda mesh, operands, result: (mesh, lambda a: a * 2, result.sharding, (result.sharding,)),
        sharding_rule="i j -> i j",
    )

    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("x", "y"))

    def f(x, w):
        rows = jax.lax.with_sharding_constraint(x @ w, NamedSharding(mesh, P(("x", "y")))) if is_constrained else x @ w
        return double(rows) @ w

    x, w = normal(512, 64), normal(64, 64)
    plan = auto_shard(f, x, w, mesh=mesh if is_constrained else {"x": 2, "y": 2})
    assert plan.bytes_per_device == 0 or not is_constrained
    np.testing.assert_allclose(plan.apply(f)(*plan.place(x, w)), 2 * x @ w @ w, 1e-3, 1e-3)


@pytest.mark.parametrize("devices", [8, 16])
def test_a_custom_partitioning_on_examples_with_fewer_devices_is_refused_at_its_line(devices):
    same = custom_partitioning(lambda a: a)
    same.def_partition(lambda mesh, _, x: (mesh, lambda a: a, x.sharding, (x.sharding,)), sharding_rule="i -> i")
    x = jax.device_put(normal(32), NamedSharding(Mesh(DEVICES[:2], "laptop"), P()))
    with pytest.raises(Error, match=rf"test_jax_plans.py.* for 2 devices, but the mesh has {devices}"):
        auto_shard(lambda x: same(x), x, mesh={"x": devices}, keep="none")


RELEASED = Path(__file__).parents[2] / "released"
STACKS, ROWS = (normal(6, 8, 32), normal(6, 32, 8)), normal(512, 8)


def training_step(stacks, x, activation=jnp.tanh):
    def loss(stacks):
        return (jax.lax.scan(lambda x, w: (x + activation(x @ w[0]) @ w[1], None), x, stacks)[0] ** 2).mean()

    return jax.tree.map(lambda w, gradient: w - gradient, stacks, jax.grad(loss)(stacks))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    options = {"memory_budget": "96KiB", "topology": "h100", "pipeline": False}
    path = tmp_path_factory.mktemp("plans") / "plan.json"
    auto_shard(training_step, STACKS, ROWS, mesh={"data": 2}, **options).save(path)
    return path


def test_a_plan_under_a_budget_solves_nothing_again_and_has_its_figures(saved, monkeypatch):
    monkeypatch.setattr(Planner, "plan", None)
    plan = load_plan(saved)
    step, arguments = plan.apply(training_step), jax.device_put((STACKS, ROWS), plan.in_shardings)
    for ours, theirs in zip(step(STACKS, ROWS), jax.jit(training_step)(STACKS, ROWS)):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-6)
    with jax.set_mesh(plan.mesh):
        report = step.explain(*arguments)
    assert report.recomputed and report.batch_parts
    assert (report.step_seconds, report.bytes_per_device) == (plan.seconds, plan.bytes_per_device)
    assert report.peak_bytes == plan.peak_bytes <= 96 << 10


def test_the_stored_sample_still_runs_however_an_editor_has_saved_it(tmp_path):
    """Its program is stored too, since another version of JAX may lower `training_step` to another one."""
    text = json.dumps(json.loads((RELEASED / "plan-v1.json").read_text("utf-8")), indent="\t", sort_keys=True)
    (tmp_path / "plan.json").write_text(text, "utf-8-sig", newline="\r\n")
    module = dtensor_lower.parse((RELEASED / "training_step.mlir").read_text())
    load_plan(tmp_path / "plan.json")._recorded.write_into(module)
    assert dtensor_lower.explain(module, suggestions=0).batch_parts == [4]
    assert verification(str(module)).ok


def test_a_plan_for_another_function_is_refused_with_the_first_difference(saved):
    step = load_plan(saved).apply(lambda stacks, x: training_step(stacks, x, jnp.sin))
    with pytest.raises(Error, match=r"the plan has tanh\(.* where the program has sine\(.* at .*test_jax_plans"):
        step(STACKS, ROWS)


def variant(x, pick=jnp.max, axis=0, descending=False, swap=False, trips=3, rows="x", causal=True, rate=0.5, code=""):
    y = jax.lax.with_sharding_constraint(x * rate + 0.5, NamedSharding(MESH, P(rows)))
    y = jax.lax.fori_loop(0, trips, lambda _, y: x - y if swap else y - x, y)
    order = jax.lax.reduce(y, 0.0, lambda a, b: jax.lax.select(a > b if descending else a < b, a, b), [1])
    kernel = jax.ffi.ffi_call("kernel", jax.ShapeDtypeStruct(order.shape, order.dtype))
    return pick(y, axis), kernel(order, causal=causal, code=f"/{code}/kernel.py")


@pytest.fixture(scope="module")
def variants_plan(tmp_path_factory):
    auto_shard(variant, normal(8, 8), mesh=MESH).save(path := tmp_path_factory.mktemp("plans") / "plan.json")
    return load_plan(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pick": jnp.min}, r"has reduce.*body=Max.* where the program has reduce.*body=Min"),
        ({"axis": 1}, r"dimensions=\(0,\).* where the program has reduce.*dimensions=\(1,\)"),
        ({"descending": True}, r"body=#.* where the program has reduce"),
        ({"swap": True}, r"other inputs than the program for subtract"),
        ({"trips": 4}, r"trips=3.* where the program has while.*trips=4"),
        ({"rows": "y"}, r"as \[\{.?x.* where the program has sharding_constraint.*as \[\{.?y"),
        ({"causal": False}, r"causal=True.* where the program has custom call .*causal=False"),
    ],
)
def test_whatever_makes_another_program_is_named(change, message, variants_plan):
    with pytest.raises(Error, match=rf"for another program: the plan .*{message}.* at .*test_jax_plans"):
        variants_plan.apply(functools.partial(variant, **change)).module(normal(8, 8))


def test_constants_and_the_code_of_kernels_may_differ(variants_plan):
    module = variants_plan.apply(functools.partial(variant, rate=0.25, code="cluster")).module(normal(8, 8))
    assert "2.500000e-01" in str(module) and "/cluster/" in str(module)


def test_a_recipe_does_not_depend_on_which_constants_are_equal():
    def scaled(inner, outer):
        return functools.partial(training_step, activation=lambda x: jnp.tanh(x * inner) * outer)

    plan = auto_shard(scaled(0.3, 0.3), STACKS, ROWS, mesh={"x": 1}, memory_budget="1MiB", topology="h100")
    step = plan.apply(scaled(0.7, 0.3))
    report = step.explain(STACKS, ROWS)
    assert report.recomputed and (report.step_seconds, report.peak_bytes) == (plan.seconds, plan.peak_bytes)
    for ours, theirs in zip(step(STACKS, ROWS), jax.jit(scaled(0.7, 0.3))(STACKS, ROWS)):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-6)


def test_a_plan_for_another_platform_runs_unless_jax_lowers_it_otherwise(tmp_path):
    def dropout(x):
        return x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)

    for f in (jnp.tanh, dropout):
        auto_shard(f, X, mesh=AbstractMesh((8,), ("x",)), topology="dgx-h100").save(tmp_path / f.__name__)
    np.testing.assert_allclose(load_plan(tmp_path / "tanh").apply(jnp.tanh)(X), np.tanh(X), 1e-5)
    with pytest.raises(Error, match=r"for another program: .* was made for cuda, .* in another way for cpu"):
        load_plan(tmp_path / "dropout").apply(dropout)(X)


def test_sorting_the_keys_of_a_plan_leaves_its_axes_in_order(tmp_path):
    mesh, path = Mesh(MESH.devices, ("z", "a")), tmp_path / "plan.json"

    def f(x):
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P("z", "a")))

    with jax.set_mesh(mesh):
        auto_shard(f, X, mesh=mesh).save(path)
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")), sort_keys=True), "utf-8")
    assert load_plan(path).mesh == mesh
    np.testing.assert_array_equal(load_plan(path).apply(f)(X), X)


def test_a_plan_for_one_device_refuses_another_function_too():
    plan = auto_shard(jnp.sin, X, mesh={"x": 1})
    np.testing.assert_allclose(plan.apply(jnp.sin)(X), np.sin(X), 1e-6)
    with pytest.raises(Error, match=r"the plan has sine.* where the program has cosine"):
        plan.apply(jnp.cos)(X)


def test_a_plan_names_the_kernels_that_it_knows_too_little_of(variants_plan):
    named = re.findall(
        r'kernel: custom call "kernel" at .*test_jax_plans.py.* has (no rule|no known FLOPs)', str(variants_plan)
    )
    assert named == ["no rule", "no known FLOPs"]


def test_a_pipelined_plan_names_a_difference_in_the_users_program():
    stacks = jax.device_put(STACKS, NamedSharding(MESH, P("x")))
    plan = auto_shard(training_step, stacks, ROWS, mesh=MESH, microbatches=2, schedule="1f1b")
    assert "stage 2" in plan.parallelism
    centred = functools.partial(training_step, activation=lambda x: jnp.tanh(x - x.mean(0)))
    with pytest.raises(Error, match=r"the plan has tanh\(.* where the program has reduce\(.* at .*test_jax_plans"):
        plan.apply(centred).module(stacks, ROWS)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r'"version": 1', '"version": 2', "its version is 2; expected 1"),
        (r'"keep"', "keep", r"plan.json:\d+:3: error: the plan is no JSON"),
        (r'"pytrees"', '"trees"', "'pytrees' is missing"),
        (r'"pytrees": "', '"pytrees": "print(1) or ', "cannot load the plan"),
        (r'"staging": null', '"staging": {"schedule": "zb"}', '"staging" is no pipeline'),
        (r'"staging": null', '"staging": {"microbatches": "x"}', "a field has the wrong type"),
        (r'"steps": \[', '"steps": [[999], ', '"steps" name an op that is not listed'),
        (r'"rows": \d+', '"rows": 0', "the plan cuts 512 rows"),
        (r'"again": \[', '"again": [0, ', "the plan computes op 0 again"),
        (r'"spec": \[\["data"\], \[\]\]', '"spec": [[], []]', r"lists args\[1\] with"),
    ],
)
def test_a_damaged_plan_is_refused(old, new, message, saved, tmp_path):
    (tmp_path / "plan.json").write_text(re.sub(old, new, saved.read_text("utf-8")), "utf-8")
    with pytest.raises(Error, match=message):
        load_plan(tmp_path / "plan.json").apply(training_step).module(STACKS, ROWS)


class State(NamedTuple):
    weights: dict
    key: jax.Array


@pytest.mark.parametrize("shardy", [True, False])
def test_classes_keys_composites_and_kept_shardings_survive_a_file(shardy, stored):
    def step(state, x):
        y = jax.lax.composite(lambda y: 2 * y, "test.double")(mlp(state.weights, x)["y"])
        return state, y

    state = State(WEIGHTS, jax.random.key(0))
    with using_shardy(shardy):
        plan = stored(auto_shard(step, state, jax.device_put(X, NamedSharding(MESH, P("x"))), mesh=MESH))
        after, y = plan.apply(step)(*plan.place(state, X))
    assert isinstance(plan.shardings_of(jax.eval_shape(lambda: state), X)[0], State)
    assert after.key == state.key and plan.in_shardings[1].spec[0] == "x"
    np.testing.assert_allclose(y, 2 * Y, 1e-4, 1e-5)


def test_a_decoder_that_donates_its_cache_is_named_for_its_weights():
    def decode(weights, cache, x, at):
        cache = jax.lax.dynamic_update_slice(cache, jnp.einsum("bd,dhe->bhe", x, weights[0])[:, None], (0, at, 0, 0))
        seen = jnp.einsum("bsh,bshe->bhe", jnp.einsum("bhe,bshe->bsh", cache[:, 0], cache), cache)
        return cache, jnp.einsum("bhe,dhe->bd", seen, weights[1])

    w, cache, x = (jax.ShapeDtypeStruct(shape, "f4") for shape in ((8192, 64, 128), (8, 256, 64, 128), (8, 8192)))
    plan = auto_shard(decode, (w, w), cache, x, 0, mesh={"x": 8}, topology="dgx-h100", donate_argnums=1)
    assert plan.parallelism == "model 8"
