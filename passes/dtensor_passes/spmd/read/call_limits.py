"""Refuses calls that cannot be inlined, before Shardy or the reader tries."""

from __future__ import annotations

import graphlib

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import op_error
from dtensor_dialect.limits import MAX_INLINED_OPS, MAX_REGION_DEPTH

_CALLEES = {"func.call": "callee", "stablehlo.composite": "decomposition"}


def check_calls(ops: list[ir.Operation], names: list[str]) -> None:
    """`ops` are `all_ops` of a module, so each function comes after its own ops. `names` are their names."""
    sizes: dict[str, int] = {}
    calls: dict[str, list[tuple[str, ir.Operation]]] = {}
    start, found = 0, []
    for index, (op, name) in enumerate(zip(ops, names)):
        if name in _CALLEES:
            found.append((op.attributes[_CALLEES[name]].value, op))
        elif name == "func.func":
            function = op.attributes["sym_name"].value
            sizes[function], calls[function] = (index - start) * len(op.regions[0].blocks), found
            start, found = index, []
    try:
        order = list(graphlib.TopologicalSorter({f: [callee for callee, _ in calls[f]] for f in calls}).static_order())
    except graphlib.CycleError as error:
        inner, outer = error.args[1][:2]
        raise op_error(dict(calls[outer])[inner], "is recursive, which partitioning does not support") from None
    depths = dict.fromkeys(order, 1)
    for function in order:
        for callee, call in calls.get(function, ()):
            if not sizes.get(callee):
                raise op_error(call, f"calls @{callee}, which has no body to partition")
            sizes[function] += sizes[callee]
            depths[function] = max(depths[function], depths[callee] + 1)
            if sizes[function] > MAX_INLINED_OPS:
                raise op_error(call, f"is past the limit of {MAX_INLINED_OPS} ops in a function with its calls inlined")
            if depths[function] > MAX_REGION_DEPTH:
                raise op_error(call, f"is past the limit of calls nested {MAX_REGION_DEPTH} deep")
