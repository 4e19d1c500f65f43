// RUN: dtensor-opt %s -dtensor-all-gather-lowering -dtensor-reduce-scatter-lowering | FileCheck %s --check-prefix=STAGE
// RUN: env LOWER_DTENSOR_GATHER_TO_COLLECTIVE_GATHER_V2=1 DTENSOR_GPU_USE_NCCL_COMMUNICATION=1 dtensor-opt -- %s \
// RUN:   -dtensor-all-gather-lowering -dtensor-reduce-scatter-lowering -dtensor-all-scatter-lowering \
// RUN:   -dtensor-all-to-all-lowering | FileCheck %s --check-prefix=NATIVE
// RUN: env DTENSOR_REDUCE_IN_BFLOAT16_MAX_GROUP_SIZE=2 dtensor-opt %s \
// RUN:   -dtensor-mixed-precision-reduce -dtensor-collective-type-lowering | FileCheck %s --check-prefix=TYPES

#sharded = #dtensor.layout<sharding_specs:unsharded,x, mesh:|x=3|*GPU>
#moved = #dtensor.layout<sharding_specs:x,unsharded, mesh:|x=3|*GPU>
#whole = #dtensor.layout<sharding_specs:unsharded,unsharded, mesh:|x=3|*GPU>

func.func @main(%id: tensor<i32>, %a: tensor<3x1xui8>, %b: tensor<3x3xbf16>, %c: tensor<3x1xcomplex<f32>>) {
  // STAGE: "tf.TensorStridedSliceUpdate"
  // STAGE: "tf.DTensorAllReduce"
  // NATIVE: "tf.Reshape"(%arg1
  // NATIVE: %cst{{.*}} = "tf.Const"() <{value = dense<0> : tensor<i32>}>
  // NATIVE-NEXT: "tf.CollectiveGatherV2"
  // Three GPUs must learn their order.
  // NATIVE: "tf.CollectiveGatherV2"{{.*}} -> tensor<3xi64>
  // TYPES: "tf.DTensorAllGather"{{.*}} -> tensor<3x3xi64>
  %0 = "tf.DTensorAllGather"(%a) {input_layout = #sharded, output_layout = #whole} : (tensor<3x1xui8>) -> tensor<3x3xui8>

  // A later flag counts on from the keys of an earlier one.
  // STAGE: "tf.DTensorAllReduce"(%arg2
  // STAGE-NEXT: "tf.DTensorAllScatter"
  // NATIVE: <{value = dense<3> : tensor<i32>}>
  // NATIVE: <{value = dense<3> : tensor<i32>}>
  // NATIVE-NEXT: "tf.CollectiveReduceScatterV2"
  // TYPES: "tf.DTensorReduceScatter"{{.*}} -> tensor<1x3xf32>
  // TYPES-NEXT: "tf.Cast"{{.*}}sharding_specs:x,unsharded, mesh:|x=3|0,1,2|0,1,2|/job:localhost/task:0/device:GPU:0,
  %g = "tf.Const"() {value = dense<[[0, 1, 2]]> : tensor<1x3xi32>} : () -> tensor<1x3xi32>
  %d = "tf.Const"() {value = dense<0> : tensor<i32>} : () -> tensor<i32>
  %1 = "tf.DTensorReduceScatter"(%b, %g, %d) {_layout = ["sharding_specs:x,unsharded, mesh:|x=3|*GPU"], device_type = "GPU", reduce_op = "Add"} : (tensor<3x3xbf16>, tensor<1x3xi32>, tensor<i32>) -> tensor<1x3xbf16>

  // NATIVE: "tf.FloorMod"
  // NATIVE: "tf.Slice"(%arg2
  %2 = "tf.DTensorAllScatter"(%b) {input_layout = #whole, output_layout = #sharded} : (tensor<3x3xbf16>) -> tensor<3x1xbf16>

  // NATIVE: "tf.CollectiveAllToAllV2"
  // TYPES: "tf.Imag"(%arg3)
  // TYPES-COUNT-2: "tf.DTensorAllToAll"{{.*}} -> tensor<1x3xf32>
  // TYPES-NEXT: "tf.Complex"
  %3 = "tf.DTensorAllToAll"(%c) {input_layout = #sharded, output_layout = #moved} : (tensor<3x1xcomplex<f32>>) -> tensor<1x3xcomplex<f32>>
  return
}
