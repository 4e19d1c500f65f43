"""Finds the batches along which a scan can be cut into micro-batches."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...graph import Node, Value
from ...uses import carries, only_carries, with_inner
from ..batch import Batch, Follower, Rows, batch_sizes
from ..division import Division, Refusal, divided
from ..facts import immovable
from ..scans import Scan


class Seeded(NamedTuple):
    """A batch of a scan, with the carried value from which it was followed."""

    seed: dict[Value, Rows]
    batch: Batch
    division: Division


def find_batches(scan: Scan) -> list[Seeded]:
    """The batches that the scan has, the most major dimension first. If it has none, raises why the first one fails."""
    if node := immovable(scan.loop):
        raise Refusal(f"'{node.op_name}' has effects, or is tied to devices", node)
    follower, found, refusals = Follower([scan.loop]), list[Seeded](), list[Refusal]()
    activations = [state.argument for state in scan.carried if state.addends() is None]
    for value in sorted(activations, key=lambda value: -math.prod(value.shape)):
        for dim, total in enumerate(value.shape):
            for size in batch_sizes(total, with_inner(scan.nodes)):
                seed = {value: Rows(dim, total // size)}
                batch = follower.follow(seed, size)
                try:
                    found.append(Seeded(seed, batch, divided_by_rows(scan, batch)))
                    break
                except Refusal as refusal:
                    refusals.append(refusal)
        if found:
            return found
    raise refusals[0] if refusals else Refusal("it hands no batch of several rows from layer to layer")


def divided_by_rows(scan: Scan, batch: Batch) -> Division:
    """Like `divided`, but refuses a product of activations without the batch, which each micro-batch would repeat."""
    division = divided(scan, batch)
    late = set(scan.nodes).difference(division.nodes)
    pending, seen = [state.argument for state in scan.carried if math.prod(state.argument.shape) > 4], set[Value]()
    while pending:
        if (value := pending.pop()) in seen or value in batch.rows:
            continue
        seen.add(value)
        for user in value.users:
            if user.rules and user.rules[0].heavy and user not in batch.cuts and user not in late:
                raise Refusal(f"'{user.op_name}' works on activations that do not have the batch", user)
            if user not in (scan.loop, scan.inner) and user not in batch.cuts:
                pending += _made_of(value, user)
    return division


def _made_of(value: Value, user: Node) -> Iterator[Value]:
    if only_carries(user):
        return (x for carry in carries(user) if value in carry.sources for x in carry.targets)
    return iter(user.results)
