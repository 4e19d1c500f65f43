"""Watches the partitioner, and ties each collective to what caused it.

A collective's location is wrapped in the name `dtensor.cause.N`. The optimiser fuses the locations of the
collectives that it merges and lowering keeps them, so each kernel still names all its causes.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.reader import KINDS, RESHARDS, reason_of
from dtensor_dialect.sharding import Sharding
from dtensor_dialect.walk import ops_named
from dtensor_passes.optimize.program import bytes_of
from dtensor_passes.spmd.graph import Node, Region, Value
from dtensor_passes.spmd.materialize.engine import Engine, Observer
from dtensor_passes.spmd.materialize.program import Entry
from dtensor_passes.spmd.read.annotations import Annotations
from dtensor_passes.spmd.read.prepare import Prepared, as_dict
from dtensor_passes.spmd.rules.rule import Choice
from dtensor_passes.spmd.spmd_partition import SpmdPartition

from .report import Work
from .source import Place, name_of, place_of
from .traffic import KERNELS
from .work import work_of

SITE = "dtensor.site"
_MOVERS = {*KERNELS, *RESHARDS, *(name for name, kind in KINDS.items() if kind not in ("all_scatter", "device_id"))}


class Reshard(NamedTuple):
    value: Value
    source: Sharding
    target: Sharding
    user: Node


class Cause(NamedTuple):
    reason: str
    place: Place
    shape: str
    operand_bytes: float
    reshard: Reshard | None


class Causes:
    """`names`, `by_shardy` and `body` are set once a program is partitioned.

    The nodes' ops are freed when the partitioner ends, so whatever is needed of them is read while it runs.
    """

    names: Annotations
    by_shardy: bool
    body: Region | None = None

    def __init__(self, input_name: str) -> None:
        self.input_name = input_name
        self.labels: dict[Value, str] = {}
        """The arguments and results of @main, in words."""
        self.sites: dict[Value, tuple[int, Place]] = {}
        """The values that an op's annotation binds, with the `SITE` of that op."""
        self.work: list[tuple[Work, ir.Block]] = []
        self._causes: list[Cause] = []
        self._claimed: set[ir.Value] = set()
        self._seen: set[ir.Value] = set()

    def of(self, kernel: ir.Operation) -> list[Cause]:
        numbers = dict.fromkeys(re.findall(r'"dtensor\.cause\.(\d+)"\(', str(kernel.location)))
        found = [self._causes[int(number)] for number in numbers if int(number) < len(self._causes)]
        return found or [self._cause(kernel, None, None)]

    def _place(self, node: Node) -> Place:
        return place_of((node.op.location, *node.calls), self.input_name)

    def begin(self, prepared: Prepared, entry: Entry) -> None:
        self.names, self.by_shardy, self.body = prepared.annotations, prepared.by_shardy, entry.body
        for node in entry.body.walk():
            if len(node.results) == 1 and node.results[0].bound and SITE in node.op.attributes:
                self.sites[node.results[0]] = int(node.op.attributes[SITE].value), self._place(node)
        function = entry.node.op
        arguments = [name_of(argument.location) for argument in function.regions[0].blocks[0].arguments]
        infos = [
            as_dict(attributes).get("jax.result_info") for attributes in function.attributes.get("res_attrs") or ()
        ]
        results = [getattr(info, "value", None) for info in infos] or [None] * len(entry.body.results)
        for role, values, names in (
            ("argument", entry.body.arguments, arguments),
            ("result", entry.body.results, results),
        ):
            for index, (value, name) in enumerate(zip(values, names)):
                says_more = name and not re.fullmatch(r"result|(result)?\[\d+\]", name)
                self.labels[value] = f"{role} {index} ({name})" if says_more else f"{role} {index}"

    def watch(self, engine: Engine, node: Node, choice: Choice | None) -> None:
        made = [x for value in node.results for x in value.copies.values()]
        self.claim(_movers_behind(made, self._seen), node)
        if choice and choice.rule.heavy:
            self.work.append((work_of(node, choice, str(self._place(node))), engine.b.ip.block))

    def watch_reshard(self, value: Value, source: Sharding, target: Sharding, user: Node, x: ir.Value) -> None:
        finishes = value.cause if set(source.partial) - set(target.partial) else None
        node = finishes or (value.node if user.op.name == "func.return" else None) or user
        self.claim(_movers_behind([x], set(value.copies.values())), node, Reshard(value, source, target, user))

    def claim(self, ops: Iterable[ir.Operation], node: Node | None = None, reshard: Reshard | None = None) -> None:
        for op in ops:
            if op.results[0] not in self._claimed:
                self._claimed.add(op.results[0])
                self._causes.append(self._cause(op, node, reshard))
                op.location = ir.Location.name(f"dtensor.cause.{len(self._causes) - 1}", op.location)

    def claim_rest(self, module: ir.Module) -> None:
        self.claim(ops_named(module, _MOVERS))

    def _cause(self, op: ir.Operation, node: Node | None, reshard: Reshard | None) -> Cause:
        place = self._place(node) if node else place_of([op.location], self.input_name)
        label = node.label if node and op.name not in KERNELS else op.name.partition(".")[2]
        reason = reason_of(op) or getattr(op.attributes.get("dtensor.reason"), "value", None)
        reason = reason or f"{label} is written in the program"
        if reshard and reshard.value in self.labels:
            reason = re.sub(r"an operand|a value", lambda _: self.labels[reshard.value], reason, count=1)
        if reshard and reshard.user.results and reshard.user.results[0] in self.labels:
            reason = reason.replace("the result", self.labels[reshard.user.results[0]], 1)
            origin = self.labels.get(reshard.value)
            reason = reason.replace("is computed", f"{origin} is" if origin else f"{label} computes it", 1)
        subject = re.search(rf"(?:^|but )(?:{re.escape(label)}|an annotation)(?= )", reason)
        cut = subject.end() if subject else len(reason)
        reason = f"{reason[:cut]} at {place.short}{reason[cut:]}"
        return Cause(reason, place, type_text(op.operands[0].type), bytes_of(op.operands[0]), reshard)


def type_text(type_: ir.Type, element: ir.Attribute | None = None) -> str:
    if not isinstance(type_, ir.RankedTensorType):
        return str(type_)
    return f"{element or type_.element_type}[{','.join(map(str, type_.shape))}]"


def _movers_behind(values: list[ir.Value], seen: set[ir.Value]) -> list[ir.Operation]:
    """The collectives that the values depend on, as far back as those already `seen`."""
    found, stack = [], list(values)
    while stack:
        if (x := stack.pop()) not in seen and isinstance(x, ir.OpResult):
            seen.add(x)
            op = x.owner.operation
            stack += op.operands
            if op.name in _MOVERS or (len(op.regions) and x.result_number == 0) or op.name == "stablehlo.while":
                found += ops_named(op, _MOVERS)
    return found


@dataclass(frozen=True)
class WatchedPartition(SpmdPartition):
    causes: Causes = field(kw_only=True)

    def read(self, prepared: Prepared) -> list[Entry]:
        entries = super().read(prepared)
        is_main = [entry.node.op.attributes["sym_name"].value == "main" for entry in entries]
        self.causes.begin(prepared, entries[is_main.index(max(is_main))])
        return entries

    def engine(self, prepared: Prepared, block: ir.Block, observer: Observer | None = None) -> Engine:
        engine: Engine = super().engine(prepared, block, lambda node, choice: self.causes.watch(engine, node, choice))
        engine.on_reshard = self.causes.watch_reshard
        return engine
