"""Gather and scatter.

An operand dimension is split in one of four ways:

    passed through    the windows take it whole
    parallel          it is a batching dimension, or an iota indexes it
    served            the windows take a part of it, and each device serves the indices that reach into its tile
    known             its indices are constants, so each device fetches what its tile of the result needs
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dtensor_dialect import axes as ax

from ...planners.reach import Reach, place_window, stretch_to_read, stretch_to_write
from ..graph import COPY, Node, Value, splat_of
from .book import rules_for, table_for
from .known import known_bounds, known_integers
from .reduce import collective_reduction
from .rule import Choice, Halo, Rule, can_mask, linear_in


def counts_along(value: Value, fixed: dict[int, int]) -> int | None:
    """The dimension along which the value is an iota, once the `fixed` dimensions are at the given index."""
    while node := value.node:
        name, source = node.name.removeprefix("stablehlo."), node.operands[0] if node.operands else value
        if name == "iota":
            dim = node.attributes["iota_dimension"]
            return dim if dim not in fixed and _can_count(value, value.shape[dim]) else None
        if name in ("constant", "select") and value.depth and (dim := _listed_count(value)) not in (None, *fixed):
            return dim
        if name == "concatenate" and (dim := node.attributes["dimension"]) in fixed:
            value, index = _part_at(node, fixed[dim])
            fixed = {**fixed, dim: index}
        elif name in ("broadcast_in_dim", "reshape"):
            old, new = ([d for d, n in enumerate(v.shape) if n > 1] for v in (source, value))
            if name == "reshape" and [source.shape[d] for d in old] != [value.shape[d] for d in new]:
                return None
            where = dict(zip(old, new) if name == "reshape" else enumerate(node.attributes["broadcast_dimensions"]))
            found = counts_along(source, {d: fixed[where[d]] for d in old if where[d] in fixed})
            return where[found] if found in old else None
        elif name == COPY or _keeps_counts(node):
            value = source
        elif name == "select" and asks_if_negative(source, node.operands[2]):  # JAX then adds the size to an index.
            value = node.operands[2]
        else:
            return None
    return None


def _listed_count(value: Value) -> int | None:
    """The one dimension of a constant that lists 0, 1, 2 and so on, as NumPy's `arange` does."""
    long = [d for d, size in enumerate(value.shape) if size > 1]
    table = known_integers(value) if len(long) == 1 else None
    return long[0] if table is not None and np.array_equal(table.ravel(), np.arange(table.size)) else None


def _part_at(concatenation: Node, position: int) -> tuple[Value, int]:
    """The operand that has this position of the joined dimension, and the position in it."""
    dim = concatenation.attributes["dimension"]
    for part in concatenation.operands:
        if position < part.shape[dim]:
            break
        position -= part.shape[dim]
    return part, position


def _can_count(value: Value, size: int) -> bool:
    return value.tensor.dtype.is_integer and size < 1 << value.tensor.dtype.bits - 1


def _keeps_counts(node: Node) -> bool:
    """Whether it adds zero, or converts to a type that can count along any of its dimensions."""
    if node.name == "stablehlo.add":
        return splat_of(node.operands[1]) == 0
    return node.name == "stablehlo.convert" and _can_count(node.results[0], max(node.results[0].shape, default=0))


def asks_if_negative(condition: Value, value: Value) -> bool:
    node = _unconstrained(condition).node
    if node is None or node.name != "stablehlo.compare" or node.attributes["comparison_direction"] != "LT":
        return False
    return splat_of(node.operands[1]) == 0 and _unconstrained(node.operands[0]) is _unconstrained(value)


def _unconstrained(value: Value) -> Value:
    while value.node and value.node.name == COPY:
        value = value.node.operands[0]
    return value


_GATHER_NUMBERS = """offset_dims collapsed_slice_dims operand_batching_dims start_indices_batching_dims
    start_index_map index_vector_dim"""
