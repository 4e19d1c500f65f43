"""Partitions a program, runs it on virtual devices, and compares it with the unsharded run."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import Error
from dtensor_dialect.limits import MAX_RUN_DEVICES
from dtensor_dialect.syntax import bytecode_of
from dtensor_lower._parse import copy_of
from dtensor_lower._pass_manager import PassManager
from dtensor_lower.runtime import shards
from dtensor_lower.runtime.isolation import call_isolated
from dtensor_lower.runtime.jobs import Execute, Job, run_all
from dtensor_passes.analysis.calls import main_function
from dtensor_passes.options import with_keywords
from dtensor_passes.spmd.graph import Value
from dtensor_passes.spmd.restructure.memory.nodes import AGAIN
from dtensor_passes.spmd.spmd_partition import SpmdPartition

from .compare import Expected, first_mismatch, why_blank
from .inputs import checked_inputs
from .outcome import Difference, Verification
from .reference import has_manual_regions, make_reference, why_no_reference
from .single_ops import SingleOps, total_bytes, why_not_comparable
from .tolerance import loses_negative_zeros, result_tolerances

_REWRITTEN = (
    "the partitioner's rewrites, as for a pipeline or a budget, which only a run of the whole program can check"
)


def verify(
    program: str | bytes | ir.Module,
    *,
    inputs: Sequence[Any] | None = None,
    seed: int = 0,
    max_bytes: int = 4 << 30,
    timeout: float = 600,
    progress: Callable[[str], object] | None = None,
    **partition_options: Any,
) -> Verification:
    """Checks the partitioned program against the unsharded one, with NaN in all padding.

    `inputs` are global arrays, drawn from `seed` by default. A program whose values take more than
    `max_bytes` together, or that cannot be run twice, is checked one op at a time. The other keywords
    are the options of `spmd-partition`.
    """
    options, module = with_keywords(SpmdPartition, partition_options), copy_of(program)

    def execute(jobs: list[Job]) -> list[Any]:
        return list(call_isolated(run_all, jobs, timeout=timeout))

    with module.context, ir.Location.unknown():
        PassManager().run(module)
        if entry := main_function(module):  # XLA runs `@main`, but the only public function may have any name.
            entry.op.attributes["sym_name"] = ir.StringAttr.get("main")
        return Verifier(module, options, seed, execute, progress).run(inputs, max_bytes)


class Verifier:
    """Checks one module, in its context. `execute` runs jobs, in this process or in another."""

    def __init__(
        self,
        module: ir.Module,
        options: SpmdPartition,
        seed: int,
        execute: Execute,
        progress: Callable[[str], object] | None = None,
    ) -> None:
        self._module, self._options, self._execute = module, options, execute
        self._progress = progress or (lambda message: None)
        self._progress("partitioning")
        self._ops = ops = SingleOps(module, options, seed, execute, self._progress)
        if ops.devices > MAX_RUN_DEVICES:
            message = f"the program has {ops.devices} devices; at most {MAX_RUN_DEVICES} can be run"
            raise Error(message, module.operation.location)
        # A manual region has no unsharded meaning, so XLA's own partitioned run is the reference.
        self._is_manual = has_manual_regions(module)

    def run(self, inputs: Sequence[Any] | None, max_bytes: int) -> Verification:
        if why := why_no_reference(self._module):
            return Verification(self._ops.devices, "", 0, (why,))
        body = self._ops.body
        arrays = None if inputs is None else checked_inputs(inputs, body.arguments)
        too_large = total_bytes(value for value in self._ops.values if not value.depth) > max_bytes
        has_tokens = any(value.tensor.is_token for value in body.arguments + body.results)
        if too_large or has_tokens or any(map(why_not_comparable, body.walk())):
            result = self._ops.check_alone(body.walk(), max_bytes)
            is_rewritten = any(node.is_built or AGAIN in node.edits for node in body.walk())
            return dataclasses.replace(result, skipped=result.skipped + (_REWRITTEN,) * is_rewritten)
        return self._check_whole(arrays, max_bytes)

    def _check_whole(self, arrays: list[np.ndarray] | None, max_bytes: int) -> Verification:
        ops, results = self._ops, self._ops.body.results
        reference = copy_of(self._module)
        make_reference(reference, keep_shardings=self._is_manual)
        partitioned = copy_of(self._module)
        pipeline = PassManager().add(self._options).add("optimize-collectives,lower-collectives{target=stablehlo}")
        pipeline.run(partitioned)
        # XLA's partitioner adds 0.0 to values that it moves, and so does whoever makes a value unreduced.
        is_unreduced = any(value.bound and value.sharding.partial for value in ops.values)
        any_zero = self._is_manual or is_unreduced or loses_negative_zeros(partitioned)
        tolerances = result_tolerances(reference, any_zero)
        if arrays is None:
            arrays = ops.draw(ops.body.arguments, tolerances)
        theirs = Job(bytecode_of(reference), [arrays], ops.devices if self._is_manual else 0, ops.by_shardy)
        shardings = [value.sharding for value in ops.body.arguments]
        ours = Job(bytecode_of(partitioned), shards.split_all(arrays, shardings, ops.devices))
        self._progress(f"running on {ops.devices} devices")
        got, (want,) = self._execute([ours, theirs])

        source = "XLA's partitioned run" if self._is_manual else "the unsharded run"
        compared, skipped = f"of {len(results)} results match {source}", []
        for index, (value, by_device, tolerance) in enumerate(zip(results, zip(*got), tolerances, strict=True)):
            expected = _without_padding(want[index], value)
            if mismatch := first_mismatch(by_device, value.sharding, expected, tolerance):
                wrong_result = dataclasses.replace(ops.describe(value, value.sharding, mismatch).difference, op=None)
                difference = self._first_wrong_op(arrays, any_zero, max_bytes) or wrong_result
                return Verification(ops.devices, compared, len(results), difference=difference)
            if why := why_blank(expected):
                skipped.append(f"result {index} {why}")
        return Verification(ops.devices, compared, len(results) - len(skipped), tuple(skipped))

    def _first_wrong_op(self, arrays: list[np.ndarray], any_zero: bool, max_bytes: int) -> Difference | None:
        self._progress("a result differs; looking for the first wrong op")
        if (wrong := self._ops.first_wrong(arrays, any_zero)) is None:
            return self._ops.check_alone(self._ops.body.walk(), max_bytes).difference
        inside = [node for region in wrong.node.regions for node in region.walk()]
        return self._ops.check_alone(inside, max_bytes).difference or wrong.difference


def _without_padding(want: Expected, value: Value) -> Expected:
    """XLA's own partitioned run gives uneven results with their padding."""
    return want if isinstance(want, list) else np.asarray(want[tuple(map(slice, value.shape))])
