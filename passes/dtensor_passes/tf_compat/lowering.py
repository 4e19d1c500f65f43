"""The lowering flags of TensorFlow's `dtensor-opt`: each is one part of `--lower-collectives` on `tf.DTensor*` ops."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import ClassVar

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.collective import Collective
from dtensor_dialect.edit import replace_op
from dtensor_dialect.errors import Error, op_error, try_each
from dtensor_dialect.reader import find_collectives, is_tf_spelled
from dtensor_passes.analysis.calls import CallGraph, functions_around
from dtensor_passes.emit.tensorflow import TfOps
from dtensor_passes.lowering.lower_collectives import Found, tensorflow_device
from dtensor_passes.lowering.target import Target
from dtensor_passes.lowering.tensorflow.kernels import COMPONENTS, NUMBERS
from dtensor_passes.lowering.tensorflow.keys import Keys
from dtensor_passes.tf_compat.stepwise import StagedHost, StagedTpu, copy_layout, with_operand
from dtensor_passes.tf_compat.upstream_flags import Preset


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false")


def _find(module: ir.Module, *kinds: str) -> Found:
    return [(op, c) for op, c in find_collectives(module, lenient=True) if is_tf_spelled(op) and c.kind in kinds]


class _Lowering(Preset):
    kind: ClassVar[str]

    def rewrite(self, module: ir.Module) -> None:
        found = _find(module, self.kind)
        keyed = [op for op, c in found if c.kind != "all_scatter" and c.device_type != "TPU"]
        if CallGraph(module).copy_for_each_call(functions_around(keyed)):
            found = _find(module, self.kind)
        ops, keys = TfOps(), Keys(module)
        nccl = _is_set("DTENSOR_GPU_USE_NCCL_COMMUNICATION")
        fill = not _is_set("LOWER_DTENSOR_GATHER_TO_COLLECTIVE_GATHER_V2")
        targets: dict[str, Target] = {device: StagedHost(ops, device, keys, nccl, fill) for device in ("CPU", "GPU")}
        targets["TPU"] = StagedTpu(ops, "TPU", fill_gather=True)
        try_each(lambda each: targets[tensorflow_device(each[0], each[1].device_type)].rewrite(*each), found)


@dataclass(frozen=True)
class AllReduceLowering(_Lowering):
    """Lowers tf.DTensorAllReduce."""

    kind = "all_reduce"


@dataclass(frozen=True)
class AllGatherLowering(_Lowering):
    """Lowers tf.DTensorAllGather to a neutral fill and a tf.DTensorAllReduce; or, on CPU and GPU with
    LOWER_DTENSOR_GATHER_TO_COLLECTIVE_GATHER_V2=1, to tf.CollectiveGatherV2."""

    kind = "all_gather"


@dataclass(frozen=True)
class AllScatterLowering(_Lowering):
    """Lowers tf.DTensorAllScatter."""

    kind = "all_scatter"


@dataclass(frozen=True)
class AllToAllLowering(_Lowering):
    """Lowers tf.DTensorAllToAll."""

    kind = "all_to_all"


@dataclass(frozen=True)
class ReduceScatterLowering(_Lowering):
    """Lowers tf.DTensorReduceScatter to a kernel on TPU, and on GPU with DTENSOR_GPU_USE_NCCL_COMMUNICATION=1;
    elsewhere to tf.DTensorAllReduce and tf.DTensorAllScatter."""

    kind = "reduce_scatter"


def _replace(op: ir.Operation, result: ir.Value) -> None:
    copy_layout(op, result)
    replace_op(op, [result])


def _run_in(ops: TfOps, op: ir.Operation, element: str, reduce_op: str | None = None) -> None:
    """Casts the operand of a collective to `element`, and its result back."""
    ops.before(op)
    x = op.operands[0]
    result = with_operand(ops, op, ops.convert(x, ir.Type.parse(element)), reduce_op)
    _replace(op, ops.convert(result, x.type.element_type))


@dataclass(frozen=True)
class CollectiveTypeLowering(Preset):
    """Casts booleans to i32 and narrow integers to i64 (i32 on TPU) around tf.DTensor* collectives, and splits complex
    numbers into their parts. The lowering flags convert whatever else a kernel lacks."""

    def rewrite(self, module: ir.Module) -> None:
        ops = TfOps()
        for op, collective in _find(module, "all_reduce", "reduce_scatter", "all_gather", "all_to_all"):
            element = str(op.operands[0].type.element_type)
            if element in COMPONENTS:
                self._split(ops, op, collective, ir.Type.parse(COMPONENTS[element]))
            elif element == "i1":
                _run_in(ops, op, "i32", {"Any": "Max", "All": "Min"}.get(collective.reduce_op or ""))
            elif element in NUMBERS and NUMBERS[element].kind != "float" and NUMBERS[element].bits < 32:
                _run_in(ops, op, "i32" if collective.device_type == "TPU" else "i64")

    def _split(self, ops: TfOps, op: ir.Operation, collective: Collective, part: ir.Type) -> None:
        if collective.reduce_op == "Mul":
            raise op_error(op, "is a complex product, which cannot be taken part by part; use --lower-collectives")
        ops.before(op)
        parts = [ops.to(name, part, op.operands[0]) for name in ("Real", "Imag")]
        _replace(op, ops.typed("Complex", op.result.type, [with_operand(ops, op, x) for x in parts]))


@dataclass(frozen=True)
class MixedPrecisionReduce(Preset):
    """Reduces bf16 in f32 in groups larger than DTENSOR_REDUCE_IN_BFLOAT16_MAX_GROUP_SIZE, which defaults to 8."""

    def rewrite(self, module: ir.Module) -> None:
        variable = "DTENSOR_REDUCE_IN_BFLOAT16_MAX_GROUP_SIZE"
        try:
            limit = int(os.environ.get(variable) or 8)
        except ValueError:
            raise Error(f"{variable} is {os.environ[variable]!r}; expected an integer") from None
        ops = TfOps()
        for op, collective in _find(module, "all_reduce", "reduce_scatter"):
            if collective.groups.size > limit and isinstance(op.operands[0].type.element_type, ir.BF16Type):
                _run_in(ops, op, "f32")
