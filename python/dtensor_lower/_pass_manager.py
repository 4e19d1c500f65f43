"""Runs passes in order, verifying between them."""

from __future__ import annotations

import time
from collections.abc import Callable

from dtensor_dialect._jaxlib import ir, names_as_text, native_error
from dtensor_dialect.errors import Error
from dtensor_dialect.verifier import verify
from dtensor_passes.pipeline import parse_pipeline
from dtensor_passes.registry import Pass
from dtensor_passes.tf_compat.preset import Preset


class PassManager:
    """A list of passes. One manager may run on many modules, from many threads."""

    def __init__(self) -> None:
        self._passes: list[tuple[str, Pass | Callable[[ir.Module], object]]] = []

    @classmethod
    def parse(cls, pipeline: str) -> PassManager:
        """From MLIR's text form, such as `builtin.module(cse,lower-collectives{target=tf})`."""
        return cls().add(pipeline)

    def add(self, pass_: str | Pass | Callable[[ir.Module], object], name: str | None = None) -> PassManager:
        """Appends a pipeline given as text, an object with `run(module)`, or a function of the module."""
        if isinstance(pass_, str):
            self._passes += parse_pipeline(pass_)
        else:
            self._passes.append((name or str(getattr(pass_, "__name__", type(pass_).__name__)), pass_))
        return self

    def run(self, module: ir.Module, after_pass: Callable[[str, float], object] | None = None) -> None:
        """Rewrites the module in place. After an `Error` it may be partly rewritten.

        The input and the result of each pass are verified. `after_pass` gets each pass's name and seconds.
        """
        lenient = self._has_preset
        with module.context, ir.Location.unknown(), names_as_text(module.operation.location):
            module.context.allow_unregistered_dialects = True
            verify(module, lenient)
            for name, pass_ in self._passes:
                start = time.perf_counter()
                try:
                    (pass_.run if hasattr(pass_, "run") else pass_)(module)
                except ir.MLIRError as error:
                    raise native_error(error, module.operation.location) from error
                except RecursionError:
                    raise Error(f"regions or calls nest too deeply for {name}", module.operation.location) from None
                try:
                    verify(module, lenient)
                except Error as error:
                    raise Error(f"{error.message} (in the result of {name})", error.location) from None
                if after_pass:
                    after_pass(name, time.perf_counter() - start)

    @property
    def _has_preset(self) -> bool:
        return any(isinstance(pass_, Preset) for _, pass_ in self._passes)
