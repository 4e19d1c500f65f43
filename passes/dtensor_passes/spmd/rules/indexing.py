"""Gather and scatter.

An operand dimension is split in one of three ways: it passes through, if windows take it whole; it
is parallel, if it is a batching dimension or is indexed by an iota; or, if windows take a part
of it, each device serves the indices whose windows reach into its tile.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...planners.pending import Operation
from ..graph import COPY, Node, Value, splat_of
from .book import rules_for, table_for
from .reduce import collective_reduction
from .rule import Rule, can_mask, linear_in


def _counts_along(value: Value, fixed: dict[int, int]) -> int | None:
    """The dimension along which the value is an iota, once the `fixed` dimensions are at the given index."""
    while node := value.node:
        name, source = node.name.removeprefix("stablehlo."), node.operands[0] if node.operands else value
        if name == "iota":
            dim = node.attributes["iota_dimension"]
            return dim if dim not in fixed and _can_count(value, value.shape[dim]) else None
        if name == "concatenate" and (dim := node.attributes["dimension"]) in fixed:
            index = fixed[dim]
            for value in node.operands:
                if index < value.shape[dim]:
                    break
                index -= value.shape[dim]
            fixed = {**fixed, dim: index}
        elif name in ("broadcast_in_dim", "reshape"):
            old, new = ([d for d, n in enumerate(v.shape) if n > 1] for v in (source, value))
            if name == "reshape" and [source.shape[d] for d in old] != [value.shape[d] for d in new]:
                return None
            where = dict(zip(old, new) if name == "reshape" else enumerate(node.attributes["broadcast_dimensions"]))
            found = _counts_along(source, {d: fixed[where[d]] for d in old if where[d] in fixed})
            return where[found] if found in old else None
        elif name == COPY or _keeps_counts(node):
            value = source
        elif name == "select" and _is_never_true(source, fixed):  # JAX adds the size to an index that is negative.
            value = node.operands[2]
        else:
            return None
    return None


def _can_count(value: Value, size: int) -> bool:
    return value.tensor.dtype.is_integer and size < 1 << value.tensor.dtype.bits - 1


def _keeps_counts(node: Node) -> bool:
    """Whether it adds zero, or converts to a type that can count along any of its dimensions."""
    if node.name == "stablehlo.add":
        return splat_of(node.operands[1]) == 0
    return node.name == "stablehlo.convert" and _can_count(node.results[0], max(node.results[0].shape, default=0))


def _is_never_true(condition: Value, fixed: dict[int, int]) -> bool:
    """Whether it asks if an iota is negative."""
    node = condition.node
    if node is None or node.name != "stablehlo.compare" or node.attributes["comparison_direction"] != "LT":
        return False
    return splat_of(node.operands[1]) == 0 and _counts_along(node.operands[0], fixed) is not None


@dataclass(frozen=True, eq=False, kw_only=True)
class IndexedRule(Rule):
    """Factor `d` is dimension `d` of the operand."""

    indices: int
    """Which operand they are."""
    vector_dim: int
    mapped: tuple[int, ...]
    """The operand dimension that each component of an index addresses."""
    window: tuple[int, ...]
    batch_dims: tuple[int, ...]
    """The dimensions of a gather's result, or of a scatter's updates, that run over the indices."""
    parallel: dict[int, int]
    """Operand dimensions that an iota indexes, with the dimension of the indices that it counts along."""


class GatherRule(IndexedRule):
    pass


class ScatterRule(IndexedRule):
    pass


class _Numbers(NamedTuple):
    """The dimension numbers of a gather or a scatter, under the names that a gather gives them."""

    offsets: tuple[int, ...]
    collapsed: tuple[int, ...]
    batching: tuple[int, ...]
    index_batching: tuple[int, ...]
    mapped: tuple[int, ...]
    vector_dim: int


class _Described(NamedTuple):
    rule: IndexedRule
    served: frozenset[int]
    """The factors along which each device serves the indices that fall into its tile."""
    free: frozenset[int]
    """The factors of the indices that the operand does not have."""


def _parallels(node: Node, numbers: _Numbers, indices: Value, windows: Value) -> list[dict[int, int]]:
    """The ways to pair operand dimensions with the dimensions of the indices that their iotas count along.

    A diagonal has two: one iota indexes both rows and columns, and can be split along with either.
    """
    shape, window = node.operands[0].shape, _window(node, numbers, windows)
    indexed: dict[int, list[int]] = defaultdict(list)
    for component, d in enumerate(numbers.mapped):
        fixed = {numbers.vector_dim: component} if numbers.vector_dim < len(indices.shape) else {}
        along = _counts_along(indices, fixed)
        if along is None or along in numbers.index_batching:
            continue
        if window[d] == 1 < shape[d] == indices.shape[along]:
            indexed[along].append(d)
    return [dict(zip(dims, indexed)) for dims in itertools.product(*indexed.values())]


def _offset_dims(node: Node, numbers: _Numbers) -> dict[int, int]:
    """Where the windows have each dimension of the operand that they keep."""
    kept = (d for d in range(len(node.operands[0].shape)) if d not in numbers.collapsed + numbers.batching)
    return dict(zip(kept, numbers.offsets))


def _window(node: Node, numbers: _Numbers, windows: Value) -> tuple[int, ...]:
    offset_of = _offset_dims(node, numbers)
    return tuple(windows.shape[offset_of[d]] if d in offset_of else 1 for d in range(len(node.operands[0].shape)))


def _describe(
    node: Node,
    kind: type[IndexedRule],
    numbers: _Numbers,
    parallel: dict[int, int],
    *,
    indices: int,
    wholes: list[int],
    windows: list[int],
) -> _Described:
    """`wholes` are the tensors shaped like the operand, and `windows` those made of a window for each index."""
    values, table = node.operands + node.results, table_for(node)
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
        elif d in offset_of and window[d] == size:
            places += [(t, offset_of[d]) for t in windows]
        elif d in numbers.mapped and window[d] < size:
            served.add(d)
        else:
            whole.add(d)
        table.add(size, *places)
    free = {
        table.add(index_shape[d], (indices, d), *((t, batch) for t in windows))
        for d, batch in batch_of.items()
        if d not in paired.values()
    }
    rule = kind(
        *table.split(len(node.operands)),
        whole=frozenset(whole),
        indices=indices,
        vector_dim=numbers.vector_dim,
        mapped=numbers.mapped,
        window=window,
        batch_dims=batch_dims,
        parallel=parallel,
    )
    return _Described(rule, frozenset(served), frozenset(free))


@rules_for("gather", None)
def gather(node: Node) -> list[Rule]:
    """Index, batching and iota-indexed dimensions, and those that slices take whole, with no traffic. Along a dimension
    that slices take a part of, each device adds the rows that it holds to a pending sum."""
    dims = node.attributes["dimension_numbers"]
    numbers = _Numbers(
        dims["offset_dims"],
        dims["collapsed_slice_dims"],
        dims["operand_batching_dims"],
        dims["start_indices_batching_dims"],
        dims["start_index_map"],
        dims["index_vector_dim"],
    )
    rules: list[Rule] = []
    for parallel in _parallels(node, numbers, node.operands[1], node.results[0]):
        rule, served, _ = _describe(node, GatherRule, numbers, parallel, indices=1, wholes=[0], windows=[2])
        if can_mask(node):
            linear = linear_in(node, Operation.MOVE, 0)
            rules.append(replace(rule, reduced=served, linear=linear, verb="picks rows along"))
        else:
            rules.append(replace(rule, whole=rule.whole | served))
    return rules


@rules_for("scatter", None)
def scatter(node: Node) -> list[Rule]:
    """Batching and iota-indexed dimensions, and those that windows take whole or index into, with no traffic.
    Split updates leave a pending sum, product, minimum or maximum; for other combiners they are gathered."""
    count, dims = len(node.results), node.attributes["scatter_dimension_numbers"]
    numbers = _Numbers(
        dims["update_window_dims"],
        dims["inserted_window_dims"],
        dims["input_batching_dims"],
        dims["scatter_indices_batching_dims"],
        dims["scattered_dims_to_operand_dims"],
        dims["index_vector_dim"],
    )
    # The tensors are the inputs, the indices, the updates and the results.
    inputs, updates, results = (list(range(first, first + count)) for first in (0, count + 1, 2 * count + 1))
    name = collective_reduction(node)
    linear = linear_in(node, Operation.ADD, 0, 2) if name == "Add" else ()
    rules: list[Rule] = []
    for parallel in _parallels(node, numbers, node.operands[count], node.operands[-1]):
        rule, _, free = _describe(
            node, ScatterRule, numbers, parallel, indices=count, wholes=inputs + results, windows=updates
        )
        if name is None:
            rules.append(replace(rule, whole=rule.whole | free))
        else:
            verb = "combines updates along"
            rules.append(replace(rule, reduced=free, reduction=name, once=(0,), linear=linear, verb=verb))
    return rules
