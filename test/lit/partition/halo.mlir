// RUN: dtensor-opt %s --split-input-file --spmd-partition > %t
// RUN: FileCheck %s < %t
// RUN: FileCheck %s --check-prefix=ONLY-PERMUTES < %t

// ONLY-PERMUTES-NOT: dtensor.all_
// ONLY-PERMUTES-NOT: dtensor.reduce_scatter

// One element from each neighbour.
// CHECK-LABEL: func.func @window
// CHECK-COUNT-2: "dtensor.collective_permute"{{.*}} -> tensor<1xf32>
// CHECK: (tensor<6xf32>, tensor<f32>) -> tensor<4xf32>
func.func @window(%a: tensor<16xf32> {mhlo.sharding = "{devices=[4]<=[4]}"})
    -> (tensor<16xf32> {mhlo.sharding = "{devices=[4]<=[4]}"}) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = "stablehlo.reduce_window"(%a, %zero) ({
  ^bb0(%x: tensor<f32>, %y: tensor<f32>):
    %sum = stablehlo.add %x, %y : tensor<f32>
    stablehlo.return %sum : tensor<f32>
  }) {window_dimensions = array<i64: 3>, padding = dense<1> : tensor<1x2xi64>} : (tensor<16xf32>, tensor<f32>) -> tensor<16xf32>
  return %0 : tensor<16xf32>
}

// -----

// A rotation is one permute around the ring.
// CHECK-LABEL: func.func @rotate
// CHECK: "dtensor.collective_permute"{{.*}}: tensor<4x2xi64>{{.*}} -> tensor<1xf32>
// CHECK-NOT: "dtensor.collective_permute"
func.func @rotate(%a: tensor<16xf32> {mhlo.sharding = "{devices=[4]<=[4]}"})
    -> (tensor<16xf32> {mhlo.sharding = "{devices=[4]<=[4]}"}) {
  %0 = stablehlo.slice %a [15:16] : (tensor<16xf32>) -> tensor<1xf32>
  %1 = stablehlo.slice %a [0:15] : (tensor<16xf32>) -> tensor<15xf32>
  %2 = stablehlo.concatenate %0, %1, dim = 0 : (tensor<1xf32>, tensor<15xf32>) -> tensor<16xf32>
  return %2 : tensor<16xf32>
}
