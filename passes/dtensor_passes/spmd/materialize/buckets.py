"""Merges the collectives of a bucket's moves, once each move has been built by itself."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.definitions import REMARKS
from dtensor_dialect.dtensor_spelling import VARIADIC
from dtensor_dialect.edit import replace_op

from ...emit.merged import attributes_of, inherit, variadic

_COLLECTIVES = {f"dtensor.{kind}" for kind in VARIADIC}


def merge_moves(sources: Sequence[ir.Value], results: Sequence[ir.Value], ip: ir.InsertionPoint) -> list[ir.Value]:
    """Each result is made from its source by a chain of ops, and `ip` is behind all of them. Gives the new results.

    reshape; gather; transpose; reshape; gather; transpose   ->   reshape; reshape; gather; transpose; transpose
    """
    chains, results = [*map(_chain, sources, results)], list(results)
    while any(chains):
        alike: dict[Hashable, list[tuple[int, ir.Operation]]] = {}
        for index, chain in enumerate(chains):
            while chain and chain[0].name not in _COLLECTIVES:
                ip.insert(chain.pop(0).detach_from_parent())
            if chain:
                op = chain.pop(0)
                action = [item for item in attributes_of(op).items() if item[0] not in REMARKS]
                alike.setdefault((op.name, op.result.type.element_type, *action), []).append((index, op))
        for members in alike.values():
            ops = [op for _, op in members]
            merged = variadic([op.result for op in ops], ip)
            inherit(merged, ops)
            for (index, op), result in zip(members, merged.results):
                results[index] = result if results[index] == op.result else results[index]
                replace_op(op, [result])
    return results


def _chain(source: ir.Value, x: ir.Value) -> list[ir.Operation]:
    """From the first collective on the way to `x`, in order."""
    ops = []
    while x != source:
        ops.append(op := x.owner.operation)
        x = op.operands[0]
    while ops and ops[-1].name not in _COLLECTIVES:
        ops.pop()
    return ops[::-1]
