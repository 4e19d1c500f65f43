"""Runs every rank's graphs of a PyTorch step in one process, with a thread for each rank and no process group."""

import itertools
import math
import queue
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from dtensor_lower.torch._executable import Executable
from dtensor_lower.torch._placements import pinned_specs, shard_shape
from dtensor_lower.torch._planner import StepPlanner
from dtensor_lower.torch._ranks import Group
from dtensor_lower.torch._signature import signature_of
from dtensor_lower.torch._structure import flatten

CPU = torch.device("cpu")


class Network(TorchDispatchMode):
    """One rank's functional collectives, over queues. It also counts them, their bytes, and matmul work."""

    def __init__(self, rank, queues):
        super().__init__()
        self.rank, self.queues, self.collectives, self.received, self.flops = rank, queues, Counter(), 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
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
    members = sorted(positions)
    return Group(" ".join(map(str, members)), tuple(map(members.index, positions)))


def tile(shape, spec, mesh, rank):
    coordinates = dict(zip(mesh, np.unravel_index(rank, list(mesh.values()))))
    found = []
    for size, axes in zip(shard_shape(shape, spec, tuple(mesh.items())), spec):
        index = int(np.ravel_multi_index([coordinates[a] for a in axes], [mesh[a] for a in axes])) if axes else 0
        found.append(slice(index * size, (index + 1) * size))
    return tuple(found)


def shard(x, spec, mesh, rank):
    part = x.detach()[tile(x.shape, spec, mesh, rank)]
    padded = part.new_zeros(shard_shape(x.shape, spec, tuple(mesh.items())))
    padded[tuple(map(slice, part.shape))] = part
    return padded


def assembled(shards, shape, spec, mesh):
    """Replicas must agree exactly."""
    whole, seen = shards[0].new_zeros(shape), torch.zeros(shape, dtype=torch.bool)
    for rank, part in enumerate(shards):
        at = tile(shape, spec, mesh, rank)
        part = part.detach()[tuple(map(slice, whole[at].shape))]
        if seen[at].any():
            torch.testing.assert_close(part, whole[at], rtol=0, atol=0, equal_nan=True)
        whole[at], seen[at] = part, True
    return whole


def mix_for(output):
    return (torch.rand(output.shape, generator=torch.Generator().manual_seed(0)) + 0.5).to(output.dtype)


class Outcome(NamedTuple):
    """`tensors` has whole outputs, gradients and updated buffers. The figures are those of the busiest rank."""

    tensors: dict
    received: float
    flops: int
    collectives: Counter
    program: object = None
    executable: object = None


def run_alone(model, args=(), kwargs=None):
    model.zero_grad()
    with Network(0, None) as count:
        outputs = flatten(model(*args, **(kwargs or {})), "outputs")[0]
        roots = [x for x in outputs if x.requires_grad]
        torch.autograd.backward(roots, [mix_for(x) for x in roots]) if roots else None
    tensors = {f"output {index}": x.detach() for index, x in enumerate(outputs)}
    tensors |= {f"{name}.grad": x.grad for name, x in model.named_parameters() if x.grad is not None}
    return Outcome(tensors | dict(model.named_buffers()), 0, count.flops, Counter())


def run_sharded(model, args=(), kwargs=None, *, mesh, placements=None, input_specs=(), budget=None, seed=0):
    """`input_specs` are those of the first inputs, as if they were DTensors."""
    planner, count = StepPlanner(tuple(mesh.items()), budget, 2, None, False), math.prod(mesh.values())
    signature, tensors = signature_of(model, args, kwargs or {}, planner.mesh, CPU)
    pinned = pinned_specs(model, placements or {}, planner.mesh) | {f"input {i}": s for i, s in enumerate(input_specs)}
    pairs = zip(signature.arguments, signature.specs)
    specs = tuple(pinned.get(a.name, None if a.role == "parameter" else spec) for a, spec in pairs)
    step = planner.trace(model, model.forward, signature._replace(specs=specs))
    program, traced = planner.program(step), step.traced
    executables = [Executable(planner, step, program, rank, CPU, group_of) for rank in range(count)]
    queues = {pair: queue.Queue() for pair in itertools.product(range(count), repeat=2)}
    networks, found, lock = [Network(rank, queues) for rank in range(count)], defaultdict(dict), threading.Lock()

    def work(rank):
        shards = [shard(x, spec, mesh, rank) for x, spec in zip(tensors, program.argument_specs)]
        shards = [x.requires_grad_(argument.requires_grad) for x, argument in zip(shards, signature.arguments)]
        with networks[rank]:
            results = executables[rank].run([*shards, *traced.constants.values(), torch.tensor(seed)])
            mixes = [shard(mix_for(x), program.output_specs[i], mesh, rank) for i, x in traced.cotangents.items()]
            torch.autograd.backward([results[i] for i in traced.cotangents], mixes) if mixes else None
        own = {(f"output {i}", x.shape, program.output_specs[i]): results[i] for i, x in enumerate(traced.outputs)}
        updates = dict(zip(traced.updates, results[len(traced.outputs) :]))
        for index, (argument, spec) in enumerate(zip(signature.arguments, program.argument_specs)):
            if argument.role == "buffer":
                own[argument.name, argument.shape, spec] = updates.get(index, shards[index])
            elif shards[index].grad is not None:
                own[f"{argument.name}.grad", argument.shape, spec] = shards[index].grad
        with lock:
            for key, x in own.items():
                found[key][rank] = x

    with ThreadPoolExecutor(count) as pool:
        failures = [future.exception() for future in [pool.submit(work, rank) for rank in range(count)]]
    if failures := sorted(filter(None, failures), key=lambda failure: isinstance(failure, queue.Empty)):
        raise failures[0]
    whole = {name: assembled([own[r] for r in range(count)], *key, mesh) for (name, *key), own in found.items()}
    received, flops = (max(getattr(network, name) for network in networks) for name in ("received", "flops"))
    return Outcome(whole, received, flops, networks[0].collectives, program, executables[0])


def assert_same(got, want, tolerance=1e-4):
    assert got.keys() == want.keys()
    largest = max((x.abs().max().item() for name, x in want.items() if name.endswith(".grad")), default=0)
    for name, x in want.items():
        scale = x.abs().max().item() if x.is_floating_point() and x.numel() else 0
        scale = max(scale, 1e-2 * largest) if name.endswith(".grad") else scale
        torch.testing.assert_close(got[name], x, rtol=0, atol=tolerance * scale, msg=lambda m, n=name: f"{n}: {m}")


def check(model, args=(), kwargs=None, *, tolerance=1e-4, **options):
    """Gives the sharded outcome, with `flops` as a multiple of an even share."""
    got, want = run_sharded(model, args, kwargs, **options), run_alone(model, args, kwargs)
    assert_same(got.tensors, want.tensors, tolerance)
    return got._replace(flops=got.flops * math.prod(options["mesh"].values()) / max(1, want.flops))
