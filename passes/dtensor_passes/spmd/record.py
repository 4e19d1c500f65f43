"""A plan as plain data, from which the same plan is made again without a search.

It lists one choice for each decision of the graph, in program order. Repeated layers repeat their choices, so each
different one stands once, and `order` gives the index of each decision's:

    {"op": "dot_general(f32[8,4], f32[4,2]) -> f32[8,2]", "rule": 0, "factors": [["x"], [], ["y"]]}
    {"op": "argument() -> f32[8,4]", "sharding": [["x"], []]}
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.axes import Axes
from dtensor_dialect.mesh import Mesh
from dtensor_dialect.sdy_sharding import SdyMesh
from dtensor_dialect.sharding import Sharding

from ..machine.topology import Topology
from .decide.choices import make_choice, on_one_device
from .decide.greedy import as_advised
from .decide.problem import Decision, Kind, Problem
from .decide.schedule.arrange import Arrangement
from .decide.schedule.rings import RingSite
from .decide.search import Planned, Planner
from .graph import Graph
from .read.originals import Originals
from .read.planned_modules import read_open
from .restructure.forms import Form
from .rules import RuleBook
from .rules.rule import Choice
from .transcript import Transcript

VERSION = 1
Entry = Mapping[str, Any]
_WORDS = {"keep": ("none", "boundary", "all"), "random_bits": ("exact", "philox", "per-shard")}


@dataclass(frozen=True)
class PlanRecord:
    """`keep` and `random_bits` are auto-sharding's options. `form` is how the graph was rewritten first."""

    mesh: SdyMesh
    topology: Topology
    keep: str
    random_bits: str
    arrangement: Arrangement
    choices: Sequence[Entry]
    order: Sequence[int]
    form: Form
    program: Transcript | None = None
    """A module that carries its plan is that program itself, and has none."""

    @staticmethod
    def of(planned: Planned, mesh: SdyMesh, keep: str, random_bits: str, form: Form) -> PlanRecord:
        scheduled, speller = planned.scheduled, _Speller(mesh)
        numbers, order = dict[str, int](), []
        for decision in Problem(planned.plan.graph).decisions:  # Ties do not show in these.
            entry: dict[str, Any] = {"op": _describe(decision)}
            if decision.kind is Kind.OP:
                group = planned.problem.of_node[decision.node].group
                entry |= speller.choice(decision, scheduled.chosen[group])
            elif decision.kind is not Kind.WHOLE:
                origin = planned.problem.origins[decision.results[0]]
                entry |= speller.sharding(scheduled.chosen[origin.decision.group].results[origin.index])
            order.append(numbers.setdefault(json.dumps(entry), len(numbers)))
        choices = [*map(json.loads, numbers)]
        return PlanRecord(
            mesh, scheduled.clock.topology, keep, random_bits, scheduled.arrangement, choices, order, form
        )

    def read(self, module: ir.Operation) -> tuple[Graph, Originals]:
        """The graph of the program that was planned, in its form. Raises ValueError."""
        is_rewritten, book = self.form != Form(), RuleBook(random_bits=self.random_bits)
        if is_rewritten or self.program:
            plain, originals = read_open(module, self.mesh, book, plain=True)
            if self.program:
                self.program.check(plain)
            if is_rewritten:
                return self.form.applied_to(plain, book), originals
        return read_open(module, self.mesh, book)

    def follow(self, graph: Graph, planner: Planner) -> Planned:
        """Raises ValueError, which names the first difference, if the graph is not the one that was planned."""
        problem, speller = Problem(graph), _Speller(self.mesh)
        chosen, known = list[Choice](), dict[object, Choice]()
        for index, (decision, number) in enumerate(zip(problem.decisions, self.order)):
            entry, found = self.choices[number], _describe(decision)
            place = f" at {decision.node.location}" if entry["op"] != found and decision.node.location else ""
            if entry["op"] != found:
                raise ValueError(f"the plan has {entry['op']} where the program has {found}{place}")
            try:
                if decision.kind is not Kind.OP:
                    chosen.append(speller.read_sharding(decision, entry))
                elif (key := (number, decision.node.rules, decision.manual)) in known:
                    chosen.append(known[key])
                else:
                    chosen.append(known.setdefault(key, speller.read_choice(decision, entry)))
            except (ValueError, LookupError, TypeError) as error:
                raise ValueError(f"the plan's choice for {found} does not fit it: {error}") from None
            decision.group = index
        if len(self.order) != len(problem.decisions):
            raise ValueError(f"the plan has {len(self.order)} decisions where the program has {len(problem.decisions)}")
        planned = replace(planner, by_time=True).follow(problem, chosen, self.arrangement)
        for _, value, sharding in (*planned.plan.body.arguments, *planned.plan.body.results):
            value.sharding = sharding  # Whoever runs the program goes by the graph's boundary.
        return planned

    def to_json(self) -> dict[str, Any]:
        mesh, (spare_bytes, rotates, rings) = self.mesh.mesh, self.arrangement
        return {
            "version": VERSION,
            "mesh": [*zip(mesh.names, mesh.sizes)],  # Their order counts, and an editor may sort an object's keys.
            "device_ids": None if mesh.ids == tuple(range(mesh.size)) else list(mesh.ids),
            "topology": self.topology.to_text(),
            "keep": self.keep,
            "random_bits": self.random_bits,
            "form": self.form.to_json(),
            "spare_bytes": spare_bytes,
            "rotates_loops": rotates,
            "windowed_einsums": sorted(map(list, rings), key=str),
            "choices": self.choices,
            "order": self.order,
            **(self.program._asdict() if self.program else {}),
        }

    @staticmethod
    def from_json(data: Any) -> PlanRecord:
        """The inverse of `to_json`. Raises ValueError."""
        try:
            if data["version"] != VERSION:
                raise ValueError(f"its version is {data['version']}; expected {VERSION}")
            rings = frozenset(RingSite(*site) for site in data["windowed_einsums"])
            choices = [{**entry, "op": str(entry["op"])} for entry in data["choices"]]
            for name, known in _WORDS.items():
                if data[name] not in known:
                    raise ValueError(f'its "{name}" is {data[name]!r}; expected one of {", ".join(known)}')
            if not set(data["order"]) <= set(range(len(choices))):
                raise ValueError('its "order" names a choice that is not listed')
            return PlanRecord(
                SdyMesh(Mesh.of(dict(data["mesh"]), data["device_ids"])),
                Topology.from_text(data["topology"]),
                data["keep"],
                data["random_bits"],
                Arrangement(max(0, int(data["spare_bytes"])), bool(data["rotates_loops"]), rings),
                choices,
                [*map(int, data["order"])],
                Form.from_json(data["form"]),
                Transcript.from_json(data["ops"], data["steps"]) if "steps" in data else None,
            )
        except KeyError as error:
            raise ValueError(f"{error} is missing") from None
        except (TypeError, AttributeError, OverflowError) as error:
            raise ValueError(f"a field has the wrong type: {error}") from None


