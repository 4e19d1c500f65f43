"""Which ops only compute their results, and so may be moved or dropped. An unknown op may not."""

from __future__ import annotations

from dtensor_dialect.reader import KINDS

_STABLEHLO_OTHERS = """
    after_all all_gather all_reduce all_to_all async_done async_start case collective_broadcast collective_permute
    composite create_token custom_call if infeed optimization_barrier outfeed recv reduce_scatter return rng send while
"""
_TF = """
    Abs Add AddN AddV2 All Any ArgMax ArgMin BatchMatMulV2 BiasAdd BiasAddGrad BroadcastTo Cast ConcatV2 Const Conv2D
    Cos Div DivNoNan Einsum Equal Erf Exp ExpandDims Fill Floor GatherV2 Greater GreaterEqual Identity IdentityN Less
    LessEqual Log Log1p LogSoftmax LogicalAnd LogicalNot LogicalOr MatMul Max Maximum Mean Min Minimum Mul Neg NotEqual
    OneHot Pack Pad PadV2 Pow Prod RealDiv Reciprocal Relayout Relu ReluGrad Reshape Rsqrt Select SelectV2 Shape Sigmoid
    Sign Sin Slice Softmax Split SplitV Sqrt Square SquaredDifference Squeeze StopGradient StridedSlice Sub Sum Tanh
    TensorStridedSliceUpdate Tile Transpose Unpack ZerosLike
"""
_IMPURE = {"chlo.scan", *(f"stablehlo.{name}" for name in _STABLEHLO_OTHERS.split())}
_PURE = {*KINDS, "dtensor.reshard", *(f"tf.{name}" for name in _TF.split())}


def is_pure(name: str) -> bool:
    return name in _PURE or (name.startswith(("stablehlo.", "chlo.")) and name not in _IMPURE)
