"""Where rows lie while their experts work on them, and how they get there and back.

Each *block* of the tokens has equally many *slots* on each of the devices that hold the experts. One all-to-all sends
the slots, and each device sorts what has arrived. A row that finds its own slots taken goes to the next device's:

    rows for devices    0 0 0 0 1 2          slots    0 0 0 | 0 1 . | 2 . .
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes

from ...planners.dtypes import I32
from ...planners.window import ceil_div
from ..decide.choices import independent_part
from ..graph import Tensor, Value
from ..rules.book import by_dimension
from ..rules.ragged import ArgsortRule, DealRule
from .editor import Editor, advised

_SPARE = 1 / 4
"""How many more slots there are than rows."""


class Blocks(NamedTuple):
    """The axes that split the tokens. The rows of a block travel only along `experts`."""

    before: Axes
    experts: Axes
    after: Axes

    @staticmethod
    def of(tokens: Axes, experts: Axes) -> Blocks:
        """If the tokens' axes do not have those of the experts in a row, the tokens are split anew."""
        for start in range(len(tokens)):
            if tokens[start : (end := start + len(experts))] == experts:
                return Blocks(tokens[:start], experts, tokens[end:])
        return Blocks(independent_part(tokens, experts), experts, ())

    @property
    def tokens(self) -> Axes:
        return self.before + self.experts + self.after

    @property
    def dealt(self) -> Axes:
        """Those that split the rows while they are at their experts."""
        return self.experts + self.before + self.after

    def slots(self, rows: int) -> int:
        """Of each block."""
        devices, own = ax.count(self.experts), rows // ax.count(self.tokens)
        return devices * ceil_div(math.ceil(own * (1 + _SPARE)), devices) if self.experts else own


class Slots:
    """For rows of which `groups` says the expert. That is `experts` for a row that has none."""

    def __init__(self, b: Editor, blocks: Blocks, groups: Value, experts: int) -> None:
        self._b, self._blocks, (self._rows,) = b, blocks, groups.shape
        count, devices = ax.count(blocks.tokens), ax.count(blocks.experts)
        labels = advised(b.reshape(groups, (count, self._rows // count)), 0, blocks.tokens)
        self.hops = b.index(0)
        """How many devices lie between any row and its expert, at most."""
        if blocks.experts:
            slots = Tensor.of((count, blocks.slots(self._rows)), I32)
            results = [slots, labels.tensor, slots, Tensor.of((count,), I32)]
            dealt = _by_block(b, "deal", labels, results, DealRule, devices=devices, experts=experts)
            self._source, self._slot, labels, hops = dealt
            (self.hops,) = b.node(
                "stablehlo.reduce", [hops, self.hops], [self.hops.tensor], {"dimensions": (0,)}, reducers=("Max",)
            )
            labels = self._exchanged(labels, is_back=False)
        self._order = argsort(b, labels)
        self._inverse = argsort(b, self._order)
        wide = Tensor.of((*labels.shape, experts), I32)
        is_own = b.compare("EQ", b.broadcast(labels, wide.shape, (0, 1)), b.iota(wide, 2))
        self.sizes = advised(b.sum(b.convert(is_own, I32), [1]), 0, blocks.dealt)
        """For each block, how many rows it has for its device's experts, for those of the device before, and so on."""

    def there(self, x: Value, dim: int) -> Value:
        """From the tokens' order. An empty slot repeats the last row, since a gather clamps its index."""
        x = self._in_blocks(x, dim, self._blocks.tokens)
        if self._blocks.experts:
            x = self._exchanged(self._take(x, self._source), is_back=False)
        return self._flat(self._take(x, self._order), dim, self._blocks.dealt)

    def back(self, x: Value, dim: int) -> Value:
        x = self._take(self._in_blocks(x, dim, self._blocks.dealt), self._inverse)
        if self._blocks.experts:
            x = self._take(self._exchanged(x, is_back=True), self._slot)
        return self._flat(x, dim, self._blocks.tokens)

    def without_blanks(self, x: Value, dim: int) -> Value:
        """Rows in their slots, with the identity of a sum in the empty ones."""
        b, blocks = self._b, self._blocks
        if not blocks.experts:
            return x
        is_filled = b.compare("LT", self._source, self._rows // ax.count(blocks.tokens))
        is_filled = self._flat(self._take(self._exchanged(is_filled, is_back=False), self._order), 0, blocks.dealt)
        return b.select(b.broadcast(is_filled, x.shape, [dim]), x, b.fill(x.tensor, -0.0))

    def _take(self, x: Value, indices: Value) -> Value:
        return advised(self._b.take(x, indices), 0, indices.sharding.dims[0])

    def _in_blocks(self, x: Value, dim: int, axes: Axes) -> Value:
        x, count = self._b.transpose(x, [dim, *(d for d in range(len(x.shape)) if d != dim)]), ax.count(axes)
        return advised(self._b.reshape(x, (count, x.shape[0] // count, *x.shape[1:])), 0, axes)

    def _flat(self, x: Value, dim: int, axes: Axes) -> Value:
        x = advised(self._b.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])), 0, axes)
        return self._b.transpose(x, [*range(1, dim + 1), 0, *range(dim + 1, len(x.shape))])

    def _exchanged(self, x: Value, is_back: bool) -> Value:
        """The device that a slot comes from changes places with the one that it goes to."""
        b, blocks, (before, devices, after) = self._b, self._blocks, map(ax.count, self._blocks)
        shape, order = (before, devices, after, devices), (3, 0, 2, 1)
        if is_back:
            shape, order = (devices, before, after, devices), (1, 3, 2, 0)
        apart = b.reshape(x, (*shape, x.shape[1] // devices, *x.shape[2:]))
        swapped = b.transpose(apart, [*order, *range(4, len(apart.shape))])
        return advised(b.reshape(swapped, x.shape), 0, blocks.tokens if is_back else blocks.dealt)


def _by_block(b: Editor, name: str, x: Value, results: Sequence[Tensor], kind: type, **fields: int) -> list[Value]:
    values = b.node(name, [x], results, rules=())
    node = values[0].node
    assert node
    node.rules = b.book.shared(node, [kind(*by_dimension(node, x.shape[:1]), pinned={0: x.sharding.dims[0]}, **fields)])
    return [advised(value, 0, x.sharding.dims[0]) for value in values]


def argsort(b: Editor, x: Value) -> Value:
    """Of each block of i32."""
    return _by_block(b, "argsort", x, [x.tensor], ArgsortRule)[0]
