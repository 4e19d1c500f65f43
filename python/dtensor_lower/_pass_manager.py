"""Runs passes in order, verifying between them."""

from __future__ import annotations

import inspect
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from dtensor_dialect._jaxlib import ir, names_as_text, native_error
from dtensor_dialect.errors import Error, describe_location, op_error
from dtensor_dialect.syntax import print_mlir
from dtensor_dialect.verifier import verify, verify_natively
from dtensor_passes.native import Native
from dtensor_passes.pass_list import parse_pipeline
from dtensor_passes.registry import Pass
from dtensor_passes.tf_compat.upstream_flags import Preset

AnyPass = Pass | Callable[..., object]


class PassManager:
    """A list of passes. One manager may run on many modules, from many threads.

    It takes the arguments of MLIR's pass manager, but is bound neither to `anchor_op` nor to `context`.
    A pass fails by raising `Error`, by `location.emit_error(…)` or by `pass_.signal_pass_failure()`, and `run` then
    raises `Error`. Functions and jaxlib's passes also run on a single `func.func`.
    """

    def __init__(self, anchor_op: str = "any", context: ir.Context | None = None) -> None:
        self._passes: list[tuple[str, AnyPass]] = []
        self._dumps = _Dumps()

    @classmethod
    def parse(cls, pipeline: str, context: ir.Context | None = None) -> PassManager:
        """From MLIR's text form, such as `builtin.module(cse,lower-collectives{target=tf})`."""
        return cls(context=context).add(pipeline)

    def add(self, pass_: str | AnyPass, name: str | None = None) -> PassManager:
        """Appends a pipeline given as text, an object with `run(module)`, or a function.

        The function takes the module, or as in MLIR `(op, pass_)`, where `pass_` has `signal_pass_failure()`.
        """
        if isinstance(pass_, str):
            self._passes += parse_pipeline(pass_)
        else:
            self._passes.append((name or str(getattr(pass_, "__name__", type(pass_).__name__)), pass_))
        return self

    def enable_ir_printing(
        self,
        print_before_all: bool = False,
        print_after_all: bool = True,
        print_module_scope: bool = False,
        print_after_change: bool = False,
        print_after_failure: bool = False,
        large_elements_limit: int | None = None,
        *,
        print_before: Collection[str] = (),
        print_after: Collection[str] = (),
        **flags: Any,
    ) -> None:
        """Prints the module to standard error around all passes, or around those with the given names.

        `print_after_change` leaves out the passes that change nothing, and `print_after_failure` all that succeed.
        The whole module is always printed. `flags` are those of `get_asm`, such as `enable_debug_info`.
        """
        self._dumps = _Dumps(
            before=lambda name: print_before_all or name in print_before,
            after=lambda name: print_after_all or name in print_after,
            only_changes=print_after_change,
            only_failures=print_after_failure,
            flags=flags | {"large_elements_limit": large_elements_limit},
        )

    def run(self, module: ir.Module | ir.Operation, after_pass: Callable[[str, float], object] | None = None) -> None:
        """Rewrites the module, or the op, in place. After an `Error` it may be partly rewritten.

        The input and the result of each pass are verified. `after_pass` gets each pass's name and seconds.
        """
        root = module if isinstance(module, ir.Module) else module.operation.opview
        # Only TensorFlow's flags take inconsistent ops: as their input, and in what they leave for one another.
        presets = [isinstance(pass_, Preset) for _, pass_ in self._passes]
        with root.context, ir.Location.unknown(), names_as_text(root.operation.location):
            root.context.allow_unregistered_dialects = True
            if self._passes and getattr(self._passes[0][1], "verifies_unregistered", False):
                verify_natively(root)  # The pass walks the module anyway, and does the other half itself.
            else:
                verify(root, lenient=any(presets[:1]))
            for index, (name, pass_) in enumerate(self._passes):
                text_before = self._dumps.before_pass(name, root)
                start = time.perf_counter()
                try:
                    _run_pass(name, pass_, root)
                    _verify_result(name, root, lenient=all(presets[index : index + 2]))
                except Error:
                    self._dumps.after_failure(name, root)
                    raise
                seconds = time.perf_counter() - start
                self._dumps.after_pass(name, root, text_before)
                if after_pass:
                    after_pass(name, seconds)

    @property
    def _has_preset(self) -> bool:
        return any(isinstance(pass_, Preset) for _, pass_ in self._passes)


class _RunningPass:
    """What a function of `(op, pass_)` gets as `pass_`."""

    failed = False

    def signal_pass_failure(self) -> None:
        self.failed = True


def _run_pass(name: str, pass_: AnyPass, root: Any) -> None:
    """Raises an `Error` also if the pass only emits one, with `location.emit_error`."""
    location, running, emitted = root.operation.location, _RunningPass(), list[Error]()
    if root.operation.name != "builtin.module" and hasattr(pass_, "run") and not isinstance(pass_, Native):
        raise op_error(root, f"cannot be given to {name}, which takes a whole module")

    def on_diagnostic(diagnostic: ir.Diagnostic) -> bool:
        is_error = diagnostic.severity == ir.DiagnosticSeverity.ERROR
        if is_error:
            emitted.append(Error(diagnostic.message, describe_location(diagnostic.location) or location))
        return is_error

    try:
        with root.context.attach_diagnostic_handler(on_diagnostic):
            if hasattr(pass_, "run"):
                pass_.run(root)
            elif _takes_op_and_pass(pass_):
                pass_(root.operation, running)
            else:
                pass_(root)
    except ir.MLIRError as error:
        raise native_error(error, location) from error
    except RecursionError:
        raise Error(f"regions or calls nest too deeply for {name}", location) from None
    if emitted:
        raise Error.of_all(emitted)
    if running.failed:
        raise Error(f"the pass {name} failed", location)


def _takes_op_and_pass(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind("module")
    except TypeError:
        return True
    except ValueError:  # a built-in function without a signature
        pass
    return False


def _verify_result(name: str, root: Any, lenient: bool) -> None:
    try:
        verify(root, lenient)
    except Error as error:
        blamed = [Error(f"{each.message} (in the result of {name})", each.location) for each in error.diagnostics]
        raise Error.of_all(blamed) from None


@dataclass(frozen=True)
class _Dumps:
    """Prints the module around the passes whose names `before` and `after` accept."""

    before: Callable[[str], bool] = lambda name: False
    after: Callable[[str], bool] = lambda name: False
    only_changes: bool = False
    only_failures: bool = False
    flags: dict[str, Any] = field(default_factory=dict)

    def before_pass(self, name: str, root: Any) -> str | None:
        """Gives the text that `after_pass` compares with, if it will."""
        if self.before(name):
            _dump(f"Before {name}", print_mlir(root, **self.flags))
        return str(root) if self.only_changes and self.after(name) else None

    def after_pass(self, name: str, root: Any, text_before: str | None) -> None:
        if self.after(name) and not self.only_failures and not (self.only_changes and text_before == str(root)):
            _dump(f"After {name}", print_mlir(root, **self.flags))

    def after_failure(self, name: str, root: Any) -> None:
        if self.only_failures or self.after(name):
            _dump(f"After {name} Failed", print_mlir(root, assume_verified=False, **self.flags))


def _dump(heading: str, text: str) -> None:
    print(f"// -----// IR Dump {heading} //----- //\n{text}", file=sys.stderr)
