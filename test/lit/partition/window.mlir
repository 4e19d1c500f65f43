// RUN: dtensor-opt %s --split-input-file --spmd-partition=strict | FileCheck %s

// A running sum exchanges only each part's total. For a short window, see halo.mlir.
// CHECK-LABEL: func.func @running
// CHECK: (tensor<16xf32>, tensor<f32>) -> tensor<1xf32>
// CHECK-NEXT: "dtensor.all_gather"{{.*}} -> tensor<4xf32>
// CHECK-NOT: "dtensor.{{all_gather|all_reduce|all_to_all|reduce_scatter|collective_permute}}"
// CHECK: (tensor<17xf32>, tensor<f32>) -> tensor<17xf32>
// CHECK-NOT: "dtensor.{{all_gather|all_reduce|all_to_all|reduce_scatter|collective_permute}}"
sdy.mesh @mesh = <["x"=4]>
func.func @running(%a: tensor<64xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>})
    -> (tensor<64xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %r = "stablehlo.reduce_window"(%a, %zero) ({
  ^bb0(%p: tensor<f32>, %q: tensor<f32>):
    %s = stablehlo.add %p, %q : tensor<f32>
    stablehlo.return %s : tensor<f32>
  }) {window_dimensions = array<i64: 64>, padding = dense<[[63, 0]]> : tensor<1x2xi64>}
    : (tensor<64xf32>, tensor<f32>) -> tensor<64xf32>
  return %r : tensor<64xf32>
}
