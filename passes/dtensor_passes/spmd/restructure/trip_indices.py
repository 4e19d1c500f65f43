"""Follows the integers that a loop counts, to see which layer each trip reads."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..graph import COPY, Node, Value, splat_of
from ..rules.known import known_integers

_COMPARISONS = {"LT": np.less, "LE": np.less_equal, "GT": np.greater, "GE": np.greater_equal}
_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "stablehlo.add": np.add,
    "stablehlo.subtract": np.subtract,
    "stablehlo.multiply": np.multiply,
    "stablehlo.select": np.where,
    "stablehlo.convert": np.asarray,
    "stablehlo.reshape": np.asarray,
    "stablehlo.broadcast_in_dim": np.asarray,
    COPY: np.asarray,
}
_MAX_DEPTH = 12


class Counter(NamedTuple):
    """A part of a loop's state that is `start + step * trip`."""

    argument: Value
    result: Value
    start: int
    step: int


class TripIndices:
    """What a loop's small integers are in each of its trips, whose number must be known."""

    def __init__(self, loop: Node) -> None:
        assert loop.trips is not None
        self.trips, body = loop.trips, loop.regions[1]
        self.counters: list[Counter] = []
        self._known: dict[Value, np.ndarray | None] = {}
        for initial, argument, returned, result in zip(loop.operands, body.arguments, body.results, loop.results):
            new = returned.node
            if argument.shape or not argument.tensor.dtype.is_integer or not new or argument not in new.operands[:1]:
                continue
            sign = {"stablehlo.add": 1, "stablehlo.subtract": -1}.get(new.name)
            if sign and (start := splat_of(initial)) is not None and (step := splat_of(new.operands[1])):
                series = _fitting(argument, int(start) + sign * int(step) * np.arange(self.trips + 1))
                if series is not None and np.abs(series).max() < 1 << 30:
                    self.counters.append(Counter(argument, result, int(start), sign * int(step)))
                    self._known[argument] = series[:-1]

    def runs_backward(self, index: Value, step: int = 1) -> bool | None:
        """Whether the index counts the trips down to 0 in such steps, or up from it. None if it does neither."""
        series = self.series(index)
        for backward, expected in enumerate((np.arange(self.trips), np.arange(self.trips)[::-1])):
            if series is not None and (series == step * expected).all():
                return bool(backward)
        return None

    def series(self, value: Value, depth: int = _MAX_DEPTH) -> np.ndarray | None:
        """The value in each trip."""
        if value not in self._known:
            self._known[value] = self._computed(value, depth) if depth and value.shape in ((), (1,)) else None
        return self._known[value]

    def _computed(self, value: Value, depth: int) -> np.ndarray | None:
        node = value.node
        if node is None:
            return None
        if (number := splat_of(value)) is not None:
            return _fitting(value, np.full(self.trips, number))
        if node.name == "stablehlo.dynamic_slice" and value.shape:  # as in a scan over `arange`
            table, index = known_integers(node.operands[0]), self.series(node.operands[1], depth - 1)
            return None if table is None or index is None else _fitting(value, table.take(index, mode="clip"))
        function = _FUNCTIONS.get(node.name)
        if node.name == "stablehlo.compare":
            function = _COMPARISONS.get(node.attributes["comparison_direction"])
        operands = [self.series(operand, depth - 1) for operand in node.operands] if function else []
        if function is None or any(operand is None for operand in operands):
            return None
        return _fitting(value, function(*operands))


def _fitting(value: Value, series: np.ndarray) -> np.ndarray | None:
    """The numbers, unless they would wrap around in the value's type."""
    dtype = value.tensor.dtype
    if dtype.kind == "bool":
        return series if series.dtype == bool else None
    if not dtype.is_integer:
        return None
    limit = 1 << min(dtype.bits, 32) - 1
    lowest = 0 if dtype.kind == "unsigned" else -limit
    return series.astype(np.int64) if lowest <= series.min() and series.max() < limit else None
