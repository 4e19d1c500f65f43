"""The schedule in which each rank computes every op whole, and only arguments and gradients travel.

    gather(w1, w2); gather(w3, w4); mm(w1); mm(w2); gather(w5, w6); mm(w3); ...

It serves ranks that each have a batch of their own, and has the collectives of their plan's `Itinerary`. It also gives
the values that a model reads.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch.distributed.tensor import DTensor

from dtensor_dialect import axes as ax
from dtensor_dialect.sharding import Sharding
from dtensor_lower.torch._placements import MeshAxes, sharding_of, spec_of_tensor
from dtensor_lower.torch._planning.itinerary import Itinerary, Trip
from dtensor_lower.torch._planning.steps import Compute, Held, Move, Moves, Offload, Schedule, Step, Wait
from dtensor_lower.torch._recording.dispatch import Recorder
from dtensor_lower.torch._recording.program import COTANGENT, Program, Record, program_of
from dtensor_lower.torch._rules.registry import rules_of
from dtensor_lower.torch._running.executable import Executable
from dtensor_lower.torch._running.transfers import Mover


def gathering_schedule(
    program: Program,
    shardings: Sequence[Sharding],
    devices: int,
    names: Mapping[int, str],
    itinerary: Itinerary,
    updates: Mapping[int, int],
) -> Schedule:
    """The gradients of the arguments that have `names` are the mean of the ranks' own.

    Outputs are whole, but for the `updates` of arguments.
    """
    writer = _Writer(program, shardings, devices, names, itinerary)
    for index, op in enumerate(program.ops):
        if not op.is_backward:
            writer.compute(index)
    outputs = [writer.whole(value) for value in program.outputs]
    for at, argument in updates.items():
        whole, outputs[at] = outputs[at], writer.new(outputs[at].value, shardings[argument])
        writer.steps.append(Moves((Move(whole, outputs[at]),)))

    owners = defaultdict(list)
    writer.turn()
    for argument, value in program.gradients.items():
        owners[value].append(argument)
    for index, op in enumerate(program.ops):
        if op.is_backward:
            writer.compute(index)
            for value in op.used:
                writer.reduce(value, owners.pop(value, ()))
    for value, arguments in owners.items():
        writer.reduce(value, arguments)
    return Schedule(writer.arguments, writer.cotangents, writer.steps, outputs, dict(sorted(writer.gradients.items())))


def reading(
    recorder: Recorder, values: Sequence[int], mesh: MeshAxes, mover: Mover, real: Mapping[int, torch.Tensor]
) -> tuple[Executable, list[torch.Tensor]]:
    """What computes values that the model reads, whole on every rank, and its arguments out of `real`."""
    program = program_of(Record(recorder.forms, recorder.calls, recorder.sources, len(recorder.calls), values, {}))
    if any(op.kernel.name == COTANGENT for op in program.ops):
        raise recorder.error("the backward formula of a custom op, or a checkpoint's, reads the elements of a gradient")
    tensors = [real[value] for value in program.recorded]
    shardings = [sharding_of(spec_of_tensor(x, mesh), mesh) for x in tensors]
    schedule = gathering_schedule(program, shardings, sharding_of((), mesh).devices, {}, Itinerary(), {})
    return Executable(program, schedule, [recorder.forms[value] for value in values], mover), tensors


def shards_of(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [(x._local_tensor if isinstance(x, DTensor) else x).detach() for x in tensors]


class _Writer:
    def __init__(
        self, program: Program, shardings: Sequence[Sharding], devices: int, names: Mapping[int, str], plan: Itinerary
    ) -> None:
        self._program, self._devices, self._names, self._plan = program, devices, names, plan
        self._slots, self.is_backward = itertools.count(), False
        self.arguments = [self.new(value, sharding) for value, sharding in enumerate(shardings)]
        self.cotangents: dict[int, Held] = {}
        self.gradients: dict[int, Held] = {}
        self.steps: list[Step] = []
        self._split = {held.value for held in self.arguments if held.sharding.tiled}
        self._whole = {held.value: held for held in self.arguments if held.value not in self._split}
        self._derived = program.forms_of({*self._split, *names})
        """The casts and transposes of parameters are computed only when they are needed, from the latest copy."""
        self._origins = {argument: argument for argument in (*self._split, *names)}
        self._forms_of = defaultdict[int, list[int]](list)
        for value, index in self._derived.items():
            self._origins[value] = origin = self._origins[program.ops[index].operands[0]]
            self._forms_of[origin].append(value)
        self._casts, self._started = self._only_casts(), 0
        self._by_name = {name: argument for argument, name in names.items() if argument in self._split}
        self._sizes = Counter(plan.reductions.get(names[at]) for at in program.gradients if at in names)
        self._buckets = defaultdict[int | None, list[Move]](list)
        self._products, self._on_host = 0, dict[int, tuple[Held, Trip]]()

    def new(self, value: int, sharding: Sharding | None = None) -> Held:
        whole = Sharding.replicated(self._devices, self._program.forms[value].rank)
        return Held(next(self._slots), value, sharding or whole)

    def compute(self, index: int) -> None:
        op = self._program.ops[index]
        if op.kernel.name == COTANGENT:
            self._whole[op.used[0]] = self.cotangents[op.kernel.root] = self.new(op.used[0])
        elif op.results[0] not in self._derived:
            for name in (self._names.get(self._origins.get(value, -1), "") for value in op.operands):
                self._start_gathers(self._plan.due.get((name, self.is_backward), 0))
            self._compute_now(index)
            if self._plan.trips:
                self._offload(index)

    def turn(self) -> None:
        """The backward pass starts."""
        self.is_backward = True
        self._start_fetches()

    def whole(self, value: int) -> Held:
        if self.is_backward and value in self._on_host:
            self._whole[value] = self.new(value)
            self.steps.append(Offload(self._on_host.pop(value)[0], self._whole[value], to_host=False))
        if value not in self._whole:
            if value in self._derived and self._casts.get(self._origins[value]) != value:
                self._compute_now(self._derived[value])
            else:
                self.steps.append(Moves((self._gather(self._origins[value]),)))
        return self._whole[value]

    def reduce(self, value: int, arguments: Iterable[int]) -> None:
        """The value is their gradient. A bucket leaves once it is complete."""
        for argument in arguments:
            self.gradients[argument] = own = self.whole(value)
            if (name := self._names.get(argument)) is not None:
                term = own._replace(sharding=own.sharding.with_partial(ax.strided(self._devices, self._devices)))
                self.gradients[argument] = mean = self.new(value, self.arguments[argument].sharding)
                bucket = self._buckets[number := self._plan.reductions.get(name)]
                bucket.append(Move(term, mean, averages=argument, parameter=name))
                self.steps += [Moves(tuple(bucket))] if len(bucket) == self._sizes[number] else []

    def _offload(self, index: int) -> None:
        """After an op: its results may leave for the host, and after a product others arrive there or start back."""
        op = self._program.ops[index]
        if rules_of(op)[0].heavy:
            self._products += 1
            self.steps.append(
                Wait(tuple(x.slot for x, trip in self._on_host.values() if trip.arrives <= self._products))
            )
            self._start_fetches()
        for at, value in enumerate(op.used):
            if not op.is_backward and (trip := self._plan.trips.get((self._program.names[index], at))):
                self._on_host[value] = self.new(value), trip
                self.steps.append(Offload(self._whole[value], self._on_host[value][0], to_host=True))

    def _start_fetches(self) -> None:
        for value, (_, trip) in reversed([*self._on_host.items()]) if self.is_backward else ():
            if trip.returns <= self._products:
                self.whole(value)

    def _start_gathers(self, count: int) -> None:
        """Those of which this rank needs nothing are dropped later, as all dead steps are."""
        for bucket in self._plan.gathers[self._started : count]:
            self.steps.append(Moves(tuple(self._gather(self._by_name[x]) for x in bucket if x in self._by_name)))
        self._started = max(self._started, count)

    def _gather(self, argument: int) -> Move:
        source = self.arguments[argument]
        for value in self._forms_of[argument]:
            self._whole.pop(value, None)
        if (cast := self._casts.get(argument)) is not None:
            rule = rules_of(self._program.ops[self._derived[cast]])[0]
            axes, shard = rule.project(rule.results[0], source.sharding, operand=False), self.new(cast, source.sharding)
            self.steps.append(Compute(self._derived[cast], 0, axes, (source,), (shard,)))
            source = shard
        self._whole[source.value] = self.new(source.value)
        return Move(source, self._whole[source.value], parameter=self._names.get(argument, ""))

    def _compute_now(self, index: int) -> None:
        op = self._program.ops[index]
        operands, results = tuple(map(self.whole, op.operands)), tuple(map(self.new, op.used))
        self.steps.append(Compute(index, 0, (), operands, results))
        self._whole.update(zip(op.used, results))

    def _only_casts(self) -> dict[int, int]:
        """An argument that is only ever cast, as under autocast, travels in its new type."""
        users, program = defaultdict(list), self._program
        for op in program.ops if self._derived else ():
            for value in self._split.intersection(op.operands):
                users[value].append(op)
        return {
            value: op.used[0]
            for value, (op, *others) in users.items()
            if op.kernel.name == "_to_copy" and not others and not op.is_backward and value not in program.outputs
            if 1 not in program.forms[value].shape
        }
