"""Partitions a program, runs it on virtual devices, and compares it with the unsharded run."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import Error, describe_location
from dtensor_dialect.syntax import bytecode_of
from dtensor_dialect.walk import ops_named
from dtensor_lower._parse import copy_of
from dtensor_lower._pass_manager import PassManager
from dtensor_lower.runtime import jobs, shards
from dtensor_lower.runtime.arrays import dtype_of
from dtensor_lower.runtime.isolation import call_isolated
from dtensor_passes.spmd.graph import Node, Region, Value
from dtensor_passes.spmd.probes import Placed, Probe, Prober
from dtensor_passes.spmd.read.unshard import as_dict, unshard
from dtensor_passes.spmd.rules.rule import Choice
from dtensor_passes.spmd.spmd_partition import SpmdPartition

_NOT_REPEATABLE = {f"stablehlo.{name}" for name in ("rng", "infeed", "outfeed", "send", "recv")}
_ABOUT_DEVICES = ("all_", "collective_", "reduce_scatter", "partition_id", "replica_id", "enter", "leave")
_ROOTS, _KEEP_SIGN = (
    ("sqrt", "rsqrt", "log", "power"),
    ("add", "multiply", "divide", "broadcast_in_dim", "convert", "copy"),
)
_BATCH_BYTES, _BATCH_OPS = 1 << 28, 40
_LOWER = "lower-collectives{target=stablehlo}"


@dataclass(frozen=True)
class Difference:
    """The first wrong value. `op` is None if only a result of the program is known to be wrong."""

    op: str | None
    location: str | None
    shardings: str
    device: int
    index: tuple[int, ...]
    got: Any
    want: Any

    def __str__(self) -> str:
        what = f"'{self.op}' op is the first that is wrong" if self.op else "a result is wrong, though no single op is"
        where = f"device {self.device} has {self.got} at index {list(self.index)}; expected {self.want}"
        return str(Error(f"{what} ({self.shardings}): {where}", self.location))


@dataclass(frozen=True)
class Verification:
    """`reference` says what the partitioned run was compared with. `skipped` lists what was not checked, and why."""

    devices: int
    reference: str
    checked: int
    skipped: tuple[str, ...] = ()
    difference: Difference | None = None

    @property
    def ok(self) -> bool:
        return self.difference is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = self.difference or f"ok: on {self.devices} devices, {self.checked} {self.reference}"
        return "\n".join([str(verdict), *(f"skipped: {line}" for line in self.skipped)])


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
    module = copy_of(program)

    def execute(work: list[jobs.Job]) -> list[Any]:
        return list(call_isolated(jobs.run_all, work, timeout=timeout))

    with module.context, ir.Location.unknown():
        PassManager().run(module)
        return Verifier(module, SpmdPartition(**partition_options), seed, execute, progress).run(inputs, max_bytes)


class Verifier:
    def __init__(
        self,
        module: ir.Module,
        options: SpmdPartition,
        seed: int,
        execute: Callable[[list[jobs.Job]], list[Any]],
        progress: Callable[[str], object] | None = None,
    ) -> None:
        self.module, self.options, self.seed, self.execute = module, options, seed, execute
        self.progress = progress or (lambda message: None)
        self.progress("partitioning")
        self.prober = Prober(module, options)
        self.body, self.devices = self.prober.body, self.prober.names.devices

    def run(self, inputs: Sequence[Any] | None, max_bytes: int) -> Verification:
        nodes, boundary = list(self.body.walk()), self.body.arguments + self.body.results
        too_large = sum(_bytes(value) for value in self.prober.values() if not value.depth) > max_bytes
        if too_large or any(not v.tensor.element for v in boundary) or any(n.name in _NOT_REPEATABLE for n in nodes):
            return self._op_by_op(nodes, max_bytes)
        manual = any(value.sharding.manual for value in self.prober.values())
        arrays = self._draw(self.body.arguments) if inputs is None else self._checked(inputs)
        ours = copy_of(self.module)
        PassManager().add(self.options).add(f"optimize-collectives,{_LOWER}").run(ours)
        placed = [(value, value.sharding) for value in self.body.arguments]
        theirs = copy_of(self.module)
        _drop_aliases(theirs)
        if not manual:
            unshard(theirs.operation)
            with theirs.context, theirs.operation.location:
                _keep_slices_apart(theirs)
        reference = jobs.Job(bytecode_of(theirs), [arrays], self.devices * manual, self.prober.prepared.by_shardy)
        self.progress(f"running on {self.devices} devices")
        got, want = self.execute([jobs.Job(bytecode_of(ours), _by_device(arrays, placed, self.devices)), reference])
        kind = f"of {len(self.body.results)} results match " + (
            "XLA's partitioned run" if manual else "the unsharded run"
        )
        found = self._compare([(value, value.sharding) for value in self.body.results], got, want)
        if found is None:
            blank = [
                f"result {i} is NaN throughout, with these inputs" for i, x in enumerate(want[0]) if shards.is_blank(x)
            ]
            return Verification(self.devices, kind, len(self.body.results) - len(blank), tuple(blank))
        self.progress("a result differs; looking for the first wrong op")
        culprit = None if manual else self._first_wrong(arrays)
        inside = nodes if culprit is None else [n for region in culprit[0].regions for n in region.walk()]
        difference = self._op_by_op(inside, max_bytes).difference or (culprit or found)[1]
        if culprit is None and difference is found[1]:
            difference = dataclasses.replace(difference, op=None)
        return Verification(self.devices, kind, len(self.body.results), difference=difference)

    def _first_wrong(self, arrays: list[np.ndarray]) -> tuple[Node, Difference] | None:
        probe = self.prober.all_ops()
        return self._compare(probe.outputs, *self.execute(self._jobs(probe, arrays)))

    def _op_by_op(self, nodes: Iterable[Node], max_bytes: int) -> Verification:
        """Ops that were partitioned alike are run once, and count each."""
        alike: dict[tuple[str, Choice], list[Node]] = {}
        skipped = []
        for node in nodes:
            choice = self.prober.choices.get(node)
            if why := self._why_not(node, choice, max_bytes):
                skipped.append(f"{describe_location(node.op.location) or '?'}: '{node.op.name}' op {why}")
            elif choice:
                alike.setdefault((node.name, choice), []).append(node)
        kind, checked = "ops match their unsharded forms, each run alone", 0
        for batch in _batches([(group, choice) for (_, choice), group in alike.items()]):
            self.progress(f"checking ops one at a time: {checked} of {sum(map(len, alike.values()))}")
            probes = [self.prober.one_op(group[0], choice) for group, choice in batch]
            results = self.execute([job for p in probes for job in self._jobs(p, self._draw([v for v, _ in p.inputs]))])
            for probe, got, want, (group, _) in zip(probes, results[::2], results[1::2], batch):
                if found := self._compare(probe.outputs, got, want):
                    return Verification(self.devices, kind, checked, tuple(skipped), found[1])
                checked += len(group)
        return Verification(self.devices, kind, checked, tuple(skipped))

    def _why_not(self, node: Node, choice: Choice | None, max_bytes: int) -> str | None:
        if node.name in _NOT_REPEATABLE or (choice and choice.rule.has_effects):
            return "cannot be run twice with the same result"
        if choice is None:
            whole = not node.rules and not node.regions and node.name == "stablehlo.custom_call"
            return "has no rule, and is run whole" if whole else None
        if node.name.removeprefix("stablehlo.").startswith(_ABOUT_DEVICES):
            return "has no unsharded form"
        size = sum(map(_bytes, node.operands + node.results))
        shard = sum(
            v.tensor.shard_bytes(s) for v, s in zip(node.operands + node.results, choice.operands + choice.results)
        )
        return f"needs {size} bytes, which is over the limit" if size + shard * self.devices > max_bytes else None

    def _jobs(self, probe: Probe, arrays: list[np.ndarray]) -> list[jobs.Job]:
        assert probe.whole
        PassManager.parse(_LOWER).run(probe.sharded)
        sharded = jobs.Job(bytecode_of(probe.sharded), _by_device(arrays, probe.inputs, self.devices))
        return [sharded, jobs.Job(bytecode_of(probe.whole), [arrays])]

    def _compare(self, outputs: list[Placed], got: Any, want: Any) -> tuple[Node, Difference] | None:
        """Both are indexed [device][output]; `want` has one device."""
        for index, (value, sharding) in enumerate(outputs):
            mismatch = shards.first_mismatch([row[index] for row in got], sharding, _trimmed(want[0][index], value))
            if mismatch and (node := value.node):
                choice, describe = self.prober.choices.get(node), self.prober.names.describe
                given = choice.operands if choice else [operand.sharding for operand in node.operands]
                text = f"operands {', '.join(map(describe, given))}; result {describe(sharding)}"
                return node, Difference(node.op.name, describe_location(node.op.location), text, *mismatch)
        return None

    def _draw(self, values: Sequence[Value]) -> list[np.ndarray]:
        """Floats are small enough not to overflow, and integers range over the sizes that they may index."""
        rng, arrays = np.random.default_rng(self.seed), []
        roots = _under_a_root(self.body)
        limit = min(max((size for value in values for size in value.shape), default=8), 100)
        for value in values:
            dtype, scale = dtype_of(value.tensor.element), 1 / math.sqrt(max(value.shape[-2:], default=1) or 1)
            if not shards.is_inexact(dtype):
                drawn: Any = rng.integers(0, 2 if dtype == np.bool_ else max(limit, 2), value.shape)
            else:
                drawn = rng.standard_normal(value.shape, np.float32) * scale
                drawn = drawn + 1j * rng.standard_normal(value.shape) * scale if dtype.kind == "c" else drawn
            arrays.append(np.asarray(np.abs(drawn) if value in roots else drawn).astype(dtype))
        return arrays

    def _checked(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        arguments = self.body.arguments
        if len(inputs) != len(arguments):
            raise Error(f"the program has {len(arguments)} arguments, but {len(inputs)} inputs were given")
        arrays = [np.asarray(array).astype(dtype_of(value.tensor.element)) for array, value in zip(inputs, arguments)]
        for index, (array, value) in enumerate(zip(arrays, arguments)):
            if array.shape != value.shape:
                raise Error(f"input {index} has shape {list(array.shape)}; expected {list(value.shape)}")
        return arrays


def _under_a_root(body: Region) -> set[Value]:
    """Values that reach a root or logarithm with their sign, such as an optimiser's second moments."""
    found: set[Value] = set()
    for node in reversed(list(body.walk())):
        name = node.name.removeprefix("stablehlo.")
        if name in _ROOTS or (
            name in _KEEP_SIGN and node.results[0] in found and len(set(node.operands)) == len(node.operands)
        ):
            found.update(node.operands[:1] if name in _ROOTS else node.operands)
    return found


