"""Stands between JAX and XLA, and hands XLA our partitioner's program in the place of JAX's.

A program is taken if a switch is on, or if it has a function of `dtensor_lower.jax.jit`. Such a function is known by
a mark at the end of its name, which JAX keeps through every transformation.

JAX looks a program up in its persistent cache before it compiles it. The key is that of JAX's own module and our
fingerprint, and the passes run only on a miss. A program that goes to XLA instead has the key that it always has.
In a job of several processes the passes always run, because the processes compare their results before they go on.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import Diagnostic, Error, diagnostics_to, warn
from dtensor_dialect.syntax import bytecode_of
from dtensor_lower.jax import _internals
from dtensor_lower.jax._agreement import agree
from dtensor_lower.jax._compiler import Compiler
from dtensor_lower.jax._fingerprint import digest, fingerprint, outline_of
from dtensor_passes.plugins import describe_failure

if TYPE_CHECKING:
    from dtensor_lower.jax._switch import Switch

_MARK = re.compile(r"_dtensor_[0-9a-f]{8}")


switches: list[Switch] = []
"""Those that are on. The last one applies, in every thread."""
_marked: dict[str, Compiler] = {}
_ready = contextvars.ContextVar[tuple[ir.Module, Compiler, ir.Module | None] | None]("ready", default=None)
_installing = threading.Lock()


def install() -> None:
    _internals.check_version()
    with _installing:
        _internals.install(_internals.Hooks(_compile_or_load, _compile, _cache_key))


def mark_for(compiler: Compiler) -> str:
    """Programs whose name ends in this are compiled by `compiler`."""
    install()
    mark = f"_dtensor_{digest(compiler)[:8]}"
    _marked[mark] = compiler
    return mark


@contextlib.contextmanager
def reusing(module: ir.Module, compiler: Compiler, partitioned: ir.Module | None) -> Iterator[None]:
    """If JAX compiles `module` meanwhile, it has been through `compiler` already, with this result."""
    token = _ready.set((module, compiler, partitioned))
    try:
        yield
    finally:
        _ready.reset(token)


class _Attempt:
    """One program on its way through our passes."""

    def __init__(self, name: str, module: ir.Module, compiler: Compiler, processes: frozenset[int]) -> None:
        self.name, self.module, self.compiler, self.processes = name, module, compiler, processes
        self.bytecode = bytecode_of(module)
        self.is_agreed = len(processes) == 1

    @functools.cached_property
    def fingerprint(self) -> str:
        """With several processes it covers the per-device program, so that none loads another one from its cache."""
        program = outline_of(self._result[0]) if len(self.processes) > 1 else ""
        return fingerprint(self.compiler) + program

    @functools.cached_property
    def _result(self) -> tuple[ir.Module, list[Diagnostic]]:
        original, compiler, module = _ready.get() or (None, None, None)
        if original is self.module and compiler == self.compiler and module is not None:
            return module, []
        diagnostics: list[Diagnostic] = []
        try:
            with diagnostics_to(diagnostics.append):
                return self.compiler.partitioned(self.bytecode), diagnostics
        except Exception as error:
            raise _Refusal(error) from None

    def partitioned(self) -> ir.Module:
        """Gives the warnings too, which would say nothing of a program that goes to XLA."""
        module, diagnostics = self._result
        for severity, message, location in diagnostics:
            if severity == "warning":
                warn(location, message)
        return module

    def agree(self, refusal: str | None) -> None:
        """Comes before XLA compiles, which on several hosts may wait for the others."""
        if not self.is_agreed:
            ours = self.fingerprint if refusal is None else ""
            self.is_agreed = True
            reason = agree(self.name, self.module, self.processes, ours, refusal)
            if reason is not None and refusal is None:
                raise _Refusal(Error(reason))


class _Refusal(Exception):
    def __init__(self, cause: Exception) -> None:
        super().__init__(cause)
        self.cause = cause

    @property
    def reason(self) -> str:
        place = self.cause.location if isinstance(self.cause, Error) else None
        return f"{place}: {describe_failure(self.cause)}" if place else describe_failure(self.cause)


_attempt = contextvars.ContextVar[_Attempt | None]("attempt", default=None)


def _compile_or_load(module: ir.Module, target: _internals.Target, by_jax: Callable[[], Any]) -> Any:
    switch = next(reversed(switches), None)
    name = module.operation.attributes["sym_name"].value
    own = _marked_compiler(name)
    compiler = own or (switch._compiler if switch else _nested_compiler(module))
    if compiler is None or not compiler.has_work_in(module):
        return _during(None, by_jax)

    name, compiler = _MARK.sub("", name), compiler.for_target(target)
    attempt = _Attempt(name, module, compiler, _processes(target))
    try:
        attempt.agree(None)
        executable = _during(attempt, by_jax)
    except _Refusal as refusal:
        cause, reason = refusal.cause, refusal.reason
    else:
        if switch:
            switch._record(name, attempt.bytecode, compiler, None)
        return executable

    attempt.agree(reason)
    if switch:
        switch._record(name, attempt.bytecode, compiler, reason)
    if own or not switch or not switch.fallback:
        raise cause
    warnings.warn(f"dtensor-lower leaves {name} to XLA's partitioner: {reason}", stacklevel=2)
    return _during(None, by_jax)


def _processes(target: _internals.Target) -> frozenset[int]:
    """Those that run the program. Devices that can only be compiled for have hosts too, but are in no job."""
    is_job = _internals.coordination_client() is not None
    return frozenset(device.process_index if is_job else 0 for device in target.devices)


def _during(attempt: _Attempt | None, by_jax: Callable[[], Any]) -> Any:
    token = _attempt.set(attempt)
    try:
        return by_jax()
    finally:
        _attempt.reset(token)


def _compile(module: ir.Module, by_xla: Callable[[ir.Module], Any]) -> Any:
    attempt = _attempt.get()
    if attempt is None or module is not attempt.module:
        return by_xla(module)
    partitioned = attempt.partitioned()
    try:
        return by_xla(partitioned)
    except RuntimeError as error:
        if len(attempt.processes) > 1:  # The others may be running ours by now.
            raise
        raise _Refusal(error) from None


def _cache_key() -> str:
    attempt = _attempt.get()
    return attempt.fingerprint if attempt else ""


def _marked_compiler(name: str) -> Compiler | None:
    mark = _MARK.search(name)
    return _marked.get(mark[0]) if mark else None


def _nested_compiler(module: ir.Module) -> Compiler | None:
    """A program that calls one of our functions is partitioned as a whole, with that function's options."""
    names = (op.attributes["sym_name"].value for op in module.body if "sym_name" in op.attributes)
    found = next(filter(None, map(_marked_compiler, names)), None) if _marked else None
    return found and Compiler(found.partition_options)
