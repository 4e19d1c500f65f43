// RUN: dtensor-opt %s --split-input-file --spmd-partition=strict | FileCheck %s

// Padding in front moves only the elements that cross a border.
// CHECK-LABEL: func.func @pad
// CHECK-NOT: "dtensor.all_
// CHECK: "dtensor.collective_permute"{{.*}} -> tensor<3xf32>
// CHECK-NOT: "dtensor.{{all_|reduce_|collective_}}
sdy.mesh @mesh = <["x"=4]>
func.func @pad(%a: tensor<64xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>})
    -> (tensor<68xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %r = stablehlo.pad %a, %zero, low = [4], high = [0], interior = [0] : (tensor<64xf32>, tensor<f32>) -> tensor<68xf32>
  return %r : tensor<68xf32>
}

// -----

// Tiles swap devices, and each is reversed.
// CHECK-LABEL: func.func @reverse
// CHECK-NOT: "dtensor.all_
// CHECK: "dtensor.collective_permute"{{.*}} -> tensor<16xf32>
// CHECK-NOT: "dtensor.{{all_|reduce_|collective_}}
sdy.mesh @mesh = <["x"=4]>
func.func @reverse(%a: tensor<64xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>})
    -> (tensor<64xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) {
  %r = stablehlo.reverse %a, dims = [0] : tensor<64xf32>
  return %r : tensor<64xf32>
}
