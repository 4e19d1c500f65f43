// RUN: dtensor-opt %s --optimize-collectives=combine-bytes=0 | FileCheck %s

#m = #dtensor.mesh<|x=2|>
!t = tensor<4xf32>
!g = tensor<8xf32>

// CHECK-LABEL: func @dead
// CHECK-NEXT: %0 = "dtensor.all_reduce"(%arg1)
// CHECK-NEXT: return %0
func.func @dead(%a: !t, %b: !t) -> !t {
  %0 = "dtensor.all_gather"(%a) {mesh = #m, axes = ["x"], dim = 0} : (!t) -> !g
  %1 = stablehlo.exponential %0 : !g
  %2:2 = "dtensor.all_reduce"(%a, %b) {mesh = #m, axes = ["x"], reduce_op = "Add"} : (!t, !t) -> (!t, !t)
  return %2#1 : !t
}

// CHECK-LABEL: func @dead_behind_chlo
// CHECK-NEXT: return %arg0
func.func @dead_behind_chlo(%a: !t) -> !t {
  %0 = "dtensor.all_gather"(%a) {mesh = #m, axes = ["x"], dim = 0} : (!t) -> !g
  %1 = chlo.erf %0 : !g -> !g
  return %a : !t
}

// CHECK-LABEL: func @duplicates
// CHECK: return %0, %0, %1, %3
func.func @duplicates(%a: !t) -> (!g, !g, !g, !g) {
  %0 = "dtensor.all_gather"(%a) {mesh = #m, axes = ["x"], dim = 0} : (!t) -> !g
  %1 = "dtensor.all_gather"(%a) {mesh = #m, groups = dense<[[0, 1]]> : tensor<1x2xi64>, dim = 0} : (!t) -> !g
  %2 = "dtensor.all_gather"(%a) {mesh = #m, axes = ["x"], dim = 0, no_share} : (!t) -> !g
  %3 = stablehlo.optimization_barrier %1 : !g
  %4 = "dtensor.all_gather"(%a) {mesh = #m, axes = ["x"], dim = 0} : (!t) -> !g
  return %0, %1, %2, %4 : !g, !g, !g, !g
}

// The function keeps its device id, though its last tf.DTensor* op goes.
// CHECK-LABEL: func @both_spellings(%arg0: tensor<i32> {dtensor.device_id}
// CHECK-NOT: tf.DTensor
func.func @both_spellings(%id: tensor<i32>, %a: !t) -> !g {
  %groups = "tf.Const"() {value = dense<[[0, 1]]> : tensor<1x2xi32>} : () -> tensor<1x2xi32>
  %0 = "tf.DTensorAllReduce"(%a, %groups) {_layout = ["sharding_specs:unsharded, mesh:|x=2|*CPU"], device_type = "CPU", reduce_op = "Add"} : (!t, tensor<1x2xi32>) -> !t
  %1 = "dtensor.all_gather"(%a) {mesh = #dtensor.mesh<|x=2|*CPU>, axes = ["x"], dim = 0} : (!t) -> !g
  return %1 : !g
}
