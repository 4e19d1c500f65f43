"""From the module that JAX has lowered to the one that XLA gets in its place."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import dtensor_lower
from dtensor_dialect._jaxlib import ir, make_context
from dtensor_dialect.edit import SIGNATURE, edited_signature
from dtensor_dialect.errors import Error
from dtensor_dialect.replica_groups import device_counts
from dtensor_dialect.syntax import parse_mlir
from dtensor_dialect.walk import ops_named
from dtensor_lower.jax._callbacks import Inspection, resolve_callbacks
from dtensor_lower.jax._calls import PinnedCall, pin_calls, restore_calls
from dtensor_lower.jax._internals import Target, platform_of
from dtensor_lower.jax._planned_module import Recorded, make_plannable
from dtensor_lower.jax._wrap import wrap
from dtensor_passes.machine.presets import preset_for
from dtensor_passes.machine.this_host import memory_of_this_host
from dtensor_passes.machine.topology import Topology
from dtensor_passes.options import checked_keywords
from dtensor_passes.spmd.read.annotations import HLO
from dtensor_passes.spmd.spmd_partition import SpmdPartition

_PER_SHARD_BITS = "xla_tpu_spmd_rng_bit_generator_unsafe"


@dataclass(frozen=True)
class Compiler:
    """The passes with their options. JAX's modules come as bytecode, and are never changed."""

    partition_options: Mapping[str, Any] = field(default_factory=dict)
    plan: Recorded | None = None
    """If there is one, it is followed without a search."""
    platform: str | None = None
    """That of the devices on which the plan is to run, once they are known."""

    @staticmethod
    def of(partition_options: Mapping[str, Any]) -> Compiler:
        """Checks the options at once. Later a mistake in them would only make each program fall back to XLA."""
        options = checked_keywords(SpmdPartition, partition_options)
        Topology.load(SpmdPartition(**options).topology)
        return Compiler(options)

    def for_target(self, target: Target) -> Compiler:
        """With the options that the user left open taken from the devices, and from XLA's flags."""
        implied: dict[str, Any] = {}
        if topology := _preset_for(target.devices):
            implied["topology"] = topology
        if target.devices and all(device.platform in ("cpu", "gpu") for device in target.devices):
            implied["random_bits"] = "philox"
        elif _has_flag(target, _PER_SHARD_BITS):
            implied["random_bits"] = "per-shard"
        options = {**implied, **self.partition_options}
        if "memory_budget" in options and (share := _host_memory_for(target.devices)):
            options.setdefault("host_budget", Topology.load(options.get("topology")).host_room_with(share))
        platform = platform_of(target.devices[0]) if self.plan and target.devices else None
        return dataclasses.replace(self, partition_options=options, platform=platform)

    def has_work_in(self, module: ir.Module) -> bool:
        """On one device there is nothing to partition, but a plan is checked, and a budget may rewrite a step."""
        if device_counts(module)[1] > 1 or self.plan is not None:
            return True
        has_budget = self.partition_options.get("memory_budget") is not None
        return has_budget and bool(ops_named(module, ("stablehlo.dot_general", "stablehlo.convolution")))

    def global_module(self, bytecode: bytes) -> ir.Module:
        """The annotated program with global shapes."""
        return self._read(bytecode, self.plan is not None)[0]

    def module_to_plan(self, bytecode: bytes, annotated: Sequence[bool]) -> ir.Module:
        """The program that a plan is for. Only the arguments that are `annotated` keep their shardings."""
        return self._read(bytecode, True, annotated)[0]

    def partitioned(self, bytecode: bytes) -> ir.Module:
        """A module with the signature of JAX's, in which nothing is left to partition."""
        module, inspections, pinned = self._read(bytecode, True)
        with module.context, ir.Location.unknown():
            manager = dtensor_lower.PassManager().add(SpmdPartition(**self.partition_options), "spmd-partition")
            if pinned:
                manager.add(lambda module: restore_calls(module, pinned), "restore-calls")
            manager.add("optimize-collectives,lower-collectives{target=stablehlo}")
            if device_counts(module)[1] > 1:  # XLA knows no manual regions on one device.
                manager.add(lambda module: wrap(module, inspections), "wrap")
            manager.run(module)
        return module

    def _read(
        self, bytecode: bytes, pins_calls: bool, annotated: Sequence[bool] | None = None
    ) -> tuple[ir.Module, list[Inspection], list[PinnedCall]]:
        module = parse_mlir(bytecode, make_context("<jax>"))
        devices = module.operation.attributes["mhlo.num_partitions"].value
        if (asked := self.partition_options.get("num_partitions")) not in (None, devices):
            raise Error(f"num_partitions is {asked}, but JAX runs the program on {devices} devices")
        with module.context, ir.Location.unknown():
            if devices > 1 and not any(op.operation.name == "sdy.mesh" for op in module.body):
                _leave_boundary_open(ir.SymbolTable(module.operation)["main"].operation)
            if (annotated := self.plan.annotated if self.plan else annotated) is not None:
                make_plannable(module, annotated)  # first, so that callbacks see what they saw when it was planned
            inspections, pinned = resolve_callbacks(module), pin_calls(module) if pins_calls else []
            if self.plan:
                self.plan.write_into(module, self.platform)
        return module, inspections, pinned


def _preset_for(devices: Sequence[Any]) -> str | None:
    """JAX gives the same `slice_index` to the GPUs that NVLink joins, and to the TPUs of one slice."""
    hosts, slices = ([getattr(device, name, 0) for device in devices] for name in ("process_index", "slice_index"))
    return preset_for(devices[0].device_kind, hosts, slices) if devices else None


def _host_memory_for(devices: Sequence[Any]) -> float | None:
    """What each has, if all are accelerators of this process. Several processes must plan alike on any hosts."""
    import jax

    if not devices or devices[0].platform == "cpu" or not set(devices) <= set(jax.local_devices()):
        return None
    return memory_of_this_host() / len(jax.local_devices())


def _has_flag(target: Target, name: str) -> bool:
    """Whether XLA would see this boolean flag as set. libtpu has a variable of its own, which only TPUs read."""
    is_tpu = any(device.platform == "tpu" for device in target.devices[:1])
    flags = " ".join(os.environ.get(variable, "") for variable in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")[: 1 + is_tpu])
    settings = [value or "true" for value in re.findall(rf"--{name}\b(?:=(\w+))?", flags)]
    return str(target.flags.get(name, settings[-1] if settings else "")).lower() in ("true", "1")


def _leave_boundary_open(main: ir.Operation) -> None:
    """With Shardy off, what JAX does not annotate is left to propagation; in a file it would be replicated."""
    for key in SIGNATURE:
        with edited_signature(main, key) as listed:
            for attributes in listed:
                attributes.setdefault(HLO, ir.StringAttr.get("{unknown}"))
