// RUN: dtensor-opt %s --split-input-file --spmd-partition=strict | FileCheck %s

// Each device counts from its own offset, builds its own part of a constant, and works on its own shard.
// CHECK-LABEL: func.func @local
// CHECK-NOT: "dtensor.{{all_gather|all_reduce|all_to_all|reduce_scatter|collective_permute}}"
// CHECK: stablehlo.iota dim = 0 : tensor<4xi32>
// CHECK-NOT: "dtensor.{{all_gather|all_reduce|all_to_all|reduce_scatter|collective_permute}}"
// CHECK: stablehlo.maximum {{.*}} : tensor<4xf32>
// CHECK-NEXT: return
sdy.mesh @mesh = <["x"=4]>
func.func @local(%a: tensor<16xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>})
    -> (tensor<16xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) {
  %one = stablehlo.constant dense<1.0> : tensor<16xf32>
  %i = stablehlo.iota dim = 0 : tensor<16xf32>
  %0 = stablehlo.add %a, %i : tensor<16xf32>
  %r = stablehlo.maximum %0, %one : tensor<16xf32>
  return %r : tensor<16xf32>
}

// -----

// Negating the parts of a sum of floats could flip the sign of a zero, so the sum is finished first.
// CHECK-LABEL: func.func @negate
// CHECK: "dtensor.all_reduce"
// CHECK: stablehlo.negate
sdy.mesh @mesh = <["x"=4]>
func.func @negate(%a: tensor<64xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>})
    -> (tensor<f32> {sdy.sharding = #sdy.sharding<@mesh, []>}) {
  %0 = stablehlo.dot %a, %a : (tensor<64xf32>, tensor<64xf32>) -> tensor<f32>
  %r = stablehlo.negate %0 : tensor<f32>
  return %r : tensor<f32>
}
