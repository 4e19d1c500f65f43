"""Turns groups of decisions, with a menu for each, into a network.

A variable picks a choice from a menu. Most cheap ops have no variable of their own, and run in whichever sharding one
of their operands has. A value with several users gets one more variable: the copy that they share.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes
from dtensor_dialect.sharding import Sharding

from ..graph import Node, Value
from ..rules.rule import Choice
from .estimates import Distances, MoveTable
from .menus import Menu, Menus
from .network import FIXED, ExactTable, Hold, Labels, Network, PriceTable, Term
from .prices import Prices
from .problem import Decision, Kind, Use
from .repeats import Net, Repeats


@dataclass(frozen=True, eq=False)
class _Column:
    """A tensor's sharding under each label of a variable. Equal columns are one object."""

    shardings: tuple[Sharding, ...]

    @functools.cached_property
    def pendings(self) -> tuple[Axes, ...]:
        return tuple(dict.fromkeys(s.partial for s in self.shardings if s.partial and s.reduction == "Add"))


class _Place(NamedTuple):
    """A sharding that depends on a variable."""

    variable: int
    column: _Column


class _Slot(NamedTuple):
    """What a group picks from, and by which variable."""

    variable: int
    menu: Menu


class _Wiring(NamedTuple):
    """The terms of a net: that of the shared copy if there is one, and for each use that of its own reshard, if any."""

    shared: int | None
    moves: list[int | None]
    hub: _Place


