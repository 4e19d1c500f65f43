// RUN: dtensor-opt %s --split-input-file --spmd-partition=strict | FileCheck %s

// Padding is replaced by the identity, and an all-reduce finishes the maximum.
// CHECK-LABEL: func.func @uneven
// CHECK: stablehlo.select
// CHECK-NEXT: stablehlo.reduce{{.*}} : (tensor<16xf32>, tensor<f32>) -> tensor<f32>
// CHECK-NEXT: "dtensor.all_reduce"{{.*}}reduce_op = "Max"
sdy.mesh @mesh = <["x"=4]>
func.func @uneven(%a: tensor<61xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>})
    -> (tensor<f32> {sdy.sharding = #sdy.sharding<@mesh, []>}) {
  %low = stablehlo.constant dense<0xFF800000> : tensor<f32>
  %r = stablehlo.reduce(%a init: %low) applies stablehlo.maximum across dimensions = [0]
    : (tensor<61xf32>, tensor<f32>) -> tensor<f32>
  return %r : tensor<f32>
}

// -----

// No all-reduce has this combiner, so the devices' results are gathered and reduced again.
// CHECK-LABEL: func.func @two_stages
// CHECK: stablehlo.reduce{{.*}} : (tensor<16xi32>,
// CHECK: "dtensor.all_gather"{{.*}} -> tensor<4xi32>
// CHECK: stablehlo.reduce{{.*}} : (tensor<4xi32>,
sdy.mesh @mesh = <["x"=4]>
func.func @two_stages(%a: tensor<64xi32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>})
    -> (tensor<i32> {sdy.sharding = #sdy.sharding<@mesh, []>}) {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %r = stablehlo.reduce(%a init: %zero) applies stablehlo.xor across dimensions = [0]
    : (tensor<64xi32>, tensor<i32>) -> tensor<i32>
  return %r : tensor<i32>
}
