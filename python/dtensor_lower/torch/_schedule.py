"""Copies a part of a rank's graph, with its collectives in buckets that start early and are waited for late.

    gather w1; mm; gather w2; mm                start(w1, w2); wait; mm; mm
    mm; reduce g2; mm; reduce g1; mm      ->    mm; mm; start(g2, g1); mm; wait

The order depends only on the graph's structure and sizes, so all ranks start the same collectives in the same order.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from dtensor_lower.torch._collectives import RankCollective, finish, start

aten = torch.ops.aten
_IN_FLIGHT = 3
"""How many buckets may be under way. Each holds on to its buffers."""


@dataclass(eq=False)
class _Bucket:
    """`anchor` is the node of the new graph behind which all members' operands are there."""

    members: list[fx.Node] = field(default_factory=list)
    nbytes: int = 0
    anchor: fx.Node | None = None
    buffer: fx.Proxy | None = None

    @property
    def exchanges(self) -> list[RankCollective]:
        return [member.meta["exchange"] for member in self.members]


def is_collective(node: fx.Node) -> bool:
    return "exchange" in node.meta


def _is_light(node: fx.Node) -> bool:
    """Whether the node only lays out, converts, adds up or exchanges, so that it may run at another time."""
    return not isinstance(node.target, torch._ops.OpOverload) or node.target in _LIGHT


_LIGHT = (aten._to_copy.default, aten.add.Tensor, aten.select.int, aten.expand_as.default)


def scheduled(
    inputs: Sequence[fx.Node], nodes: Sequence[fx.Node], results: Sequence[fx.Node], bucket_bytes: int
) -> fx.Graph:
    """The graph takes its inputs in a list, which it empties so that each can be freed after its last use."""
    scheduler = _BucketScheduler(inputs, bucket_bytes)
    batches = _gather_batches(inputs, nodes, bucket_bytes)
    following = {batch[0]: batches[index : index + 2] for index, batch in enumerate(batches)}
    scheduler.prefetch(batches[:1])
    prefetched = {node for batch in batches for node in batch}
    for node in _in_early_order(nodes):
        scheduler.prefetch(following.get(node, ()))
        if node not in prefetched:
            scheduler.offer(node)
    scheduler.start_all()
    scheduler.graph.output([scheduler.value(node) for node in results])
    return scheduler.graph


def _gather_batches(inputs: Sequence[fx.Node], nodes: Sequence[fx.Node], bucket_bytes: int) -> list[list[fx.Node]]:
    """The collectives that need only the inputs, such as the gathers of weights, in runs that fill a bucket."""
    early, batches, room = set(inputs), list[list[fx.Node]](), 0
    for node in nodes:
        if _is_light(node) and early.issuperset(node.all_input_nodes):
            if not is_collective(node):
                early.add(node)
                continue
            if room <= 0:
                batches.append([])
                room = bucket_bytes
            batches[-1].append(node)
            room -= node.meta["exchange"].nbytes
    return batches


def _in_early_order(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """A collective moves up to its operand, unless it is a gather, whose result takes more memory."""
    position = {node: index for index, node in enumerate(nodes)}

    def place(node: fx.Node) -> int:
        if is_collective(node) and node.meta["exchange"].collective.kind != "all_gather":
            return position.get(node.args[0], position[node])
        return position[node]

    return sorted(nodes, key=place)


class _BucketScheduler:
    def __init__(self, inputs: Sequence[fx.Node], bucket_bytes: int) -> None:
        self.graph, self._bucket_bytes = fx.Graph(), bucket_bytes
        self._tracer, listed = fx.proxy.GraphAppendingTracer(self.graph), self.graph.placeholder("inputs")
        self._values = {node: self.graph.call_method("pop", (listed,)) for node in reversed(inputs)}
        self._buckets: dict[fx.Node, _Bucket] = {}
        self._open: dict[Hashable, _Bucket] = {}
        self._in_flight: list[_Bucket] = []
        self._deferred: list[fx.Node] = []

    def prefetch(self, batches: Sequence[Sequence[fx.Node]]) -> None:
        for batch in batches:
            fresh = [node for node in batch if node not in self._buckets]
            for node in fresh:
                self._issue(node)
            for node in fresh:
                self._start(self._buckets[node])

    def offer(self, node: fx.Node) -> None:
        """A light node that would have to wait for a collective is put off until something needs it."""
        if node in self._values or node in self._buckets:
            return
        if _is_light(node) and not all(operand in self._values for operand in node.all_input_nodes):
            self._deferred.append(node)
        else:
            self._issue(node)
        while len(self._in_flight) > _IN_FLIGHT:
            self._finish(self._in_flight[0])
            self._offer_deferred()

    def start_all(self) -> None:
        """In rounds, since a collective may need the result of another."""
        while self._open or self._in_flight or self._deferred:
            self._offer_deferred()
            for bucket in list(self._open.values()):
                self._start(bucket)
            for bucket in list(self._in_flight):
                self._finish(bucket)

    def value(self, node: fx.Node) -> fx.Node:
        if node not in self._values and node not in self._buckets:
            self._issue(node)
        if node not in self._values:
            self._finish(self._buckets[node])
            # Those that this has made ready join their buckets now, before the first of them is needed.
            self._offer_deferred()
        return self._values[node]

    def _offer_deferred(self) -> None:
        deferred, self._deferred = self._deferred, []
        for node in deferred:
            self.offer(node)

    def _issue(self, node: fx.Node) -> None:
        for operand in node.all_input_nodes:
            self.value(operand)
        if node in self._values or node in self._buckets:  # It was among those that had been put off.
            return
        if not is_collective(node):
            self._values[node] = self.graph.node_copy(node, self._values.__getitem__)
            return
        exchange = node.meta["exchange"]
        if (earlier := self._open.get(exchange.bucket)) and exchange.nbytes >= self._bucket_bytes:
            self._start(earlier)  # A large tensor travels alone, and so need not be copied.
        bucket = self._buckets[node] = self._open.setdefault(exchange.bucket, _Bucket())
        bucket.members.append(node)
        bucket.nbytes += exchange.nbytes
        bucket.anchor = next(iter(reversed(self.graph.nodes)))
        if bucket.nbytes >= self._bucket_bytes:
            self._start(bucket)

    def _start(self, bucket: _Bucket) -> None:
        if bucket.buffer is None and bucket.anchor is not None:
            del self._open[bucket.exchanges[0].bucket]
            operands = [fx.Proxy(self._values[member.args[0]], self._tracer) for member in bucket.members]
            with self.graph.inserting_before(bucket.anchor.next):
                bucket.buffer = start(bucket.exchanges, operands)
            self._in_flight.append(bucket)

    def _finish(self, bucket: _Bucket) -> None:
        self._start(bucket)
        self._in_flight.remove(bucket)
        self._values.update(zip(bucket.members, (x.node for x in finish(bucket.exchanges, bucket.buffer))))
