"""Chooses the shardings of a traced step, and partitions it."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

import dtensor_lower
from dtensor_dialect.errors import Error
from dtensor_lower.torch._calls import DRAW, name_of
from dtensor_lower.torch._export import Exported, StepBoundary, export
from dtensor_lower.torch._placements import MeshAxes, Spec, shard_shape
from dtensor_lower.torch._signature import CallSignature
from dtensor_lower.torch._trace import Trace, trace
from dtensor_passes.options import ByteSize
from dtensor_passes.spmd.spmd_partition import SpmdPartition

_NO_LOOPS = ByteSize(1 << 62)  # as the threshold of windowed einsums, since an FX graph has no loops


class PlannedStep(NamedTuple):
    """A planned step, which is the same on all ranks. The specs are those of the trace's arguments and outputs."""

    annotated: str
    per_device: str
    argument_specs: tuple[Spec, ...]
    output_specs: tuple[Spec, ...]
    bytes_per_device: int
    peak_bytes: int
    seconds: float


class TracedStep(NamedTuple):
    signature: CallSignature
    traced: Trace
    exported: Exported
    whole_outputs: bool

    @property
    def digest(self) -> str:
        """Equal for steps that compute the same from arguments that are placed alike."""
        return hashlib.sha256(repr((self.exported.text, self.exported.kernels)).encode()).hexdigest()

    @property
    def is_random(self) -> bool:
        return any(name_of(kernel.op) == DRAW for kernel in self.exported.kernels)


@dataclass
class StepPlanner:
    """What the user has asked of every plan for a model, and the programs that were planned so far."""

    mesh: MeshAxes
    memory_budget: int | None
    optimizer_states: int
    topology: str | None
    whole_outputs: bool | None
    programs: dict[tuple[str, Sequence[Spec | None]], PlannedStep] = field(default_factory=dict)

    def trace(self, model: torch.nn.Module, forward: Callable[..., Any], signature: CallSignature) -> TracedStep:
        traced, whole_outputs = trace(model, forward, signature.arguments, signature.inputs), self.whole_outputs
        if whole_outputs is None:  # Beside a loss the other outputs are seldom read, so gathering them is a waste.
            has_loss = any(not x.shape and x.dtype.is_floating_point for x in traced.outputs)
            whole_outputs = not has_loss and not signature.has_dtensor_inputs
        # The module counts a parameter until its last use and its gradient from then on. Both are really there.
        stacked = 0 if self.memory_budget is None else 1 + self.optimizer_states
        boundary = StepBoundary(dict(self.mesh), signature.specs, whole_outputs, stacked)
        return TracedStep(signature, traced, export(traced, signature.arguments, boundary), whole_outputs)

    def program(self, step: TracedStep) -> PlannedStep:
        known = self.programs.get((step.exported.digest, step.signature.specs))
        if known is None:
            known = self._planned(step)
            self.programs[step.exported.digest, known.argument_specs] = known
        return known

    def _planned(self, step: TracedStep) -> PlannedStep:
        (signature, traced, exported, _), module = step, dtensor_lower.parse(step.exported.text, "<model>")
        plan = dtensor_lower.auto_shard(
            module, mesh=dict(self.mesh), memory_budget=self.memory_budget, topology=self.topology
        )
        annotated = _text_of(plan.module)
        partition = SpmdPartition(topology=self.topology, windowed_threshold=_NO_LOOPS)
        # The collectives are put in buckets later, when it is known which pass each belongs to.
        dtensor_lower.PassManager().add(partition).add("optimize-collectives{combine-bytes=0}").run(plan.module)
        entry, results = ([spec or () for spec in side] for side in (plan.in_shardings, plan.out_shardings))
        if split := [index for index, result in exported.reused.items() if entry[index] != results[result]]:
            raise Error(f"the plan splits argument {split[0]} of the step in one way, and its gradient in another")
        specs = tuple(entry[index][index in exported.stacks :] for index in range(len(signature.arguments)))
        peak = plan.peak_bytes
        for index in traced.gradients.keys() - exported.stacks.keys():
            if (argument := signature.arguments[index]).role == "parameter":
                shard = math.prod(shard_shape(argument.shape, specs[index], self.mesh)) * argument.dtype.itemsize
                peak += (1 + self.optimizer_states) * shard
        outputs = tuple(results[: len(traced.outputs)])
        return PlannedStep(annotated, _text_of(plan.module), specs, outputs, plan.bytes_per_device, peak, plan.seconds)


def _text_of(module: Any) -> str:
    return module.operation.get_asm(enable_debug_info=True)
