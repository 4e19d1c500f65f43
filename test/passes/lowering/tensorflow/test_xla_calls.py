"""Partitioned StableHLO under target=tf gives the values that it gives on XLA, and those of the unsharded function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from dtensor_dialect.walk import all_ops
from dtensor_lower import Error, PassManager, parse
from dtensor_lower._run import LoweredProgram

MESH = jax.sharding.Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("x", "y"))
RNG = np.random.default_rng(0)


def placed(shape, *spec):
    return jax.device_put(RNG.standard_normal(shape, np.float32), jax.NamedSharding(MESH, P(*spec)))


def run(module, engine, inputs):
    program = LoweredProgram.of(module, engine, None)
    return program.execute(program.inputs(inputs))


def lowered(text, options=""):
    module = parse(text)
    PassManager.parse(f"lower-collectives{{target=tf {options}}}").run(module)
    return module


def check(function, *args):
    """Gives the names of the ops on TensorFlow."""
    jitted = jax.jit(function, out_shardings=jax.NamedSharding(MESH, P()), keep_unused=True)
    module = parse(jitted.lower(*args).as_text())
    PassManager.parse("spmd-partition,optimize-collectives").run(module)
    inputs = {d: [np.array(x.addressable_shards[d].data) for x in args] for d in range(4)}
    want = jax.tree.leaves(jax.jit(function)(*map(np.asarray, args)))
    for engine in ("tf", "xla"):
        for results in run(module, engine, inputs).values():
            for got, expected in zip(results, want, strict=True):
                np.testing.assert_allclose(got, expected, 1e-4, 1e-5)
    names = [op.name for op in all_ops(lowered(str(module)))]
    assert {name.partition(".")[0] for name in names} == {"tf", "func", "builtin"}
    return names


def test_a_gradient_with_an_uneven_slice_and_top_k():
    def loss(w, x):
        return jax.lax.top_k(jnp.tanh(x[:3] @ w), 2)[0].sum()

    names = check(jax.value_and_grad(loss), placed((4, 6), "y"), placed((4, 4), "x", "y"))
    assert "tf.XlaCallModule" in names and "tf.CollectiveReduceV2" in names


def test_nan_survives_tensorflows_fast_minimum_and_maximum():
    def f(x):
        pooled = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (2, 2), (1, 1), "VALID")
        scattered = jnp.ones(9).at[jnp.arange(18) % 9].min(x[:, 0])
        clamped = jax.lax.clamp(0.0, x, 1.0), jax.lax.clamp(x, 0 * x.T.sum() + x, 1.0), jax.lax.clamp(x[0, 0], x, 1.0)
        smooth = jnp.tanh(x), jnp.exp(x), jax.lax.logistic(x), jax.lax.erf(x)
        return x.max(0), x.min(1), jnp.maximum(0.0, x), jnp.minimum(x, 0.0), pooled, scattered, clamped, smooth

    check(f, jax.device_put(np.where(np.eye(18, 9), np.nan, placed((18, 9))), jax.NamedSharding(MESH, P("x"))))


def test_only_loops_with_collectives_become_tensorflows():
    def f(w, x):
        x = jax.lax.fori_loop(0, 3, lambda i, x: jnp.sin(x) + i, x)
        return jax.lax.while_loop(lambda c: c[0].sum() * 0 + c[1] < 3, lambda c: (jnp.tanh(c[0] @ w), c[1] + 1), (x, 0))

    assert check(f, placed((4, 4), "y"), placed((2, 4), "x", "y")).count("tf.WhileRegion") == 1


def test_each_branch_of_a_switch_in_a_loop():
    branches = [lambda x: x - x.mean(), lambda x: x * 2, lambda x: x[::-1]]
    split = placed((64,), "x")

    def trip(i, x):
        x = jax.lax.with_sharding_constraint(x, split.sharding)
        return jax.lax.with_sharding_constraint(jax.lax.switch(i, branches, x), split.sharding)

    names = check(lambda x: jax.lax.fori_loop(0, 4, trip, x), split)
    assert names.count("tf.IfRegion") == 2


def test_the_collectives_of_a_shard_map():
    def body(x):
        x = jax.lax.ppermute(x * (1 + jax.lax.axis_index("y")), "x", [(0, 1)]) + x
        x = jax.lax.all_to_all(x, ("y", "x"), 1, 0, tiled=True)
        x = jax.lax.psum_scatter(jax.lax.all_gather(x, "y", axis=1, tiled=True), "x", tiled=True)
        return jax.lax.pmax(x, "y")

    check(jax.shard_map(body, mesh=MESH, in_specs=P(("x", "y")), out_specs=P("x")), placed((4, 4), ("x", "y")))


def per_device(body, attributes="mhlo.num_partitions = 2", functions=""):
    return f"""
        !t = tensor<i32>
        module attributes {{{attributes}}} {{
          func.func @main(%x: !t) -> !t {{
            {body}
            return %y : !t
          }}
          {functions}
        }}"""


def all_reduce(reducer="add", attributes="", groups="dense<[[0, 1]]> : tensor<1x2xi64>"):
    return f"""%y = "stablehlo.all_reduce"(%x) ({{
        ^bb0(%a: !t, %b: !t):
          %c = stablehlo.{reducer} %a, %b : !t
          stablehlo.return %c : !t
        }}) {{replica_groups = {groups} {attributes}}} : (!t) -> !t"""


CHANNEL = ", channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>"
ONE_REPLICA = "dense<0> : tensor<1x1xi64>"
CALLS = f"""
    func.func private @square(%x: !t) -> !t {{
      %y = stablehlo.multiply %x, %x : !t
      return %y : !t
    }}
    func.func private @sum(%v: !t) -> !t {{
      %x = call @square(%v) : (!t) -> !t
      {all_reduce("add", CHANNEL + ", use_global_device_ids")}
      return %y : !t
    }}"""


@pytest.mark.parametrize(
    ("text", "want"),
    [
        (per_device(all_reduce(), "mhlo.num_replicas = 2"), [5, 5]),
        (per_device(all_reduce("multiply", CHANNEL, ONE_REPLICA)), [6, 6]),
        (per_device(all_reduce("add", "", ONE_REPLICA)), [2, 3]),
        (per_device("%s = call @sum(%x) : (!t) -> !t\n%y = call @sum(%s) : (!t) -> !t", functions=CALLS), [338, 338]),
    ],
    ids=["across replicas", "across partitions", "within a device", "calls"],
)
def test_hand_written_per_device_programs(text, want):
    inputs = {0: [2], 1: [3]}
    assert run(parse(text), "tf", inputs) == run(parse(text), "xla", inputs) == {0: want[:1], 1: want[1:]}


@pytest.mark.parametrize(("device", "platform", "kernel"), [("gpu", "CUDA", "Collective"), ("tpu", "TPU", "XlaAll")])
def test_the_platform_follows_the_device(device, platform, kernel):
    text = str(lowered(per_device("%y = call @sum(%x) : (!t) -> !t", functions=CALLS), f"device={device}"))
    assert f'platforms = ["{platform}"]' in text and f"tf.{kernel}" in text and "func private @square" not in text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (per_device(all_reduce("xor"), "mhlo.num_replicas = 2"), "a reducer that TensorFlow's kernels lack"),
        (per_device(all_reduce(), "mhlo.num_replicas = 2, mhlo.num_partitions = 2"), "only one of the two"),
        (
            per_device(
                f"%n = stablehlo.convert %x : (!t) -> tensor<i4>\n{all_reduce().replace('%y', '%s')}\n"
                "%y = stablehlo.convert %n : (tensor<i4>) -> !t",
                "mhlo.num_replicas = 2",
            ),
            "lives across a collective of type tensor<i4>",
        ),
        (
            per_device(
                "%t = stablehlo.create_token : !stablehlo.token\n"
                '%y, %u = "stablehlo.infeed"(%t) : (!stablehlo.token) -> (!t, !stablehlo.token)'
            ),
            "no counterpart on TensorFlow",
        ),
    ],
)
def test_what_tensorflow_cannot_run_is_refused(text, message):
    with pytest.raises(Error, match=rf"<input>:\d+:\d+: error: .*{message}"):
        lowered(text)


def test_a_pipeline():
    def model(weights, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0]

    assert "tf.WhileRegion" in check(model, placed((4, 3, 3), "x"), placed((8, 3), "y"))
