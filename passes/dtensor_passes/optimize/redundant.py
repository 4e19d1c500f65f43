"""Removes collectives whose results are not needed, or are known already."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.edit import replace_uses
from dtensor_dialect.walk import all_ops, ancestors, is_unused

from ..analysis.purity import is_pure
from ..emit.merged import inherit, variadic
from .program import CollectiveProgram, CollectiveSite, identity


def remove_dead(program: CollectiveProgram) -> None:
    """Also removes the pure ops that are the only reason for a collective to look alive."""
    live: set[Hashable] = set()
    for site in reversed(list(program.sites.values())):
        path = [site.op] if site in program else []
        while path:
            user = _any_user(path[-1])
            if user is None:
                for inner in all_ops(path[-1]):
                    program.sites.pop(identity(inner), None)
                path.pop().erase()
            elif identity(user) in live or not is_pure(user.name):
                live.update(map(identity, path))
                break
            else:
                path.append(user)
    for site in [site for site in program.sites.values() if len(site.op.results) > 1]:
        _drop_unused_operands(program, site)


def _any_user(op: ir.Operation) -> ir.Operation | None:
    results = op.results
    for index in range(len(results)):
        if (use := next(iter(results[index].uses), None)) is not None:
            return use.owner.operation
    return None


def _drop_unused_operands(program: CollectiveProgram, site: CollectiveSite) -> None:
    op = site.op
    if len(kept := [x for x in op.results if not is_unused(x)]) < len(op.results):
        new = variadic(kept, ir.InsertionPoint(op))
        replace_uses(kept, new.results)
        program.add(new, site.collective, site.epoch)
        program.replace(op, [])


def share_duplicates(program: CollectiveProgram) -> None:
    """A collective gives way to an equal one before it, in its own block or one around it."""
    seen: dict[Hashable, dict[ir.Block, CollectiveSite]] = defaultdict(dict)
    for site in program.single():
        op = site.op
        if "no_share" in op.attributes:
            continue
        equal = seen[op.operands[0], op.result.type, site.action, site.epoch]
        for anchor in (op, *ancestors(op))[:-1] if equal else ():
            if (first := equal.get(anchor.block)) and first.op.is_before_in_block(anchor):
                inherit(first.op, [first.op, op])
                program.replace(op, [first.op.result])
                break
        else:
            equal[op.block] = site
