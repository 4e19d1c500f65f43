"""`auto_shard`, and the plan that it returns."""

from __future__ import annotations

import copy
import dataclasses
import os
import re
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from dtensor_dialect.errors import Error
from dtensor_lower._explain.report import Report
from dtensor_lower.torch._parameters import distribute
from dtensor_lower.torch._placements import AUTO, MeshAxes, Spec, pinned_specs, placements_of, spec_of_tensor
from dtensor_lower.torch._planning.examples import device_for, record_example
from dtensor_lower.torch._planning.kept_plans import PlannedStep, StepPlanner
from dtensor_lower.torch._recording.boundary import Argument
from dtensor_lower.torch._running.forward import Entry, ShardedForward
from dtensor_lower.torch._running.inputs import with_true_shapes
from dtensor_lower.torch._running.ranks import Ranks, axes_of, device_mesh_of
from dtensor_lower.torch._structure import tensors_in, with_inputs
from dtensor_lower.torch._verify import Comparison, compare, twin_of
from dtensor_passes.autoshard.options import ShardingOptions
from dtensor_passes.machine.presets import preset_for
from dtensor_passes.machine.this_host import memory_of_this_host
from dtensor_passes.machine.topology import Topology
from dtensor_passes.options import with_keywords


def auto_shard(
    model: torch.nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    mesh: DeviceMesh | Mapping[str, int] | str,
    memory_budget: int | str | None = None,
    placements: Mapping[str, Sequence[Placement]] | None = None,
    optimizer_states: int = 2,
    topology: str | os.PathLike[str] | None = None,
    whole_outputs: bool | None = None,
    reduce_dtype: torch.dtype | None = None,
    host_budget: int | str | None = None,
) -> ModelPlan:
    """Plans the forward and backward passes of `model(*args, **kwargs)`. The tensors may be on the meta device.

    mesh: a `DeviceMesh`, all of whose ranks must call this; or the axes' sizes, which needs no process group; or
        "auto:64", to have those chosen.
    memory_budget: the most that a device may hold, with gradients and optimiser state, such as "70GiB".
    placements: pins the parameters whose names match a pattern, such as `{"*.q_proj.weight": [Shard(0)]}`.
    optimizer_states: how many tensors like each parameter the optimiser keeps. Adam keeps 2, and plain SGD none.
    topology: a preset or a JSON file that gives the speeds of devices and links.
    whole_outputs: whether outputs are plain tensors or DTensors. By default they are plain, unless one of them is a
        loss or an input is a DTensor. A scalar is always plain.
    reduce_dtype: `torch.bfloat16` lets the ranks sum gradients in autocast's type, and not in their parameters'.
    host_budget: the most that a rank may keep in pinned memory. By default a quarter of its share of the host's memory.
    """
    if isinstance(model.forward, Entry):
        raise Error("the model is sharded already; plan for a plain one, which may be on the meta device")
    if not isinstance(args, list | tuple):
        raise Error(f"args is a {type(args).__name__}; expected a tuple of the model's arguments, or kwargs=...")
    ranks, inputs = Ranks(mesh) if isinstance(mesh, DeviceMesh) else None, (args, dict(kwargs or {}))
    planner = planner_for(
        mesh_axes(mesh), ranks, memory_budget, optimizer_states, topology, whole_outputs, reduce_dtype, host_budget
    )
    if ranks is None:
        with device_for(model) as device:
            return _plan_example(model, inputs, planner, device, placements)
    if split := [x for x in tensors_in(inputs).values() if isinstance(x, DTensor)]:
        true = with_true_shapes(ranks, split)
        inputs = with_inputs(*inputs, lambda x: true.get(id(x), x))
    plan = ranks.on_one(lambda: _plan_example(model, inputs, planner, ranks.device, placements))
    plan._device_mesh = mesh
    return plan


def planner_for(
    mesh: MeshAxes,
    ranks: Ranks | None,
    memory_budget: int | str | None = None,
    optimizer_states: int = 2,
    topology: str | os.PathLike[str] | None = None,
    whole_outputs: bool | None = None,
    reduce_dtype: torch.dtype | None = None,
    host_budget: int | str | None = None,
) -> StepPlanner:
    """Checks the options. Ranks on GPUs that have a preset plan for that."""
    if type(optimizer_states) is not int or optimizer_states < 0:
        raise Error(f"optimizer_states is {optimizer_states!r}; expected 0 or more")
    if reduce_dtype not in (None, torch.bfloat16, torch.float16, torch.float32):
        raise Error(f"reduce_dtype is {reduce_dtype!r}; expected torch.bfloat16, torch.float16 or torch.float32")
    asked = with_keywords(ShardingOptions, {"memory_budget": memory_budget, "host_budget": host_budget})
    if topology is None and ranks and ranks.device.type == "cuda":
        kinds, hosts = zip(*ranks.on_all(lambda: (torch.cuda.get_device_name(ranks.device), socket.gethostname())))
        topology = preset_for(kinds[0], hosts)
    machine = Topology.load(topology).within(asked.host_budget)
    planner = StepPlanner(mesh, asked.memory_budget, optimizer_states, machine, whole_outputs, reduce_dtype)
    return _for_these_hosts(planner, ranks) if ranks else planner