class Encoding:
    """`current` has a choice for each group, which the menus include.

    `holds_shared` says whether the network's peak counts the shared copies while they wait for later users.
    """

    def __init__(
        self, groups: Repeats, current: Sequence[Choice], menus: Menus, prices: Prices, holds_shared: bool = True
    ) -> None:
        self._groups, self._prices, self._holds_shared = groups, prices, holds_shared
        self._units = tuple(map(ax.ordered, menus.units))
        self._sizes, self._slots = [1], list[_Slot]()
        self._terms: dict[tuple[int, int, PriceTable], int] = {}
        self._weights: list[float] = []
        self._column = functools.cache(_Column)
        self._tables: dict[Hashable, PriceTable] = {}
        self._columns: dict[Hashable, _Column] = {}
        self._followers: dict[Hashable, Menu | None] = {}
        self._distances: dict[Hashable, Distances] = {}
        for decision, choice, runs in zip(groups.firsts, current, groups.runs):
            self._slots.append(slot := self._slot(decision, menus.menu(decision, choice, self._pendings(decision))))
            self._add(slot.variable, FIXED, self._running(decision, slot.menu), runs)
        self._wirings = [self._wire(net) for net in groups.nets]
        holds, hubs = self._holds(), frozenset(w.hub.variable for w in self._wirings if w.shared is not None)
        terms = [Term(*key, self._weights[index]) for key, index in self._terms.items()]
        self.network = Network(self._sizes, terms, holds, hubs)

    def choices(self, labels: Labels) -> list[Choice]:
        return [slot.menu.choices[labels[slot.variable]] for slot in self._slots]

    def labels(self, choices: Sequence[Choice]) -> Labels:
        """The labels that come closest to a choice for each group: an op that follows another may differ."""
        labels, terms = [0] * len(self._sizes), self.network.terms
        for (variable, menu), choice in zip(reversed(self._slots), reversed(choices)):
            labels[variable] = menu.choices.index(choice) if choice in menu.choices else 0
        for shared, moves, hub in self._wirings:
            if shared is not None:
                prices = terms[shared].weight * terms[shared].table.estimate[labels[terms[shared].a]]
                for _, user, table, weight in (terms[move] for move in dict.fromkeys(moves) if move is not None):
                    prices = prices + weight * table.estimate[:, labels[user]]
                labels[hub.variable] = int(prices.argmin())
        return labels

    def hubs(self, labels: Labels) -> dict[Value, Sharding]:
        """For each value that has several users, the copy that they share."""
        return {
            value: hub.column.shardings[labels[hub.variable]]
            for net, (shared, _, hub) in zip(self._groups.nets, self._wirings)
            if shared is not None
            for value in net.values
        }

    def _variable(self, size: int) -> int:
        if size == 1:
            return FIXED
        self._sizes.append(size)
        return len(self._sizes) - 1

    def _add(self, a: int, b: int, table: PriceTable, weight: float) -> int:
        index = self._terms.setdefault((a, b, table), len(self._terms))
        if index == len(self._weights):
            self._weights.append(0)
        self._weights[index] += weight
        return index

    def _place(self, variable: int, key: Hashable, shardings: Sequence[Sharding] | None = None) -> _Place:
        if shardings is not None:
            self._columns[key] = self._column(tuple(shardings[:1] if len(set(shardings)) == 1 else shardings))
        column = self._columns[key]
        return _Place(variable if len(column.shardings) > 1 else FIXED, column)

    def _made(self, group: int, index: int) -> _Place:
        variable, menu = self._slots[group]
        key = menu, index
        return self._place(variable, key, None if key in self._columns else [c.results[index] for c in menu.choices])

    def _needed(self, use: Use) -> _Place:
        variable, menu = self._slots[use.decision.group]
        key = menu, use.index, tuple([node.rules for node in use.through])
        if key in self._columns:
            return self._place(variable, key)
        return self._place(variable, key, [self._prices.needed(use, c.operands[use.index]) for c in menu.choices])

    def _source(self, use: Use) -> _Place | None:
        """Where the value comes from; None for an argument of a region, whose decision is still to come."""
        decision, index = self._groups.problem.origins[use.value]
        return self._made(decision.group, index) if decision.group < len(self._slots) else None

    def _pendings(self, decision: Decision) -> tuple[Axes, ...]:
        """The sets of axes over which an operand may arrive as a pending sum, and stay one."""
        if decision.kind is Kind.OP:
            uses = [use for use in decision.uses if use.index in decision.node.rules[0].linear and not use.through]
        else:
            uses = decision.uses if decision.kind is Kind.CARRIED and decision.node.regions else []
        sources = [source for use in uses if (source := self._source(use))]
        if len(sources) < len(uses) and _reads_to_update(decision.node):
            return (*self._units, ax.ordered(sum(self._units, ()))) if len(self._units) > 1 else self._units
        return tuple(dict.fromkeys([axes for source in sources for axes in source.column.pendings]))

    def _slot(self, decision: Decision, menu: Menu) -> _Slot:
        if decision.kind is Kind.OP and len(menu.choices) > 1:
            for use in reversed(decision.uses):
                if _may_follow(decision.node, use) and (source := self._source(use)):
                    if source.column.pendings and self._gains_by_finishing_first(decision):
                        break
                    key = menu, use.index, source.column
                    if key not in self._followers:
                        self._followers[key] = _following(menu, use.index, source.column)
                    if following := self._followers[key]:
                        return _Slot(source.variable, following)
        return _Slot(self._variable(len(menu.choices)), menu)

    def _gains_by_finishing_first(self, decision: Decision) -> bool:
        """An op on a pending sum needs its other operands whole, and a transpose of one takes time for all of it."""
        return len(decision.uses) > 1 or (decision.node.name == "stablehlo.transpose" and self._prices.is_for_machine)

    def _running(self, decision: Decision, menu: Menu) -> PriceTable:
        key = menu, decision.is_fused, *[(value.tensor, value.sharding) for value in decision.results]
        if key not in self._tables:
            prices = np.array([[self._prices.running_price(decision, choice)] for choice in menu.choices])
            self._tables[key] = ExactTable(prices, np.zeros_like(prices))
        return self._tables[key]

    def _move(self, value: Value, source: _Place, target: _Place, weight: float) -> int | None:
        if source == target:
            return None
        key = value.tensor, value.uniform, source.column, target.column
        if key not in self._tables:
            distances = self._distances.setdefault(key[:2], Distances(value, self._prices))
            ends = (distances.numbers(place.column.shardings) for place in (source, target))
            self._tables[key] = MoveTable(distances, *ends)
        return self._add(source.variable, target.variable, self._tables[key], weight)

    def _wire(self, net: Net) -> _Wiring:
        value, count, home = net.values[0], len(net.values), self._made(net.group, net.index)
        needs = [self._needed(use) for use in net.uses]
        runs: dict[_Place, float] = {}
        for need, use in zip(needs, net.uses):
            if need != home:
                runs.setdefault(need, use.runs)
        hub, shared, first = home, None, home.column.shardings[0]
        is_everywhere = home.variable == FIXED and not first.tiled and not first.partial and first.owner is None
        if len(runs) > 1 and not is_everywhere:
            key = home.column, *dict.fromkeys(place.column for place in runs)
            if key not in self._columns:
                finished = [s for place in runs for s in place.column.shardings if not s.partial]
                self._columns[key] = self._column(tuple(dict.fromkeys([*home.column.shardings, *finished])))
            hub = _Place(self._variable(len(self._columns[key].shardings)), self._columns[key])
            shared = self._move(value, home, hub, count * min(runs.values()))
        terms = {need: self._move(value, hub, need, count * times) for need, times in runs.items()}
        return _Wiring(shared, [terms.get(need) for need in needs], hub)

    def _holds(self) -> list[Hold]:
        groups, holds = self._groups, list[Hold]()
        for (group, index, _, values), spans in zip(groups.nets, groups.lifetimes):
            place, tensor = self._made(group, index), values[0].tensor
            if (key := (tensor, place.column)) not in self._tables:
                held = np.array([[tensor.shard_bytes(sharding)] for sharding in place.column.shardings], float)
                self._tables[key] = ExactTable(np.zeros_like(held), held)
            term = self._add(place.variable, FIXED, self._tables[key], 0)
            holds += [(term, *span) for span in spans]
        for net, (shared, moves, _) in zip(groups.nets, self._wirings):
            own = [(i, term) for i, term in enumerate(moves) if term is not None]
            for value in net.values if own else ():
                uses = groups.problem.uses[value]
                holds += [(term, uses[i].position, uses[i].until) for i, term in own]
                if shared is not None:
                    spans = sorted({(uses[i].position, uses[i].until) for i, _ in own})
                    if self._holds_shared:
                        spans = [(spans[0][0], max(until for _, until in spans))]
                    holds += [(shared, *span) for span in spans]
        return holds


