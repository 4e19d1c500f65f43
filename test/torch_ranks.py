"""Runs every rank's part of a PyTorch step in one process, with a thread for each rank and no process group."""

import itertools
import math
import queue
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from dtensor_lower.torch._placements import pinned_specs, whole_spec
from dtensor_lower.torch._planning.examples import record_example
from dtensor_lower.torch._planning.kept_plans import StepPlanner
from dtensor_lower.torch._running.executable import Executable, Variant
from dtensor_lower.torch._running.transfers import Group, Mover
from dtensor_lower.torch._structure import tensors_in
from dtensor_passes.machine.topology import Topology
from dtensor_passes.spmd.decide.greedy import choose_greedily
from dtensor_passes.spmd.decide.menus import Menus
from dtensor_passes.spmd.decide.prices import Prices
from dtensor_passes.spmd.decide.problem import Problem
from dtensor_passes.spmd.decide.repeats import Repeats
from dtensor_passes.spmd.decide.schedule.arrange import Arrangement
from dtensor_passes.spmd.decide.search import Planner

CPU = torch.device("cpu")


class Function(nn.Module):
    """Calls `function` with the inputs, and then with its layers or parameters."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ParameterList(parts)

    def forward(self, *inputs):
        return self.function(*inputs, *self.parts)


class Network(TorchDispatchMode):
    """One rank's functional collectives, over queues. It also counts them, their bytes, and matmul work."""

    def __init__(self, rank, queues):
        super().__init__()
        self.rank, self.queues, self.collectives, self.received, self.flops = rank, queues, Counter(), 0, 0
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op._opname)
        if op.namespace != "_c10d_functional":
            result = op(*args, **(kwargs or {}))
            if op.overloadpacket in flop_registry:
                self.flops += flop_registry[op.overloadpacket](*args, **(kwargs or {}), out_val=result)
            return result
        if op._opname == "wait_tensor":
            return args[0]
        assert args[0].is_contiguous()
        self.collectives[op._opname] += 1
        x, members = args[0], [int(rank) for rank in args[-1].split()]
        sent = [x] * len(members)
        if op._opname == "reduce_scatter_tensor":
            sent = x.chunk(len(members))
        elif op._opname == "all_to_all_single":
            sent = x.split(args[2])
        for member, part in zip(members, sent):
            self.queues[self.rank, member].put(part.clone())
        parts = [self.queues[member, self.rank].get(timeout=20) for member in members]
        from_others = sum(part.nbytes for member, part in zip(members, parts) if member != self.rank)
        self.received += from_others * (2 / len(members) if op._opname == "all_reduce" else 1)
        if "reduce" not in op._opname:
            return torch.cat(parts)
        return {"sum": torch.sum, "max": torch.amax, "min": torch.amin}[args[1]](torch.stack(parts), 0).to(x.dtype)


def group_of(positions):
    """Like a real one, it sorts its ranks."""
    return Group(" ".join(map(str, sorted(positions))), tuple(sorted(positions)))


def shard(x, held, rank):
    return x.detach()[held.sharding.boxes(x.shape)[rank]].clone()


def assembled(shards, shape, held):
    """Replicas must agree exactly."""
    whole, seen = shards[0].new_zeros(shape), torch.zeros(shape, dtype=torch.bool)
    for part, box in zip(shards, held.sharding.boxes(shape)):
        assert part.shape == whole[box].shape
        if seen[box].any():
            torch.testing.assert_close(part, whole[box], rtol=0, atol=0, equal_nan=True)
        whole[box], seen[box] = part, True
    return whole


def mix_for(output):
    return (torch.rand(output.shape, generator=torch.Generator().manual_seed(0)) + 0.5).to(output.dtype)


class Outcome(NamedTuple):
    """`tensors` has whole outputs, gradients and updated buffers. The figures are those of the busiest rank."""

    tensors: dict
    received: float
    flops: int
    collectives: Counter
    step: object = None
    names: tuple = ()
    """Of the ops that the first rank ran in each pass."""
    forms: tuple = ()


def run_alone(model, args=(), kwargs=None):
    model.zero_grad()
    with Network(0, None) as count:
        outputs = list(dict.fromkeys(tensors_in(model(*args, **(kwargs or {}))).values()))
        roots = [x for x in outputs if x.requires_grad]
        torch.autograd.backward(roots, [mix_for(x) for x in roots]) if roots else None
    tensors = {f"output {index}": x.detach() for index, x in enumerate(outputs)}
    tensors |= {f"{name}.grad": x.grad for name, x in model.named_parameters() if x.grad is not None}
    return Outcome(tensors | dict(model.named_buffers()), 0, count.flops, Counter())