def _drop_aliases(module: ir.Module) -> None:
    """XLA refuses to alias an argument with a result that is sharded differently; we only drop the alias."""
    for function in ops_named(module, ("func.func",)):
        if listed := function.attributes.get("arg_attrs"):
            kept = ({name: a for name, a in as_dict(one).items() if name != "tf.aliasing_output"} for one in listed)
            with module.context:
                function.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(one) for one in kept])


def _keep_slices_apart(module: ir.Module) -> None:
    """XLA merges a dynamic slice with the one before it, and then clamps offsets past the end wrongly."""
    for op in ops_named(module, ("stablehlo.dynamic_slice", "stablehlo.gather")):
        x, ip = op.operands[0], ir.InsertionPoint(op)
        op.operands[0] = ir.Operation.create("stablehlo.optimization_barrier", [x.type], [x], ip=ip).result


def _trimmed(array: Any, value: Value) -> Any:
    """XLA's own partitioned run gives uneven results with their padding."""
    return array if isinstance(array, list) else array[(*map(slice, value.shape), ...)]


def _bytes(value: Value) -> int:
    return math.prod(value.shape) * value.tensor.itemsize


def _batches(ops: list[tuple[list[Node], Choice]]) -> Iterator[list[tuple[list[Node], Choice]]]:
    batch, size = [], 0
    for group, choice in ops:
        batch.append((group, choice))
        size += sum(map(_bytes, group[0].operands + group[0].results))
        if size > _BATCH_BYTES or len(batch) == _BATCH_OPS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _by_device(arrays: Sequence[np.ndarray], inputs: Sequence[Placed], devices: int) -> list[list[np.ndarray]]:
    columns = [shards.split(array, sharding) for array, (_, sharding) in zip(arrays, inputs)]
    return [[column[device] for column in columns] for device in range(devices)]
