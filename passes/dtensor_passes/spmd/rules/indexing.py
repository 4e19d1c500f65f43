"""Gather and scatter.

An operand dimension is split in one of three ways: it passes through, if windows take it whole; it
is parallel, if it is a batching dimension or is indexed by an iota; or, if windows take one
element of it, each device serves the indices that fall into its tile.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dtensor_dialect._jaxlib import ir

from ...emit.local import element_of, identity, shape_of
from ...emit.stablehlo import array
from ..graph import COPY, Node, Value
from .book import numbers, rules_for, table_for
from .contraction import fields
from .dynamic import clamped
from .reduce import collective_reduction
from .rule import Rule, Site


def _counts_along(value: Value, fixed: dict[int, int]) -> int | None:
    """The dimension along which the value is an iota, once the `fixed` dimensions are at the given index."""
    while node := value.node:
        name, source = node.name.removeprefix("stablehlo."), node.operands[0] if node.operands else value
        if name == "iota":
            dim = node.op.attributes["iota_dimension"].value
            width = getattr(value.tensor.element, "width", 0)
            return dim if dim not in fixed and value.shape[dim] < 2 ** (width - 1) else None
        if name == "concatenate" and (dim := node.op.attributes["dimension"].value) in fixed:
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
            where = dict(zip(old, new) if name == "reshape" else enumerate(numbers(node, "broadcast_dimensions")))
            found = _counts_along(source, {d: fixed[where[d]] for d in old if where[d] in fixed})
            return where[found] if found in old else None
        elif name == COPY:
            value = source
        else:
            return None
    return None


@dataclass(frozen=True, eq=False, kw_only=True)
class _Indexed(Rule):
    """Factor `d` is dimension `d` of the operand."""

    indices: int
    vector_dim: int
    mapped: tuple[int, ...]
    """The operand dimension that each component of an index addresses."""
    window: tuple[int, ...]
    parallel: dict[int, int]
    """Operand dimensions that an iota indexes, with the dimension of the indices that it counts along."""

    def _local_indices(self, site: Site, clamp: bool) -> tuple[ir.Value, ir.Value | None] | None:
        """Indices into the shard, and whether each falls inside it; None if the indices stay as they are."""
        b, x, axes, shard = site.b, site.operands[self.indices], site.choice.axes, shape_of(site.operands[0])
        lone = clamp and math.prod(shape_of(x)) == len(self.mapped) > 0  # XLA makes a slice of it; see `_offsets`
        if not lone and not any(axes[d] for d in self.mapped):
            return None
        shape, dim = list(shape_of(x)), self.vector_dim
        one = [*shape[:dim], 1, *shape[dim + 1 :]]
        x, parts, hit = b.reshape(x, shape if dim < len(shape) else one), [], None
        for component, d in enumerate(self.mapped):
            if d in self.parallel and axes[d]:
                parts.append(b.iota(one, self.parallel[d]))
                continue
            size = site.node.operands[0].shape[d]
            part = b.block(x, [component if e == dim else 0 for e in range(len(one))], one)
            part = clamped(b, part, *((0, size - self.window[d]) if clamp else (-size, size)))
            if axes[d] and self.window[d] != size:
                part = b.like("subtract", part, b.broadcast(b.index(b.coordinate(axes[d], shard[d])), one, []))
            if axes[d] and (self.window[d] != size or not clamp):
                flat = b.reshape(part, one[:dim] + one[dim + 1 :])
                last = max(0, shard[d] - self.window[d])
                hit = b.both(hit, b.both(b.compare("GE", flat, b.index(0)), b.compare("LE", flat, b.index(last))))
                part = clamped(b, part, 0, last) if math.prod(one) == 1 else part
            parts.append(part)
        return b.concatenate(parts, dim), hit


def _describe(
    node: Node, dims: dict[str, list[int]], names: Sequence[str], indices: int, wholes: list[int], windows: list[int]
) -> tuple[dict[str, Any], frozenset[int], frozenset[int]]:
    """The fields of an `_Indexed`, the factors that are served by tile, and those that only the indices have.

    `wholes` are the tensors shaped like the operand, and `windows` those made of a window for each index.
    """
    offsets, collapsed, batching, index_batching, mapped = (dims.get(name, []) for name in names)
    values, table = node.operands + node.results, table_for(node)
    shape, index_shape, vector_dim = values[0].shape, values[indices].shape, dims.get("index_vector_dim", [0])[0]
    offset_of = dict(zip((d for d in range(len(shape)) if d not in collapsed + batching), offsets))
    window = tuple(values[windows[0]].shape[offset_of[d]] if d in offset_of else 1 for d in range(len(shape)))
    batches = (d for d in range(len(values[windows[0]].shape)) if d not in offsets)
    batch_of = dict(zip((d for d in range(len(index_shape)) if d != vector_dim), batches))
    parallel: dict[int, int] = {}
    for component, d in enumerate(mapped):
        along = _counts_along(values[indices], {vector_dim: component} if vector_dim < len(index_shape) else {})
        fresh = along is not None and along not in (*parallel.values(), *index_batching)
        if fresh and along is not None and window[d] == 1 < shape[d] == index_shape[along]:
            parallel[d] = along
    paired, served, whole = dict(zip(batching, index_batching)) | parallel, set(), set()
    for d, size in enumerate(shape):
        places = [(t, d) for t in wholes]
        if d in paired:
            places += [(indices, paired[d]), *((t, batch_of[paired[d]]) for t in windows)]
        elif d in offset_of and window[d] == size:
            places += [(t, offset_of[d]) for t in windows]
        elif d in mapped and window[d] == 1 < size:
            served.add(d)
        else:
            whole.add(d)
        table.add(size, *places)
    free = {
        table.add(index_shape[d], (indices, d), *((t, batch) for t in windows))
        for d, batch in batch_of.items()
        if d not in paired.values()
    }
    factors = dict(zip(("sizes", "operands", "results"), table.split(len(node.operands))), whole=frozenset(whole))
    indexing = {"indices": indices, "vector_dim": vector_dim, "mapped": tuple(mapped), "window": window}
    return {**factors, **indexing, "parallel": parallel}, frozenset(served), frozenset(free)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Gather(_Indexed):
    batch_dims: tuple[int, ...]

    def emit(self, site: Site) -> Sequence[ir.Value]:
        b, x = site.b, site.operands[0]
        attrs = {"slice_sizes": array(list(map(min, self.window, shape_of(x))))}
        if not (local := self._local_indices(site, clamp=True)):
            return site.clone(site.operands, **attrs)
        (result,), hit = site.clone([x, local[0]], **attrs, indices_are_sorted=ir.BoolAttr.get(False)), local[1]
        if hit is None:
            return [result]
        nothing = b.fill(site.shape, element_of(x), identity("Add", element_of(x)))
        return [b.select(b.broadcast(hit, site.shape, self.batch_dims), result, nothing)]


@rules_for("gather", None)
def gather(node: Node) -> list[Rule]:
    """Index, batching and iota-indexed dimensions, and those that slices take whole, with no traffic. Along a dimension
    that slices take one element of, each device adds the rows that it holds to a pending sum."""
    dims = fields(node.op.attributes["dimension_numbers"])
    names = (
        "offset_dims",
        "collapsed_slice_dims",
        "operand_batching_dims",
        "start_indices_batching_dims",
        "start_index_map",
    )
    shared, served, _ = _describe(node, dims, names, 1, [0], [2])
    batch_dims = tuple(d for d in range(len(node.results[0].shape)) if d not in dims.get("offset_dims", []))
    return [_Gather(**shared, reduced=served, batch_dims=batch_dims, verb="picks rows along")]


class _Scatter(_Indexed):
    def emit(self, site: Site) -> Sequence[ir.Value]:
        operands, no = list(site.operands), ir.BoolAttr.get(False)
        if local := self._local_indices(site, clamp=False):
            operands[self.indices] = local[0]
        if padded := site.padded_dims(len(operands) - 1, self.reduced):
            bounds = {d: site.valid(len(operands) - 1, d) for d in padded}
            operands[-1] = site.b.masked(operands[-1], bounds, identity(self.reduction, element_of(operands[-1])))
        # Indices in padding may repeat and be out of order.
        exact = not local and site.choice.operands[self.indices].is_even(site.node.operands[self.indices].shape)
        results = site.clone(operands, **({} if exact else {"indices_are_sorted": no, "unique_indices": no}))
        if local and local[1] is not None and math.prod(shape_of(local[1])) == 1:
            # A lone index was clamped: XLA miscompiles one that misses a shard which was itself made by slicing.
            hit = site.b.broadcast(site.b.reshape(local[1], []), site.shape, [])
            return [site.b.select(hit, result, operand) for result, operand in zip(results, operands)]
        return results


@rules_for("scatter", None)
def scatter(node: Node) -> list[Rule]:
    """Batching and iota-indexed dimensions, and those that windows take whole or one element of, with no traffic.
    Split updates leave a pending sum, product, minimum or maximum; for other combiners they are gathered."""
    count, dims = len(node.results), fields(node.op.attributes["scatter_dimension_numbers"])
    names = (
        "update_window_dims",
        "inserted_window_dims",
        "input_batching_dims",
        "scatter_indices_batching_dims",
        "scatter_dims_to_operand_dims",
    )
    wholes = [*range(count), *range(2 * count + 1, 3 * count + 1)]
    shared, _, free = _describe(node, dims, names, count, wholes, list(range(count + 1, 2 * count + 1)))
    if (name := collective_reduction(node)) is None:
        return [_Scatter(**shared | {"whole": shared["whole"] | free})]
    linear = (0, 2) if name == "Add" else ()
    return [_Scatter(**shared, reduced=free, reduction=name, once=(0,), linear=linear, verb="combines updates along")]
