// RUN: dtensor-opt %s --auto-shard 2>%t | FileCheck %s --check-prefix=ALL
// RUN: FileCheck %s --check-prefix=REPORT < %t
// RUN: dtensor-opt %s --auto-shard=keep=boundary | FileCheck %s --check-prefix=BOUNDARY
// RUN: dtensor-opt %s --auto-shard='keep=none mesh=data:8' | FileCheck %s --check-prefix=NONE

// REPORT: remark: mesh x:4: a step is predicted to take {{[0-9]+}} bytes received and a peak of

// ALL: %arg0: tensor<512x64xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>}
// ALL-SAME: %arg1: tensor<64x32xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {}]>}
// ALL: sdy.sharding_constraint {{.*}} <@mesh, [{}, {"x"}]>

// BOUNDARY: %arg0: tensor<512x64xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>}
// BOUNDARY-NOT: sharding_constraint
// BOUNDARY: stablehlo.dot {{.*}} #sdy.sharding_per_value<[<@mesh, [{"x"}, {}]>]>

// NONE: sdy.mesh @mesh = <["data"=8]>
// NONE-NOT: "x"
// NONE: stablehlo.dot {{.*}} #sdy.sharding_per_value<[<@mesh, [{"data"}, {}]>]>

sdy.mesh @mesh = <["x"=4]>
func.func @main(%a: tensor<512x64xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>},
                %w: tensor<64x32xf32> {sdy.sharding = #sdy.sharding<@mesh, [{?}, {?}]>}) -> tensor<512x32xf32> {
  %0 = sdy.sharding_constraint %a <@mesh, [{}, {"x"}]> : tensor<512x64xf32>
  %1 = stablehlo.dot %0, %w : (tensor<512x64xf32>, tensor<64x32xf32>) -> tensor<512x32xf32>
  return %1 : tensor<512x32xf32>
}
