// RUN: dtensor-opt %s --split-input-file --spmd-partition=strict | FileCheck %s

// A split spatial dimension takes one row from each neighbour.
// CHECK-LABEL: func.func @spatial
// CHECK-COUNT-2: "dtensor.collective_permute"{{.*}} -> tensor<1x1x2xf32>
// CHECK: stablehlo.convolution{{.*}}(tensor<1x18x2xf32>, tensor<3x2x2xf32>) -> tensor<1x16x2xf32>
// CHECK-NEXT: return
sdy.mesh @mesh = <["x"=4]>
func.func @spatial(%a: tensor<1x64x2xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"x"}, {}]>},
                   %k: tensor<3x2x2xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {}, {}]>})
    -> (tensor<1x64x2xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"x"}, {}]>}) {
  %r = stablehlo.convolution(%a, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {pad = [[1, 1]]}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<1x64x2xf32>, tensor<3x2x2xf32>) -> tensor<1x64x2xf32>
  return %r : tensor<1x64x2xf32>
}

// -----

// Split input features leave a sum.
// CHECK-LABEL: func.func @features
// CHECK: stablehlo.convolution{{.*}}(tensor<1x3x16xf32>, tensor<3x16x1xf32>) -> tensor<1x1x1xf32>
// CHECK-NEXT: "dtensor.all_reduce"
sdy.mesh @mesh = <["x"=4]>
func.func @features(%a: tensor<1x3x64xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {}, {"x"}]>},
                    %k: tensor<3x64x1xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"x"}, {}]>})
    -> (tensor<1x1x1xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {}, {}]>}) {
  %r = stablehlo.convolution(%a, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {pad = [[0, 0]]}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<1x3x64xf32>, tensor<3x64x1xf32>) -> tensor<1x1x1xf32>
  return %r : tensor<1x1x1xf32>
}
