"""`from_module` makes a function of a per-device module."""

import numpy as np
import pytest

from dtensor_lower import Error, PassManager, parse
from dtensor_lower.runtime.tensorflow import tf
from dtensor_lower.tensorflow import from_module
from tensorflow_cases import MESH, assert_same, normal


def lowered_sum(axis):
    module = parse(f"""
      func.func @main(%a: tensor<2xf32>) -> tensor<2xf32> {{
        %0 = "dtensor.all_reduce"(%a) {{mesh = #dtensor.mesh<{MESH}>, axes = ["{axis}"], reduce_op = "Add"}}
          : (tensor<2xf32>) -> tensor<2xf32>
        return %0 : tensor<2xf32>
      }}""")
    PassManager.parse("lower-collectives{key-base=0}").run(module)
    return module


def test_two_modules_with_the_same_keys_do_not_share_them():
    over_x, over_y = (from_module(lowered_sum(axis), MESH) for axis in "xy")
    stacked = np.float32([[1, 0], [10, 0], [100, 0], [1000, 1]])
    assert over_x(stacked)[0].numpy().tolist() == [[101, 0], [1010, 1]] * 2
    assert over_y(stacked)[0].numpy().tolist() == [[11, 0], [11, 0], [1100, 1], [1100, 1]]
    with pytest.raises(Error, match="does not say how many devices"):
        from_module(lowered_sum("x"))


def test_a_partitioned_module_takes_whole_tensors():
    module = parse("""
      sdy.mesh @m = <["x"=3]>
      func.func @main(%a: tensor<7x2xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>}) -> tensor<2x2xf32> {
        %0 = stablehlo.dot_general %a, %a, contracting_dims = [0] x [0]
          : (tensor<7x2xf32>, tensor<7x2xf32>) -> tensor<2x2xf32>
        return %0 : tensor<2x2xf32>
      }""")
    PassManager.parse("spmd-partition,lower-collectives{target=tf}").run(module)
    a = normal(7, 2)
    assert_same(from_module(module)(a), [tf.transpose(a) @ a])


def test_a_dtensor_dump_updates_its_variable():
    rows, whole = (f'"sharding_specs:{spec}, mesh:|x=2|2,1||"' for spec in ("x", "unsharded"))
    f = from_module(
        f"""
      !half = tensor<2xf32>
      !variable = tensor<!tf_type.resource<!half>>
      func.func @main(%id: tensor<i32>, %v: !variable {{tf._layout = {rows}}}, %a: !half {{tf._layout = {rows}}})
          -> !half {{
        %0 = "tf_device.cluster"() ({{
          "tf.AssignAddVariableOp"(%v, %a) : (!variable, !half) -> ()
          %g = "tf.Const"() {{value = dense<[[0, 1]]> : tensor<1x2xi32>}} : () -> tensor<1x2xi32>
          %1 = "tf.DTensorAllReduce"(%a, %g) {{device_type = "CPU", reduce_op = "Add"}}
            : (!half, tensor<1x2xi32>) -> !half
          %2 = "tf.Identity"(%1) {{_layout = [{whole}]}} : (!half) -> !half
          tf_device.return %2 : !half
        }}) {{_mesh = "|x=2|2,1||"}} : () -> !half
        return %0 : !half
      }}""".replace("resource<!half>", "resource<tensor<2xf32>>")
    )
    variable = tf.Variable([10.0, 20, 30, 40])
    assert f(variable, tf.constant([1.0, 2, 3, 4]))[0].numpy().tolist() == [4, 6]
    assert variable.numpy().tolist() == [11, 22, 33, 44]
    with pytest.raises(Error, match=r"argument 1 is float32\(2,\)"):
        f(variable, tf.zeros(2))
