"""Programs that show what the partitioner made of each op, for finding the first one that is wrong."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import diagnostics_to
from dtensor_dialect.sharding import Sharding

from .decide.choose import make_choice
from .graph import Node, Region, Value
from .materialize.engine import Engine
from .materialize.ops import emit_op
from .materialize.site import Site
from .read.prepare import prepare
from .rules.rule import Choice
from .spmd_partition import SpmdPartition

Placed = tuple[Value, Sharding]


@dataclass(frozen=True)
class Probe:
    """A per-device module, and the module that computes the same values unsharded, if there is one."""

    sharded: ir.Module
    whole: ir.Module | None
    inputs: list[Placed]
    outputs: list[Placed]


class Prober:
    """Partitions a program's entry function once, and remembers what was chosen for each op."""

    def __init__(self, module: ir.Module, options: SpmdPartition) -> None:
        self.options, self.prepared = options, prepare(module, options.num_partitions)
        self.names = self.prepared.annotations
        entries = options.read(self.prepared)
        self.body = next((e for e in entries if e.node.op.attributes["sym_name"].value == "main"), entries[0]).body
        self.choices: dict[Node, Choice | None] = {}
        self._everything = self._run(self.body)

    def values(self) -> Iterator[Value]:
        yield from self.body.arguments
        for node in self.body.walk():
            yield from node.results
            yield from (argument for region in node.regions for argument in region.arguments)

    @contextlib.contextmanager
    def _function(self, inputs: Sequence[Placed]) -> Iterator[tuple[ir.Module, Engine, list[ir.Value]]]:
        """A module whose `@main` takes `inputs`, and returns what is put into the list meanwhile."""
        module, source = ir.Module.create(), self.prepared.module
        module.operation.attributes["mhlo.num_partitions"] = ir.Attribute.parse(f"{self.names.devices} : i32")
        name = {"sym_name": ir.StringAttr.get("main")}
        function = ir.Operation.create(
            "func.func", [], [], name, regions=1, ip=ir.InsertionPoint(module.body)
        ).operation
        types = [value.tensor.shard(sharding) for value, sharding in inputs]
        block = ir.Block.create_at_start(function.regions[0], types, [source.location] * len(types))
        for (value, sharding), x in zip(inputs, block.arguments):
            value.copies = {sharding: x}
        returned: list[ir.Value] = []
        with diagnostics_to(lambda diagnostic: None):
            yield module, self.options.engine(self.prepared, block, self._observe), returned
        ir.Operation.create("func.return", [], returned, ip=ir.InsertionPoint(block))
        function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, [x.type for x in returned]))

    def _observe(self, node: Node, choice: Choice | None) -> None:
        self.choices.setdefault(node, choice)

    def _run(self, body: Region) -> Probe:
        inputs = [(value, value.sharding) for value in body.arguments]
        with self._function(inputs) as (module, engine, returned):
            engine.run(body)
            seen = [
                v for node in body.nodes if node in self.choices for v in node.results if v.copies and v.tensor.element
            ]
            outputs = [(value, next(iter(value.copies))) for value in seen]
            returned += [value.copies[sharding] for value, sharding in outputs]
        return Probe(module, None, inputs, outputs)

    def all_ops(self) -> Probe:
        """The program, returning the result of each op outside loops and branches. It must have no manual values."""
        values = list(self.values())
        kept, probe = [(value.sharding, value.bound) for value in values], self._everything
        for value in values:
            value.sharding, value.bound, value.copies, value.cause = _whole(value), False, {}, None
        with self._function([(value, value.sharding) for value in self.body.arguments]) as (whole, engine, returned):
            engine.run(self.body)
            returned += [engine.get(value, value.sharding, value.node) for value, _ in probe.outputs if value.node]
        del whole.operation.attributes["mhlo.num_partitions"]
        for value, (sharding, bound) in zip(values, kept):
            value.sharding, value.bound = sharding, bound
        return Probe(probe.sharded, whole, probe.inputs, probe.outputs)

    def one_op(self, original: Node, choice: Choice) -> Probe:
        """One op on its own. Operands that are constants stay so, since a rule may rely on them."""
        node = copy.copy(original)
        node.operands = [v if v.depth else Value(v.tensor, s) for v, s in zip(node.operands, choice.operands)]
        unsplit = make_choice(node, choice.rule, choice.rule.legal([()] * len(choice.axes)))
        modules, inputs = [], []
        for way in (unsplit, choice):
            for value in node.operands:
                _forget(value)
            inputs = [(v, s) for v, s in zip(node.operands, way.operands) if not v.depth]
            with self._function(inputs) as (module, engine, returned):
                operands = engine.get_all(node.operands, way.operands, node)
                returned += emit_op(Site(engine.b, self.names, node, way, operands))
            modules.append(module)
        del modules[0].operation.attributes["mhlo.num_partitions"]
        return Probe(modules[1], modules[0], inputs, list(zip(node.results, choice.results)))


def _whole(value: Value) -> Sharding:
    return Sharding.replicated(value.sharding.devices, len(value.shape))


def _forget(value: Value) -> None:
    if value.copies:
        value.copies = {}
        for operand in value.node.operands if value.node and value.depth else ():
            _forget(operand)
