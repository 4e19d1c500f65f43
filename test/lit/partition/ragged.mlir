// RUN: dtensor-opt %s --split-input-file --spmd-partition=strict | FileCheck %s

// Each device cuts the groups' sizes down to its own rows, and runs one grouped product.
// CHECK-LABEL: func.func @rows
// CHECK-NOT: "dtensor.{{all_gather|all_reduce|all_to_all|reduce_scatter|collective_permute}}"
// CHECK: stablehlo.clamp
// CHECK-NOT: "dtensor.{{all_gather|all_reduce|all_to_all|reduce_scatter|collective_permute}}"
// CHECK: "chlo.ragged_dot"{{.*}} : (tensor<4x8xf32>, tensor<3x8x2xf32>, tensor<3xi32>) -> tensor<4x2xf32>
// CHECK-NEXT: return
sdy.mesh @mesh = <["x"=4]>
func.func @rows(%a: tensor<16x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>},
                %w: tensor<3x8x2xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {}, {}]>},
                %n: tensor<3xi32> {sdy.sharding = #sdy.sharding<@mesh, [{}]>})
    -> (tensor<16x2xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>}) {
  %r = "chlo.ragged_dot"(%a, %w, %n) {ragged_dot_dimension_numbers = #chlo.ragged_dot<
    lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [1],
    lhs_ragged_dimensions = [0], rhs_group_dimensions = [0]>}
    : (tensor<16x8xf32>, tensor<3x8x2xf32>, tensor<3xi32>) -> tensor<16x2xf32>
  return %r : tensor<16x2xf32>
}
