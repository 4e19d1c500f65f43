"""Passes that jaxlib provides. Unlike ours, they run on any op that is isolated from above."""

from __future__ import annotations

from dataclasses import dataclass

from dtensor_dialect._jaxlib import ir, run_native


class Native:
    """A pipeline of MLIR's, StableHLO's or Shardy's passes."""

    def __init__(self, pipeline: str) -> None:
        self.pipeline = pipeline

    def run(self, module: ir.Module) -> None:
        run_native(module, self.pipeline)


@dataclass(frozen=True)
class Canonicalize(Native):
    """MLIR's canonicalizer. It leaves `dtensor.*` and `tf.*` ops alone."""

    pipeline = "canonicalize"


@dataclass(frozen=True)
class Cse(Native):
    """MLIR's elimination of common subexpressions. It leaves `dtensor.*` and `tf.*` ops alone."""

    pipeline = "cse"


@dataclass(frozen=True)
class SymbolDce(Native):
    """MLIR's removal of unused private functions."""

    pipeline = "symbol-dce"
