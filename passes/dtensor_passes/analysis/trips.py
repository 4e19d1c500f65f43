"""How often a loop runs, as far as integer constants tell."""

from __future__ import annotations

import bisect
import itertools
import operator
import re
from collections.abc import Callable, Iterator

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.attributes import constant_of

from ..planners.cost import RARE

_COMPARISONS = {"LT": "Less", "LE": "LessEqual", "GT": "Greater", "GE": "GreaterEqual", "EQ": "Equal", "NE": "NotEqual"}
_UNARY = ("tf.Identity", "stablehlo.convert")
_FUNCTIONS: dict[str, Callable[..., int]] = {
    **{f"tf.{name}": getattr(operator, short.lower()) for short, name in _COMPARISONS.items()},
    **dict.fromkeys(("stablehlo.add", "tf.Add", "tf.AddV2"), operator.add),
    **dict.fromkeys(("stablehlo.subtract", "tf.Sub"), operator.sub),
    **dict.fromkeys(("stablehlo.multiply", "tf.Mul"), operator.mul),
    **dict.fromkeys(("stablehlo.and", "tf.LogicalAnd"), operator.and_),
    **dict.fromkeys(_UNARY, operator.pos),
}
_COPIES = ("mhlo.copy", "sdy.reshard", "sdy.sharding_constraint")
"""Under explicit axes there is one after each op."""
_MAX_DEPTH, _MAX_FOLLOWED_TRIPS = 8, 4096


def yielded(region: ir.Region) -> ir.Operation:
    return region.blocks[0].operations[-1].operation


def _operands(op: ir.Operation) -> list[ir.Value]:
    """Those that copies are made from."""
    found = []
    for value in op.operands:
        while isinstance(value, ir.OpResult) and value.owner.name in _COPIES:
            value = value.owner.operands[0]
        found.append(value)
    return found


def runs_at_least(loop: ir.Operation, trips: int) -> bool:
    """Whether a `stablehlo.while` or `tf.WhileRegion` is certain to run its body that often."""
    return all(_goes_on(loop, state) for state in itertools.islice(_states(loop), trips))


def counted_trips(loop: ir.Operation) -> int | None:
    """For forecasts and reports."""
    return 0 if RARE in loop.attributes else trip_count(loop)


def trip_count(loop: ir.Operation) -> int | None:
    """A loop that compares a plain counter with a bound is solved; any other is followed for a while."""
    if (steps := _counter_steps(loop)) is not None:
        first = next(_states(loop))

        def has_ended(trips: int) -> bool:
            return (
                _goes_on(loop, [None if a is None or b is None else a + b * trips for a, b in zip(first, steps)]) == 0
            )

        if not has_ended(0) and (trips := bisect.bisect_left(range(1 << 31), True, key=has_ended)) < 1 << 31:
            return trips
    for trips, state in enumerate(itertools.islice(_states(loop), _MAX_FOLLOWED_TRIPS)):
        if not (goes_on := _goes_on(loop, state)):
            return None if goes_on is None else trips
    return None


def _states(loop: ir.Operation) -> Iterator[list[int | None]]:
    body, state = loop.regions[1], [_evaluate(operand, {}) for operand in _operands(loop)]
    while True:
        yield state
        known = dict(zip(body.blocks[0].arguments, state))
        state = [_evaluate(value, known) for value in _operands(yielded(body))]


def _goes_on(loop: ir.Operation, state: list[int | None]) -> int | None:
    return _evaluate(_operands(yielded(loop.regions[0]))[0], dict(zip(loop.regions[0].blocks[0].arguments, state)))


def _counter_steps(loop: ir.Operation) -> list[int | None] | None:
    """What each trip adds to each value of the state, if the condition only orders two values."""
    test, body = _operands(yielded(loop.regions[0]))[0].owner, loop.regions[1]
    if isinstance(test, ir.Block) or not re.search(r"\b[LG][TE]>", str(test.attributes.get("comparison_direction"))):
        return None
    if any(isinstance(side, ir.OpResult) and _evaluate(side, {}) is None for side in _operands(test)):
        return None
    pairs = list(zip(body.blocks[0].arguments, _operands(yielded(body))))
    steady = {old: first for (old, new), first in zip(pairs, next(_states(loop))) if old == new}

    def step(old: ir.Value, new: ir.Value) -> int | None:
        linear = isinstance(new, ir.OpResult) and new.owner.name in ("stablehlo.add", "stablehlo.subtract")
        once = linear and _operands(new.owner).count(old) == 1
        if old == new or not once or (new.owner.name.endswith("subtract") and _operands(new.owner)[0] != old):
            return 0 if old == new else None
        added = _evaluate(next(x for x in _operands(new.owner) if x != old), steady)
        return -added if added and new.owner.name.endswith("subtract") else added

    return [step(old, new) for old, new in pairs]


def _evaluate(value: ir.Value, known: dict[ir.Value, int | None], depth: int = _MAX_DEPTH) -> int | None:
    if not isinstance(value, ir.OpResult) or not depth:
        return known.get(value)
    if not (match := re.fullmatch(r"tensor<(u?)i(\d+)>", str(value.type))):
        return None
    op, number = value.owner.operation, None
    name = op.name
    if name == "stablehlo.compare":
        name = "tf." + _COMPARISONS[str(op.attributes["comparison_direction"])[-3:-1]]
    if isinstance(constant := constant_of(value), ir.DenseIntElementsAttr) and len(constant) == 1:
        number = int(constant.get_splat_value().value)  # Indexing fails on integers narrower than a byte.
    elif name in _FUNCTIONS and len(op.operands) == (1 if name in _UNARY else 2):
        operands = [_evaluate(operand, known, depth - 1) for operand in _operands(op)]
        number = None if None in operands else int(_FUNCTIONS[name](*operands))
    low = 0 if match[1] or match[2] == "1" else -(1 << int(match[2]) - 1)
    return number if number is not None and low <= number < low + (1 << int(match[2])) else None
