"""Ops that know about devices: the borders of manual regions, collectives in the input, and random numbers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import op_error
from dtensor_dialect.sharding import Shape, Sharding

from ...emit.local import element_of, identity
from ...planners.cost import Transfer
from ...planners.factors import FactorTable
from ..graph import Node
from .book import rules_for, table_for
from .elementwise import generated
from .rule import Choice, Rule, Site


class _Border(Rule):
    def emit(self, site: Site) -> Sequence[ir.Value]:
        return site.operands


def boundary_rule(outer: Shape, sharding: Sharding, inner: Shape, inward: bool) -> Rule:
    """The major axes of each outer dimension become manual; the others split the inner dimension too."""
    table, pinned = FactorTable(outer, inner), {}
    for d, (total, size, axes) in enumerate(zip(outer, inner, sharding.dims)):
        if len(outer) == len(inner) and size and total % size == 0 == ax.count(axes) % max(1, total // size):
            if total != size:
                pinned[table.add(total // size, (0, d))] = ax.split(axes, total // size)[0]
            table.add(size, (0, d), (1, d))
        elif len(outer) == len(inner) and size == -(-total // ax.count(axes)):
            pinned[table.add(total, (0, d))] = axes
        else:
            raise ValueError(f"has the shape {list(inner)} inside, which is no shard of {list(outer)} as annotated")
    sizes, first, second = table.split(1)
    return _Border(sizes, *((first, second) if inward else (second, first)), pinned=pinned)


def _peers(node: Node) -> list[list[int]]:
    """The sets of partitions between which a collective moves data."""
    attributes, devices = node.op.attributes, node.results[0].sharding.devices
    if "handle = 0" in str(attributes.get("channel_handle") or "handle = 0"):
        return []
    table = attributes.get("replica_groups", attributes.get("source_target_pairs"))
    by_partition = "use_global_device_ids" in attributes or node.name.endswith(("all_to_all", "permute", "broadcast"))
    if not by_partition or not isinstance(table, ir.DenseIntElementsAttr) or not len(table):
        return [list(range(devices))]
    return [[d % devices for d in row if d >= 0] for row in np.array(table).reshape(table.type.shape).tolist()]


class _Collective(Rule):
    def traffic(self, node: Node, choice: Choice) -> list[Transfer] | None:
        """Only devices that hold the same tile may meet."""
        peers = _peers(node)

        def same_tile(axes: ax.Axes) -> bool:
            tiles = ax.coordinates(axes, node.results[0].sharding.devices)
            return all(len(set(tiles[group])) < 2 for group in peers)

        if not all(same_tile(value.sharding.tiled) for value in node.results if value.bound and value.sharding.manual):
            raise op_error(node.op, "joins devices of different manual subgroups, which hold different tiles")
        return [] if same_tile(sum(choice.axes, ())) else None


@rules_for("all_reduce all_gather reduce_scatter all_to_all collective_permute collective_broadcast", None)
def collective(node: Node) -> list[Rule]:
    """Kept as they are. Dimensions that they do not act on may be split among devices that they do not join."""
    named = ("all_gather_dim", "scatter_dimension", "split_dimension", "concat_dimension")
    acted_on, table = {node.op.attributes[name].value for name in named if name in node.op.attributes}, table_for(node)
    for d, size in enumerate(node.operands[0].shape if len(node.operands) == 1 else ()):
        if d not in acted_on:
            table.add(size, (0, d), (1, d))
    return [_Collective(*table.split(len(node.operands)))]


class _Random(Rule):
    def emit(self, site: Site) -> Sequence[ir.Value]:
        b, shape = site.b, ir.DenseElementsAttr.get(np.array(site.shape, np.int64))
        (x,) = site.clone(
            [*site.operands[:2], b.op("constant", [len(site.shape)], shape.type.element_type, value=shape)]
        )
        return [b.only_on(x, site.choice.results[0].partial, 0, identity("Add", element_of(x)))]


@rules_for("rng")
def rng(node: Node) -> list[Rule]:
    """Each element is drawn on one device, so shards differ and replicas agree."""
    return generated(node, _Random, everywhere=True, verb="draws random numbers once along")


@rules_for("rng_bit_generator partition_id replica_id")
def repeated(node: Node) -> list[Rule]:
    """Computed whole on every device and then sliced, so random bits equal the unsharded run's."""
    return [Rule(*table_for(node).split(len(node.operands)))]
