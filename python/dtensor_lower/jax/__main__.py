"""Runs a script with every JAX program for several devices going through dtensor-lower's partitioner."""

from __future__ import annotations

import argparse
import importlib.abc
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from dtensor_dialect.errors import Error
from dtensor_lower.jax import _internals
from dtensor_lower.jax._reports import write_reports
from dtensor_lower.jax._switch import Switch, enable


class _AfterImportOfJax(importlib.abc.MetaPathFinder):
    """JAX reads its environment variables when it is imported, and a script may set them first."""

    def __init__(self, action: Callable[[], object]) -> None:
        self._action, self._is_searching = action, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "jax" or self._is_searching:
            return None
        self._is_searching = True
        spec = importlib.util.find_spec(name)
        self._is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self._action()

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m dtensor_lower.jax", description=__doc__, allow_abbrev=False)
    parser.add_argument("--no-fallback", action="store_true", help="fail where a program would go to XLA's partitioner")
    parser.add_argument("--report", metavar="DIR", type=Path, help="write each program's report, and index.html, here")
    parser.add_argument("command", metavar="SCRIPT [ARGUMENT ...]", nargs=argparse.REMAINDER)
    return parser


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("there is no script to run")
    if not os.path.exists(command[0]):
        parser.error(f"cannot open {command[0]}: there is no such file")
    folder = options.report and options.report.resolve()  # The script may change the directory.
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {options.report}: {error.strerror}")

    switches: list[Switch] = []

    def switch_on() -> None:
        try:
            switches.append(enable(fallback=not options.no_fallback))
        except Error as error:
            sys.exit(f"{parser.prog}: {error}")

    if "jax" in sys.modules:
        switch_on()
    else:
        sys.meta_path.insert(0, _AfterImportOfJax(switch_on))
    sys.argv, sys.path[0] = command, os.path.dirname(os.path.realpath(command[0]))  # as `python SCRIPT` has them
    try:
        runpy.run_path(command[0], run_name="__main__")
    finally:
        if folder and (not switches or _internals.is_first_process()):
            programs = [program for switch in switches for program in switch.programs]
            print(f"{parser.prog}: the reports are in {write_reports(programs, folder)}", file=sys.stderr)


if __name__ == "__main__":
    main()
