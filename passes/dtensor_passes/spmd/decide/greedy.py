"""The first plan: each op in turn takes the choice that is cheapest, given where its operands are and where
propagation advises its results to be."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from dtensor_dialect import axes as ax
from dtensor_dialect.sharding import Sharding

from ...machine.tasks import UPDATES
from ..graph import Value
from ..rules.elementwise import aligned
from ..rules.rule import Choice
from .choices import coarsened, independent_part, is_rebuilt, make_choice, on_one_device
from .prices import Prices
from .problem import Decision, Kind
from .repeats import Repeats


class Rank(NamedTuple):
    """Orders an op's choices. The smallest wins, field by field."""

    missing_tiles: int
    """By how many devices too few its heavy work is divided."""
    price: float


class _Quote(NamedTuple):
    price: float
    collectives: float


def choose_greedily(groups: Repeats, prices: Prices) -> list[Choice]:
    """A choice for each group."""
    chooser = _Chooser(groups, prices)
    for decision in groups.firsts:
        if decision.kind is Kind.OP:
            chooser.choose(decision)
    return [chooser.made(decision) for decision in groups.firsts]


def least_tiles(decision: Decision) -> int:
    """Among how many devices a heavy op's work must be divided: along every axis that splits one of its values."""
    advised = [value.sharding.tiled for value in decision.operands + decision.results if value.bound or not value.depth]
    return ax.count(independent_part(sum(sorted(advised, key=ax.count, reverse=True), ()), ()))


def as_advised(decision: Decision) -> Choice:
    """The choice for a decision that is no op with rules."""
    if decision.kind is Kind.WHOLE:
        operands, results = (tuple(_whole(decision, v) for v in side) for side in (decision.operands, decision.results))
        return Choice(aligned((), 0, 0), (), operands, results)
    # Of an argument and the result that is tied to it, only one may be annotated.
    sharding = max(decision.results, key=lambda value: value.bound).sharding
    # What the devices other than an owner hold is garbage, which must not steer their control flow.
    return decision.taking(sharding._replace(owner=None) if decision.kind is Kind.CARRIED else sharding)


def _whole(decision: Decision, value: Value) -> Sharding:
    """An op without a rule runs on whole tensors, but each device feeds its own part."""
    node = decision.node
    if node.name in ("stablehlo.infeed", "stablehlo.outfeed"):
        return value.sharding.with_partial(())
    whole = Sharding.replicated(value.sharding.devices, len(value.shape), value.sharding.manual)
    return whole if node.regions else whole._replace(owner=node.owner)