_SCATTER_NUMBERS = """update_window_dims inserted_window_dims input_batching_dims scatter_indices_batching_dims
    scattered_dims_to_operand_dims index_vector_dim"""


class Numbers(NamedTuple):
    """The dimension numbers of a gather or a scatter, under the names that a gather gives them."""

    offsets: tuple[int, ...]
    collapsed: tuple[int, ...]
    batching: tuple[int, ...]
    index_batching: tuple[int, ...]
    mapped: tuple[int, ...]
    """The operand dimension that each component of an index addresses."""
    vector_dim: int


@dataclass(frozen=True, eq=False, kw_only=True)
class IndexedRule(Rule):
    """Factor `d` splits dimension `d` of the operand. The *windows* are a gather's result, or a scatter's updates."""

    indices: int
    """Which operand they are."""
    numbers: Numbers
    window: tuple[int, ...]
    offset_of: dict[int, int]
    """Where the windows have each dimension of the operand that they keep."""
    batch_dims: tuple[int, ...]
    """The dimensions of the windows that run over the indices."""
    parallel: dict[int, int]
    """Operand dimensions that an iota indexes, with the dimension of the indices that it counts along."""
    known: dict[int, Reach]
    """Operand dimensions that are split together with a dimension of the windows, because their indices are known."""

    def is_placed(self, d: int) -> bool:
        """Whether all windows are known to lie at one place along this dimension of the operand."""
        return d in self.known and self.known[d].along not in self.batch_dims

    def fetches_windows(self, d: int) -> bool:
        """Whether each of a device's windows lies inside what it holds along this dimension, if that is known."""
        raise NotImplementedError

    def halo(self, choice: Choice, d: int) -> Halo | None:
        """What a known dimension of the operand fetches, if it is split."""
        raise NotImplementedError


class GatherRule(IndexedRule):
    def fetches_windows(self, d: int) -> bool:
        return d in self.known

    def halo(self, choice: Choice, d: int) -> Halo | None:
        if d not in self.known or not (axes := choice.axes[d]):
            return None
        return Halo(0, d, axes, stretch_to_read(self.known[d], ax.count(axes)))

    def halos(self, choice: Choice) -> Sequence[Halo]:
        return [halo for d in self.known if (halo := self.halo(choice, d))]


class ScatterRule(IndexedRule):
    def fetches_windows(self, d: int) -> bool:
        return self.is_placed(d)

    def halo(self, choice: Choice, d: int) -> Halo | None:
        if d not in self.known or not (axes := choice.axes[d]):
            return None
        reach, tiles = self.known[d], ax.count(axes)
        stretch = place_window(reach, tiles)[0] if self.is_placed(d) else stretch_to_write(reach, tiles)
        return Halo(self.indices + 1, reach.along, axes, stretch)

    def halos(self, choice: Choice) -> Sequence[Halo]:
        """Of all updates. Each device has all the indices, and cuts out the same stretch of them."""
        found = []
        for halo in filter(None, (self.halo(choice, d) for d in self.known)):
            found += [halo._replace(operand=i) for i in range(self.indices + 1, len(self.operands))]
            if halo.dim in self.batch_dims:
                position = self.batch_dims.index(halo.dim)
                found.append(halo._replace(operand=self.indices, dim=position + (position >= self.numbers.vector_dim)))
        return found


class _Described(NamedTuple):
    rule: IndexedRule
    served: frozenset[int]
    """The factors along which each device serves the indices that fall into its tile."""
    free: frozenset[int]
    """The factors of the indices that the operand does not have."""


