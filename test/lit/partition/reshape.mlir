// RUN: dtensor-opt %s --split-input-file --spmd-partition=strict | FileCheck %s

// The tiles of both shapes hold the same elements.
// CHECK-LABEL: func.func @aligned
// CHECK-NEXT: stablehlo.reshape %arg0 : (tensor<2x6xf32>) -> tensor<12xf32>
// CHECK-NEXT: return
sdy.mesh @mesh = <["x"=4]>
func.func @aligned(%a: tensor<8x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>})
    -> (tensor<48xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) {
  %r = stablehlo.reshape %a : (tensor<8x6xf32>) -> tensor<48xf32>
  return %r : tensor<48xf32>
}

// -----

// Tiles of 16 elements become tiles of 14, so neighbours pass on the rest.
// CHECK-LABEL: func.func @shifted
// CHECK-NOT: "dtensor.all_
// CHECK: "dtensor.collective_permute"{{.*}} -> tensor<6xf32>
// CHECK-NOT: "dtensor.{{all_|reduce_|collective_}}
sdy.mesh @mesh = <["x"=4]>
func.func @shifted(%a: tensor<7x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>})
    -> (tensor<56xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) {
  %r = stablehlo.reshape %a : (tensor<7x8xf32>) -> tensor<56xf32>
  return %r : tensor<56xf32>
}
