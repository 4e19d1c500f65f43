"""What a stored plan remembers of the user's program, so that it can tell another one from it.

Each op has a line of text, which repeated layers share, and says how many values back each of its inputs was met:

    ops      0  dot_general(f32[8,4], f32[4,2]) -> f32[8,2] {dot_dimension_numbers=…}
             1  reduce(f32[8,2], f32[]) -> f32[8] {dimensions=(1,), body=Max}
    steps    [0, 2, 1]  [1, 1, 0]           the line, and then the inputs; 0 is a constant

What a constant holds is left out, so a plan outlives a change of the learning rate. A loop comes after its body,
since a change in a layer also changes what its loop carries, and the layer is where the user has to look.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .axis_names import AxisNames
from .graph import COPY, Graph, Node, Region, Value
from .read.manual_regions import ENTER, LEAVE

_IGNORED = ("$", "sdy.", "mhlo.sharding", "dtensor.", "called_computations")
_WORD = re.compile(r"[A-Za-z_][\w.$-]{0,62}")
_LEAST_ADDRESS = 1 << 32


class Transcript(NamedTuple):
    ops: Sequence[str]
    steps: Sequence[Sequence[int]]

    @staticmethod
    def of(plain: Graph) -> Transcript:
        lines = dict[str, int]()
        steps = [[lines.setdefault(line, len(lines)), *inputs] for _, line, inputs in _Reader(plain).steps()]
        return Transcript(list(lines), steps)

    @staticmethod
    def from_json(ops: Any, steps: Any) -> Transcript:
        """Raises ValueError."""
        if not steps or not all(step and step[0] in range(len(ops)) for step in steps):
            raise ValueError('its "steps" name an op that is not listed')
        return Transcript([*map(str, ops)], [[*map(int, step)] for step in steps])

    def check(self, plain: Graph) -> None:
        """Raises ValueError, which names the first difference. Both end in `return`, so their lengths count too."""
        for (node, line, inputs), (number, *planned) in zip(_Reader(plain).steps(), self.steps):
            place = f" at {node.location}" if node.location else ""
            if line != self.ops[number]:
                raise ValueError(f"the plan has {self.ops[number]} where the program has {line}{place}")
            if inputs != planned:
                raise ValueError(f"the plan has other inputs than the program for {line}{place}")


class _Reader:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._numbers = graph, {value: i for i, value in enumerate(graph.body.arguments)}
        self._names = AxisNames(graph.names.named[:1])  # Only the plan's mesh is the same wherever it is applied.

    def steps(self) -> Iterator[tuple[Node, str, list[int]]]:
        body = self._graph.body
        yield from self._region(body)
        yield self._graph.function, f"return({_types(body.results)})", [*map(self._distance, body.results)]

    def _region(self, region: Region) -> Iterator[tuple[Node, str, list[int]]]:
        for node in region.nodes:
            if node.is_result or not (node.results and node.results[0].depth):
                yield from self._node(node)

    def _node(self, node: Node) -> Iterator[tuple[Node, str, list[int]]]:
        """What comes from constants alone, such as the zeros of a loop's stacks, is listed where it is first used."""
        inputs = list(node.operands)
        for region in node.regions:
            yield from self._region(region)
            inputs += region.arguments + region.results
        for value in inputs:
            if value.node and value not in self._numbers and not _is_constant(value):
                yield from self._node(value.node)
        yield node, _line(node, self._names), [*map(self._distance, inputs)]
        for value in node.results:
            self._distance(value)

    def _distance(self, value: Value) -> int:
        """Constants have no number, since two that happen to be equal may be one op."""
        if _is_constant(value):
            return 0
        number = self._numbers.setdefault(value, len(self._numbers))
        return len(self._numbers) - number


def _is_constant(value: Value) -> bool:
    return value.node is not None and value.node.name == "stablehlo.constant"


def _types(values: Sequence[Value]) -> str:
    return ", ".join(str(value.tensor) for value in values)


def _line(node: Node, names: AxisNames) -> str:
    details = ", ".join(f"{name}={value}" for name, value in _details(node, names))
    text = f"{'result' if node.is_result else node.label}({_types(node.operands)}) -> {_types(node.results)}"
    return (f"{text} {{{details}}}" if details else text).encode(errors="backslashreplace").decode()


def _details(node: Node, names: AxisNames) -> Iterator[tuple[str, object]]:
    attributes = node.attributes
    for name in () if node.name in (COPY, ENTER, LEAVE, "stablehlo.constant") else sorted(attributes):
        if name.endswith("backend_config"):
            yield from _settings("", attributes[name])
        elif not name.startswith(_IGNORED):
            yield name, attributes[name]
    if outline := attributes.get("$regions"):
        yield "body", f"#{zlib.crc32(repr(outline).encode()):08x}"
    elif node.reducers:
        yield "body", " ".join(map(str, node.reducers))
    if node.trips is not None:
        yield "trips", node.trips
    for value in () if node.is_result else node.results:
        if value.bound:
            yield "annotation", names.describe(value.sharding)


def _settings(name: str, config: Any) -> Iterator[tuple[str, object]]:
    """A kernel's flags, words and counts. Its code has the paths of files, and addresses belong to one process."""
    if isinstance(config, str) and config.startswith("{"):
        try:
            config = json.loads(config)
        except (ValueError, RecursionError):
            return
    if isinstance(config, Mapping):
        for key in sorted(config):
            yield from _settings(key, config[key])
    elif _is_setting(config):
        yield name or "config", config


def _is_setting(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_setting, value))
    if isinstance(value, int):
        return abs(value) < _LEAST_ADDRESS
    return isinstance(value, str) and bool(_WORD.fullmatch(value))