def _parallels(node: Node, numbers: Numbers, indices: Value, windows: Value) -> list[dict[int, int]]:
    """The ways to pair operand dimensions with the dimensions of the indices that their iotas count along.

    A diagonal has two: one iota indexes both rows and columns, and can be split along with either.
    """
    shape, window = node.operands[0].shape, _window(node, numbers, windows)
    indexed: dict[int, list[int]] = defaultdict(list)
    for component, d in enumerate(numbers.mapped):
        fixed = {numbers.vector_dim: component} if numbers.vector_dim < len(indices.shape) else {}
        along = counts_along(indices, fixed)
        if along is None or along in numbers.index_batching:
            continue
        if window[d] == 1 < shape[d] == indices.shape[along]:
            indexed[along].append(d)
    return [dict(zip(dims, indexed)) for dims in itertools.product(*indexed.values())]


def _offset_dims(node: Node, numbers: Numbers) -> dict[int, int]:
    """Where the windows have each dimension of the operand that they keep."""
    kept = (d for d in range(len(node.operands[0].shape)) if d not in numbers.collapsed + numbers.batching)
    return dict(zip(kept, numbers.offsets))


def _window(node: Node, numbers: Numbers, windows: Value) -> tuple[int, ...]:
    offset_of = _offset_dims(node, numbers)
    return tuple(windows.shape[offset_of[d]] if d in offset_of else 1 for d in range(len(node.operands[0].shape)))


def _known_component(indices: Value, vector_dim: int, position: int) -> np.ndarray | None:
    """The bounds of one component of all indices, stacked, if it follows from constants. The others need not."""
    node = indices.node
    if node and node.name == "stablehlo.concatenate" and node.attributes["dimension"] == vector_dim:
        indices, position = _part_at(node, position)
    if (bounds := known_bounds(indices)) is None:
        return None
    return np.stack([x if vector_dim == x.ndim else x.take(position, vector_dim) for x in bounds], -1)


def _reaches(node: Node, general: IndexedRule) -> dict[int, Reach]:
    """Of the dimensions that the general rule serves or keeps whole, those whose indices are known."""
    numbers, indices, found = general.numbers, node.operands[general.indices], dict[int, Reach]()
    paired = [*numbers.index_batching, *general.parallel.values()]
    taken = {d - (d > numbers.vector_dim) for d in paired}  # positions among the dimensions that run over the indices
    for d, (size, window) in enumerate(zip(node.operands[0].shape, general.window)):
        if window == size or d in general.parallel or d in numbers.batching:
            continue
        starts: np.ndarray | None = np.zeros(2, np.int64)
        if d in numbers.mapped:
            starts = _known_component(indices, numbers.vector_dim, numbers.mapped.index(d))
        if starts is None or starts.max() >= 1 << 31:
            continue
        if isinstance(general, GatherRule):
            starts = np.clip(starts.astype(np.int64), 0, size - window)
        varying = [i for i in range(starts.ndim - 1) if (starts != starts.take([0], i)).any()]
        if free := [i for i in varying if i not in taken]:
            taken.add(free[0])
            rows = np.moveaxis(starts, free[0], 0).reshape(starts.shape[free[0]], -1).astype(np.int64)
            found[d] = Reach.of(general.batch_dims[free[0]], size, rows.min(1), rows.max(1) + window)
        elif window > 1 and 0 <= (start := int(starts.min())) == starts.max() <= size - window:
            found[d] = Reach.of(general.offset_of[d], size, low := start + np.arange(window), low + 1)
    return found


def _describe(node: Node, kind: type[IndexedRule], numbers: Numbers) -> Iterator[_Described]:
    """The rules that hold for any indices, and then the one that makes use of known ones."""
    indices, windows = (1, node.results[0]) if kind is GatherRule else (len(node.results), node.operands[-1])
    parallels = _parallels(node, numbers, node.operands[indices], windows)
    yield from (general := [_described(node, kind, numbers, parallel, {}) for parallel in parallels])
    if known := _reaches(node, general[0].rule):
        yield _described(node, kind, numbers, parallels[0], known)


