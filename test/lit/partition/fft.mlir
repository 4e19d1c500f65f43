// RUN: dtensor-opt %s --split-input-file --spmd-partition=strict | FileCheck %s

// Whole rows are transformed, exchanged for whole columns, and those are transformed.
// CHECK-LABEL: func.func @slabs
// CHECK-NOT: "dtensor.{{all_gather|all_reduce|all_to_all|reduce_scatter|collective_permute}}"
// CHECK: stablehlo.fft {{.*}} length = [8] : (tensor<2x8xcomplex<f32>>)
// CHECK: "dtensor.all_to_all"
// CHECK-NOT: "dtensor.{{all_gather|all_reduce|all_to_all|reduce_scatter|collective_permute}}"
// CHECK: stablehlo.fft {{.*}} length = [8] : (tensor<2x8xcomplex<f32>>)
// CHECK-NOT: "dtensor.{{all_gather|all_reduce|all_to_all|reduce_scatter|collective_permute}}"
sdy.mesh @mesh = <["x"=4]>
func.func @slabs(%a: tensor<8x8xcomplex<f32>> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>})
    -> (tensor<8x8xcomplex<f32>> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"x"}]>}) {
  %r = stablehlo.fft %a, type = FFT, length = [8, 8] : (tensor<8x8xcomplex<f32>>) -> tensor<8x8xcomplex<f32>>
  return %r : tensor<8x8xcomplex<f32>>
}
