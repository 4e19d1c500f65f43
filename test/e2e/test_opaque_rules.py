"""An op that is run on shards as it is splits only the factors that it can follow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dtensor_lower.jax
from partitioning import array, on, partitioned

CALL = """sdy.mesh @mesh = <["x"=2]>
func.func @main(%a: tensor<8x8xf32> {{sdy.sharding = #sdy.sharding<@mesh, [{{"x"}}, {{}}]>}})
    -> (tensor<8x8xf32> {{sdy.sharding = #sdy.sharding<@mesh, [{{}}, {{"x"}}]>}}) {{
  %0 = stablehlo.custom_call @kernel(%a) {{sdy.sharding_rule = #sdy.op_sharding_rule<{rule}, custom>{more}}}
    : (tensor<8x8xf32>) -> tensor<8x8xf32>
  return %0 : tensor<8x8xf32>
}}"""
IN_PLACE = """, output_operand_aliases = [
    #stablehlo.output_operand_alias<output_tuple_indices = [], operand_index = 0, operand_tuple_indices = []>]"""


@pytest.mark.parametrize(
    ("rule", "more", "operand", "result"),
    [
        ("([i, j])->([j, i]) {i=8, j=8}", "", "4x8", "8x4"),
        ("([i, j])->([j, i]) {i=8, j=8}", IN_PLACE, "8x8", "8x8"),
        ("([i, j])->([k, l]) {i=8, j=8, k=8, l=8}", "", "8x8", "8x8"),
        ("([i, j])->([i, k]) {i=8, j=8, k=8}", IN_PLACE, "4x8", "4x8"),
        ("([i, j])->([j, i]) {i=4, j=4}", "", "8x8", "8x8"),
    ],
)
def test_the_shapes_that_a_kernel_gets(rule, more, operand, result):
    (call,) = [line for line in partitioned(CALL.format(rule=rule, more=more)).splitlines() if "@kernel" in line]
    assert call.endswith(f"(tensor<{operand}xf32>) -> tensor<{result}xf32>")


def factorizations(a):
    return jnp.linalg.inv(a), jnp.linalg.qr(a)[0], jax.scipy.linalg.solve_triangular(a, a * a), *jax.lax.linalg.lu(a)


def test_linear_algebra_with_split_results():
    a = jax.device_put(np.random.default_rng(0).normal(size=(8, 8)).astype("f4") + 3 * np.eye(8, dtype="f4"), on("y"))
    got, want = (jit(factorizations, out_shardings=on("y"))(a) for jit in (dtensor_lower.jax.jit, jax.jit))
    for x, y in zip(got, want):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5)


def test_cudas_pivots_are_computed_whole():
    traced = jax.jit(jax.lax.linalg.lu, out_shardings=on("y")).trace(array((8, 8), "y"))
    lines = partitioned(traced.lower(lowering_platforms=("cuda",)).as_text()).splitlines()
    (call,) = [line for line in lines if "pivots_to_permutation(" in line]
    assert call.endswith("(tensor<8xi32>) -> tensor<8xi32>")
