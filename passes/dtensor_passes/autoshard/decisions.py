"""Turns a function into a network of decisions.

A variable chooses an op's strategy, the sharding of an argument or a loop-carried value, the one in
which a sum is finished, or that of a copy which several users share. A cheap op has none: it follows
the variable of its operand.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from dtensor_dialect.sharding import Shape, Sharding

from ..analysis.trips import trip_count
from ..spmd.decide.choose import is_deferred, rebuilding
from ..spmd.graph import COPY, Node, Region, Value
from ..spmd.materialize.unruled import running_sums
from ..spmd.rules.elementwise import aligned
from ..spmd.rules.rule import Choice
from .network import FIXED, Labels, Network, Table, Term
from .prices import Options, Prices
from .roles import batch_factors, updated_arguments
from .strategies import Strategies, followable, following

_FUSION_REACH = 16


class Placement(NamedTuple):
    """A sharding that depends on a variable."""

    variable: int
    options: Options

    def chosen(self, labels: Labels) -> Sharding:
        return self.options.shardings[labels[self.variable]]


class Use(NamedTuple):
    placement: Placement
    weight: float
    start: int
    end: int


class _Menu(NamedTuple):
    table: Table
    operands: list[Options]
    results: list[Options]


class _Scope(NamedTuple):
    """A region: how often it runs, and the last positions of the loops around it, outermost first."""

    weight: float
    loops: tuple[int, ...]


class Decisions:
    """`placed` says where each value is, `needed` where each op wants its operands, `shared` where users meet."""

    def __init__(self, function: Node, body: Region, strategies: Strategies, prices: Prices) -> None:
        self.placed: dict[Value, Placement] = {}
        self.needed: dict[Node, list[Placement]] = {}
        self.shared: dict[Value, Placement] = {}
        self._strategies, self._prices = strategies, prices
        self._sizes, self._terms = [1], list[Term]()
        self._born: dict[Value, tuple[int, _Scope]] = {}
        self._uses: dict[Value, list[Use]] = defaultdict(list)
        self._unfinished: dict[Value, Placement] = {}
        self._elsewhere: set[Value] = set()
        """Values that live in a buffer which is counted under another name."""
        self._menus: dict[Hashable, _Menu | None] = {}
        self._batch = batch_factors(body) if strategies.batch_axis else {}
        self._tilings = functools.cache(self._list_tilings)
        self._function(function, body)
        for value in list(self._born):
            self._serve(value)
        self.network = Network(self._sizes, self._terms)

    def _variable(self, size: int) -> int:
        self._sizes += [size] * (size > 1)
        return len(self._sizes) - 1 if size > 1 else FIXED

    def _options(self, shardings: Iterable[Sharding]) -> Options:
        listed = tuple(shardings)
        return self._prices.options(listed[:1] if len(set(listed)) == 1 else listed)

    def _place(self, variable: int, options: Options) -> Placement:
        return Placement(variable if len(options.shardings) > 1 else FIXED, options)

    def _among(self, shardings: Iterable[Sharding]) -> Placement:
        options = self._options(dict.fromkeys(shardings))
        return Placement(self._variable(len(options.shardings)), options)

    def _list_tilings(self, shape: Shape, like: Sharding) -> list[Sharding]:
        found = self._strategies.assignments(aligned(shape, 1, 1), [like.dims], like.manual)
        return [Sharding(like.devices, dims, manual=like.manual) for dims in found]

    def _allowed(self, value: Value, even: bool = False) -> list[Sharding]:
        """The shardings that the value's annotation leaves open."""
        written, tilings = value.sharding, self._tilings(value.shape, value.sharding)
        tilings = [s for s in tilings if s.is_even(value.shape)] if even else tilings
        if not value.bound:
            return tilings

        def extends(sharding: Sharding) -> bool:
            dims = enumerate(zip(sharding.dims, written.dims))
            return all((new[: len(old)] if d in (value.open or ()) else new) == old for d, (new, old) in dims)

        return [written, *filter(extends, tilings)] if value.open and not written.partial else [written]

    def _function(self, function: Node, body: Region) -> None:
        end, scope = max((node.position for node in body.walk()), default=0) + 1, _Scope(1, ())
        updated = updated_arguments(function, body)
        becomes = {body.arguments[i]: body.results[r] for r, i in updated.items()}
        for value in body.arguments:
            allowed, later = self._allowed(value, even=True), becomes.get(value)
            if later and later.bound:
                allowed = [s for s in self._allowed(later, even=True) if s in allowed] or allowed
            self._define(value, self._among(allowed), 0, scope)
            self._uses[value].append(Use(self.placed[value], 1, end, end))
        self._region([node for node in body.nodes if node.op.name != "func.return"], scope)
        attributes = function.op.attributes.get("arg_attrs") or [{}] * len(body.arguments)
        for r, result in enumerate(body.results):
            assert result.node
            (source,), allowed = result.node.operands, self._allowed(result, even=True)
            tied = self.placed[body.arguments[updated[r]]] if r in updated else None
            if tied and result.bound and not set(allowed).issuperset(tied.options.shardings):
                tied = None
            placement = self.placed[result] = tied or self._among(allowed)
            ready = self._born[source][0] if source in self._born else end
            if not tied or not any(
                name in attributes[updated[r]] for name in ("tf.aliasing_output", "jax.buffer_donor")
            ):
                self._hold(result, placement, ready, end)
            self._use(source, placement, scope, ready)
            if source.node and self.placed.get(source) == placement:
                self._elsewhere.add(source)

    def _region(self, nodes: list[Node], scope: _Scope) -> None:
        for node in nodes:
            if node.regions:
                self._control_flow(node, scope)
            elif node.name == COPY or node.name == "stablehlo.optimization_barrier":
                if node.name != COPY or not node.results[0].depth:
                    placements = [self._among(self._allowed(value)) for value in node.results]
                    self._run(node, placements, placements, scope)
            elif not node.rules:
                whole = [self._among([_unruled_sharding(node, value)]) for value in node.operands + node.results]
                self._run(node, whole[: len(node.operands)], whole[len(node.operands) :], scope)
            elif not is_deferred(node.results[0]):
                self._ruled(node, scope)

    def _control_flow(self, node: Node, scope: _Scope) -> None:
        """What a loop carries leaves each trip as it came in. A running sum may stay pending until the loop ends."""
        loop = node.name == "stablehlo.while"
        end = max((inner.position for region in node.regions for inner in region.walk()), default=node.position)
        trips = trip_count(node.op) if loop else None
        inner = _Scope(scope.weight * (trips or 1), (*scope.loops, end) if loop else scope.loops)
        sums = [i for i in running_sums(node) if not node.results[i].bound] if loop else []
        carried = [
            self._among(self._strategies.pending(self._allowed(value)) if i in sums else self._allowed(value))
            for i, value in enumerate(node.results)
        ]
        for i, (value, placement) in enumerate(zip(node.results, carried)):
            handed_on = loop and node.regions[1].results[i] is node.regions[1].arguments[i]
            self._define(value, placement, end if handed_on else min(end, node.position + 1), scope)
            if i in sums:
                finished = self._options(s.with_partial(()) for s in placement.options.shardings)
                self._finish(value, placement, placement := self._place(placement.variable, finished))
            if loop:
                self._use(node.operands[i], placement, scope, node.position, end if handed_on else node.position)
            if handed_on and not value.users:
                self._elsewhere.add(value)
            self._uses[value].append(Use(placement, scope.weight, end, end))
        for region in node.regions:
            for value, placement in zip(region.arguments, carried):
                self._define(value, placement, node.position, inner)
            self._unfinished |= {region.arguments[i]: carried[i] for i in sums if region.arguments[i].users}
            self._region(region.nodes, inner)
            self._elsewhere.update(region.arguments, (v for v in region.results if v.node in region.nodes))
            for value, placement in zip(region.results, () if loop and region is node.regions[0] else carried):
                if value in self._unfinished and value.node in region.nodes:
                    self._finish(value, self._unfinished.pop(value), placement)
                self._use(value, placement, inner, end)

    def _ruled(self, node: Node, scope: _Scope) -> None:
        linear = [node.operands[i] for i in node.rules[0].linear]
        passing = bool(linear) and all(value in self._unfinished for value in linear)
        held = [self._unfinished[v] if passing and v in linear else self._where(v) for v in node.operands]
        menu, variable = None, FIXED
        leaders = [(place, i) for i in followable(node) if (place := held[i])] if len(linear) < 2 or not passing else []
        for place, i in sorted(leaders, key=lambda found: -self._born[node.operands[found[1]]][0])[:1]:
            if passing or not place.options.shardings[0].partial:
                key: Hashable = node.rules, i, place.options, *(v.sharding.manual for v in node.operands + node.results)
                if key not in self._menus:
                    choices = following(node, i, place.options.shardings)
                    self._menus[key] = self._menu(node, choices, node.rules[0].cheap) if choices else None
                menu, variable = self._menus[key], place.variable
        if menu is None:
            sums = [{s.partial: None for s in self._unfinished[v].options.shardings} for v in linear if passing]
            pendings = tuple(axes for axes in sums[0] if axes and all(axes in one for one in sums)) if sums else ()
            key = node.rules, pendings, self._batch.get(node), *(v.sharding for v in node.operands + node.results)
            menu = self._menus[key] = self._menus.get(key) or self._menu(
                node, self._strategies.choices(node, pendings, self._batch.get(node)), False
            )
            variable = self._variable(len(menu.table.held))
        self._terms.append(Term(variable, FIXED, menu.table, scope.weight, node.position, node.position))
        needed = [self._place(variable, options) for options in menu.operands]
        for i in node.rules[0].linear if passing else ():
            self._finish(node.operands[i], self._unfinished.pop(node.operands[i]), needed[i])
        self._run(node, needed, [self._place(variable, options) for options in menu.results], scope)

    def _menu(self, node: Node, choices: Sequence[Choice], fused: bool) -> _Menu:
        operands = [self._options(column) for column in zip(*(choice.operands for choice in choices))]
        results = [self._options(column) for column in zip(*(choice.results for choice in choices))]
        return _Menu(self._prices.running(node, choices, fused), operands, results)

    def _run(self, node: Node, needed: list[Placement], made: list[Placement], scope: _Scope) -> None:
        self.needed[node] = needed
        for value, placement in zip(node.operands, needed):
            self._use(value, placement, scope, node.position)
        for value, placement in zip(node.results, made):
            self._define(value, placement, node.position, scope)
            sums = {s.reduction for s in placement.options.shardings if s.partial}
            if node.name == COPY or not (sums or value.bound):
                continue
            if sums == {"Add"} and len(value.users) == 1 and not value.bound:
                self._unfinished[value] = placement
            else:
                self._finish(value, placement, self._among(self._allowed(value)))

    def _define(self, value: Value, placement: Placement, position: int, scope: _Scope) -> None:
        self.placed[value], self._born[value] = placement, (position, scope)

    def _finish(self, value: Value, made: Placement, kept: Placement) -> None:
        position, scope = self._born[value]
        self._move(
            value,
            made,
            Use(kept, scope.weight, position, position),
            finishes=not value.bound or not value.sharding.partial,
        )
        self.placed[value] = kept

    def _where(self, value: Value) -> Placement | None:
        """Where a user finds the value; None if it is built on demand."""
        if made := self._unfinished.pop(value, None):
            self._finish(value, made, self._among(self._allowed(value)))
        return self.placed.get(value)

    def _use(self, value: Value, placement: Placement, scope: _Scope, start: int, end: int | None = None) -> None:
        while not value.depth and value.node and is_deferred(value):
            key = value.node.rules, placement.options, value.sharding.manual, value.node.operands[0].sharding.manual
            if not (menu := self._menus.get(key)):
                choices = [rebuilding(value.node, sharding) for sharding in placement.options.shardings]
                menu = self._menus[key] = self._menu(value.node, choices, True)
            value, placement = value.node.operands[0], self._place(placement.variable, menu.operands[0])
        if self._where(value):
            self._uses[value].append(Use(placement, scope.weight, start, start if end is None else end))
            for last in scope.loops[len(self._born[value][1].loops) :][:1]:
                self._uses[value].append(Use(self.placed[value], scope.weight, last, last))

    def _serve(self, value: Value) -> None:
        """Holds the value, and moves it to its users: through one copy, if there are several or they are in a loop."""
        self._where(value)
        (born, scope), own, uses = self._born[value], self.placed[value], self._uses[value]
        if value not in self._elsewhere and not _is_fused(value):
            self._hold(value, own, born, max((use.end for use in uses), default=born))
        first = own.options.shardings[0]
        everywhere = own.variable == FIXED and not first.tiled and not first.partial and first.owner is None
        wanted: dict[Placement, Use] = {}
        for use in uses:
            if use.placement != own and not everywhere:
                old = wanted.get(use.placement, use)
                wanted[use.placement] = Use(
                    use.placement, max(old.weight, use.weight), min(old.start, use.start), max(old.end, use.end)
                )
        moves = list(wanted.values())
        if len(moves) > 1 or any(use.weight > scope.weight for use in moves):
            ends = (s for place in (own, *wanted) for s in place.options.shardings if place is own or not s.partial)
            self.shared[value] = meeting = self._among(ends)
            self._move(value, own, Use(meeting, scope.weight, min(u.start for u in moves), max(u.end for u in moves)))
            own = meeting
        for use in moves:
            self._move(value, own, use)

    def _hold(self, value: Value, place: Placement, start: int, end: int) -> None:
        table = self._prices.holding(value.shape, value.tensor.itemsize, place.options)
        self._terms.append(Term(place.variable, FIXED, table, 1, start, end))

    def _move(self, value: Value, source: Placement, use: Use, finishes: bool = False) -> None:
        target = use.placement
        if source != target:
            table = self._prices.moving(value.shape, value.tensor.itemsize, source.options, target.options, finishes)
            self._terms.append(Term(source.variable, target.variable, table, *use[1:]))


def _is_fused(value: Value) -> bool:
    """Whether a compiler would compute the value inside its only user, which comes soon, and never store it."""
    if not value.node or not value.node.rules or not value.node.rules[0].cheap or len(set(value.users)) != 1:
        return False
    user = value.users[0]
    return bool(user.rules) and not user.rules[0].heavy and user.position - value.node.position < _FUSION_REACH


def _unruled_sharding(node: Node, value: Value) -> Sharding:
    """An op without a rule runs on whole tensors, but each device feeds its own part."""
    if value.bound and node.name.endswith("feed"):
        return value.sharding
    return value.sharding.with_partial(())._replace(dims=((),) * len(value.shape), owner=node.owner)
