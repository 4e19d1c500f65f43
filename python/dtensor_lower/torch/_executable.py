"""One rank's forward and backward graphs, joined by an autograd function."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from dtensor_lower.torch._per_device import RankReader, with_dense_rows
from dtensor_lower.torch._placements import shard_shape
from dtensor_lower.torch._planner import PlannedStep, StepPlanner, TracedStep
from dtensor_lower.torch._ranks import Group
from dtensor_lower.torch._schedule import scheduled

_BUCKET_BYTES = 25 << 20
_BUCKETS_IN_BUDGET = 128


class Executable:
    """Takes the padded shards of the arguments, the constants and the seed. Gives the outputs and the updates.

    The forward graph is what those need, and the backward graph is the rest of what the gradients need.
    """

    def __init__(
        self,
        planner: StepPlanner,
        step: TracedStep,
        program: PlannedStep,
        position: int,
        device: torch.device,
        group_of: Callable[[Sequence[int]], Group],
    ) -> None:
        traced, stacks = step.traced, step.exported.stacks
        reader = RankReader(step.exported.kernels, position, device, group_of)
        arguments, results = reader.read(program.per_device)
        count, forward_count = len(arguments) - len(traced.cotangents), len(traced.outputs) + len(traced.updates)
        given, cotangents = [x.node for x in arguments[:count]], [x.node for x in arguments[count:]]
        for index, size in stacks.items():
            _stack(given[index], size, len(traced.arguments[index].shape))
        outputs = _owned(results[:forward_count])
        gradients = [x[0] if index in stacks else x for index, x in zip(traced.gradients, results[forward_count:])]
        gradients = _owned([x.contiguous() for x in gradients])

        forward = _needed(reader.graph, outputs, set(given))
        # An op's results are saved one by one, and not as the tuple that it returns.
        parts = [part for node in forward if node.meta.get("is_tuple") for part in node.users]
        forward = _needed(reader.graph, outputs + parts, set(given))
        there = {*given, *(node for node in forward if node.op != "get_attr")}
        backward = _needed(reader.graph, gradients, there | set(cotangents))
        read = {operand for node in backward for operand in node.all_input_nodes}.union(gradients)
        saved = [node for node in (*given, *forward) if node in there and node in read]
        bucket_bytes = _BUCKET_BYTES
        if planner.memory_budget is not None:
            bucket_bytes = max(1, min(bucket_bytes, planner.memory_budget // _BUCKETS_IN_BUDGET))
        self.forward = fx.GraphModule(reader.constants, scheduled(given, forward, outputs + saved, bucket_bytes))
        self.backward = fx.GraphModule(
            reader.constants, scheduled(saved + cotangents, backward, gradients, bucket_bytes)
        )

        self.device, self.input_count, self.output_count = device, count, forward_count
        self.cotangents = {
            index: (shard_shape(x.shape, program.output_specs[index], planner.mesh), x.dtype)
            for index, x in traced.cotangents.items()
        }
        """The local shape and the type of each differentiable output, by its index."""
        self.sources = dict(
            zip(traced.gradients, _sources(backward, dict(zip(cotangents, traced.cotangents)), gradients))
        )
        """For each argument that has a gradient, the outputs that contribute to it."""

    def run(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return _StepFunction.apply(self, *tensors)


class _StepFunction(torch.autograd.Function):
    """The graphs have autocast's conversions in them already."""

    @staticmethod
    def forward(ctx: Any, executable: Executable, *tensors: torch.Tensor) -> Any:
        with torch.autocast(executable.device.type, enabled=False):
            values = executable.forward(list(tensors))
        # Autograd forbids writing to a view that is made here, and `detach` gives none.
        outputs = [x.detach() for x in values[: executable.output_count]]
        ctx.executable = executable
        ctx.save_for_backward(*values[executable.output_count :])
        ctx.mark_non_differentiable(*[x for index, x in enumerate(outputs) if index not in executable.cotangents])
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        executable, inputs = ctx.executable, list(ctx.saved_tensors)
        if not torch.compiler.is_compiling():
            if torch.is_grad_enabled():
                raise RuntimeError("a sharded model has no second derivative, so create_graph=True is not supported")
            ctx.maybe_clear_saved_tensors()
        for index, (shape, dtype) in executable.cotangents.items():
            given = cotangents[index]
            inputs.append(
                torch.zeros((), dtype=dtype, device=executable.device).expand(shape) if given is None else given
            )
        with torch.autocast(executable.device.type, enabled=False):
            computed = executable.backward(inputs)
        gradients: list[torch.Tensor | None] = [None] * executable.input_count
        for (argument, sources), gradient in zip(executable.sources.items(), computed):
            if not sources or any(cotangents[index] is not None for index in sources):
                gradients[argument] = gradient
        return None, *gradients


def _stack(argument: fx.Node, size: int, rank: int) -> None:
    """Gives the graph a view that repeats the argument."""
    users = list(argument.users)
    with argument.graph.inserting_after(argument):
        view = argument.graph.call_method("expand", (argument, [size] + [-1] * rank))
    for user in users:
        user.replace_input_with(argument, view)


def _is_view(node: fx.Node) -> bool:
    """Whether the result may share its first operand's memory."""
    if node.target is operator.getitem:
        return not node.args[0].meta.get("is_tuple")
    return node.op == "call_method" or node.target is with_dense_rows or getattr(node.target, "is_view", False)


def _owned(values: Sequence[fx.Proxy]) -> list[fx.Node]:
    """The user may write to a result, so it must not share memory with an argument or another result."""
    found, owners = [], set[fx.Node]()
    for x in values:
        root = x.node
        while _is_view(root):
            root = root.args[0]
        found.append(x.clone().node if root.op in ("placeholder", "get_attr") or root in owners else x.node)
        owners.add(root)
    return found


def _needed(graph: fx.Graph, results: Iterable[fx.Node], there: set[fx.Node]) -> list[fx.Node]:
    needed = set(results) - there
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(operand for operand in node.all_input_nodes if operand not in there)
    return [node for node in graph.nodes if node in needed]


def _sources(
    nodes: Sequence[fx.Node], cotangents: dict[fx.Node, int], gradients: Sequence[fx.Node]
) -> list[tuple[int, ...]]:
    reached = {node: {index} for node, index in cotangents.items()}
    for node in nodes:
        reached[node] = set().union(*(reached.get(operand, ()) for operand in node.all_input_nodes))
    return [tuple(reached.get(node, ())) for node in gradients]
