"""The one module that touches jaxlib's private names."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

# As `import jax` does. XLA reads it when its library is loaded, and otherwise logs every device that it makes.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")

try:
    from jaxlib.version import __version__ as _version
except ImportError:
    _version = "none"
if not (0, 10, 2) <= tuple(map(int, re.findall(r"\d+", _version)[:3])) < (0, 13):
    raise ImportError(f"dtensor-lower needs another jaxlib (found {_version}): pip install 'jax>=0.10.2,<0.13'")

# Before `_sdy`, which in jaxlib 0.12 would import it halfway through, and leave it without the classes that JAX needs.
import jaxlib.mlir.dialects.sdy  # noqa: F401
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir._mlir_libs import _chlo, _jax_mlir_ext, _mlirHlo, _sdy, _stablehlo

from dtensor_dialect.errors import Error, describe_location

__all__ = ["chlo", "ir", "make_context", "native_error", "run_native", "sdy", "stablehlo"]

# The typed attribute classes of each dialect, such as `stablehlo.DotDimensionNumbers`. These are the native modules:
# their namesakes in `jaxlib.mlir.dialects` add a class for each op, which is slow to import.
chlo, sdy, stablehlo = _chlo, _sdy, _stablehlo

# Whenever the bindings hand out an op they import its dialect's Python module, and they do not remember a failure.
# An empty module for each unregistered dialect makes `value.owner` a hundred times faster.
for _dialect in ("dtensor", "tf", "tf_device"):
    sys.modules.setdefault(f"jaxlib.mlir.dialects.{_dialect}", types.ModuleType(_dialect))

# Shardy gives some warnings once, under a lock of its own. While one thread's Python handler takes such a warning,
# another thread would wait for that lock and keep the GIL. The bindings keep it anyway, so taking turns costs nothing.
_running_natively = threading.RLock()
if hasattr(os, "register_at_fork"):  # A fork must not inherit the lock from a thread that it does not have.
    os.register_at_fork(
        before=_running_natively.acquire,
        after_in_parent=_running_natively.release,
        after_in_child=_running_natively.release,
    )


class Context(ir.Context):
    """MLIR calls all text parsed from memory "-"; `source_name` is the name that diagnostics give it."""

    source_name = "-"


def make_context(source_name: str = "-") -> ir.Context:
    """A new context with func, StableHLO, CHLO, MHLO and Shardy loaded, and unregistered dialects allowed."""
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context = Context()
    context.source_name = source_name
    context.enable_multithreading(False)
    context.append_dialect_registry(registry)
    context.load_all_available_dialects()
    for register in (_sdy.register_dialect, _chlo.register_dialect, _stablehlo.register_dialect):
        register(context)
    _mlirHlo.register_mhlo_dialect(context)
    context.allow_unregistered_dialects = True
    return context


def native_error(error: ir.MLIRError, fallback: Any = None) -> Error:
    """The diagnostics of a failed native parser, verifier or pass."""
    if not error.error_diagnostics:
        return Error(str(error.message), fallback)
    found = error.error_diagnostics
    return Error.of_all([Error(each.message, describe_location(each.location) or fallback) for each in found])


@contextlib.contextmanager
def names_as_text(location: Any) -> Iterator[None]:
    """MLIR's names and strings are bytes, and the bindings fail wherever one that is not UTF-8 is read."""
    try:
        yield
    except RuntimeError as error:
        if not re.match(r"nanobind::.*conversion error", str(error)):
            raise
        raise Error("a name or a string in the program is not UTF-8 text", location) from None


@functools.cache
def _register_passes() -> None:
    _stablehlo.register_stablehlo_passes()


def native_pipeline(pipeline: str, context: ir.Context, anchor: str = "builtin.module") -> Any:
    """Parses a pipeline of MLIR's, StableHLO's and Shardy's passes, with or without its outer `anchor(…)`."""
    _register_passes()
    if not pipeline.startswith(f"{anchor}("):
        pipeline = f"{anchor}({pipeline})"
    try:
        return passmanager.PassManager.parse(pipeline, context)
    except ValueError as error:
        raise Error(str(error).strip().splitlines()[0].rpartition("error: ")[2]) from None


def run_native(op: ir.Module | ir.Operation, pipeline: str, verify: bool = True) -> None:
    """Runs native passes, such as `cse,func.func(canonicalize)`, on a module or an op."""
    operation = op.operation
    manager = native_pipeline(pipeline, operation.context, operation.name)
    manager.enable_verifier(verify)
    try:
        with _running_natively:
            manager.run(operation)
    except ir.MLIRError as error:
        raise native_error(error, operation.location) from None


def portable_artifact(module: ir.Module, version: str) -> bytes:
    """A StableHLO module in the serialised form that a reader of that version understands. Raises ValueError."""
    return bytes(_stablehlo.serialize_portable_artifact(module, version))


def read_portable_artifact(artifact: bytes, context: ir.Context) -> ir.Module:
    """The inverse of `portable_artifact`. Raises ValueError."""
    return _stablehlo.deserialize_portable_artifact(context, artifact)


def load_xla() -> Any:
    from jaxlib import _hlo, _jax  # noqa: F401  `_jax` defines the exception type

    return _hlo


def normalize_hlo(text: str) -> str:
    """HLO text as XLA prints it: one instruction a line. Raises RuntimeError."""
    _hlo = load_xla()
    options = _hlo.HloPrintOptions()
    options.print_large_constants = True
    return str(_hlo.hlo_module_from_text(text).to_string(options))


def hlo_to_stablehlo(text: str) -> bytes:
    from jaxlib import _hlo, _jax

    return bytes(_jax.mlir.hlo_to_stablehlo(_hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()))


def xla_client() -> Any:
    """XLA's client library, which is slow to import and which compiling does not need."""
    from jaxlib import xla_client

    return xla_client


def named_sharding_text(sharding: Any, rank: int) -> str:
    """A JAX `NamedSharding` as HloSharding text, which counts positions in its mesh."""
    return str(sharding._to_xla_hlo_sharding(rank))
