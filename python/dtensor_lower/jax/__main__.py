"""Runs a script or a module with every JAX program for several devices going through dtensor-lower's partitioner."""

from __future__ import annotations

import argparse
import importlib.abc
import importlib.util
import itertools
import os
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from dtensor_dialect.errors import Error
from dtensor_lower.jax import _internals
from dtensor_lower.jax._compiler import Compiler
from dtensor_lower.jax._report_folder import write_reports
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
    usage = "%(prog)s [FLAG ...] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser = argparse.ArgumentParser("python -m dtensor_lower.jax", usage, __doc__, allow_abbrev=False)
    parser.add_argument("--no-fallback", action="store_true", help="fail where a program would go to XLA's partitioner")
    parser.add_argument("--report", metavar="DIR", type=Path, help="write each program's report, and index.html, here")
    parser.add_argument("--topology", metavar="NAME|FILE", help="the machine; by default the devices' preset")
    parser.add_argument("--memory-budget", metavar="BYTES", help="what a program may take on a device, such as 75GiB")
    parser.add_argument("--option", action="append", metavar="NAME=VALUE", help="of --spmd-partition; may be repeated")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _partition_options(options: argparse.Namespace) -> dict[str, str]:
    """Raises `Error` for a mistake in them, before the program starts."""
    pairs = [("topology", options.topology), ("memory-budget", options.memory_budget)]
    pairs += [text.partition("=")[::2] if "=" in text else (text, "true") for text in options.option or ()]
    found: dict[str, str] = {}
    for name, value in pairs:
        if value is not None and found.setdefault(name.strip(), value) != value:
            raise Error(f"option {name} is given twice")
    if os.path.isfile(found.get("topology", "")):
        found["topology"] = os.path.abspath(found["topology"])  # The program may change the directory.
    Compiler.of(found)
    return found


def _can_run(module: str) -> bool:
    """A package runs its `__main__`."""
    found = None
    for name in itertools.accumulate(module.split("."), "{}.{}".format):
        if (
            not name
            or (found and not found.submodule_search_locations)
            or not (found := importlib.util.find_spec(name))
        ):
            return False
    return not (found and found.submodule_search_locations) or bool(importlib.util.find_spec(f"{module}.__main__"))


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    is_module = options.module is not None
    command = (options.module or []) + (options.script[1:] if options.script[:1] == ["--"] else options.script)
    if not command:
        parser.error("there is no script or module to run")
    if not is_module and not os.path.exists(command[0]):
        parser.error(f"cannot open {command[0]}: there is no such file")
    try:
        partition_options = _partition_options(options)
    except Error as error:
        parser.error(error.message)
    folder = options.report and options.report.resolve()  # The script may change the directory.
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {options.report}: {error.strerror}")

    switches: list[Switch] = []

    def switch_on() -> None:
        try:
            switches.append(enable(not options.no_fallback, partition_options))
        except Error as error:
            sys.exit(f"{parser.prog}: {error}")

    if "jax" in sys.modules:
        switch_on()
    else:
        sys.meta_path.insert(0, _AfterImportOfJax(switch_on))
    sys.argv = command
    if is_module and not _can_run(command[0]):  # only now, since the packages around it may import JAX
        parser.error(f"there is no module named {command[0]} to run")
    try:
        if is_module:
            runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(command[0]))  # as `python SCRIPT` has it
            runpy.run_path(command[0], run_name="__main__")
    finally:
        if folder and (not switches or _internals.is_first_process()):
            programs = [program for switch in switches for program in switch.programs]
            print(f"{parser.prog}: the reports are in {write_reports(programs, folder)}", file=sys.stderr)


if __name__ == "__main__":
    main()
