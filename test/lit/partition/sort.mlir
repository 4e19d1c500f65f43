// RUN: dtensor-opt %s --split-input-file --spmd-partition=strict | FileCheck %s

// Each device sends only its own two largest, with their indices.
// CHECK-LABEL: func.func @top_k
// CHECK: chlo.top_k({{.*}}) : tensor<16xf32>
// CHECK-COUNT-2: "dtensor.all_gather"{{.*}} -> tensor<8x
// CHECK: chlo.top_k({{.*}}) : tensor<8xf32>
sdy.mesh @mesh = <["x"=4]>
func.func @top_k(%a: tensor<64xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>})
    -> (tensor<2xi32> {sdy.sharding = #sdy.sharding<@mesh, [{}]>}) {
  %v, %r = chlo.top_k(%a, k = 2) : tensor<64xf32> -> (tensor<2xf32>, tensor<2xi32>)
  return %r : tensor<2xi32>
}

// -----

// So it does in a sort of which only the first two are used.
// CHECK-LABEL: func.func @first
// CHECK: (tensor<16xf32>) -> tensor<16xf32>
// CHECK: "dtensor.all_gather"{{.*}} -> tensor<8xf32>
// CHECK: (tensor<8xf32>) -> tensor<8xf32>
sdy.mesh @mesh = <["x"=4]>
func.func @first(%a: tensor<64xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>})
    -> (tensor<2xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}]>}) {
  %0 = "stablehlo.sort"(%a) ({
  ^bb0(%p: tensor<f32>, %q: tensor<f32>):
    %less = stablehlo.compare LT, %p, %q : (tensor<f32>, tensor<f32>) -> tensor<i1>
    stablehlo.return %less : tensor<i1>
  }) {dimension = 0 : i64} : (tensor<64xf32>) -> tensor<64xf32>
  %r = stablehlo.slice %0 [0:2] : (tensor<64xf32>) -> tensor<2xf32>
  return %r : tensor<2xf32>
}
