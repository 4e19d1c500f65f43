"""`dtensor_lower.jax.enable`."""

import concurrent.futures
import gc
import os
import re
import threading
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jaxlib.mlir import ir

import dtensor_lower
import step_models
from dtensor_lower import Error
from dtensor_lower.jax import _agreement, _fingerprint, _internals, enable
from dtensor_lower.jax._compiler import Compiler
from dtensor_passes import registry
from jax_settings import persistent_cache

ARRAYS = step_models.Arrays(x=2, y=4)
A, B = ARRAYS.normal((8, 16), "x", "y"), ARRAYS.normal((16, 4), "y")
REFUSING = {"num_partitions": 2}


def unchanged(run):
    """Gives the names of the programs, all of which our partitioner took."""
    want = jax.device_get(run())
    with enable(fallback=False) as switch:
        got = jax.device_get(run())
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-4, 1e-5), got, want)
    assert switch.programs and all(program.partitioned and program.reason is None for program in switch.programs)
    return [program.name for program in switch.programs]


def test_it_takes_programs_only_while_it_is_on():
    product = jax.jit(lambda a, b: a @ b, out_shardings=ARRAYS.on("x", "y"))

    def is_ours():  # XLA on CPU reduces the whole product, and then slices it.
        return "reduce-scatter(" in product.lower(A, B).compile().as_text()

    assert not is_ours()
    with enable() as switch:
        assert is_ours() and jax.jit(jnp.sin)(0.0) == 0
    assert not is_ours()
    (program,) = switch.programs
    assert program.name == "jit__lambda" and program.explain().bytes_per_device == 4 * 4 * 4 * 3 / 4
    switch.disable()


def test_eager_ops_transformations_pmap_and_threads():
    def run():
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            eager = list(pool.map(lambda f: f(A), (jnp.cos, jnp.tan)))
        summed = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.arange(8.0))
        return eager, summed, jax.grad(jax.jit(lambda b: (A @ b).sum()))(B), jax.vmap(jax.jit(jnp.sort))(A)

    assert {"jit_cos", "jit_tan", "jit_sort"} <= set(unchanged(run))


def test_the_same_devices_in_another_order():
    reordered = jax.sharding.Mesh(np.array(jax.devices())[[3, 1, 7, 5, 0, 2, 4, 6]].reshape(4, 2), ("p", "q"))
    unchanged(lambda: jax.device_put(A, jax.NamedSharding(reordered, P("p", "q"))))


def test_flax_nnx():
    import optax
    from flax import nnx

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: jnp.mean(model(A) ** 2))(model)
        optimizer.update(model, gradients)
        return loss

    def train():
        split = nnx.with_partitioning(nnx.initializers.ones, (None, "y"))
        with jax.set_mesh(ARRAYS.mesh):
            model = nnx.Linear(16, 8, use_bias=False, kernel_init=split, rngs=nnx.Rngs(0))
            optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
            return [step(model, optimizer) for _ in range(3)]

    assert "jit_step" in unchanged(train)


def test_equinox():
    import equinox as eqx

    model = eqx.nn.MLP(16, 4, 8, 1, key=jax.random.key(0))

    @eqx.filter_jit
    def step(model, x):
        model = eqx.filter_shard(model, ARRAYS.on())
        loss, gradients = eqx.filter_value_and_grad(lambda model: jnp.mean(jax.vmap(model)(x) ** 2))(model)
        return loss, eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, gradients))

    assert "jit_step" in unchanged(lambda: step(step(model, A)[1], A)[0])


@pytest.mark.skipif("DTENSOR_TEST_KERAS" not in os.environ, reason="slow; set DTENSOR_TEST_KERAS to run it")
def test_keras_fit_under_model_parallel(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")  # read when Keras is first imported, so run this test alone
    import keras

    mesh = keras.distribution.DeviceMesh((2, 4), ("data", "model"), keras.distribution.list_devices())
    layouts = keras.distribution.LayoutMap(mesh)
    layouts["up/kernel"], layouts["down/kernel"] = (None, "model"), ("model", None)

    def train():
        keras.utils.set_random_seed(0)
        with keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="data").scope():
            layers = [keras.layers.Dense(32, "relu", name="up"), keras.layers.Dense(4, name="down")]
            model = keras.Sequential([keras.Input((16,)), *layers])
            model.compile("adam", "mse")
            return model.fit(np.array(A), np.array(A @ B), 4, epochs=3, shuffle=False, verbose=0).history["loss"]

    assert "jit_train_step" in unchanged(train)


