// RUN: dtensor-opt %s --spmd-partition=print-plan -o /dev/null 2>&1 | FileCheck %s

// The plan is a program over copies of values. Each reshard says what it takes, and why it is there.
// CHECK: remark: plan for @main: 384 bytes received in 2 collectives, and 4096 FLOPs
// CHECK-NEXT: %0: f32[64,8] [{"x"}, {}] = argument 0
// CHECK-NEXT: %1: f32[8,8] [{"x"}, {}] = argument 1
// CHECK-NEXT: %2: f32[8,8] replicated = reshard(%1) by all-gather over 4, 192 bytes: dot needs an operand replicated
// CHECK-NEXT: %3: f32[64,8] [{"x"}, {}] = dot(%0, %2)
// CHECK-NEXT: %4: f32[8,8] partial over "x" = dot_general(%0, %3)
// CHECK-NEXT: %5: f32[8,8] [{"x"}, {}] = reshard(%4) by reduce-scatter over 4, 192 bytes: dot_general contracts
// CHECK-NEXT: return %5
sdy.mesh @mesh = <["x"=4]>
func.func @main(%a: tensor<64x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>},
                %w: tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>})
    -> (tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>}) {
  %0 = stablehlo.dot %a, %w : (tensor<64x8xf32>, tensor<8x8xf32>) -> tensor<64x8xf32>
  %1 = stablehlo.dot_general %a, %0, contracting_dims = [0] x [0] : (tensor<64x8xf32>, tensor<64x8xf32>) -> tensor<8x8xf32>
  return %1 : tensor<8x8xf32>
}
