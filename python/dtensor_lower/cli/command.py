"""What every command shares: flags, input, output that is whole or absent, and failure without a traceback."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from dtensor_dialect.errors import Error, diagnostics_to
from dtensor_dialect.limits import MAX_INPUT_BYTES
from dtensor_lower._parse import check_size
from dtensor_passes import plugins


class Flags(argparse.ArgumentParser):
    """A command's flags, starting with its input, `--version`, `--load-plugin` and `--traceback`."""

    def __init__(self, prog: str, description: str | None, usage: str | None = None) -> None:
        super().__init__(prog, usage, description, allow_abbrev=False, formatter_class=argparse.RawTextHelpFormatter)
        self.add_argument("input", nargs="?", default="-", metavar="FILE", help="the program; standard input if -")
        self.add_argument("--version", action="store_true", help="print the version")
        self.add_argument("--load-plugin", action="append", metavar="FILE.py", help="run it first; may be repeated")
        self.add_argument("--traceback", action="store_true", help="show Python's traceback on a failure")

    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}; see --help", self.prog)

    def read(self, arguments: list[str]) -> argparse.Namespace:
        flags = self.parse_args(arguments)
        if flags.version:
            from importlib.metadata import version

            print(f"{self.prog} {version('dtensor-lower')} (jaxlib {version('jaxlib')})")
            self.exit()
        return flags


def read_input(path: str) -> tuple[bytes, str]:
    """The contents, and the name that diagnostics give them."""
    name = "<stdin>" if path == "-" else path
    with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
        check_size(os.fstat(file.fileno()).st_size, name)
        source = file.read(MAX_INPUT_BYTES + 1)
    check_size(len(source), name)
    return source, name


def write_output(path: str, data: bytes) -> None:
    """Writes beside a regular file and then renames, so that no failure leaves part of the output."""
    if path == "-":
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
        return
    if Path(path).exists() and not Path(path).is_file():
        Path(path).write_bytes(data)
        return
    target = Path(path).resolve()
    partial = target.with_name(f".dtensor-{os.urandom(8).hex()}.partial")
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        partial.write_bytes(data)
        if target.exists():
            partial.chmod(target.stat().st_mode)
        partial.replace(target)
    except OSError as error:
        raise Error(f"cannot write the output: {error.strerror}", path) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def run_command(prog: str, body: Callable[[list[str]], int], arguments: list[str] | None) -> int:
    """The exit status of `body`. A failure becomes one diagnostic and status 1."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with diagnostics_to(lambda diagnostic: print(diagnostic, file=sys.stderr)):
            _load_plugins(arguments)
            return body(arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return 1
    except Exception as error:
        if {"--traceback", "-traceback"} & set(arguments):
            raise
        print(_as_error(error, prog), file=sys.stderr)
        return 1


def _load_plugins(arguments: list[str]) -> None:
    """Before the other flags are read, since plug-ins add some."""
    for word, following in zip(arguments, [*arguments[1:], ""]):
        name, equals, value = word.partition("=")
        if name in ("--load-plugin", "-load-plugin") and (path := value if equals else following):
            plugins.load_file(path)


def _as_error(error: Exception, prog: str) -> Error:
    if isinstance(error, Error):
        return Error.of_all([Error(each.message, each.location or prog) for each in error.diagnostics])
    if isinstance(error, OSError):
        return Error(error.strerror or str(error), str(error.filename or prog))
    if isinstance(error, MemoryError):
        return Error("out of memory", prog)
    return Error(f"internal error: {type(error).__name__}: {error}; --traceback shows where", prog)
