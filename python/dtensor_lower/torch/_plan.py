"""`auto_shard`, and the plan that it returns."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

import dtensor_lower
from dtensor_dialect.errors import Error
from dtensor_lower.torch._forward import ShardedForward
from dtensor_lower.torch._parameters import distribute
from dtensor_lower.torch._placements import MeshAxes, pinned_specs, placements_of
from dtensor_lower.torch._planner import PlannedStep, StepPlanner
from dtensor_lower.torch._ranks import Ranks, axes_of
from dtensor_lower.torch._signature import signature_of
from dtensor_lower.torch._trace import Argument
from dtensor_lower.torch._verify import Comparison, compare
from dtensor_passes.options import parse_byte_size


def auto_shard(
    model: torch.nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    mesh: DeviceMesh | Mapping[str, int],
    memory_budget: int | str | None = None,
    placements: Mapping[str, Sequence[Placement]] | None = None,
    optimizer_states: int = 2,
    topology: str | os.PathLike[str] | None = None,
    whole_outputs: bool | None = None,
) -> ModelPlan:
    """Plans the forward and backward passes of `model(*args, **kwargs)`. Only shapes and types are read.

    mesh: a `DeviceMesh`, all of whose ranks must call this; or the axes' sizes, which needs no process group.
    memory_budget: the most that a device may hold, with gradients and optimiser state, such as "70GiB".
    placements: pins the parameters whose names match a pattern, such as `{"*.q_proj.weight": [Shard(0)]}`.
    optimizer_states: how many tensors like each parameter the optimiser keeps. Adam keeps 2, and plain SGD none.
    topology: a preset or a JSON file that gives the speeds of devices and links.
    whole_outputs: whether outputs are plain tensors or DTensors. By default they are plain, unless one of them is a
        loss or an input is a DTensor. A scalar is always plain.
    """
    if isinstance(model.forward, ShardedForward):
        raise Error("the model is sharded already; plan for a plain one, which may be on the meta device")
    if not isinstance(args, list | tuple):
        raise Error(f"args is a {type(args).__name__}; expected a tuple of the model's arguments, or kwargs=...")
    if type(optimizer_states) is not int or optimizer_states < 0:
        raise Error(f"optimizer_states is {optimizer_states!r}; expected 0 or more")
    try:
        budget = None if memory_budget is None else int(parse_byte_size(str(memory_budget)))
    except ValueError as error:
        raise Error(f"memory_budget: {error}") from None
    ranks = Ranks(mesh) if isinstance(mesh, DeviceMesh) else None
    path = None if topology is None else os.fspath(topology)
    planner = StepPlanner(_axes(mesh), budget, optimizer_states, path, whole_outputs)

    def plan() -> ModelPlan:
        device = (
            ranks.device
            if ranks
            else next((x.device for x in model.parameters() if not x.is_meta), torch.device("cpu"))
        )
        signature, tensors = signature_of(model, args, kwargs or {}, planner.mesh, device)
        pinned = pinned_specs(model, placements or {}, planner.mesh)
        specs = tuple(
            pinned.get(argument.name, spec if isinstance(x, DTensor) else None)
            if argument.role == "parameter"
            else spec
            for argument, spec, x in zip(signature.arguments, signature.specs, tensors)
        )
        program = planner.program(planner.trace(model, model.forward, signature._replace(specs=specs)))
        return ModelPlan(planner, program, signature.arguments)

    if ranks is None:
        return plan()
    planned = ranks.on_first(plan)
    planned._device_mesh = mesh
    return planned


def _axes(mesh: DeviceMesh | Mapping[str, int]) -> MeshAxes:
    if isinstance(mesh, DeviceMesh):
        return axes_of(mesh)
    if (
        not isinstance(mesh, Mapping)
        or not mesh
        or not all(type(k) is str and type(n) is int and n > 0 for k, n in mesh.items())
    ):
        raise Error(
            f"mesh is {mesh!r}; expected a DeviceMesh, or the sizes of the axes, such as {{'data': 2, 'model': 4}}"
        )
    return tuple(mesh.items())


class ModelPlan:
    """Where each parameter goes, and what a step then costs one device. A plan can be pickled, without its mesh.

    `placements` has each parameter's, by name. `bytes_per_device` are received in a step. `peak_bytes` counts the
    gradients and the optimiser's state. `seconds` is predicted.
    """

    def __init__(self, planner: StepPlanner, program: PlannedStep, arguments: Sequence[Argument]) -> None:
        self._planner, self._annotated = planner, program.annotated
        self._device_mesh: DeviceMesh | None = None
        pairs = [pair for pair in zip(arguments, program.argument_specs) if pair[0].role == "parameter"]
        self._shapes, self._specs = {a.name: a.shape for a, _ in pairs}, {a.name: spec for a, spec in pairs}
        self.mesh = dict(planner.mesh)
        self.bytes_per_device, self.peak_bytes, self.seconds = (
            program.bytes_per_device,
            program.peak_bytes,
            program.seconds,
        )

    @property
    def placements(self) -> dict[str, tuple[Placement, ...]]:
        return {name: placements_of(spec, self._planner.mesh) for name, spec in self._specs.items()}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_device_mesh": None}

    def __str__(self) -> str:
        mesh = ",".join(f"{name}:{size}" for name, size in self.mesh.items())
        rows = [(name, str(list(self._shapes[name])), repr(list(own))) for name, own in self.placements.items()]
        widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
        heading = (
            f"mesh {mesh}: in a step a device receives {self.bytes_per_device} bytes, and holds up to {self.peak_bytes}"
        )
        return "\n".join([heading, *(f"{name:{widths[0]}}  {shape:{widths[1]}}  {own}" for name, shape, own in rows)])

    def explain(self, **options: Any) -> Any:
        """The report of `dtensor_lower.explain`, which takes the options."""
        defaults: dict[str, Any] = {"topology": self._planner.topology, "suggestions": 0}
        return dtensor_lower.explain(self._annotated, **(defaults | options))

    def apply(
        self,
        model: torch.nn.Module,
        *,
        mesh: DeviceMesh | None = None,
        init: Callable[[torch.nn.Module], object] | None = None,
    ) -> torch.nn.Module:
        """Shards the model in place, and returns it. All ranks call this, before they make an optimiser.

        mesh: needed if the plan was made without a `DeviceMesh`.
        init: for a model on the meta device. It is called with each module, whose own tensors are whole meanwhile.
        """
        if (mesh := self._device_mesh if mesh is None else mesh) is None:
            raise Error("the plan was made without a DeviceMesh; pass one as mesh=...")
        if list(mesh.shape) != list(self.mesh.values()):
            raise Error(f"the plan is for the mesh {self.mesh}, but this one has the shape {list(mesh.shape)}")
        ranks = Ranks(mesh)
        ranks.on_all(lambda: self._check(model))
        if len(set(ranks.on_all(lambda: tuple(x.is_meta for x in (*model.parameters(), *model.buffers()))))) > 1:
            raise Error("the model is on the meta device on some ranks only; build it there on all, and load it later")
        distribute(model, self.placements, ranks, init)
        model.forward = ShardedForward(model, model.forward, self._planner, ranks)
        return model

    def verify(
        self,
        model: torch.nn.Module,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        tolerance: float | None = None,
    ) -> Comparison:
        """Compares outputs and gradients with those of one process, which must have room for the whole step.

        All ranks call this. The model may be sharded already, and is left as it is.
        """
        if not isinstance(model.forward, ShardedForward):
            model = self.apply(copy.deepcopy(model))
        return compare(model, tuple(args), dict(kwargs or {}), tolerance)

    def _check(self, model: torch.nn.Module) -> None:
        if isinstance(model.forward, ShardedForward):
            raise Error("the model is sharded already")
        shapes = {name: tuple(x.shape) for name, x in model.named_parameters()}
        for name in self._shapes | shapes:
            if (planned := self._shapes.get(name, "missing")) != (found := shapes.get(name, "missing")):
                raise Error(f"the plan is for another model: {name} is {found} here, and {planned} in the plan")
