"""Lists what is public. `tools/reference.py` stores the listing, and makes the Python reference from the same objects.

The listing has the parameters of each function and method, the attributes of each class, the flags of each command
and the options of each pass. A class that a public function returns is public too, wherever it is defined.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib
import inspect
import json
import re
import sys
from importlib.util import find_spec
from unittest import mock

from dtensor_passes import registry
from dtensor_passes.options import option_types, placeholder

FRAMEWORKS = ("jax", "tensorflow", "torch")
COMMANDS = {
    "dtensor-opt": "dtensor_lower.cli.opt",
    "dtensor-run": "dtensor_lower.cli.run",
    "dtensor-explain": "dtensor_lower.cli.explain",
    "python -m dtensor_lower.jax": "dtensor_lower.jax.__main__",
}
_SPECIAL_METHODS = ("__call__", "__enter__")


def is_ours(value):
    return getattr(value, "__module__", "").startswith("dtensor_")


def public_modules():
    frameworks = [f"dtensor_lower.{name}" for name in FRAMEWORKS if find_spec(name)]
    return [importlib.import_module(name) for name in ["dtensor_lower", *frameworks] if find_spec(name)]


def exported(module):
    return {name: getattr(module, name) for name in module.__all__}


def fields(cls):
    """Each public attribute that is declared, or that a constructor sets, with its annotation or None."""
    bases = [base for base in reversed(cls.__mro__) if is_ours(base)]
    declared = {name: hint for base in bases for name, hint in inspect.get_annotations(base).items()}
    for base in bases:
        if (constructor := vars(base).get("__init__")) and not dataclasses.is_dataclass(base):
            for targets in re.findall(r"(?m)^ +(self\..*?)(?::.*)? = ", inspect.getsource(constructor)):
                declared = declared | {name: declared.get(name) for name in re.findall(r"self\.(\w+)", targets)}
    return {name: getattr(hint, "__forward_arg__", hint) for name, hint in declared.items() if name[0] != "_"}


def members(cls):
    """The public methods and properties, as they stand in the class."""
    found = {name: member for base in reversed(cls.__mro__) if is_ours(base) for name, member in vars(base).items()}
    public = {name: member for name, member in found.items() if name[0] != "_" or name in _SPECIAL_METHODS}
    return {name: member for name, member in public.items() if name not in fields(cls) and function_of(member)}


def function_of(member):
    if is_property(member):
        return member.fget if isinstance(member, property) else member.func
    function = inspect.unwrap(member)
    return function if inspect.isfunction(function) else None


def is_property(member):
    return isinstance(member, property | functools.cached_property)


def returned_class(function):
    """Our class that a function is declared to return, or None."""
    function = inspect.unwrap(function)
    found = function.__globals__.get(str(function.__annotations__.get("return")))
    return found if inspect.isclass(found) and is_ours(found) else None


def parameters(function):
    """Such as `source, filename='<input>', *, strict=False`."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(bare)))[1:-1]


def python_surface():
    surface = {}

    def add_class(path, cls):
        surface.update({f"{path}.{name}": "attribute" for name in fields(cls)})
        for name, member in members(cls).items():
            surface[f"{path}.{name}"] = "attribute" if is_property(member) else f"({parameters(getattr(cls, name))})"

    for module in public_modules():
        values = exported(module)
        for name, value in values.items():
            path = f"{module.__name__}.{name}"
            surface[path] = f"({parameters(value)})"
            if inspect.isclass(value):
                add_class(path, value)
            elif (result := returned_class(value)) and result not in values.values():
                add_class(f"{path}()", result)
    return surface


def parser_of(module_name):
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        mock.patch.object(sys, "argv", ["command", "--help"]),
        contextlib.suppress(SystemExit),
    ):
        importlib.import_module(module_name).main()
    return print_help.call_args.args[0]


def command_surface():
    surface = {}
    for command, module_name in COMMANDS.items():
        if find_spec(module_name):
            for action in parser_of(module_name)._actions:
                takes = {0: "no value", "?": "an optional value"}.get(action.nargs, "a value")
                surface.update({f"{command} {flag}": takes for flag in action.option_strings})
    return surface


def pass_surface():
    surface = {}
    for name in registry.pass_names():
        if (cls := registry.pass_class(name)).__module__.startswith("dtensor_passes."):
            surface[f"--{name}"] = "pass"
            for field, (option, hint) in zip(dataclasses.fields(cls), option_types(cls).items()):
                values = "tf|stablehlo" if option == "target" else placeholder(hint)  # Plug-ins add targets.
                surface[f"--{name}={option}"] = f"{values}, by default {field.default}"
    return surface


def surface():
    return python_surface() | command_surface() | pass_surface()


def surface_text():
    return json.dumps(surface(), indent=0, sort_keys=True) + "\n"


if __name__ == "__main__":
    sys.stdout.write(surface_text())
