"""Ops that know about devices: collectives and device ids in the input."""

from __future__ import annotations

from dataclasses import dataclass

from dtensor_dialect import axes as ax

from ...planners.cost import Transfer
from ..graph import Node
from .book import rules_for, table_for
from .rule import Choice, Rule

Peers = tuple[tuple[int, ...], ...]
"""The sets of partitions between which a collective moves data."""


def _peers(node: Node, devices: int) -> Peers:
    attributes = node.attributes
    if attributes.get("channel_handle", {"handle": 0})["handle"] == 0:  # It joins replicas, not partitions.
        return ()
    table = attributes.get("replica_groups", attributes.get("source_target_pairs"))
    by_partition = "use_global_device_ids" in attributes or node.name.endswith(("all_to_all", "permute", "broadcast"))
    if not by_partition or not isinstance(table, tuple) or not any(table):
        return (tuple(range(devices)),)
    return tuple(tuple(d % devices for d in row if d >= 0) for row in table)


def _hold_one_tile(peers: Peers, axes: ax.Axes) -> bool:
    """Whether the devices of each set agree on their coordinates along `axes`."""
    if not axes:
        return True
    tiles = ax.coordinates(axes, axes[0].devices)
    return all(len(set(tiles[list(group)])) < 2 for group in peers)


@dataclass(frozen=True, eq=False, kw_only=True)
class CollectiveRule(Rule):
    peers: Peers

    def traffic(self, node: Node, choice: Choice) -> list[Transfer] | None:
        """Only devices that hold the same tile may meet."""
        return [] if _hold_one_tile(self.peers, sum(choice.axes, ())) else None


@rules_for("all_reduce all_gather reduce_scatter all_to_all collective_permute collective_broadcast", None)
def collective(node: Node) -> list[Rule]:
    """Kept as they are. Dimensions that they do not act on may be split among devices that they do not join."""
    peers = _peers(node, node.results[0].sharding.devices)
    for value in node.results:
        if value.bound and value.sharding.manual and not _hold_one_tile(peers, value.sharding.tiled):
            raise ValueError("joins devices of different manual subgroups, which hold different tiles")
    named = ("all_gather_dim", "scatter_dimension", "split_dimension", "concat_dimension")
    acted_on, table = {node.attributes.get(name) for name in named}, table_for(node)
    for d, size in enumerate(node.operands[0].shape if len(node.operands) == 1 else ()):
        if d not in acted_on:
            table.add(size, (0, d), (1, d))
    return [CollectiveRule(*table.split(len(node.operands)), peers=peers)]


@rules_for("partition_id replica_id")
def device_id(node: Node) -> list[Rule]:
    """Kept as they are."""
    return [Rule(*table_for(node).split(0))]