def planned(model, args=(), kwargs=None, *, planner, placements=None, input_specs=(), device=CPU, rewrite=None):
    """`input_specs` are those of the first inputs, as if they were DTensors. `rewrite` changes the program."""
    pinned, names = pinned_specs(model, placements or {}, planner.mesh), {x: n for n, x in model.named_parameters()}
    given = dict(zip(tensors_in((args, kwargs)).values(), input_specs))

    def spec_of(x):
        return pinned.get(names[x]) if x in names else given.get(x, whole_spec(x.ndim))

    example = record_example(model, (args, kwargs or {}), planner, device, spec_of)
    example = example._replace(program=rewrite(example.program)) if rewrite else example
    step = planner.plan(example.program, example.boundary)
    return example._replace(program=step.in_parts(example.program)), step


def plan_at_random(chance, planner, graph):
    """Each op takes any of the splits that its rules allow, whatever that costs."""
    problem, prices, axes = Problem(graph, planner.freedom.ties), Prices(planner.model), graph.names.mesh_axes
    groups, menus, chosen = Repeats(problem, 1), Menus(axes, axes, prices, planner.freedom), []
    for decision, greedy in zip(groups.firsts, choose_greedily(groups, prices)):
        choices = menus.menu(decision, greedy, ()).choices
        chosen.append(chance.choice([choice for choice in choices if any(choice.axes)] or choices))
    return planner.follow(problem, chosen, Arrangement(0))


def run_sharded(model, args=(), kwargs=None, *, mesh, budget=None, chance=None, topology=None, **options):
    """With a generator of random numbers as `chance`, the plan is a random one."""
    planner = StepPlanner(tuple(mesh.items()), budget, topology=Topology.load(topology), whole_outputs=False)
    count = math.prod(mesh.values())
    with mock.patch.object(
        Planner, "plan", (lambda *given: plan_at_random(chance, *given)) if chance else Planner.plan
    ):
        (program, boundary, captured, tensors), step = planned(model, args, kwargs, planner=planner, **options)
    schedule, forms = step.schedule, [output.form for output in captured.outputs]
    places = {id(x): at for at, x in enumerate(captured.escaped)}
    returned = [places.get(id(x), x) for x in dict.fromkeys(tensors_in(captured.returned).values())]
    roots = {root: at for root, at in boundary.roots.items() if at in places.values() and root in schedule.cotangents}
    roots = {root: at for root, at in roots.items() if any(at is one for one in returned)}
    queues = {pair: queue.Queue() for pair in itertools.product(range(count), repeat=2)}
    networks = [Network(rank, queues) for rank in range(count)]
    executables = [Executable(program, schedule, forms, Mover(rank, CPU, group_of)) for rank in range(count)]

    def work(rank):
        with networks[rank] as network, torch.no_grad():
            values = executables[rank].forward.run([shard(*pair, rank) for pair in zip(tensors, schedule.arguments)])
            forward, network.names = network.names, []
            mixes = [shard(mix_for(forms[at]), schedule.cotangents[root], rank) for root, at in roots.items()]
            gradients = executables[rank].backward(Variant(tuple(roots))).run(values[len(forms) :] + mixes)
        network.names = forward, network.names
        return values[: len(forms)] + gradients

    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(work, rank) for rank in range(count)]
    if failures := sorted(filter(None, (one.exception() for one in futures)), key=lambda x: isinstance(x, queue.Empty)):
        raise failures[0]
    results = [
        None if shards[0] is None else assembled(shards, program.forms[held.value].shape, held)
        for held, *shards in zip([*schedule.outputs, *schedule.gradients.values()], *(one.result() for one in futures))
    ]
    found = {f"output {i}": results[at] if isinstance(at, int) else at for i, at in enumerate(returned)}
    names = [argument.name for argument in boundary.arguments]
    found |= {f"{names[at]}.grad": x for at, x in zip(program.gradients, results[len(forms) :]) if x is not None}
    found |= {name: x.clone() for name, x in model.named_buffers()}
    found |= {names[argument]: results[at] for at, argument in boundary.updates.items() if names[argument] in found}
    received, flops = (max(getattr(network, name) for network in networks) for name in ("received", "flops"))
    return Outcome(found, received, flops, networks[0].collectives, step, networks[0].names, program.forms)


def scale_of(x):
    return x.abs().nan_to_num(0, 0, 0).max().item() if (x.is_floating_point() or x.is_complex()) and x.numel() else 0


def assert_same(got, want, tolerance=1e-4, least=0):
    assert got.keys() == want.keys()
    largest = max((scale_of(x) for name, x in want.items() if name.endswith(".grad")), default=0)
    for name, x in want.items():
        most = least + tolerance * max(scale_of(x), 1e-2 * largest if name.endswith(".grad") else 0)
        torch.testing.assert_close(got[name], x, rtol=0, atol=most, equal_nan=True, msg=lambda m, n=name: f"{n}: {m}")


def check(model, args=(), kwargs=None, *, tolerance=1e-4, **options):
    """Gives the sharded outcome, with `flops` as a multiple of an even share."""
    got, want = run_sharded(model, args, kwargs, **options), run_alone(model, args, kwargs)
    assert_same(got.tensors, want.tensors, tolerance)
    return got._replace(flops=got.flops * math.prod(options["mesh"].values()) / max(1, want.flops))
