"""Brings independent collectives of one block to one place, where they can run as one.

A collective joins a batch by moving up to it, if its operand exists there. Otherwise the batch moves down to
the collective, and takes along the small pure ops in between that need its results. No large tensor changes its
place in the program, so the peak of memory grows by no more than the limit.
"""

from __future__ import annotations

import heapq
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.walk import all_ops

from ..analysis.purity import is_pure
from ..analysis.sizes import bytes_of
from .program import CollectiveSite, identity

_MATMULS = ("stablehlo.dot_general", "stablehlo.dot", "stablehlo.convolution")
_PATIENCE = 3  # collectives in a row that cannot join, before a batch is closed
_REACH = 8  # ops taken along for each member


@dataclass(frozen=True)
class InBlock:
    """Orders the ops of a block."""

    op: ir.Operation

    def __lt__(self, other: InBlock) -> bool:
        return self.op != other.op and self.op.is_before_in_block(other.op)


class CollectiveBatch:
    """The members can all stand at `anchor`, once `settle` has run. Only with `passes_matmuls` is one put off."""

    def __init__(self, site: CollectiveSite, max_bytes: float, passes_matmuls: bool = True) -> None:
        self.members, self.anchor, self._block = [site], site.op, site.op.block
        self._max_bytes, self._passes_matmuls = max_bytes, passes_matmuls
        self._room = max_bytes - size_of(site)
        self._reach = _REACH if max_bytes < math.inf else math.inf
        self._dependent = {site.key}
        self._unexplored = [site.op]
        self._users: list[InBlock] = []  # a heap of the dependent ops that have not been passed
        self._trailing: list[ir.Operation] = []  # those that have, in order
        self._trailing_bytes, self._weighed = 0.0, 0  # the bytes of the operands of so many trailing ops

    def join(self, site: CollectiveSite) -> bool:
        """`site` must come after every collective that was offered before."""
        op, operand = site.op, site.op.operands[0]
        source = operand.owner.operation if isinstance(operand, ir.OpResult) else None
        if size_of(site) > self._room or (source is not None and identity(source) in self._dependent):
            return False
        comes_later = source is not None and source.block == self._block and not InBlock(source) < InBlock(self.anchor)
        if comes_later:
            if not self._pass_users_before(op) or site.key in self._dependent or not self._can_carry_trailing():
                return False
            self.anchor = op
        self._room -= size_of(site)
        self.members.append(site)
        self._dependent.add(site.key)
        self._unexplored.append(op)
        return True

    def _pass_users_before(self, limit: ir.Operation) -> bool:
        while True:
            while self._unexplored:
                self._note_users(self._unexplored.pop())
            if not self._users or not self._users[0] < InBlock(limit):
                return True
            op = self._users[0].op
            if len(self._trailing) >= self._reach * len(self.members) or not _only_computes(op):
                return False
            if not self._passes_matmuls and op.name in _MATMULS:
                return False
            self._trailing.append(heapq.heappop(self._users).op)
            self._unexplored.append(op)

    def _can_carry_trailing(self) -> bool:
        """Weighs only now, since most collectives turn out to depend on the batch."""
        self._trailing_bytes += sum(bytes_of(x) for op in self._trailing[self._weighed :] for x in op.operands)
        self._weighed = len(self._trailing)
        return self._trailing_bytes <= self._max_bytes

    def _note_users(self, op: ir.Operation) -> None:
        for result in op.results:
            for use in result.uses:
                user = use.owner.operation
                while (block := user.block) != self._block and block.region != self._block.region:
                    user = user.parent
                if block == self._block and identity(user) not in self._dependent:
                    self._dependent.add(identity(user))
                    heapq.heappush(self._users, InBlock(user))

    def settle(self) -> None:
        behind = [op for op in self._trailing if InBlock(op) < InBlock(self.anchor)]
        for op in reversed(behind):
            op.move_after(self.anchor)


def _only_computes(op: ir.Operation) -> bool:
    """Whether it is pure, with all the ops in its regions, such as a reducer."""
    if not len(op.regions):
        return is_pure(op.name)
    return all(is_pure(inner.name) or inner.name == "stablehlo.return" for inner in all_ops(op))


def size_of(site: CollectiveSite) -> float:
    """The bytes of its operand or its result, whichever is larger."""
    return bytes_of(site.op.operands[0]) * (site.collective.groups.size if site.collective.concat else 1)


def batches(
    sites: Sequence[CollectiveSite], max_bytes: float, max_count: int | None = None, passes_matmuls: bool = True
) -> Iterator[CollectiveBatch]:
    """Batches of two or more of `sites`, which lie in one block. Replace each one before asking for the next."""
    queue = deque(sorted(sites, key=lambda site: InBlock(site.op)))
    while len(queue) > 1:
        batch, passed_over, misses = CollectiveBatch(queue.popleft(), max_bytes, passes_matmuls), [], 0
        while queue and misses < _PATIENCE and len(batch.members) != max_count:
            if batch.join(site := queue.popleft()):
                misses = 0
            else:
                misses += 1
                passed_over.append(site)
        if len(batch.members) > 1:
            batch.settle()
            yield batch
            passed_over.sort(key=lambda site: InBlock(site.op))
        queue.extendleft(reversed(passed_over))
