"""The one exception type, and the diagnostics that do not stop a pass."""

from __future__ import annotations

import contextlib
import contextvars
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from dtensor_dialect.quoting import STRING, unquote

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_FILE_LINE_COLUMN = re.compile(rf"({STRING})(?::(\d+):(\d+))?")


def describe_location(location: Any) -> str | None:
    """`file:line:col` of an `ir.Location`: of the innermost frame if it has several. A string is kept as it is."""
    if location is None or isinstance(location, str):
        return location
    source_name = getattr(location.context, "source_name", "-")
    for match in _FILE_LINE_COLUMN.finditer(str(location)):
        if match[2]:
            file = unquote(match[1])
            return f"{source_name if file == '-' else file}:{max(1, int(match[2]))}:{max(1, int(match[3]))}"
    return None if source_name == "-" else source_name


class Diagnostic(NamedTuple):
    severity: str
    message: str
    location: str | None

    def __str__(self) -> str:
        return f"{self.location + ': ' if self.location else ''}{self.severity}: {self.message}"


class Error(Exception):
    """Bad input, or a program that a pass refuses.

    `message` and `location`, which is `file:line:col` where that is known, are those of the first mistake.
    `diagnostics` has every mistake that was found.
    """

    def __init__(self, message: str, location: Any = None) -> None:
        self.message = message
        self.location = describe_location(location)
        self.diagnostics = [Diagnostic("error", self.message, self.location)]
        super().__init__(self.message, self.location)

    @staticmethod
    def of_all(errors: Sequence[Error]) -> Error:
        """One error that reports each of `errors`, of which there is at least one."""
        error = Error(errors[0].message, errors[0].location)
        error.diagnostics = [diagnostic for each in errors for diagnostic in each.diagnostics]
        return error

    @property
    def diagnostic(self) -> Diagnostic:
        """The first of `diagnostics`."""
        return self.diagnostics[0]

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


def try_each(action: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Like `map`, but it goes on after an `Error`, and then raises all of them as one."""
    results, errors = [], []
    for item in items:
        try:
            results.append(action(item))
        except Error as error:
            errors.append(error)
    if errors:
        raise errors[0] if len(errors) == 1 else Error.of_all(errors)
    return results


def op_error(op: Any, message: str) -> Error:
    return Error(f"'{op.operation.name}' op {message}", op.location)


def _report_to_python(diagnostic: Diagnostic) -> None:
    if diagnostic.severity == "warning":
        warnings.warn(str(diagnostic), stacklevel=3)
    else:
        import logging

        logging.getLogger("dtensor_lower").info("%s", diagnostic)


_handler = contextvars.ContextVar[Callable[[Diagnostic], None]]("handler", default=_report_to_python)


@contextlib.contextmanager
def diagnostics_to(handler: Callable[[Diagnostic], None]) -> Iterator[None]:
    """Sends this thread's warnings and remarks to `handler` instead of Python's `warnings` and `logging`."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def warn(location: Any, message: str) -> None:
    _handler.get()(Diagnostic("warning", message, describe_location(location)))


def remark(location: Any, message: str) -> None:
    _handler.get()(Diagnostic("remark", message, describe_location(location)))