def test_a_refused_program_goes_to_xla_with_one_warning():
    with enable(partition_options=REFUSING) as switch, warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            np.testing.assert_allclose(jnp.exp(A), np.exp(np.array(A)), 1e-5)
    reason = "num_partitions is 2, but JAX runs the program on 8 devices"
    assert [str(warning.message) for warning in seen] == [
        f"dtensor-lower leaves jit_exp to XLA's partitioner: {reason}"
    ]
    assert [(program.partitioned, program.reason) for program in switch.programs] == [(False, reason)]
    with enable(fallback=False, partition_options=REFUSING), pytest.raises(Error, match=reason):
        jnp.exp(A)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline": "maybe"}, "option pipeline is 'maybe'; expected true|false"),
        ({"random_bits": "per_shard"}, "expected exact|philox|per-shard"),
        ({"effort": 1.5}, "expected INTEGER"),
        ({"share_limit": "much"}, "expected BYTES"),
        ({"topology": 8}, "option topology is '8'"),
        ({"topology": "dgx-h10"}, "is no preset"),
        ({"stric": True}, "no option 'stric'; expected num_partitions, strict"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    for door in (enable, lambda **given: dtensor_lower.jax.jit(jnp.sin, **given)):
        with pytest.raises(Error, match=re.escape(message)):
            door(partition_options=options)


def test_options_mean_what_they_do_in_the_command():
    given = {"pipeline": "false", "share-limit": "256MiB", "effort": np.int64(2), "halo_side": "RHS", "topology": None}
    assert Compiler.of(given).partition_options == {
        "pipeline": False,
        "share_limit": 256 << 20,
        "effort": 2,
        "halo_side": "rhs",
    }


def test_the_topology_is_that_of_the_devices_unless_one_is_given():
    gpus = [mock.Mock(device_kind="NVIDIA H100 80GB HBM3", platform="gpu", process_index=i // 8) for i in range(16)]
    for gpu in gpus:
        del gpu.slice_index

    def topology(devices, **options):
        found = Compiler.of(options).for_target(_internals.Target(devices, {})).partition_options.get("topology")
        return getattr(found, "name", found)

    assert [topology(gpus), topology(gpus, topology="a100"), topology(jax.devices())] == ["dgx-h100", "a100", None]


def test_a_budget_uses_a_quarter_of_this_host_at_most_if_the_devices_are_here(monkeypatch):
    gpus = [mock.Mock(device_kind="NVIDIA H100", platform="gpu", process_index=0, slice_index=0) for _ in range(3)]
    monkeypatch.setattr(jax, "local_devices", lambda: gpus[:2])
    monkeypatch.setattr("dtensor_lower.jax._compiler.memory_of_this_host", lambda: 8000)

    def room(devices, **options):
        compiler = Compiler.of({"memory_budget": "70GiB", **options}).for_target(_internals.Target(devices, {}))
        return compiler.partition_options.get("host_budget")

    assert [room(gpus[:1]), room(gpus[:1], host_budget=3000), room(gpus)] == [1000, 3000, None]


def test_xlas_flag_asks_for_random_bits_by_shard(monkeypatch):
    flag = "xla_tpu_spmd_rng_bit_generator_unsafe"

    def bits(platform, flags, **options):
        target = _internals.Target([mock.Mock(device_kind="", platform=platform, process_index=0)], flags)
        return Compiler.of(options).for_target(target).partition_options.get("random_bits")

    assert [bits("tpu", {}), bits("tpu", {flag: True})] == [None, "per-shard"]
    monkeypatch.setenv("LIBTPU_INIT_ARGS", f"--other --{flag}=true")
    assert [bits("tpu", {}), bits("gpu", {}), bits("tpu", {flag: "false"})] == ["per-shard", "philox", None]
    assert bits("tpu", {}, random_bits="exact") == "exact"


def test_a_programs_outline_has_its_collectives_but_not_its_constants():
    def outline(constant, spec):
        f = dtensor_lower.jax.jit(lambda a: a * constant, out_shardings=ARRAYS.on(*spec))
        return _fingerprint.outline_of(f.lower(A).compiler_ir())

    assert outline(2.0, ["x"]) == outline(3.0, ["x"]) != outline(2.0, ["y"])


def test_the_inner_of_two_switches_applies():
    with enable() as outer:
        with enable() as inner:
            jnp.exp(A)
        jnp.log1p(A)
    assert [[program.name for program in switch.programs] for switch in (outer, inner)] == [["jit_log1p"], ["jit_exp"]]


@pytest.mark.parametrize("version", ["0.9.0", "0.13.0"])
def test_an_unknown_jax_is_an_error(version):
    with mock.patch.object(jax, "__version__", version), pytest.raises(Error, match=f"jax {version} .*pip install"):
        enable()


def test_no_module_stays_alive():
    def contexts():
        jax.clear_caches()
        gc.collect()
        return sum(isinstance(x, ir.Context) and hasattr(x, "source_name") for x in gc.get_objects())

    before = contexts()
    with enable() as switch:
        jnp.exp(A)
        assert switch.programs and contexts() <= before


def test_a_hit_in_the_persistent_cache_skips_the_passes(tmp_path):
    def runs_passes(**options):
        with mock.patch.object(Compiler, "partitioned", autospec=True, side_effect=Compiler.partitioned) as passes:
            with enable(fallback=False, partition_options=options) as switch:
                np.testing.assert_allclose(A @ B, np.array(A) @ np.array(B), 1e-4, 1e-5)
            assert switch.programs[0].explain().bytes_per_device > 0
            return passes.called

    def rule_with(factor):
        return lambda operands, results: f"([{factor}])->([{factor}])"

    with persistent_cache(tmp_path), mock.patch.dict(registry._RULES):
        jax.clear_caches()
        A @ B  # XLA's own entry is not taken for ours.
        assert [runs_passes(), runs_passes(), runs_passes(strict=True)] == [True, False, True]
        for factor, is_new in (("i", True), ("i", False), ("j", True)):
            dtensor_lower.register_rule("my_kernel", rule_with(factor))
            assert runs_passes() == is_new


class Store:
    """Stands for the keys and values that the processes of a job share."""

    def __init__(self):
        self.values, self.changed = {}, threading.Condition()

    def key_value_increment(self, key, amount):
        with self.changed:
            self.values[key] = self.values.get(key, 0) + amount
            return self.values[key]

    def key_value_set(self, key, value):
        with self.changed:
            if self.values.setdefault(key, value) is not value:
                raise RuntimeError("the key exists")
            self.changed.notify_all()

    def blocking_key_value_get(self, key, milliseconds):
        with self.changed:
            if not self.changed.wait_for(lambda: key in self.values, milliseconds / 1000):
                raise RuntimeError("the time is up")
            return self.values[key]


def test_processes_make_one_choice():
    def choices(*votes):
        with (
            mock.patch.object(_internals, "coordination_client", return_value=Store()),
            mock.patch.object(_agreement, "_key", return_value="program"),
            concurrent.futures.ThreadPoolExecutor(3) as pool,
        ):
            return list(pool.map(lambda vote: _agreement.agree("step", None, frozenset(range(3)), *vote), votes))

    able, unable = ("same", None), ("same", "no memory")
    assert choices(able, able, able) == [None] * 3
    assert all(choice.endswith("no memory") for choice in choices(able, able, unable))
    with pytest.raises(Error, match="would run different programs"):
        choices(able, able, ("other", None))
    with mock.patch.object(_agreement, "_PATIENCE_MS", 1):
        assert choices(able) == [None], "a process may compile a program alone"
