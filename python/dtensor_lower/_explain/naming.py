"""Names a graph's ops by their source lines, and its arguments and results as the user does."""

from __future__ import annotations

import re

from dtensor_passes.spmd.graph import Graph, Node, Value
from dtensor_passes.spmd.plan import MoveStep
from dtensor_passes.spmd.read.unshard import as_dict
from dtensor_passes.spmd.wording import Wording

from .source import Place, name_of, place_of


class SourceWording(Wording):
    def __init__(self, graph: Graph, input_name: str) -> None:
        super().__init__(graph)
        self.graph, self._input_name, self.labels = graph, input_name, _labels(graph)

    def place(self, node: Node) -> Place:
        return place_of((node.op.location, *node.calls), self._input_name)

    def op(self, node: Node) -> str:
        return f"{node.label} at {self.place(node).short}"

    def annotation(self, node: Node) -> str:
        return f"an annotation at {self.place(node).short}"

    def value(self, value: Value, otherwise: str) -> str:
        return self.labels.get(value, otherwise)

    def result(self, step: MoveStep, want: str, have: str) -> str:
        _, node, user = step.reason
        result = self.value(user.results[0], "the result") if user.results else "the result"
        if argument := self.labels.get(step.source.value):
            return f"{result} must be {want}, but {argument} is {have} at {self.place(node).short}"
        return f"{result} must be {want}, but {self.op(node)} computes it {have}"


def _labels(graph: Graph) -> dict[Value, str]:
    """Such as `argument 0 (params['w'])`."""
    function, body, found = graph.function.op, graph.body, {}
    arguments = [name_of(argument.location) for argument in function.regions[0].blocks[0].arguments]
    infos = [as_dict(attributes).get("jax.result_info") for attributes in function.attributes.get("res_attrs") or ()]
    results = [getattr(info, "value", None) for info in infos] or [None] * len(body.results)
    for role, values, names in (("argument", body.arguments, arguments), ("result", body.results, results)):
        for index, (value, name) in enumerate(zip(values, names)):
            says_more = name and not re.fullmatch(r"result|(result)?\[\d+\]", name)
            found[value] = f"{role} {index} ({name})" if says_more else f"{role} {index}"
    return found
