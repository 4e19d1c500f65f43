"""Rewrites docs/reference.md from the docstrings, and the pinned list of what is public.

Run `tools/dev python tools/reference.py` after changing a public name, signature, docstring, flag or pass option.
"""

from __future__ import annotations

import ast
import inspect
import itertools
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dtensor_lower

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "test"))

import public_surface as public  # noqa: E402

_INTRODUCTION = """\
# Python reference

This page has every public name of `dtensor_lower` and of its modules for JAX, TensorFlow and PyTorch. The packages
`dtensor_dialect` and `dtensor_passes` are private. `tools/dev python tools/reference.py` makes the page from the
docstrings. [Commands](commands.md) covers the flags.
"""
_WIDTH = 116


def description(value: Any, path: str) -> str:
    """The docstring. Without one, a dataclass or a named tuple has its signature in that place."""
    text = inspect.cleandoc(value.__doc__ or "")
    if not text or text.startswith(f"{value.__name__}("):
        raise ValueError(f"{path} is public, and so needs a docstring")
    return re.sub(r"(?m)^(\w+): ", r"- `\1`: ", text)  # A line that describes one argument.


def call(path: str, function: Any) -> str:
    line = f"{path}({public.parameters(function)})"
    return f"```text\n{textwrap.fill(line, _WIDTH, subsequent_indent='    ', break_on_hyphens=False)}\n```"


def field_descriptions(cls: type) -> dict[str, str]:
    """The strings that stand below the declarations of a class's fields."""
    found = {}
    for base in filter(public.is_ours, reversed(cls.__mro__)):
        (definition,) = ast.parse(inspect.getsource(base)).body
        for field, following in itertools.pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr):
                found[field.target.id] = following.value.value
    return found


def attributes(cls: type) -> Iterator[str]:
    """A list of them, with their types and docstrings."""
    described = field_descriptions(cls)
    found = {name: (hint, described.get(name)) for name, hint in public.fields(cls).items()}
    for name, member in public.members(cls).items():
        if public.is_property(member):
            found[name] = public.function_of(member).__annotations__["return"], member.__doc__
    items = []
    for name, (hint, text) in found.items():
        declaration = f"`{name}: {hint}`" if hint else f"`{name}`"
        items.append(f"- {declaration}. {' '.join(text.split())}" if text else f"- {declaration}")
    if items:
        yield "\n".join(items)


def records_in(cls: type) -> dict[str, type]:
    """Our classes, by name, that the fields of this one hold at any depth and that no module exports."""
    found = {}
    for base in filter(public.is_ours, cls.__mro__):
        for name in re.findall(r"\w+", " ".join(map(str, public.fields(base).values()))):
            record = vars(sys.modules[base.__module__]).get(name)
            is_record = inspect.isclass(record) and public.is_ours(record) and public.fields(record)
            if is_record and name not in dtensor_lower.__all__:
                found |= {name: record} | records_in(record)
    return found


def class_paragraphs(name: str, cls: type) -> Iterator[str]:
    yield description(cls, name)
    yield from attributes(cls)
    if records := records_in(cls):
        rows = (f"| `{name}` | `{'`, `'.join(public.fields(record))}` |" for name, record in records.items())
        yield "\n".join(["| record | fields |", "| --- | --- |", *rows])
    for method, member in public.members(cls).items():
        if not public.is_property(member):
            yield call(f"{name}.{method}", getattr(cls, method))
            if not method.startswith("__"):
                yield description(getattr(cls, method), f"{name}.{method}")


def module_paragraphs(module: Any) -> Iterator[str]:
    values = public.exported(module)
    yield f"## {module.__name__}"
    yield description(module, module.__name__).splitlines()[0]
    for name, value in values.items():
        path = f"{module.__name__}.{name}"
        yield f"### {path.removeprefix('dtensor_lower.')}"
        if not inspect.isclass(value):
            yield from (call(path, value), description(value, path))
            if (result := public.returned_class(value)) and result not in values.values():
                yield f"#### {result.__name__}, the result of {name}"
                yield from class_paragraphs(result.__name__, result)
            continue
        if module is dtensor_lower:  # The other modules' classes are made by their functions.
            yield call(path, value)
        yield from class_paragraphs(name, value)


def reference() -> str:
    paragraphs = [paragraph for module in public.public_modules() for paragraph in module_paragraphs(module)]
    return _INTRODUCTION + "".join(f"\n{paragraph}\n" for paragraph in paragraphs)


if __name__ == "__main__":
    if len(public.public_modules()) <= len(public.FRAMEWORKS):
        sys.exit(f"this needs all of {', '.join(public.FRAMEWORKS)}; run it through tools/dev")
    (ROOT / "test/released/surface.json").write_text(public.surface_text(), "utf-8")
    (ROOT / "docs/reference.md").write_text(reference(), "utf-8")
