"""Dots, and linear algebra over batches."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from dtensor_dialect._jaxlib import ir

from ...emit.local import shape_of
from ..graph import Node
from .book import numbers, rules_for, table_for
from .rule import Rule, Site


def fields(attr: ir.Attribute) -> dict[str, list[int]]:
    """The fields of a `#stablehlo.dot`, `.gather` or `.scatter` attribute. Those that are left out are empty or 0."""
    found = re.findall(r"(\w+) = (\[[^\]]*\]|\d+)", str(attr))
    return {name: [int(number) for number in re.findall(r"\d+", listed)] for name, listed in found}


def can_sum(node: Node) -> bool:
    """Whether sums in the result's type can be split: not in a tiny float or in a quantized type."""
    element = node.results[0].tensor.element
    return isinstance(element, ir.IntegerType | ir.ComplexType) or getattr(element, "width", 0) >= 16


@rules_for("dot_general dot", "dot_dimension_numbers")
def dot(node: Node) -> list[Rule]:
    """Batch and free dimensions with no traffic; a contracting dimension leaves a pending sum."""
    shapes, table = [value.shape for value in node.operands], table_for(node)
    attr = node.op.attributes.get("dot_dimension_numbers")
    plain = {"lhs_contracting_dimensions": [len(shapes[0]) - 1], "rhs_contracting_dimensions": [0]}
    dims = plain if attr is None else fields(attr)
    batch, summed = (
        [dims.get(f"{side}_{kind}_dimensions", []) for side in ("lhs", "rhs")] for kind in ("batching", "contracting")
    )
    places = [[(0, a), (1, b)] for a, b in zip(*batch)]
    places += [[(t, d)] for t in (0, 1) for d in range(len(shapes[t])) if d not in batch[t] + summed[t]]
    for d, (size, sources) in enumerate(zip(node.results[0].shape, places)):
        table.add(size, *sources, (2, d))
    reduced = frozenset(table.add(shapes[0][a], (0, a), (1, b)) for a, b in zip(*summed) if can_sum(node))
    return [Rule(*table.split(2), reduced=reduced, heavy=True, verb="contracts")]


def batched(node: Node, rank: int, *extra: tuple[int, list[tuple[int, int]]]) -> list[Rule]:
    """The first `rank` dimensions of all operands and results are a batch."""
    table, count = table_for(node), len(node.operands) + len(node.results)
    for d in range(rank):
        table.add(node.results[0].shape[d], *((t, d) for t in range(count)))
    for size, places in extra:
        table.add(size, *places)
    return [Rule(*table.split(len(node.operands)))]


@rules_for("cholesky")
def cholesky(node: Node) -> list[Rule]:
    """Batch dimensions. A sharded matrix moves onto a batch dimension, or is gathered."""
    return batched(node, len(node.results[0].shape) - 2)


@rules_for("triangular_solve", "left_side")
def triangular_solve(node: Node) -> list[Rule]:
    """Batch dimensions, and the independent right-hand sides."""
    shape = node.results[0].shape
    free = len(shape) - (1 if node.op.attributes["left_side"].value else 2)
    return batched(node, len(shape) - 2, (shape[free], [(1, free), (2, free)]))


class _Fft(Rule):
    def emit(self, site: Site) -> Sequence[ir.Value]:
        """XLA's CPU kernel refuses the layouts that nearby collectives spread, and those stop at a flat array."""
        b = site.b

        def fenced(x: ir.Value) -> ir.Value:
            flat = b.like("optimization_barrier", b.reshape(x, [math.prod(shape_of(x))]))
            return b.reshape(flat, shape_of(x))

        return [fenced(site.clone([fenced(site.operands[0])])[0])]


@rules_for("fft", "fft_length")
def fft(node: Node) -> list[Rule]:
    """Batch dimensions. A sharded transformed dimension moves onto a batch dimension, or is gathered."""
    return [_Fft.of(batched(node, len(node.results[0].shape) - len(numbers(node, "fft_length")))[0])]
