"""Chooses how to run one op, given where its operands are and where its results should go."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes
from dtensor_dialect.errors import Error
from dtensor_dialect.sharding import Sharding

from ...planners.cost import CostModel
from ...planners.factors import Assignment
from ...planners.reshard import ReshardPlan, plan_reshard
from ..graph import Node, Value, splat_of
from ..rules.rule import Choice, Rule

_SUMS = ("stablehlo.add", "stablehlo.subtract")
_ASSUMED_TRIPS = 8


def make_choice(node: Node, rule: Rule, axes: Assignment, pending: Axes = (), linear: Sequence[int] = ()) -> Choice:
    """The shardings that follow from an assignment, if the `linear` operands stay pending over some axes."""
    devices = node.results[0].sharding.devices
    partial = sum((axes[f] for f in rule.reduced), pending)
    if rule.everywhere:
        partial = ax.complement(sum(axes, node.manual), devices)
    operands = []
    for i, (value, dims) in enumerate(zip(node.operands, rule.operands)):
        sharding = Sharding(devices, rule.tiling(dims, axes, operand=True), manual=value.sharding.manual)
        own = partial if i in rule.once else pending if i in linear else ()
        operands.append(sharding.with_partial(own, rule.reduction) if own else sharding)
    results = (
        Sharding(devices, rule.tiling(dims, axes, operand=False), manual=value.sharding.manual)
        for value, dims in zip(node.results, rule.results)
    )
    # Along an axis that a result is manual on, each device's part is its own value, and nothing is pending.
    pending_results = (s.with_partial(tuple(a for a in partial if a not in s.manual), rule.reduction) for s in results)
    return Choice(rule, axes, tuple(operands), tuple(pending_results))


def is_deferred(value: Value) -> bool:
    """Whether the value is built when it is needed, in the sharding in which it is needed."""
    return value.depth > 0 or (
        value.node is not None and value.node.name == "stablehlo.broadcast_in_dim" and not value.bound
    )


def overrules(node: Node, result: Value, sharding: Sharding) -> bool:
    """Whether to drop the advice for a result that is computed in more tiles than advised.

    Where a heavy op makes a tensor larger than its operands, moving the small tensors around it beats gathering it.
    """
    if ax.count(sharding.tiled) <= ax.count(result.sharding.tiled):
        return False
    if node.rules[0].heavy:
        return all(math.prod(result.shape) > math.prod(operand.shape) for operand in node.operands)
    return any(operand.overruled for operand in node.operands)


class Chooser:
    """Takes the assignment with the cheapest reshards of operands and results. Equal situations are decided once."""

    def __init__(self, model: CostModel) -> None:
        self.model = model
        self._decided: dict[Hashable, Choice] = {}

    def plan(self, value: Value, source: Sharding, target: Sharding) -> ReshardPlan:
        try:
            return plan_reshard(value.shape, source, target, value.tensor.itemsize, self.model)
        except Error as error:
            raise Error(error.message, value.node and value.node.op.location) from None

    def nearest(self, value: Value, target: Sharding) -> tuple[Sharding, ReshardPlan]:
        """The copy from which `target` is cheapest to reach."""
        return min(((s, self.plan(value, s, target)) for s in value.copies), key=lambda found: found[1].cost)

    def choose(self, node: Node, goals: tuple[Sharding, ...]) -> Choice:
        states = tuple([self._state(value) for value in node.operands])
        linear = self._linear(node) if any(value.cause for value in node.operands) else ()
        key = node.rules, states, goals, linear, node.results[0].summed, node.results[0].fetched
        choice = self._decided.get(key)
        if choice is None:
            choice = self._decided[key] = self._decide(node, goals, linear)
        return choice

    def _state(self, value: Value) -> Hashable:
        if value.depth:
            return value.sharding if value.bound else value.sharding.manual
        if is_deferred(value):
            assert value.node
            return value.node.rules, self._state(value.node.operands[0]), value.sharding.manual
        return tuple(value.copies), len(value.users), value.sharding, value.overruled

    def _linear(self, node: Node) -> tuple[int, ...]:
        """The operands that may stay pending sums."""
        linear = node.rules[0].linear
        others = [node.operands[i] for i in linear if _pending(node.operands[i]) is None]
        if len(others) == len(linear):
            return ()
        # A finished value joins a pending sum only where a further term may follow.
        users = node.results[0].users
        chained = node.name in _SUMS and len(users) == 1 and (users[0].name in _SUMS or node.results[0].summed)
        return linear if chained or all(splat_of(value) == 0 for value in others) else ()

    def _held(self, value: Value) -> list[Sharding]:
        if value.depth:
            return [value.sharding] if value.bound else []
        if not is_deferred(value):
            return list(value.copies)
        assert value.node
        rule = value.node.rules[0]
        wishes = (rule.project(rule.operands[0], s, operand=True) for s in self._held(value.node.operands[0]))
        return [value.sharding._replace(dims=rule.tiling(rule.results[0], wish, operand=False)) for wish in wishes]

    def _cost(self, value: Value, target: Sharding) -> float:
        if value.depth:
            return 0
        if is_deferred(value):
            assert value.node
            return self._cost(value.node.operands[0], rebuilding(value.node, target).operands[0])
        cost = self.nearest(value, target)[1].cost
        # The other users are likely to want the advised sharding too.
        return cost / len(value.users) if target == value.sharding and not value.overruled else cost

    def _decide(self, node: Node, goals: tuple[Sharding, ...], linear: tuple[int, ...]) -> Choice:
        held = [self._held(value) for value in node.operands]
        floor = _parallelism(node, goals) if node.rules[0].heavy else 1
        lazy = node.results[0].fetched and not node.rules[0].heavy and not node.results[0].bound
        best: tuple[tuple[float, ...], Choice] | None = None
        for choice in self._choices(node, held, goals, linear):
            rule, tiles = choice.rule, math.prod(map(ax.count, choice.axes))
            short = -min(tiles, floor) if choice.results[0].owner is None else -floor
            if best and short > best[0][0]:
                continue
            limit = best[0][1] + 1 if best and short == best[0][0] else math.inf
            before = 0.0
            for value, sharding in dict.fromkeys(zip(node.operands, choice.operands)):
                before += self._cost(value, sharding) if before <= limit else 0
            inside = rule.traffic(node, choice) if before <= limit else None
            if inside is None:
                continue
            after = sum(self.plan(v, s, goal).cost for v, s, goal in zip(node.results, choice.results, goals))
            if node.results[0].summed and choice.results[0] == goals[0].with_partial(choice.results[0].partial):
                after /= _ASSUMED_TRIPS
            total = round(before + self.model.total(inside) + after, 6)
            work = math.prod(-(-n // ax.count(a)) for n, a in zip(rule.sizes, choice.axes)) if rule.heavy else 0
            # Among equal bytes: less matmul work, fewer collectives, smaller shards, and then moving later, since a
            # later op may avoid the move.
            rank = (short, total // 1, work / max(1, math.prod(rule.sizes)), total, tiles if lazy else -tiles, before)
            if best is None or rank < best[0]:
                best = rank, choice
            if total == 0 and tiles >= floor and not lazy:
                break
        assert best
        return best[1]

    def _choices(
        self, node: Node, held: list[list[Sharding]], goals: tuple[Sharding, ...], linear: tuple[int, ...]
    ) -> Iterator[Choice]:
        manual, everyone = node.manual, [*(s for shardings in held for s in shardings), *goals]
        pendings = dict.fromkeys(s.partial for i in linear if (s := _pending(node.operands[i])))
        for rule in node.rules:
            wishes = [rule.project(dims, goal, operand=False) for dims, goal in zip(rule.results, goals)]
            wishes += [rule.project(dims, s, operand=True) for dims, some in zip(rule.operands, held) for s in some]
            idle = tuple(dict.fromkeys(axis for s in everyone for axis in s.tiled))
            if rule.everywhere or rule.heavy:
                idle += tuple(a for a in ax.complement(manual, goals[0].devices, idle) if a not in idle)
            for pending in ((), *pendings):
                for axes in rule.candidates([w for w in wishes if any(w)], idle, manual + pending):
                    choice = make_choice(node, rule, axes, pending, linear)
                    if relaxed := _relaxed(choice, held):
                        yield relaxed
                    yield choice
        rule = node.rules[0]
        for owner in dict.fromkeys(s.owner for s in everyone if s.owner is not None and not rule.pinned):
            whole = make_choice(node, rule, rule.legal([()] * len(rule.sizes)))
            operands, results = (tuple(s.with_partial(())._replace(owner=owner) for s in side) for side in whole[2:])
            yield whole._replace(operands=operands, results=results)


def _parallelism(node: Node, goals: tuple[Sharding, ...]) -> int:
    """Among how many devices heavy work must be divided: along every axis that splits its values, or should.

    Copies that were sliced for other users do not count, or one op's use of an idle axis would bind all later ones.
    """
    meant = [value.sharding for value in node.operands if value.bound or not value.depth] + list(goals)
    meant += [next(iter(value.copies)) for value in node.operands if value.copies and not is_deferred(value)]
    used: Axes = ()
    for sharding in sorted(meant, key=lambda s: -ax.count(s.tiled)):
        for axis in sharding.tiled:
            used += (axis,) * ax.independent((*used, axis))
    return ax.count(used)


def _pending(value: Value) -> Sharding | None:
    """The sharding of a sum that is not finished yet, and that nothing else needs."""
    if not value.cause or len(value.copies) != 1 or len(value.users) != 1:
        return None
    (sharding,) = value.copies
    return sharding if sharding.partial and sharding.reduction == "Add" else None


def _relaxed(choice: Choice, held: list[list[Sharding]]) -> Choice | None:
    """The same choice, fetching from an operand that is split less than its factor."""
    operands = list(choice.operands)
    for i, d in choice.rule.elastic:
        axes = operands[i].dims[d]
        coarser = [s.dims[d] for s in held[i] if s.dims[d] == axes[: len(s.dims[d])]]
        operands[i] = operands[i].with_dim(d, min(coarser, key=len, default=axes) if held[i] else ())
    return choice._replace(operands=tuple(operands)) if tuple(operands) != choice.operands else None


def rebuilding(node: Node, target: Sharding) -> Choice:
    """How to build a deferred value as close to `target` as its op allows, without any traffic inside the op."""
    rule = node.rules[0]
    wish = rule.project(rule.results[0], target, operand=False)
    choice = make_choice(node, rule, rule.merged([wish], ()))
    if plan_reshard(node.results[0].shape, choice.results[0], target).transfers:
        choice = make_choice(node, rule, rule.merged([], ()))
    return _relaxed(choice, [[] for _ in node.operands]) or choice
