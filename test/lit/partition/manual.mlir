// RUN: dtensor-opt %s --split-input-file --spmd-partition=strict | FileCheck %s

// A manual region is inlined. Its collectives are kept as they are.
// CHECK-LABEL: func.func @region
// CHECK-NOT: sdy.
// CHECK: "stablehlo.collective_permute"(%arg0){{.*}} : (tensor<4xf32>) -> tensor<4xf32>
// CHECK-NEXT: return
sdy.mesh @mesh = <["x"=4]>
func.func @region(%a: tensor<16xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>})
    -> (tensor<16xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) {
  %r = sdy.manual_computation(%a) in_shardings=[<@mesh, [{"x"}]>] out_shardings=[<@mesh, [{"x"}]>] manual_axes={"x"}
      (%b: tensor<4xf32>) {
    %0 = "stablehlo.collective_permute"(%b) {source_target_pairs = dense<[[0, 1], [1, 0]]> : tensor<2x2xi64>,
      channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>} : (tensor<4xf32>) -> tensor<4xf32>
    sdy.return %0 : tensor<4xf32>
  } : (tensor<16xf32>) -> tensor<16xf32>
  return %r : tensor<16xf32>
}
