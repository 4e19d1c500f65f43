"""Attention kernels are split along their positions, and give what the whole kernel gives."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dtensor_lower
from dtensor_dialect import hlo_sharding
from dtensor_lower.runtime import shards, xla
from partitioning import array, collectives, exported, lowered, on, partitioned
from random_kernels import expand_kernels, kernel
from random_programs import XLA_OPTIONS

ALL = ("x", "y")


def step(name, backward):
    def function(q, k, v, d_out):
        segments = [jnp.broadcast_to(jnp.arange(n) * 2 // n, (len(q), n)) for n in (q.shape[1], k.shape[1])]
        out, logs = kernel(name, q, k, v, *segments)
        return kernel(f"{name}_backward", q, k, v, *segments, out, logs, d_out) if backward else (out, logs)

    return function


def arguments(queries, keys, heads=1, depth=4, dtype="f4", split=ALL):
    q = array((1, queries, 2 * heads, depth), None, split if queries > 1 else None, dtype=dtype)
    k = array((1, keys, heads, depth), None, split, dtype=dtype)
    return q, k, k, q


def assert_as_whole(function, examples, tolerance=2e-5):
    inputs = [np.random.default_rng(i).normal(size=x.shape).astype(x.dtype) for i, x in enumerate(examples)]
    text = jax.jit(function, keep_unused=True).lower(*examples).as_text()
    ours = lowered(text, strict=True)
    found = re.findall(r'global_shape = array<i64: ([^>]*)>, dtensor.sharding = "([^"]*)"', ours)
    shardings = [hlo_sharding.parse(sharding, shape.count(",") + 1, 8) for shape, sharding in found]
    got = xla.run_per_device(expand_kernels(ours), shards.split_all(inputs, shardings[:4], 8), options=XLA_OPTIONS)
    plain = jax.jit(function, keep_unused=True).lower(*inputs).as_text()
    (want,) = xla.run_per_device(expand_kernels(plain), [inputs], options=XLA_OPTIONS)
    for parts, sharding, whole in zip(zip(*got), shardings[4:], want, strict=True):
        whole = whole.astype("f4")
        np.testing.assert_allclose(shards.assemble(parts, sharding, whole.shape).astype("f4"), whole, atol=tolerance)
    return set(re.findall(r"stablehlo.(all_\w+|reduce_scatter|collective_permute)", ours))


@pytest.mark.parametrize(
    ("name", "backward", "examples", "used"),
    [
        ("attend", True, arguments(64, 32), {"all_gather", "reduce_scatter"}),
        ("attend", False, arguments(1, 64), {"all_reduce"}),
        ("causal_attend", True, arguments(64, 64), {"all_to_all", "collective_permute"}),
        ("causal_attend", False, arguments(64, 64, heads=8), {"all_to_all"}),
    ],
    ids=["gathered keys", "split keys", "causal ring", "heads for positions"],
)
def test_each_way_is_chosen_where_it_moves_least(name, backward, examples, used):
    assert assert_as_whole(step(name, backward), examples) == used


def test_heads_along_one_axis_and_a_ring_along_the_other():
    examples = arguments(64, 64, heads=2)
    assert assert_as_whole(step("causal_attend", False), examples) >= {"all_to_all", "collective_permute"}
    text = partitioned(exported(step("causal_attend", False), *examples))
    assert set(re.findall(r"@causal_attend\(.* : \((tensor<\w+>)", text)) == {"tensor<1x16x2x4xf32>"}


@pytest.mark.parametrize(("name", "queries"), [("causal_attend", 64), ("attend", 1)], ids=["ring", "split keys"])
def test_a_query_that_sees_no_key_has_what_the_kernel_gives(name, queries):
    """This kernel gives NaN, and a log-sum-exp of minus infinity."""

    def masked(q, k, v, _):
        return kernel(name, q, k, v, jnp.arange(queries)[None] % 3, jnp.arange(64)[None] % 2 + 1)

    assert assert_as_whole(masked, arguments(queries, 64)) & {"collective_permute", "all_reduce"}


def test_a_ring_of_fewer_queries_than_keys():
    assert "collective_permute" in assert_as_whole(step("attend", True), arguments(16, 32))


def test_a_ring_merges_narrow_floats_in_wide_ones():
    assert "collective_permute" in assert_as_whole(
        step("causal_attend", False), arguments(64, 64, dtype=jnp.bfloat16), 2**-6
    )


def test_a_ring_hides_its_permutes_where_a_gather_would_wait():
    text = exported(step("attend", True), *arguments(1 << 16, 1 << 16, depth=128, dtype=jnp.bfloat16))
    assert set(collectives(text, topology="dgx-a100:1")) == {"collective_permute"}


def test_eight_times_the_devices_share_one_long_row():
    examples = (jax.ShapeDtypeStruct(x.shape, jnp.bfloat16) for x in arguments(1 << 17, 1 << 17, heads=8, depth=128))
    text = jax.jit(step("causal_attend", True)).lower(*examples).as_text()
    few, many = (
        dtensor_lower.auto_shard(text, mesh={"hosts": hosts, "gpus": 8}, topology="dgx-h100").seconds
        for hosts in (1, 8)
    )
    assert many < few / 4


def test_every_block_of_a_causal_ring_is_the_same_call():
    text = partitioned(exported(step("causal_attend", False), *arguments(128, 128)))
    assert set(re.findall(r"@causal_attend\(.* : \((tensor<\w+>, tensor<\w+>)", text)) == {
        "tensor<1x16x2x4xf32>, tensor<1x16x1x4xf32>"
    }


@pytest.mark.parametrize(("dtype", "has_ring"), [("f4", False), (jnp.bfloat16, False), ("i4", True), (bool, True)])
def test_a_causal_gradient_with_a_bias_for_each_key_has_no_ring(dtype, has_ring):
    """The query of zeros that fills a block up would weigh a key by `exp(bias)`, and infinity times zero is NaN."""
    rule = "([s, d], [t, d], [t], [s])->([s, d], [t, d]) reduction={s, t} causal={s, t} need_replication={d}"
    dtensor_lower.register_rule("biased", rule, flops=lambda operands, results: operands[0][0] * operands[1][0] << 20)
    x, call = array((128, 4), ALL), jax.ffi.ffi_call("biased", [jax.ShapeDtypeStruct((128, 4), "f4")] * 2)
    text = exported(call, x, x, array((128,), ALL, dtype=dtype), array((128,), ALL))
    assert ("collective_permute" in collectives(text)) == has_ring


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("([s, d], [t, d])->([s, d], [s]) softmax={d}", "no result can have"),
        ("([s, d], [t, d])->([s, d], [t]) softmax={s}", "no result can have"),
        ("([s, d], [t, d])->([s, d], [s]) softmax={t} causal={s, t}", r"causal factors of sizes \[8, 16\]"),
        ("([s, d], [t, d])->([s, d], [u]) softmax={t}", "must have the dimensions of the last"),
    ],
)
def test_a_rule_that_cannot_merge_is_refused(rule, message):
    dtensor_lower.register_rule("unmergeable", rule)
    shapes = [jax.ShapeDtypeStruct(shape, "f4") for shape in ((8, 4), (16 if "[t])" in rule else 8,))]
    text = exported(jax.ffi.ffi_call("unmergeable", shapes), array((8, 4), "x"), array((16, 4), "x"), out=on())
    with pytest.raises(dtensor_lower.Error, match=message):
        partitioned(text)


def test_a_causal_set_has_two_factors():
    with pytest.raises(ValueError, match="expected 2 of its factors"):
        dtensor_lower.register_rule("lonely", "([s], [t])->([s]) causal={s}")
