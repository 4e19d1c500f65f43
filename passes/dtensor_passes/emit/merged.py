"""What a collective that stands for several takes over from them."""

from __future__ import annotations

from collections.abc import Sequence

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.definitions import DEFINITIONS
from dtensor_dialect.reader import reason_of

SCHEDULED = "dtensor.scheduled"
"""Marks a module whose collectives were combined and ordered by a plan."""


def attributes_of(op: ir.Operation) -> dict[str, ir.Attribute]:
    """Those of a `dtensor.*` op. Any that were written as `<{properties}>` answer only to their name."""
    attributes = op.attributes
    return {name: attributes[name] for name in (*attributes, *DEFINITIONS[op.name].by_name) if name in attributes}


def variadic(results: Sequence[ir.Value], ip: ir.InsertionPoint) -> ir.Operation:
    """One `dtensor.*` op that computes these results of like collectives."""
    like, operands = results[0].owner.operation, [x.owner.operands[x.result_number] for x in results]
    types = [x.type for x in results]
    return ir.Operation.create(like.name, types, operands, attributes_of(like), loc=like.location, ip=ip)


def inherit(op: ir.Operation, parts: Sequence[ir.Operation]) -> None:
    """Gives `op` the locations and reasons of all the `parts` that it stands for."""
    op.location = ir.Location.fused([part.location for part in parts])
    reasons = dict.fromkeys(reason for part in parts for reason in (reason_of(part) or "").split("; ") if reason)
    if reasons:
        op.attributes["reason"] = ir.StringAttr.get("; ".join(reasons))
    if any("no_share" in part.attributes for part in parts):
        op.attributes["no_share"] = ir.UnitAttr.get()
