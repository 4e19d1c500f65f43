// RUN: dtensor-opt %s --inline --split-input-file | FileCheck %s

// CHECK-LABEL: func @main
// CHECK-NEXT: %0 = stablehlo.subtract %arg1, %arg0
// CHECK-NEXT: %1 = "dtensor.all_reduce"(%0)
// CHECK-NEXT: %2 = stablehlo.subtract %1, %arg1
// CHECK-NEXT: %3 = "dtensor.all_reduce"(%2)
// CHECK-NEXT: %4 = call @forever(%3)
// CHECK-NEXT: %5 = call @kept(%4)
// CHECK-NOT: @sum
// CHECK: func private @forever
// CHECK-NEXT: call @forever
!t = tensor<f32>
func.func @main(%a: !t, %b: !t) -> !t {
  %0 = call @twice(%a, %b) : (!t, !t) -> !t
  %1 = call @forever(%0) {no_inline} : (!t) -> !t
  %2 = call @kept(%1) : (!t) -> !t
  return %2 : !t
}
func.func private @twice(%a: !t, %b: !t) -> !t {
  %0 = call @sum(%b, %a) : (!t, !t) -> !t
  %1 = call @sum(%0, %b) : (!t, !t) -> !t
  return %1 : !t
}
func.func private @sum(%a: !t, %b: !t) -> !t {
  %0 = stablehlo.subtract %a, %b : !t
  %1 = "dtensor.all_reduce"(%0) {mesh = #dtensor.mesh<|x=2|>, axes = ["x"], reduce_op = "Add"} : (!t) -> !t
  return %1 : !t
}
func.func private @forever(%a: !t) -> !t {
  %0 = call @forever(%a) : (!t) -> !t
  return %0 : !t
}
func.func private @kept(%a: !t) -> !t attributes {no_inline} {
  return %a : !t
}

// -----

// A function that one of TensorFlow's ops refers to stays.
// CHECK-LABEL: func @tensorflow
// CHECK-NEXT: "tf.PartitionedCall"(%arg0)
// CHECK: func private @same
func.func @tensorflow(%a: tensor<f32>) -> tensor<f32> {
  %0 = call @same(%a) : (tensor<f32>) -> tensor<f32>
  %1 = "tf.PartitionedCall"(%0) <{f = @same}> : (tensor<f32>) -> tensor<f32>
  return %1 : tensor<f32>
}
func.func private @same(%a: tensor<f32>) -> tensor<f32> {
  return %a : tensor<f32>
}
