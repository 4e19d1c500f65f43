"""MLIR text in and out, with the one custom form of TensorFlow's dumps that MLIR cannot know."""

from __future__ import annotations

import io
import re
from typing import Any

from dtensor_dialect._jaxlib import ir, native_error, read_portable_artifact, stablehlo
from dtensor_dialect.errors import Error
from dtensor_dialect.quoting import STRING

# Bytecode starts with four fixed bytes, the version of its format, and the name of its producer.
_PORTABLE = re.compile(rb"(?s).{5}StableHLO_v(\d{1,9}\.\d{1,9}\.\d{1,9})\0")
_RETURN = "tf_device.return"
_TOKEN = re.compile(rf"{STRING}|//[^\n]*|->|[%^#!@]?[\w$.-]+|\S")
_GENERIC_RETURN = re.compile(r'(?m)^( *)"tf_device\.return"\(([^()\n]*)\)( \{.*\})? : \((.*)\) -> \(\)( loc\(.*\))?$')


def parse_mlir(source: str | bytes, context: ir.Context) -> ir.Module:
    """Parses text, or bytecode given as bytes."""
    if isinstance(source, bytes) and (portable := _PORTABLE.match(source)):
        return _parse_portable(source, portable[1].decode(), context)
    try:
        return ir.Module.parse(_with_generic_returns(source) if isinstance(source, str) else source, context)
    except ir.MLIRError as error:
        raise _with_advice(native_error(error)) from None


def _with_advice(error: Error) -> Error:
    """Adds what to do, if the parser stopped at a dialect that jaxlib does not load."""
    if "`tf_executor'" in error.message:
        advice = "run TensorFlow's pass tf-executor-to-functional-conversion first"
        advice += ", or print with --mlir-print-op-generic"
        return Error(f"cannot read a tf_executor graph in its custom syntax; {advice}", error.location)
    if "!quant." in error.message:
        advice = "quantised types are not supported, so run StableHLO's pass stablehlo-legalize-quant-to-math first"
        return Error(f"{error.message}; {advice}", error.location)
    return error


def _parse_portable(artifact: bytes, version: str, context: ir.Context) -> ir.Module:
    """Reads StableHLO's versioned bytecode, which `jax.export` writes."""
    causes: list[str] = []

    def note(diagnostic: ir.Diagnostic) -> bool:
        causes.append(diagnostic.message)
        return True

    with context.attach_diagnostic_handler(note):
        try:
            return read_portable_artifact(artifact, context)
        except ValueError as error:
            causes.append(str(error))
    newest = stablehlo.get_current_version()
    is_newer = [*map(int, version.split("."))] > [*map(int, newest.split("."))]
    advice = f"; this jaxlib reads versions up to {newest}, so install a newer one" if is_newer else ""
    message = f"cannot read the bytecode of StableHLO {version}: {causes[0]}{advice}"
    raise Error(message, getattr(context, "source_name", None))


def bytecode_of(module: ir.Module) -> bytes:
    file = io.BytesIO()
    module.operation.write_bytecode(file)
    return file.getvalue()


def print_mlir(module: ir.Module, **flags: Any) -> str:
    """Prints a verified module as TensorFlow would. The flags are those of `get_asm`."""
    text = module.operation.get_asm(assume_verified=True, **flags).rstrip("\n") + "\n"
    if flags.get("print_generic_op_form") or _RETURN not in text:
        return text
    return _GENERIC_RETURN.sub(
        lambda m: f"{m[1]}{_RETURN}{m[3] or ''}{f' {m[2]} : {m[4]}' if m[2] else ''}{m[5] or ''}", text
    )


def _with_generic_returns(text: str) -> str:
    """`tf_device.return {attrs} %a : T` becomes `"tf_device.return"(%a) {attrs} : (T) -> ()`, on the same lines."""
    pieces, done, scanned = [], 0, 0
    while (start := text.find(_RETURN, scanned)) >= 0:
        line = max(scanned, text.rfind("\n", scanned, start) + 1)
        token = next(match for match in _TOKEN.finditer(text, line) if match.end() > start)
        scanned = token.end()
        if token[0] == _RETURN:
            attributes, operands, types, scanned = _return_parts(text, scanned)
            pieces += [text[done:start], f'"{_RETURN}"({operands}) {attributes} : ({types}) -> ()']
            done = scanned
    return "".join([*pieces, text[done:]])


def _return_parts(text: str, start: int) -> tuple[str, str, str, int]:
    """The attributes, operands and types of the return whose name ends at `start`, and where it ends."""
    depth, attributes_end, colon, end = 0, start, None, start
    for token in _TOKEN.finditer(text, start):
        word = token[0]
        if word.startswith("//"):
            continue
        if depth == 0 and (word in ("}", "loc") or word[0] in '^"'):
            break
        depth += (word in "([{<") - (word in ")]}>")
        end = token.end()
        if depth == 0 and colon is None:
            if word == "}":
                attributes_end = end
            elif word == ":":
                colon = end
    if colon is None:
        return text[start:attributes_end], text[attributes_end:end], "", end
    return text[start:attributes_end], text[attributes_end : colon - 1], text[colon:end], end
