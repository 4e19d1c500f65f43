module attributes {mhlo.num_partitions = 8 : i32} {
  func.func @main(%arg0: tensor<8x8xf32> {dtensor.global_shape = array<i64: 16, 32>, dtensor.sharding = "{devices=[2,4]<=[8]}"}, %arg1: tensor<8x8xf32> {dtensor.global_shape = array<i64: 32, 8>, dtensor.sharding = "{devices=[4,1,2]<=[2,4]T(1,0) last_tile_dim_replicate}"}) -> (tensor<16x8xf32> {dtensor.global_shape = array<i64: 16, 8>, dtensor.sharding = "{replicated}"}, tensor<2x32xf32> {dtensor.global_shape = array<i64: 16, 32>, dtensor.sharding = "{devices=[8,1]<=[8]}"}) {
    %0 = stablehlo.dot %arg0, %arg1 : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    %1 = "dtensor.all_reduce"(%0) {axes = ["model"], mesh = #dtensor.mesh<|data=2,model=4|>, reason = "dot contracts a dimension sharded on \22model\22", reduce_op = "Add"} : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %2 = "dtensor.all_gather"(%1) {axes = ["data"], dim = 0 : i64, mesh = #dtensor.mesh<|data=2,model=4|>, reason = "dot contracts a dimension sharded on \22model\22"} : (tensor<8x8xf32>) -> tensor<16x8xf32>
    %3 = "dtensor.all_to_all"(%arg0) {axes = ["model"], concat_dim = 1 : i64, mesh = #dtensor.mesh<|data=2,model=4|>, reason = "the result must be sharded as [{\22data\22, \22model\22}, {}], but is computed sharded as [{\22data\22}, {\22model\22}]", split_dim = 0 : i64} : (tensor<8x8xf32>) -> tensor<2x32xf32>
    return %2, %3 : tensor<16x8xf32>, tensor<2x32xf32>
  }
}
