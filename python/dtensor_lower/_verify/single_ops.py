"""Checks of single ops: to name the first wrong one, and for programs that cannot be run whole."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.sharding import Sharding
from dtensor_dialect.syntax import bytecode_of
from dtensor_lower._pass_manager import PassManager
from dtensor_lower.runtime import shards
from dtensor_lower.runtime.jobs import Execute, Job
from dtensor_passes.spmd.graph import Node, Value
from dtensor_passes.spmd.probes import Probe, Prober
from dtensor_passes.spmd.rules.rule import Choice
from dtensor_passes.spmd.spmd_partition import SpmdPartition

from .compare import Mismatch, first_mismatch, why_blank
from .inputs import drawn_inputs, under_a_root
from .outcome import Difference, Verification
from .tolerance import Tolerance, loses_negative_zeros, result_tolerances

_NOT_REPEATABLE = {f"stablehlo.{name}" for name in ("rng", "infeed", "outfeed", "send", "recv")}
_PYTHON_CALLBACK = re.compile(r"xla_\w*python_\w*callback")
_ABOUT_DEVICES = ("all_", "collective_", "reduce_scatter", "partition_id", "replica_id")
_BATCH_BYTES, _BATCH_OPS = 1 << 28, 40
_ALONE = "ops match their unsharded forms, each run alone"


class WrongOp(NamedTuple):
    node: Node
    difference: Difference


class _Alike(NamedTuple):
    """Ops of one kind that were partitioned in the same way. Only the first is run."""

    nodes: list[Node]
    choice: Choice


class SingleOps:
    """A program's graph, and checks of what the partitioner made of each op. Nothing else here uses the `Prober`."""

    def __init__(
        self, module: ir.Module, options: SpmdPartition, seed: int, execute: Execute, progress: Callable[[str], object]
    ) -> None:
        self._prober = prober = Prober(module, options)
        self._seed, self._execute, self._progress = seed, execute, progress
        self.body, self.devices, self.by_shardy = prober.body, prober.names.devices, prober.plan.graph.by_shardy
        self.values = list(prober.values())
        self._positive = under_a_root(self.body)
        self._sorts = any(node.name == "stablehlo.sort" for node in self.body.walk())

    def draw(self, values: Sequence[Value], tolerances: Sequence[Tolerance]) -> list[np.ndarray]:
        """Seeded inputs. They have zeros unless arithmetic might divide by them, or a sort order them as it likes."""
        with_zeros = not self._sorts and all(tolerance == Tolerance() for tolerance in tolerances)
        return drawn_inputs(values, self._seed, self._positive, with_zeros)

    def first_wrong(self, arrays: list[np.ndarray], any_zero: bool) -> WrongOp | None:
        """Runs the program again, with the result of every op outside loops and branches exposed.

        None also if the graph has no unsharded form, because its values are manual or its rows lie in slots.
        """
        is_pinned = any(choice.rule.pinned for choice in self._prober.choices.values())
        if is_pinned or any(value.sharding.manual for value in self.values):
            return None
        probe = self._prober.all_ops()
        got, want = self._execute(self._jobs(probe, arrays))
        return self._compare(probe, _tolerances(probe, any_zero), got, want)

    def check_alone(self, nodes: Iterable[Node], max_bytes: int) -> Verification:
        """Runs each op on operands of its own."""
        groups, skipped = self._group(nodes, max_bytes)
        checked, total = 0, sum(len(group.nodes) for group in groups)
        for batch in _batches(groups):
            self._progress(f"checking ops one at a time: {checked} of {total}")
            probes = [self._prober.one_op(group.nodes[0], group.choice) for group in batch]
            jobs = []
            for probe in probes:
                jobs += self._jobs(probe, self.draw([value for value, _ in probe.inputs], _tolerances(probe)))
            results = self._execute(jobs)
            for group, probe, got, want in zip(batch, probes, results[::2], results[1::2]):
                if wrong := self._compare(probe, _tolerances(probe), got, want):
                    return Verification(self.devices, _ALONE, checked, tuple(skipped), wrong.difference)
                blanks = [why_blank(array) for array in want[0]]
                if all(blanks):
                    why = f"has a result that {blanks[0]}" if blanks else "has no result"
                    skipped += [_skipped(node, why) for node in group.nodes]
                else:
                    checked += len(group.nodes)
        return Verification(self.devices, _ALONE, checked, tuple(skipped))

    def describe(self, value: Value, sharding: Sharding, mismatch: Mismatch) -> WrongOp:
        """Blames the op that computes `value`."""
        node, spell = value.node, self._prober.names.describe
        assert node
        choice = self._prober.choices.get(node)
        operands = choice.operands if choice else [operand.sharding for operand in node.operands]
        shardings = f"operands {', '.join(map(spell, operands))}; result {spell(sharding)}"
        return WrongOp(node, Difference(node.op_name, node.location, shardings, *mismatch))

    def _group(self, nodes: Iterable[Node], max_bytes: int) -> tuple[list[_Alike], list[str]]:
        """The ops that can be run alone, and a line for each of the others."""
        groups: dict[tuple[str, Choice], _Alike] = {}
        skipped = []
        for node in nodes:
            choice = self._prober.choices.get(node)
            if why := self._why_not_alone(node, choice, max_bytes):
                skipped.append(_skipped(node, why))
            elif choice:
                groups.setdefault((node.name, choice), _Alike([], choice)).nodes.append(node)
        return list(groups.values()), skipped

    def _why_not_alone(self, node: Node, choice: Choice | None, max_bytes: int) -> str | None:
        if why := why_not_comparable(node):
            return why
        if choice and choice.rule.has_effects:
            return "cannot be run twice with the same result"
        if choice is None:
            whole = not node.rules and not node.regions and node.name == "stablehlo.custom_call"
            return "has no rule, and is run whole" if whole else None
        if choice.rule.pinned or node.name.removeprefix("stablehlo.").startswith(_ABOUT_DEVICES):
            return "has no unsharded form"
        values, shardings = node.operands + node.results, choice.operands + choice.results
        size = total_bytes(values)
        per_device = sum(value.tensor.shard_bytes(sharding) for value, sharding in zip(values, shardings))
        if size + per_device * self.devices > max_bytes:
            return f"needs {size} bytes, which is over the limit"
        return None

    def _jobs(self, probe: Probe, arrays: list[np.ndarray]) -> list[Job]:
        """The partitioned run and the unsharded one."""
        assert probe.whole
        PassManager.parse("lower-collectives{target=stablehlo}").run(probe.sharded)
        inputs = shards.split_all(arrays, [sharding for _, sharding in probe.inputs], self.devices)
        return [Job(bytecode_of(probe.sharded), inputs), Job(bytecode_of(probe.whole), [arrays])]

    def _compare(self, probe: Probe, tolerances: list[Tolerance], got: Any, want: Any) -> WrongOp | None:
        """`got` and `want` are indexed [device][output]; `want` has one device."""
        for (value, sharding), ours, theirs, tolerance in zip(probe.outputs, zip(*got), want[0], tolerances):
            if mismatch := first_mismatch(ours, sharding, theirs, tolerance):
                return self.describe(value, sharding, mismatch)
        return None


def why_not_comparable(node: Node) -> str | None:
    """Why a program with this op cannot be run twice and compared, if that is so."""
    if node.name in _NOT_REPEATABLE:
        return "cannot be run twice with the same result"
    is_custom = node.op_name == "stablehlo.custom_call"
    if is_custom and _PYTHON_CALLBACK.fullmatch(node.attributes["call_target_name"]):
        return "calls a Python function of the process that traced it"
    return None


def total_bytes(values: Iterable[Value]) -> int:
    return sum(math.prod(value.shape) * value.tensor.itemsize for value in values)


def _tolerances(probe: Probe, any_zero: bool = False) -> list[Tolerance]:
    assert probe.whole
    return result_tolerances(probe.whole, any_zero or loses_negative_zeros(probe.sharded))


def _skipped(node: Node, why: str) -> str:
    return f"{node.location or '?'}: '{node.op_name}' op {why}"


def _batches(groups: list[_Alike]) -> Iterator[list[_Alike]]:
    """As many ops as one process should run."""
    batch, size = [], 0
    for group in groups:
        batch.append(group)
        size += total_bytes(group.nodes[0].operands + group.nodes[0].results)
        if size > _BATCH_BYTES or len(batch) == _BATCH_OPS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