def _described(
    node: Node, kind: type[IndexedRule], numbers: Numbers, parallel: dict[int, int], known: dict[int, Reach]
) -> _Described:
    values, table = node.operands + node.results, table_for(node)
    # Tensors by number: those shaped like the operand, the indices, and those made of a window for each index.
    wholes, indices, windows = [0], 1, [2]
    if kind is ScatterRule:
        indices = len(node.results)
        wholes, windows = [*range(indices), *range(-indices, 0)], list(range(indices + 1, len(node.operands)))
    shape, index_shape, windows_shape = values[0].shape, values[indices].shape, values[windows[0]].shape
    offset_of, window = _offset_dims(node, numbers), _window(node, numbers, values[windows[0]])
    batch_dims = tuple(d for d in range(len(windows_shape)) if d not in numbers.offsets)
    batch_of = dict(zip((d for d in range(len(index_shape)) if d != numbers.vector_dim), batch_dims))
    paired = dict(zip(numbers.batching, numbers.index_batching)) | parallel

    served, whole = set(), set()
    for d, size in enumerate(shape):
        places = [(t, d) for t in wholes]
        if d in paired:
            places += [(indices, paired[d]), *((t, batch_of[paired[d]]) for t in windows)]
        elif d in known:
            places += [(t, known[d].along) for t in windows]
            if kind is GatherRule:
                size = windows_shape[known[d].along]
                places += [(indices, own) for own, batch in batch_of.items() if batch == known[d].along]
        elif d in offset_of and window[d] == size:
            places += [(t, offset_of[d]) for t in windows]
        elif d in numbers.mapped and window[d] < size:
            served.add(d)
        else:
            whole.add(d)
        table.add(size, *places)
    followed = [reach.along for reach in known.values()]
    free = {
        table.add(index_shape[d], (indices, d), *((t, batch) for t in windows))
        for d, batch in batch_of.items()
        if d not in paired.values() and batch not in followed
    }
    elastic = [(0, d) for d in known] if kind is GatherRule else itertools.product(windows, followed)
    rule = kind(
        *table.split(len(node.operands)),
        whole=frozenset(whole),
        elastic=frozenset(elastic),
        indices=indices,
        numbers=numbers,
        window=window,
        offset_of=offset_of,
        batch_dims=batch_dims,
        parallel=parallel,
        known=known,
    )
    return _Described(rule, frozenset(served), frozenset(free))


@rules_for("gather", None)
def gather(node: Node) -> list[Rule]:
    """Index, batching and iota-indexed dimensions, and those that slices take whole, with no traffic. Along a dimension
    that slices take a part of, each device adds the rows that it holds to a pending sum. If the indices follow from
    constants, each device fetches only the rows of its tile instead."""
    numbers = Numbers(*map(node.attributes["dimension_numbers"].get, _GATHER_NUMBERS.split()))
    rules: list[Rule] = []
    for rule, served, _ in _describe(node, GatherRule, numbers):
        if can_mask(node):
            rules.append(replace(rule, reduced=served, linear=linear_in(node), verb="picks rows along"))
        else:
            rules.append(replace(rule, whole=rule.whole | served))
    return rules


@rules_for("scatter", None)
def scatter(node: Node) -> list[Rule]:
    """Batching and iota-indexed dimensions, and those that windows take whole or index into, with no traffic.
    Split updates leave a pending sum, product, minimum or maximum; for other combiners they are gathered. If the
    indices follow from constants, each device fetches only the updates of its tile instead. As in XLA, a window that
    overhangs the operand is skipped whole."""
    numbers = Numbers(*map(node.attributes["scatter_dimension_numbers"].get, _SCATTER_NUMBERS.split()))
    name, linear = collective_reduction(node), linear_in(node)
    rules: list[Rule] = []
    for rule, _, free in _describe(node, ScatterRule, numbers):
        if name is None:
            rules.append(replace(rule, whole=rule.whole | free))
        else:
            verb = "combines updates along"
            rules.append(replace(rule, reduced=free, reduction=name, once=(0,), linear=linear, verb=verb))
    return rules
