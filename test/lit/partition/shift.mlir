// RUN: dtensor-opt %s --split-input-file --spmd-partition=strict | FileCheck %s

// A roll rotates the tiles by 1, 2 and 4 where its offset says so, and takes the rest from a neighbour.
// CHECK-LABEL: func.func @roll
// CHECK-COUNT-4: "dtensor.collective_permute"{{.*}} -> tensor<8xf32>
// CHECK-NOT: "dtensor.{{all_gather|all_reduce|all_to_all|reduce_scatter|collective_permute}}"
sdy.mesh @mesh = <["x"=8]>
func.func @roll(%a: tensor<64xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>},
                %i: tensor<i32>)
    -> (tensor<64xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) {
  %0 = stablehlo.concatenate %a, %a, dim = 0 : (tensor<64xf32>, tensor<64xf32>) -> tensor<128xf32>
  %r = stablehlo.dynamic_slice %0, %i, sizes = [64] : (tensor<128xf32>, tensor<i32>) -> tensor<64xf32>
  return %r : tensor<64xf32>
}
