"""A pass's options: from text such as `target=tf key-base=100` to the fields of its dataclass."""

from __future__ import annotations

import dataclasses
import re
import types
import typing
from typing import Any, Literal, NewType

from dtensor_dialect.quoting import excerpt
from dtensor_passes import registry

ByteSize = NewType("ByteSize", int)  # an option written like 4096, 64KiB or 1.5GB
TargetName = NewType("TargetName", str)  # a target that is built in or registered

_OPTION = re.compile(r"""\s*([\w-]+)(?:\s*=\s*(?:"([^"]*)"|'([^']*)'|\{([^{}]*)\}|([^\s"'{}]\S*|)))?(?:\s+|\Z)""")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def parse_byte_size(text: str) -> ByteSize:
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?(?:([KMGT])(I?))?B?", text.upper())
    if not match:
        raise ValueError(f"cannot read {excerpt(text)} as a size; expected one like 4096, 64KiB or 1.5GB")
    unit = (1024 if match[3] else 1000) ** ("KMGT".index(match[2]) + 1) if match[2] else 1
    return ByteSize(round(float(match[1]) * unit))


def option_types(pass_class: type) -> dict[str, Any]:
    """The type of each option, without its `| None`."""
    hints, found = typing.get_type_hints(pass_class), {}
    for field in dataclasses.fields(pass_class):
        hint = hints[field.name]
        if typing.get_origin(hint) in (typing.Union, types.UnionType):
            hint = typing.get_args(hint)[0]
        found[field.name.replace("_", "-")] = hint
    return found


def placeholder(hint: Any) -> str:
    if hint is TargetName:
        return "|".join(registry.target_names())
    if typing.get_origin(hint) is Literal:
        return "|".join(typing.get_args(hint))
    return {bool: "true|false", int: "INTEGER", float: "NUMBER", ByteSize: "BYTES"}.get(hint, "TEXT")


def with_options(pass_class: type, text: str) -> Any:
    """An instance of the pass. Raises ValueError."""
    known, values, position = option_types(pass_class), {}, 0
    text, hint = text.strip(), ""
    while position < len(text):
        if not (match := _OPTION.match(text, position)):
            raise ValueError(f"cannot read the options {excerpt(text[position:])}; expected name=value{hint}")
        position, name = match.end(), match[1].lower().replace("_", "-")
        if name not in known:
            raise ValueError(f"no option {excerpt(name)}; it has {', '.join(known) or 'none'}{hint}")
        if name in values:
            raise ValueError(f"option {name} is given twice")
        value = next((group for group in match.groups()[1:] if group is not None), None)
        try:
            values[name] = _convert(value, known[name])
        except (ValueError, KeyError):
            raise ValueError(f"option {name} is {excerpt(value or '')}; expected {placeholder(known[name])}") from None
        # If the next word is no option, it may be the rest of a path.
        hint = f'. A value with a space needs quotes of its own: {name}="…"' if known[name] is str else ""
    return pass_class(**{name.replace("-", "_"): value for name, value in values.items()})


def _convert(text: str | None, hint: Any) -> Any:
    if hint is bool:
        return True if text is None else _BOOLEANS[text.lower()]
    if text is None:
        raise ValueError("no value")
    if typing.get_origin(hint) is Literal:
        return {choice.lower(): choice for choice in typing.get_args(hint)}[text.lower()]
    if hint is TargetName:
        if text.lower() not in registry.BUILT_IN_TARGETS and text.lower() not in registry.target_names():
            raise ValueError("no such target")
        return text.lower()
    return parse_byte_size(text) if hint is ByteSize else hint(text)
