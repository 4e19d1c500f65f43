"""The switch that sends every JAX program for several devices through our partitioner."""

from __future__ import annotations

import functools
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

import dtensor_lower
from dtensor_lower.jax import _hook
from dtensor_lower.jax._compiler import Compiler


@dataclass(frozen=True)
class Program:
    """A program for several devices that JAX compiled. If it is not `partitioned`, `reason` says why XLA got it."""

    name: str
    partitioned: bool
    reason: str | None
    _compiler: Compiler = field(repr=False)
    _bytecode: Callable[[], bytes] = field(repr=False)

    def explain(self, **options: Any) -> Any:
        """The report of `dtensor_lower.explain`, which takes these options."""
        module = self._compiler.global_module(self._bytecode())
        return dtensor_lower.explain(module, **{**self._compiler.partition_options, **options})


class _Archive:
    """Keeps the programs in an unnamed temporary file, so that a long job does not hold them in memory."""

    def __init__(self) -> None:
        self._file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115  It lives as long as any of the programs.
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def add(self, data: bytes) -> Callable[[], bytes]:
        """Gives a function that reads the data back."""
        with self._lock:
            start = self._file.seek(0, 2)
            self._file.write(data)
            self._file.flush()
        return functools.partial(self._read, start, len(data))

    def _read(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)


class Switch:
    """What `enable` returns. `programs` has a record for each program that was compiled while it was on."""

    def __init__(self, fallback: bool, partition_options: Mapping[str, Any]) -> None:
        self.fallback = fallback
        self.programs: list[Program] = []
        self._compiler, self._archive = Compiler.of(partition_options), _Archive()

    def disable(self) -> None:
        """Gives programs to XLA again, or to the switch that was on before this one."""
        if self in _hook.switches:
            _hook.switches.remove(self)
            _forget_executables()

    def __enter__(self) -> Switch:
        return self

    def __exit__(self, *_: object) -> None:
        self.disable()

    def _record(self, name: str, bytecode: bytes, compiler: Compiler, reason: str | None) -> None:
        self.programs.append(Program(name, reason is None, reason, compiler, self._archive.add(bytecode)))


def enable(fallback: bool = True, partition_options: Mapping[str, Any] | None = None) -> Switch:
    """Partitions every program for several devices that JAX compiles from now on, in any thread and library.

    A program that cannot be partitioned goes to XLA with a warning, or raises an error if `fallback` is false.
    `partition_options` are those of `--spmd-partition`, such as `{"memory_budget": "70GiB"}`. Without a `topology`,
    each program is planned for the preset that fits its devices. A budget also applies to steps on one device.
    The switch stays on until its `disable()` is called, or until the end of the `with` block that it opens.
    """
    _hook.install()
    switch = Switch(fallback, partition_options or {})
    _hook.switches.append(switch)
    _forget_executables()
    return switch


def _forget_executables() -> None:
    import jax

    jax.clear_caches()