def _describe(decision: Decision) -> str:
    node = decision.node
    name = "result" if node.is_result and decision.operands else "argument" if node.is_result else node.label
    operands, results = (
        ", ".join(str(value.tensor) for value in side) for side in (decision.operands, decision.results)
    )
    if decision.kind not in (Kind.OP, Kind.WHOLE):
        return f"{name}: {decision.results[0].tensor}"
    return f"{name}({operands}) -> {results}"


class _Speller:
    """Between choices and their entries. What it reads is checked, so that no entry can give a wrong value."""

    def __init__(self, mesh: SdyMesh) -> None:
        self._devices = mesh.mesh.size
        self._named = {name: axes for name in mesh.mesh.names if (axes := mesh.axes(name))}

    def sharding(self, sharding: Sharding) -> dict[str, Any]:
        return {"sharding": [*map(self._words, sharding.dims)], **self._extras(sharding.partial, sharding.owner)}

    def choice(self, decision: Decision, choice: Choice) -> dict[str, Any]:
        rule, factors, operands, results = choice
        pending = ax.ordered(axis for i in rule.linear for axis in operands[i].partial if axis not in sum(factors, ()))
        entry = {"rule": decision.node.rules.index(rule), "factors": [*map(self._words, factors)]}
        if rule.elastic:
            entry["fetched_from"] = [self._words(operands[i].dims[d]) for i, d in sorted(rule.elastic)]
        return entry | self._extras(pending, results[0].owner)

    def _extras(self, pending: Axes, owner: int | None) -> dict[str, Any]:
        return ({"pending": self._words(pending)} if pending else {}) | ({} if owner is None else {"owner": owner})

    def read_sharding(self, decision: Decision, entry: Entry) -> Choice:
        advised = as_advised(decision)
        if decision.kind is Kind.WHOLE:
            return advised
        value, stated = decision.results[0], advised.results[0]
        dims, pending = tuple(map(self._axes, entry["sharding"])), self._axes(entry.get("pending", ()))
        if len(dims) != len(value.shape) or not ax.independent(sum(dims, pending + decision.manual)):
            raise ValueError("it is no sharding of that value")
        sharding = stated._replace(dims=dims, owner=stated.owner if "owner" in entry else None)
        sharding = sharding if pending == stated.partial else sharding.with_partial(pending)
        is_fixed = value.bound and not value.open and decision.kind is not Kind.CONSTRAINT
        if is_fixed and sharding._replace(owner=stated.owner) != stated:
            raise ValueError("an annotation says otherwise")
        return decision.taking(sharding)

    def read_choice(self, decision: Decision, entry: Entry) -> Choice:
        node = decision.node
        rule, factors = node.rules[entry["rule"]], tuple(map(self._axes, entry["factors"]))
        if "owner" in entry:
            if entry["owner"] not in range(self._devices) or rule.pinned or node.manual:
                raise ValueError("it cannot run on that device alone")
            return on_one_device(node, entry["owner"])
        pending = self._axes(entry.get("pending", ()))
        if len(factors) != len(rule.sizes) or rule.merged([factors], node.manual + pending) != factors:
            raise ValueError("its factors cannot have those axes")
        if pending and not (rule.linear and ax.independent(node.manual + pending)):
            raise ValueError("it cannot run on a pending sum")
        choice = make_choice(node, rule, factors, pending)
        operands = list(choice.operands)
        for (i, d), words in zip(sorted(rule.elastic), entry.get("fetched_from", ())):
            if (axes := self._axes(words)) != operands[i].dims[d][: len(axes)]:
                raise ValueError("it cannot fetch its operand from that sharding")
            operands[i] = operands[i].with_dim(d, axes)
        if rule.traffic(node, choice := choice._replace(operands=tuple(operands))) is None:
            raise ValueError("it cannot be split that way")
        return choice

    def _words(self, axes: Axes) -> list[Any]:
        """The names of whole mesh axes. Any other axis is given by how it follows from a device's id."""
        words: list[Any] = []
        while axes:
            name = next((name for name, whole in self._named.items() if axes[: len(whole)] == whole), None)
            if name is not None:
                words.append(name)
            elif axes[0].stride:
                words.append({"size": axes[0].size, "stride": axes[0].stride})
            else:
                words.append({"size": axes[0].size, "coordinates": axes[0].coordinates.tolist()})
            axes = axes[1 if name is None else len(self._named[name]) :]
        return words

    def _axes(self, words: Sequence[Any]) -> Axes:
        return tuple(axis for word in words for axis in self._word(word))

    def _word(self, word: Any) -> Axes:
        if isinstance(word, str):
            return self._named[word]
        size, stride = int(word["size"]), int(word.get("stride", 1))
        if size < 1 or stride < 1 or self._devices % (size * stride):
            raise ValueError("an axis does not divide the devices")
        if "stride" in word:
            return ax.strided(self._devices, size, stride)
        table = np.array(word["coordinates"], np.int64)
        if sorted(table.tolist()) != sorted([*range(size)] * (self._devices // size)):
            raise ValueError("an axis does not give each coordinate to equally many devices")
        return ax.from_table(table, size)