class _Chooser:
    def __init__(self, groups: Repeats, prices: Prices) -> None:
        self._origins, self._prices = groups.problem.origins, prices
        self._chosen: dict[int, Choice] = {}
        self._copies: dict[Value, list[Sharding]] = {}
        self._known: dict[Hashable, Choice] = {}

    def made(self, decision: Decision) -> Choice:
        if decision.group not in self._chosen:
            self._chosen[decision.group] = self._stated(decision)
        return self._chosen[decision.group]

    def _stated(self, decision: Decision) -> Choice:
        """A value that is meant for one device, and that all devices have, stays on all of them."""
        choice = as_advised(decision)
        if decision.kind is Kind.STATED and decision.uses and not decision.node.is_result:
            everywhere = choice.results[0]._replace(owner=None)
            if choice.results[0].owner is not None and everywhere in self._held(decision.operands[0]):
                return decision.taking(everywhere)
        return choice

    def _held(self, value: Value) -> list[Sharding]:
        """The shardings in which the value exists so far. For a rebuilt value they are only advice."""
        if is_rebuilt(value):
            return [value.sharding] if value.bound or not value.depth else []
        if value not in self._copies:
            decision, index = self._origins[value]
            self._copies[value] = [self.made(decision).results[index]]
        return self._copies[value]

    def choose(self, decision: Decision) -> None:
        held = [self._held(value) for value in decision.operands]
        sources = [(use.index, *[node.rules for node in use.through], *self._held(use.value)) for use in decision.uses]
        advice = [value.sharding for value in decision.operands + decision.results]
        key = decision.node.rules, *sources, *advice
        if key not in self._known:
            self._known[key] = self._best(decision, held)
        choice = self._chosen[decision.group] = self._known[key]
        for use in decision.uses:
            needed, copies = self._prices.needed(use, choice.operands[use.index]), self._held(use.value)
            if needed not in copies:
                copies.append(needed)

    def _best(self, decision: Decision, held: list[list[Sharding]]) -> Choice:
        if UPDATES in (node := decision.node).edits and node.rules[0].linear and held[-1] and held[-1][0].partial:
            rule, term = node.rules[0], held[-1][0]  # The terms of a total stay pending, so that it is reduced once.
            return make_choice(node, rule, rule.project(rule.operands[-1], term, operand=True), term.partial)
        floor = least_tiles(decision) if decision.node.rules[0].heavy else 1
        hopes = []
        for choice in _candidates(decision, held):
            tiles = floor if choice.results[0].owner is not None else math.prod(map(ax.count, choice.axes))
            hope = Rank(max(0, floor - tiles), sum([_least_bytes(*move) for move in self._moves(decision, choice)]))
            if hope == (0, 0) and self._price(decision, choice, math.inf).collectives == 0:
                return choice
            hopes.append((hope, choice))
        best = Rank(floor, math.inf), hopes[0][1]
        for hope, choice in sorted(hopes, key=lambda pair: pair[0]):
            if hope < best[0]:
                bound = best[0].price if hope.missing_tiles == best[0].missing_tiles else math.inf
                if (price := self._price(decision, choice, bound).price) < bound:
                    best = Rank(hope.missing_tiles, price), choice
        return best[1]

    def _moves(self, decision: Decision, choice: Choice) -> list[tuple[Value, list[Sharding], Sharding]]:
        """Each value that must move, with the shardings that it has and the one that it needs."""
        needs = {(use.value, self._prices.needed(use, choice.operands[use.index])): None for use in decision.uses}
        moves = [(value, self._held(value), target) for value, target in needs]
        moves += [(value, [made], value.sharding) for value, made in zip(decision.results, choice.results)]
        return [(value, sources, target) for value, sources, target in moves if target not in sources]

    def _price(self, decision: Decision, choice: Choice, bound: float) -> _Quote:
        """Of the op and its reshards. Planning those is slow, so it stops at `bound`."""
        prices, price, collectives = self._prices, 0.0, 0.0
        for ends in self._moves(decision, choice):
            _, move = prices.nearest(*ends)
            price, collectives = price + move.price, collectives + move.cost.collectives
            if price >= bound:
                return _Quote(math.inf, math.inf)
        if (cost := prices.running(decision, choice)) is None:
            return _Quote(math.inf, math.inf)
        return _Quote(price + prices.running_price(decision, choice), collectives + cost.collectives)


def _least_bytes(value: Value, sources: list[Sharding], target: Sharding) -> float:
    """A quick bound on a reshard's bytes, which spares planning most of them."""
    if value.uniform or target.partial or target.owner is not None or not target.is_even(value.shape):
        return 0
    wanted, bounds = value.tensor.shard_bytes(target), []
    for source in sources:
        if source.partial:
            bounds.append(wanted * (1 - 1 / ax.count(source.partial)))
        elif source.owner is not None or not source.is_even(value.shape):
            bounds.append(0)
        else:
            kept = [ax.count(a) / ax.count(b) for a, b in zip(target.dims, source.dims) if ax.count(b) > ax.count(a)]
            bounds.append(wanted * (1 - math.prod(kept)))
    return min(bounds)


def _candidates(decision: Decision, held: list[list[Sharding]]) -> Iterator[Choice]:
    """The choices that keep some of the values where they are, or where they are advised to be."""
    node = decision.node
    goals, manual = [value.sharding for value in decision.results], node.manual
    everyone = [sharding for shardings in held for sharding in shardings] + goals
    for rule in node.rules:
        wishes = [rule.project(dims, goal, operand=False) for dims, goal in zip(rule.results, goals)]
        wishes += [rule.project(dims, s, operand=True) for dims, some in zip(rule.operands, held) for s in some]
        idle = tuple(dict.fromkeys(axis for sharding in everyone for axis in sharding.tiled))
        if rule.heavy:
            idle += tuple(axis for axis in ax.complement(manual, goals[0].devices, idle) if axis not in idle)
        for axes in rule.candidates([wish for wish in wishes if any(wish)], idle, manual):
            choice = make_choice(node, rule, axes)
            if rule.elastic:
                yield coarsened(choice, held)
            yield choice
    if node.rules[0].pinned or manual:  # Devices hold unrelated data, so no one of them can work for the others.
        return
    for owner in dict.fromkeys(s.owner for s in everyone if s.owner is not None):
        yield on_one_device(node, owner)
