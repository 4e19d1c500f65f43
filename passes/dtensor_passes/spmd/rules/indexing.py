"""Gather and scatter.

An operand dimension is split in one of three ways: it passes through, if windows take it whole; it
is parallel, if it is a batching dimension or is indexed by an iota; or, if windows take one
element of it, each device serves the indices that fall into its tile.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from ...planners.pending import Operation
from ..graph import COPY, Node, Value
from .book import rules_for, table_for
from .reduce import collective_reduction
from .rule import Rule, can_mask, linear_in


def _counts_along(value: Value, fixed: dict[int, int]) -> int | None:
    """The dimension along which the value is an iota, once the `fixed` dimensions are at the given index."""
    while node := value.node:
        name, source = node.name.removeprefix("stablehlo."), node.operands[0] if node.operands else value
        if name == "iota":
            dim = node.attributes["iota_dimension"]
            width = value.tensor.dtype.bits
            return dim if dim not in fixed and value.shape[dim] < 2 ** (width - 1) else None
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
        elif name == COPY:
            value = source
        else:
            return None
    return None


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


def _describe(
    node: Node, kind: type[IndexedRule], numbers: _Numbers, indices: int, wholes: list[int], windows: list[int]
) -> _Described:
    """`wholes` are the tensors shaped like the operand, and `windows` those made of a window for each index."""
    values, table = node.operands + node.results, table_for(node)
    shape, index_shape, windows_shape = values[0].shape, values[indices].shape, values[windows[0]].shape
    kept = (d for d in range(len(shape)) if d not in numbers.collapsed + numbers.batching)
    offset_of = dict(zip(kept, numbers.offsets))
    window = tuple(windows_shape[offset_of[d]] if d in offset_of else 1 for d in range(len(shape)))
    batch_dims = tuple(d for d in range(len(windows_shape)) if d not in numbers.offsets)
    batch_of = dict(zip((d for d in range(len(index_shape)) if d != numbers.vector_dim), batch_dims))

    parallel: dict[int, int] = {}
    for component, d in enumerate(numbers.mapped):
        fixed = {numbers.vector_dim: component} if numbers.vector_dim < len(index_shape) else {}
        along = _counts_along(values[indices], fixed)
        if along is None or along in (*parallel.values(), *numbers.index_batching):
            continue
        if window[d] == 1 < shape[d] == index_shape[along]:
            parallel[d] = along
    paired = dict(zip(numbers.batching, numbers.index_batching)) | parallel

    served, whole = set(), set()
    for d, size in enumerate(shape):
        places = [(t, d) for t in wholes]
        if d in paired:
            places += [(indices, paired[d]), *((t, batch_of[paired[d]]) for t in windows)]
        elif d in offset_of and window[d] == size:
            places += [(t, offset_of[d]) for t in windows]
        elif d in numbers.mapped and window[d] == 1 < size:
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
    that slices take one element of, each device adds the rows that it holds to a pending sum."""
    dims = node.attributes["dimension_numbers"]
    numbers = _Numbers(
        dims["offset_dims"],
        dims["collapsed_slice_dims"],
        dims["operand_batching_dims"],
        dims["start_indices_batching_dims"],
        dims["start_index_map"],
        dims["index_vector_dim"],
    )
    rule, served, _ = _describe(node, GatherRule, numbers, indices=1, wholes=[0], windows=[2])
    if not can_mask(node):
        return [replace(rule, whole=rule.whole | served)]
    return [replace(rule, reduced=served, linear=linear_in(node, Operation.MOVE, 0), verb="picks rows along")]


@rules_for("scatter", None)
def scatter(node: Node) -> list[Rule]:
    """Batching and iota-indexed dimensions, and those that windows take whole or one element of, with no traffic.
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
    rule, _, free = _describe(node, ScatterRule, numbers, indices=count, wholes=inputs + results, windows=updates)
    if (name := collective_reduction(node)) is None:
        return [replace(rule, whole=rule.whole | free)]
    linear = linear_in(node, Operation.ADD, 0, 2) if name == "Add" else ()
    return [replace(rule, reduced=free, reduction=name, once=(0,), linear=linear, verb="combines updates along")]
