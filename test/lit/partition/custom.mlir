// RUN: dtensor-opt %s --split-input-file --spmd-partition=strict | FileCheck %s

// The kernel is called on shards, and its reduction is finished afterwards.
// CHECK-LABEL: func.func @call
// CHECK: custom_call @row_sums({{.*}}) : (tensor<2x16xf32>) -> tensor<2xf32>
// CHECK-NEXT: "dtensor.all_reduce"
sdy.mesh @mesh = <["x"=4]>
func.func @call(%a: tensor<2x64xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"x"}]>})
    -> (tensor<2xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}]>}) {
  %r = stablehlo.custom_call @row_sums(%a)
    {sdy.sharding_rule = #sdy.op_sharding_rule<([i, j])->([i]) {i=2, j=64} reduction={j}, custom>}
    : (tensor<2x64xf32>) -> tensor<2xf32>
  return %r : tensor<2xf32>
}

// -----

// The op cannot know which part of a factor to make if only its result has it, so it makes all.
// CHECK-LABEL: func.func @result_only
// CHECK: "my.pivots"({{.*}}) : (tensor<8xf32>) -> tensor<8xi32>
// CHECK-NEXT: "dtensor.all_scatter"
sdy.mesh @mesh = <["x"=4]>
func.func @result_only(%a: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}]>})
    -> (tensor<8xi32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) {
  %r = "my.pivots"(%a) {sdy.sharding_rule = #sdy.op_sharding_rule<([i])->([j]) {i=8, j=8}>}
    : (tensor<8xf32>) -> tensor<8xi32>
  return %r : tensor<8xi32>
}