def _reads_to_update(node: Node) -> bool:
    """Whether it slices a buffer that is also updated, as a loop does that adds terms to one row of it at a time.

    The axes over which those terms are pending are known only later, so any may be.
    """
    users = node.operands[0].users if node.name == "stablehlo.dynamic_slice" else ()
    return any(user.name == "stablehlo.dynamic_update_slice" for user in users)


def _may_follow(node: Node, use: Use) -> bool:
    """Whether a reshard is no cheaper before the op than after it.

    An op that only casts or rearranges a value with other users does not follow, so that it may take their copy.
    """
    users = use.value.users
    is_tied = not use.through and (users[0] is users[-1] or len(node.operands) > 1)
    return is_tied and node.rules[0].cheap and use.value.tensor.itemsize >= node.results[0].tensor.itemsize


def _following(menu: Menu, operand: int, column: _Column) -> Menu | None:
    """The menu in the order of an operand's column, if it has exactly one choice for each sharding there."""
    by_sharding = {choice.operands[operand]: choice for choice in menu.choices}
    if len(by_sharding) < len(menu.choices) or by_sharding.keys() != set(column.shardings):
        return None
    choices = tuple([by_sharding[sharding] for sharding in column.shardings])
    return menu if choices == menu.choices else Menu(choices)
