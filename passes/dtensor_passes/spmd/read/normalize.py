"""Rewrites the rarer ops of StableHLO, CHLO and Shardy in terms of those that the partitioner reads."""

from __future__ import annotations

from collections.abc import Callable

from dtensor_dialect._jaxlib import ir, run_native
from dtensor_dialect.errors import op_error
from dtensor_dialect.walk import all_ops, ops_named

from ..rules import has_rule
from .decompose import DECOMPOSED, decompose
from .rewriting import inline_region, replace, restate_annotation
from .scans import scan_to_window
from .shardy_ops import SHARDY_REWRITES
from .static_shapes import DYNAMIC, make_static


def _synchronous(start: ir.Operation) -> None:
    """An asynchronous op runs where it starts."""
    waits = [use.owner.operation for use in start.result.uses]
    if any(wait.name != "stablehlo.async_done" for wait in waits):
        raise op_error(start, "hands its future to another op than async_done, which partitioning does not support")
    values = inline_region(start, list(start.operands))
    for wait in waits:
        restate_annotation(wait)
        replace(wait, values)
    start.erase()


def _refuse_compiled(op: ir.Operation) -> None:
    raise op_error(op, "is in a program that XLA has compiled already; give the dump named *before_optimizations.txt")


_REWRITES: dict[str, Callable[[ir.Operation], None]] = {
    **SHARDY_REWRITES,
    **dict.fromkeys(DECOMPOSED, decompose),
    **dict.fromkeys(("chlo.scan", "mhlo.scan"), scan_to_window),
    **dict.fromkeys(("mhlo.fusion", "mhlo.bitcast"), _refuse_compiled),
    "stablehlo.async_start": _synchronous,
}


def is_rewritten(name: str) -> bool:
    return name in _REWRITES or name in DYNAMIC or _is_expanded(name)


def _is_expanded(name: str) -> bool:
    return name.startswith("chlo.") and name not in _REWRITES and not has_rule(name)


def normalize(module: ir.Operation) -> None:
    """Leaves no op for which `is_rewritten` holds. The annotation of one becomes a constraint."""
    ops = all_ops(module)
    names = {op.name for op in ops}
    expands = any(map(_is_expanded, names))  # CHLO's pass then also expands the ops that have rules.
    for op in ops:
        if is_rewritten(op.name) or (expands and op.name.startswith("chlo.")):
            restate_annotation(op)
    for op in ops_named(module, _REWRITES):
        _REWRITES[op.name](op)
    if names & DYNAMIC:
        make_static(module)
    if expands:
        run_native(module, "func.func(chlo-legalize-to-stablehlo,shape-legalize-to-stablehlo),canonicalize")
        make_static(module)
