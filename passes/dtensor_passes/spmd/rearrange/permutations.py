"""What is known of the indices that a sort gives, however they are reshaped, checked and sorted again."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ..graph import COPY, Node, Value
from ..rules.indexing import asks_if_negative, counts_along
from ..rules.known import known_integers

_SORT, _SCATTER = "stablehlo.sort", "stablehlo.scatter"
_TOP_K = ("chlo.top_k", "mhlo.topk")


class Permutation:
    """The order that a sort of one dimension finds, and its inverse."""

    def __init__(self, sort: Node) -> None:
        self.sort, (self.size,) = sort, sort.results[0].shape

    @staticmethod
    def made_by(node: Node | None) -> Permutation | None:
        is_whole = node and node.name == _SORT and node.results[0].shape == node.operands[0].shape
        return Permutation(node) if node and is_whole and any(map(_is_count, node.operands)) else None

    def is_inverse(self, value: Value) -> bool | None:
        """False if the value holds the order, True if it holds the inverse, and None if it holds something else."""
        *_, value = origins(value, wrapping=True)
        if (node := value.node) is None or value.shape != (self.size,):
            return None
        if node.name == _SORT and _is_count(node.operands[node.results.index(value)]):
            if node is self.sort:
                return False
            found = self.is_inverse(node.operands[0]) if node.attributes.get("$ascends") else None
        elif node.name == _SCATTER and len(node.operands) == 3 and _is_count(node.operands[2]):
            found = self.is_inverse(node.operands[1]) if node.attributes.get("$overwrites") else None
        else:
            return None
        return None if found is None else not found

    def outcome(self, node: Node) -> bool | None:
        """Of a comparison of positions with a number, if it is the same for all, as in a check of their range."""
        if node.name != "stablehlo.compare" or (number := _number(node.operands[1])) is None:
            return None
        low, high = 0, self.size - 1
        extremes = {
            "LT": {low < number, high < number},
            "LE": {low <= number, high <= number},
            "GT": {low > number, high > number},
            "GE": {low >= number, high >= number},
        }.get(node.attributes["comparison_direction"], set())
        return extremes.pop() if len(extremes) == 1 else None

    def is_counted_by(self, sizes: Value) -> bool:
        """Whether the keys ascend, and `sizes[i]` is how many are `i`, with the negative ones counted as 0."""
        *_, sizes = origins(sizes)
        if not self.sort.attributes.get("$ascends") or (counted := _counted(sizes)) is None:
            return False
        *_, keys = origins(self.sort.operands[0])
        *_, counted = origins(counted, wrapping=True)
        is_clipped = False
        if counted is not keys and (node := counted.node) and node.name == "stablehlo.maximum":
            zero, other = sorted(node.operands, key=lambda x: _number(x) != 0)
            is_clipped, (*_, counted) = _number(zero) == 0, origins(other)
            if not is_clipped:
                return False
        is_chosen = bool(keys.node and keys.node.name in _TOP_K and keys is keys.node.results[1])
        return counted in (keys, self.sort.results[0]) and (is_clipped or is_chosen)


def origins(value: Value, wrapping: bool = False) -> Iterator[Value]:
    """The value, and then those with the same integers in the same order that it is made of.

    With `wrapping` that goes through JAX's treatment of negative indices, so it holds only if there are none.
    """
    while True:
        yield value
        if (node := value.node) is None or not node.operands:
            return
        name, source = node.name.removeprefix("stablehlo."), node.operands[-1]
        if math.prod(source.shape) != math.prod(value.shape):
            return
        if name == "broadcast_in_dim":
            keeps = list(dims := node.attributes["broadcast_dimensions"]) == sorted(dims)
        elif name == "convert":
            old, new = source.tensor.dtype, value.tensor.dtype
            keeps = old.is_integer and new.is_integer and (old == new or (new.kind == "signed" and new.bits > old.bits))
        else:
            keeps = name in (COPY, "reshape") or (
                wrapping and name == "select" and asks_if_negative(node.operands[0], source)
            )
        if not keeps:
            return
        value = source


def _number(value: Value) -> int | None:
    """The integer that fills the tensor, if that is known."""
    known = known_integers(value, math.prod(value.shape)) if value.depth else None
    return int(known.min()) if known is not None and known.min() == known.max() else None


def _is_count(value: Value) -> bool:
    return len(value.shape) == 1 and counts_along(value, {}) == 0


def _counted(sizes: Value) -> Value | None:
    """The integers of which this is the histogram: a `bincount`, or the sum of a `one_hot`."""
    node = sizes.node
    if node is None or node.reducers != ("Add",) or not sizes.tensor.dtype.is_integer or sizes.tensor.dtype.bits < 32:
        return None
    if node.name == _SCATTER:
        start, indices, ones = node.operands
        is_count = _number(start) == 0 and _number(ones) == 1 and len(sizes.shape) == 1
        return indices if is_count and math.prod(indices.shape) == math.prod(ones.shape) else None
    if node.name != "stablehlo.reduce" or _number(node.operands[1]) != 0 or len(sizes.shape) != 1:
        return None
    hot, last = node.operands[0], len(node.operands[0].shape) - 1
    while hot.node and hot.node.name in (COPY, "stablehlo.convert"):
        hot = hot.node.operands[0]
    if last in node.attributes["dimensions"] or not hot.node or hot.node.attributes.get("comparison_direction") != "EQ":
        return None
    spread, classes = hot.node.operands
    if counts_along(classes, {}) != last or not spread.node or spread.node.name != "stablehlo.broadcast_in_dim":
        return None
    (keys,) = spread.node.operands
    return keys if last in spread.uniform and math.prod(keys.shape) == math.prod(hot.shape[:-1]) else None
