"""Finds the loops whose layers are split into stages, and the mesh axes that are those stages."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes
from dtensor_dialect.sharding import Sharding

from ...graph import Graph, Node, Region, Value
from ...read.propagate import propagate
from ...uses import WHILE, defined_by, inputs_of
from ..division import Refusal
from ..scans import Scan, scans_of
from .microbatches import Seeded, find_batches


class StagedLoop(NamedTuple):
    region: Region
    """The one that holds the loop."""
    scan: Scan
    axes: Axes
    batches: list[Seeded]


class StagedLoops(NamedTuple):
    found: list[StagedLoop]
    refused: dict[Node, Refusal]
    """The other loops over split layers."""


def find_staged_loops(graph: Graph, axes: Axes | None) -> StagedLoops:
    """If `axes` are given, they are the stages wherever they can be."""
    with only_annotations(graph):
        finder = _Finder(graph, axes)
        finder.visit(graph.body)
    return StagedLoops(finder.found, finder.refused)


@contextlib.contextmanager
def only_annotations(graph: Graph) -> Iterator[list[Value]]:
    """For a while, the graph's values have only the shardings that the user wrote. Gives all values."""
    values = [*graph.body.arguments, *defined_by(graph.body.nodes)]
    before = [(value.sharding, value.open) for value in values]
    try:
        for value in values:
            if not value.bound:
                value.sharding = Sharding.replicated(graph.devices, len(value.shape), value.sharding.manual)
        yield values
    finally:
        for value, (sharding, open_dims) in zip(values, before):
            value.sharding, value.open = sharding, open_dims


class _Finder:
    """Propagates the annotations in program order.

    What follows a loop, such as a loss that is spread over the stages, so says nothing about the loop's layers.
    """

    def __init__(self, graph: Graph, axes: Axes | None) -> None:
        self._names = graph.names
        self._taken = {axes} if axes else set[Axes]()
        """Axes that are the stages of one loop stay so for later ones, wherever the values between the loops are."""
        self.found: list[StagedLoop] = []
        self.refused: dict[Node, Refusal] = {}

    def visit(self, region: Region) -> None:
        straight: list[Node] = []
        for node in region.nodes:
            if not node.regions:
                straight.append(node)
                continue
            propagate(Region([], straight, []))
            straight = []
            if node.name != WHILE or node.manual or not self._is_staged(region, node):
                for inner in node.regions:
                    for argument, initial in zip(inner.arguments, node.operands):
                        argument.sharding = argument.sharding._replace(dims=initial.sharding.dims)
                    self.visit(inner)
                propagate(Region([], [node], []))

    def _is_staged(self, region: Region, loop: Node) -> bool:
        scans = [scan for scan in scans_of(loop) if _split_layers(scan)]
        if not scans and any(map(_takes_a_whole_layer, loop.regions[1].nodes)):
            self.refused[loop] = Refusal("it is not known to visit each layer once, in order")
        for scan in scans:
            propagate(Region([], [loop], []))
            try:
                axes = self._stage_axes(scan)
                self.found.append(StagedLoop(region, scan, axes, find_batches(scan)))
            except Refusal as refusal:
                if scan.inner is None:  # Of two nested loops, the inner one is tried again by itself.
                    self.refused[loop] = refusal
                continue
            self._taken.add(axes)
            for stack in scan.writes:  # It stays on its stages, so a loop that reads nothing else has the same ones.
                sharding = stack.whole.sharding
                others = (tuple(axis for axis in some if axis not in axes) for some in sharding.dims)
                stack.whole.sharding = sharding._replace(dims=tuple(others)).with_dim(stack.layer_dim, axes)
            return True
        return False

    def _stage_axes(self, scan: Scan) -> Axes:
        """The major mesh axes of the layers that split nothing else."""
        split = _split_layers(scan)
        mesh = next((mesh for mesh in self._names.named if mesh.are_whole(split)), None)
        if mesh is None:
            raise Refusal("its layers are split along a part of a mesh axis")
        options = [split[:length] for length in range(len(split), 0, -1) if mesh.are_whole(split[:length])]
        own = list(defined_by(scan.nodes))
        used = own + [value for node in scan.nodes for value in inputs_of(node)]
        for axes in sorted(options, key=lambda axes: axes not in self._taken):
            values = [x for x in own if x.bound] if axes in self._taken else [x for x in used if x.bound or not x.depth]
            if all(ax.independent(axes + tiled) for tiled in {value.sharding.tiled for value in values}):
                if scan.layers.count % ax.count(axes):
                    raise Refusal(f"its {scan.layers.count} layers do not divide into {ax.count(axes)} stages")
                return axes
        raise Refusal(f"{self._names.name(options[-1])} also splits other values in the loop")


def _split_layers(scan: Scan) -> Axes:
    """The axes that split some stack that the scan reads, along its layers."""
    return max((stack.whole.sharding.dims[stack.layer_dim] for stack in scan.reads), key=ax.count)


def _takes_a_whole_layer(node: Node) -> bool:
    """Whether it takes one element of a split dimension, and all of the others."""
    if node.name != "stablehlo.dynamic_slice":
        return False
    stack, layer = node.operands[0], node.results[0].shape
    return any(
        axes and layer == (*stack.shape[:d], 1, *stack.shape[d + 1 :]) for d, axes in enumerate(stack.sharding.dims)
    )