def _for_these_hosts(planner: StepPlanner, ranks: Ranks) -> StepPlanner:
    """Unless the user has said how much to pin. A step that was planned for a larger host is then planned again."""
    machine = planner.topology
    if planner.memory_budget is None or not machine.host_bandwidth or machine.host_budget is not None:
        return planner
    hosts = ranks.on_all(socket.gethostname)
    neighbours = max(hosts.count(socket.gethostname()), torch.cuda.device_count())
    room = machine.host_room_with(min(ranks.on_all(lambda: memory_of_this_host() / neighbours)))
    plans = [pair for pair in planner.plans if room >= machine.host_room or not pair[1].figures.report.host_bytes]
    return dataclasses.replace(planner, topology=machine.within(room), plans=plans)


def _plan_example(
    model: torch.nn.Module,
    inputs: tuple[Sequence[Any], Mapping[str, Any]],
    planner: StepPlanner,
    device: torch.device,
    placements: Mapping[str, Sequence[Placement]] | None,
) -> ModelPlan:
    """Parameters that are DTensors stay as they are."""
    pinned, names = pinned_specs(model, placements or {}, planner.mesh), {x: n for n, x in model.named_parameters()}

    def spec_of(x: torch.Tensor) -> Spec | None:
        is_open = x in names and not isinstance(x, DTensor)
        return pinned.get(names.get(x, ""), None if is_open else spec_of_tensor(x, planner.mesh))

    if planner.mesh[0][0] == AUTO and any(isinstance(x, DTensor) for x in (*names, *tensors_in(inputs).values())):
        raise Error("a mesh that is yet to be chosen has no DTensors; give plain examples, or a DeviceMesh")
    program, boundary, *_ = record_example(model, inputs, planner, device, spec_of)
    step = planner.keep(program, boundary, planner.plan(program, boundary))
    return ModelPlan(planner, step, boundary.arguments, names.values())


def mesh_axes(mesh: DeviceMesh | Mapping[str, int] | str) -> MeshAxes:
    if isinstance(mesh, DeviceMesh):
        return axes_of(mesh)
    if isinstance(mesh, str) and (match := re.fullmatch(r"\s*auto\s*:\s*([0-9]{1,9})\s*", mesh, re.IGNORECASE)):
        mesh = {AUTO: int(match[1])}
    sizes = tuple(mesh.items()) if isinstance(mesh, Mapping) else ()
    if not sizes or not all(type(name) is str and type(size) is int and size > 0 for name, size in sizes):
        forms = "the sizes of the axes, such as {'data': 2, 'model': 4}, or 'auto:8'"
        raise Error(f"mesh is {mesh!r}; expected a DeviceMesh, {forms}")
    return sizes


class ModelPlan:
    """Where each parameter goes, and what a step then costs one device. A plan can be pickled, without its mesh.

    `placements` has each parameter's, by name. `bytes_per_device` are received in a step. `peak_bytes` counts the
    gradients and the optimiser's state. `seconds` is predicted.
    """

    def __init__(
        self, planner: StepPlanner, step: PlannedStep, arguments: Sequence[Argument], parameters: Iterable[str]
    ) -> None:
        self._planner, self._step, self.mesh = planner, step, dict(planner.mesh)
        self._device_mesh: DeviceMesh | None = None
        found = {argument.name: (argument.form.shape, spec) for argument, spec in zip(arguments, step.specs)}
        self._shapes = {name: found[name][0] for name in parameters}
        self._specs = {name: found[name][1] for name in self._shapes}
        self.bytes_per_device, self.peak_bytes, self.seconds, _ = step.figures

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

    def explain(self) -> Report:
        """A report like that of `dtensor_lower.explain`, of the very steps that the ranks follow."""
        return self._step.figures.report

    def apply(
        self,
        model: torch.nn.Module,
        *,
        mesh: DeviceMesh | None = None,
        init: Callable[[torch.nn.Module], object] | None = None,
    ) -> torch.nn.Module:
        """Shards the model in place, and returns it. All ranks call this, before they make an optimiser.

        mesh: by default the one that the plan was made with, or else all ranks.
        init: for a model on the meta device. It is called with each module, whose own tensors are whole meanwhile.
        """
        if (mesh := self._device_mesh if mesh is None else mesh) is None:
            mesh = device_mesh_of(self.mesh)
        if list(mesh.shape) != list(self.mesh.values()):
            raise Error(f"the plan is for the mesh {self.mesh}, but this one has the shape {list(mesh.shape)}")
        ranks = Ranks(mesh)
        ranks.on_all(lambda: self._check(model))
        if len(set(ranks.on_all(lambda: tuple(x.is_meta for x in (*model.parameters(), *model.buffers()))))) > 1:
            raise Error("the model is on the meta device on some ranks only; build it there on all, and load it later")
        distribute(model, self.placements, ranks, init)
        ShardedForward(model, _for_these_hosts(self._planner, ranks), ranks).install()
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
        if not isinstance(model.forward, Entry):
            model = self.apply(twin_of(model))
        return compare(model, tuple(args), dict(kwargs or {}), tolerance)

    def _with(self, step: PlannedStep) -> ModelPlan:
        """For another step of the model, with the parameters where they are."""
        plan = copy.copy(self)
        plan._step, (plan.bytes_per_device, plan.peak_bytes, plan.seconds, _) = step, step.figures
        return plan

    def _check(self, model: torch.nn.Module) -> None:
        if isinstance(model.forward, Entry):
            raise Error("the model is sharded already")
        shapes = {name: tuple(x.shape) for name, x in model.named_parameters()}
        for name in self._shapes | shapes:
            if (planned := self._shapes.get(name, "missing")) != (found := shapes.get(name, "missing")):
                raise Error(f"the plan is for another model: {name} is {found} here, and {planned} in the plan")
