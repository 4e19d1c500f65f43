"""Finds the loop of a plain graph that could be pipelined if its layers were split, for auto-sharding."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes
from dtensor_dialect.sharding import Sharding

from ...build import GraphCopier
from ...graph import Graph, Region, Value
from ...read.propagate import propagate
from ...rules import RuleBook
from ..division import Refusal
from ..scans import Scan, scans_of
from .microbatches import find_batches
from .stages import only_annotations


class Candidate(NamedTuple):
    """Loops over the same layers, such as a forward and a backward one. The number of stages must divide `layers`."""

    layers: int
    rounds: int
    batch: int
    arguments: dict[int, int]
    """For each argument of the entry function that is a stack of these layers, the dimension that counts them."""


def stacked_layers(graph: Graph) -> Candidate | None:
    """The longest loop over stacked arguments that could be a pipeline. The graph's annotations play no part."""
    scans = _scans_in(graph.body) if graph.devices > 1 else ()
    for scan, batch in sorted(scans, key=lambda found: -found[0].layers.count * found[0].rounds.count):
        dims = _layer_dims(graph, scan)
        if arguments := {i: dims[x] for i, x in enumerate(graph.body.arguments) if x in dims}:
            return Candidate(scan.layers.count, scan.rounds.count, batch, arguments)
    return None


def with_stages(graph: Graph, book: RuleBook, candidate: Candidate, axes: Axes) -> Graph | None:
    """A copy whose stacked arguments are bound to these stages, and open in their other dimensions.

    None if an annotation says otherwise.
    """
    b = GraphCopier(graph, book)
    for index, dim in candidate.arguments.items():
        stack = b.values[graph.body.arguments[index]]
        if not stack.bound:
            whole = Sharding.replicated(graph.devices, len(stack.shape))
            stack.bind(whole.with_dim(dim, axes), frozenset(range(len(stack.shape))))
        elif stack.sharding.dims[dim][: len(axes)] != axes:
            return None
    return b.rewritten(b.advise_anew)


def _scans_in(region: Region) -> Iterator[tuple[Scan, int]]:
    """Each with the size of its batch."""
    for node in region.nodes:
        for scan in scans_of(node) if node.regions else ():
            try:
                batch = find_batches(scan)[0].batch.size
            except Refusal:
                continue
            if scan.layers.count > 1:
                yield scan, batch
                break
        else:
            for inner in node.regions:
                yield from _scans_in(inner)


def _layer_dims(graph: Graph, scan: Scan) -> dict[Value, int]:
    """Splits the scan's stacks along their layers by a made-up axis, and sees where propagation takes that."""
    mark = ax.strided(graph.devices, graph.devices)[:1]
    with only_annotations(graph) as values:
        for value in values:
            if not value.sharding.manual:
                value.sharding, value.open = Sharding.replicated(graph.devices, len(value.shape)), None
        for stack in scan.reads + scan.writes:
            stack.whole.sharding = Sharding.replicated(graph.devices, len(stack.whole.shape))
            stack.whole.sharding = stack.whole.sharding.with_dim(stack.layer_dim, mark)
        propagate(graph.body)
        return {value: value.sharding.dims.index(mark) for value in values if mark in value.sharding.dims}
