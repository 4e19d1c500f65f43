"""`--lower-collectives`: chooses a target for each collective, and prepares the module for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.collective import Collective
from dtensor_dialect.definitions import DEFINITIONS
from dtensor_dialect.errors import op_error, try_each, warn
from dtensor_dialect.reader import RESHARDS, find_collectives, is_tf_spelled
from dtensor_dialect.tf_spelling import OTHER_OPS
from dtensor_dialect.verifier import verify_unregistered
from dtensor_dialect.walk import all_ops, is_unused
from dtensor_passes.analysis.calls import CallGraph, functions_around, main_function
from dtensor_passes.emit.tensorflow import TfOps
from dtensor_passes.lowering.target import Target
from dtensor_passes.lowering.tensorflow.device_ids import add_device_ids
from dtensor_passes.lowering.tensorflow.host import HostTarget
from dtensor_passes.lowering.tensorflow.keys import KEYED_KERNELS, Keys, default_base
from dtensor_passes.lowering.tensorflow.tpu import TpuTarget
from dtensor_passes.options import TargetName
from dtensor_passes.registry import TARGETS

Found = list[tuple[ir.Operation, Collective]]


@dataclass(frozen=True)
class LowerCollectives:
    """Replaces dtensor.* and tf.DTensor* collectives by the kernels of a target.

        %1 = dtensor.all_reduce %0 on #dtensor.mesh<|x=2,y=4|*CPU> axes = ["x"] reduce_op = "Add" : ...
    becomes
        %1 = "tf.CollectiveReduceV2"(%0, %group_size, %group_key, %instance_key) {merge_op = "Add", ...}

    target            by default tf, or stablehlo if the mesh has no device type and `device` is not given;
                      shard is MLIR's own dialect of that name
    device            for target=tf, instead of the mesh's device type; a mesh without one is on cpu
    nccl              GPUs use NCCL, which has a reduce-scatter
    any-ring-order    groups learn their order at run time; if false, CPUs assume that of their names
    gather            native, or fill: add up neutral fills, as TensorFlow's own lowering does
    key-base          the first group key and instance key; by default a hash of the program
    widen-bf16-above  sums and products of bf16 over more devices than this are taken in f32
    """

    target: TargetName | None = None
    device: Literal["cpu", "gpu", "tpu"] | None = None
    nccl: bool = False
    gather: Literal["native", "fill"] | None = None
    key_base: int | None = None
    widen_bf16_above: int | None = None
    any_ring_order: bool = True
    verifies_unregistered: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.key_base is not None and not 0 <= self.key_base < 1 << 31:
            raise ValueError(f"key-base is {self.key_base}; expected 0 to {(1 << 31) - 1}")

    def run(self, module: ir.Module) -> None:
        found, names = self._with_reshards_expanded(module)
        operands = {operand for op, _ in found if is_tf_spelled(op) for operand in op.operands[1:]}
        if (target := self._target(found)) in ("stablehlo", *TARGETS):
            self._to_stablehlo(module, found)
        elif target == "shard":
            from dtensor_passes.lowering.shard import ShardTarget

            shard = ShardTarget(module)
            try_each(lambda each: shard.rewrite(*each), found)
        elif target == "tf":
            self._to_tensorflow(module, found, names)
        for operand in operands:
            if is_unused(operand) and not len(operand.owner.operands):
                operand.owner.erase()

    def _with_reshards_expanded(self, module: ir.Module) -> tuple[Found, list[str]]:
        """The collectives, and the names of all ops."""
        ops = all_ops(module)
        found, names = verify_unregistered(ops), [op.name for op in ops]
        distinct = set(names)
        if left := {name for name in distinct if name in OTHER_OPS or _is_in_another_dialect(name)}:
            try_each(_check_what_is_left, (op for op, name in zip(ops, names) if name in left))
        if distinct.isdisjoint(RESHARDS):
            return found, names
        from dtensor_passes.lowering.expansion import expand_reshards

        expand_reshards(module, self._backend, self.nccl, self.gather)
        return find_collectives(module), [op.name for op in all_ops(module)]

    def _backend(self, op: ir.Operation, device_type: str | None) -> str:
        if self.target not in (None, "tf") or not (self.target or self.device or device_type):
            return "stablehlo"
        return tensorflow_device(op, self.device or device_type).lower()

    def _target(self, found: Found) -> str | None:
        if self.target or self.device:
            return self.target or "tf"
        untyped = [op for op, collective in found if not collective.device_type]
        if 0 < len(untyped) < len(found):
            raise op_error(untyped[0], "has a mesh without a device type, but other meshes have one; choose a target=")
        return "stablehlo" if untyped else "tf" if found else None

    def _to_stablehlo(self, module: ir.Module, found: Found) -> None:
        from dtensor_passes.lowering.stablehlo import StableHloTarget

        target = StableHloTarget(module, (collective.mesh for _, collective in found), self.widen_bf16_above)
        if self.target and self.target in TARGETS:
            from dtensor_passes.lowering.registered import lower_with

            lower_with(self.target, module)
            found = find_collectives(module)
        try_each(lambda each: target.rewrite(*each), found)
        target.finish()

    def _device(self, op: ir.Operation, collective: Collective) -> str:
        return tensorflow_device(op, self.device or collective.device_type)

    def _to_tensorflow(self, module: ir.Module, found: Found, names: list[str]) -> None:
        distinct, base = set(names), default_base(module, found) if self.key_base is None else self.key_base
        if any(name.startswith(("stablehlo.", "chlo.", "mhlo.")) for name in distinct):
            from dtensor_passes.lowering.tensorflow.xla_calls import wrap_stablehlo

            found = wrap_stablehlo(module, self._device(*found[0]) if found else (self.device or "cpu").upper())
        if any((graph := CallGraph(module)).calls_of.values()):
            local = ("all_scatter", "device_id")
            keyed = [op for op, c in found if c.kind not in local and self._device(op, c) != "TPU"]
            if graph.copy_for_each_call(functions_around(keyed)):  # since keys are constants
                found = find_collectives(module)
        main = main_function(module) if self.target or self.device else None
        add_device_ids(module, functions_around(op for op, _ in found) + ([] if main is None else [main]))

        keys = Keys(None if distinct.isdisjoint(KEYED_KERNELS) else module, base)
        ops, widen = TfOps(), self.widen_bf16_above
        targets: dict[str, Target] = {"TPU": TpuTarget(ops, "TPU", self.gather == "fill", widen)}
        for device in ("CPU", "GPU"):
            targets[device] = HostTarget(
                ops, device, keys, self.nccl, self.gather == "fill", widen, self.any_ring_order
            )
        try_each(lambda each: targets[self._device(*each)].rewrite(*each), found)


def _is_in_another_dialect(name: str) -> bool:
    """Than those that a program to lower usually has."""
    return name.partition(".")[0] not in ("builtin", "dtensor", "func", "stablehlo", "tf", "tf_device")


def _check_what_is_left(op: ir.Operation) -> None:
    if op.name in OTHER_OPS:
        warn(op.location, f"'{op.name}' op is left as it is; only TensorFlow's own DTensor passes handle it")
    elif str(op.attributes.get("mesh")).startswith("#dtensor"):
        meant = f"dtensor.{op.name.rpartition('.')[2]}"
        if meant in DEFINITIONS:
            raise op_error(op, f"would not be lowered; did you mean {meant}?")
        if any(name in op.attributes for name in ("axes", "groups", "pairs")):
            raise op_error(op, f"looks like a collective, but would not be lowered; expected {', '.join(DEFINITIONS)}")


def tensorflow_device(op: ir.Operation, device_type: str | None) -> str:
    device = (device_type or "CPU").upper()
    if device not in ("CPU", "GPU", "TPU"):
        raise op_error(op, f"is on devices of type {device}; expected CPU, GPU or TPU, or the option device=")
    return device
