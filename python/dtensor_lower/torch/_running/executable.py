"""One rank's forward and backward passes, as lists of functions that follow a schedule."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.fx.experimental.proxy_tensor import make_fx

from dtensor_lower.torch._planning.steps import Compute, Held, Move, Moves, Offload, Schedule, Step, Wait, needed_steps
from dtensor_lower.torch._recording.calls import Form
from dtensor_lower.torch._recording.flags import current_flags, with_flags
from dtensor_lower.torch._recording.program import ARRIVED, CALLBACKS, COTANGENT, Program, digest_of
from dtensor_lower.torch._rules.factors import Function
from dtensor_lower.torch._rules.registry import rules_of
from dtensor_lower.torch._running.host import HostCopy
from dtensor_lower.torch._running.local import laid_out_as, local_function
from dtensor_lower.torch._running.transfers import Mover, Stage, Transfer, finish, start

_REDUCTIONS_IN_FLIGHT = 3
"""Each holds on to its large operand."""
_KEPT_VARIANTS = 256
_VIEWS = ("reshape", "permute", "full", ARRIVED, "cat")


class _Instruction(NamedTuple):
    """`results` is one slot if the function returns one tensor. The slots in `dead` are freed afterwards."""

    function: Function
    operands: Sequence[int]
    results: int | Sequence[int]
    dead: list[int]


class Routine:
    """`collectives` is equal on ranks whose collectives match."""

    def __init__(
        self, inputs: Sequence[int], body: list[_Instruction], results: Sequence[int | None], made: int | None
    ):
        self._inputs, self._body, self._results, self.collectives = inputs, body, results, made
        self._graph: Callable[..., Any] | None = None
        self._uses_streams = any(one.function is HostCopy.wait for one in body)
        self._flags = {f.args[0] for f, *_ in body if isinstance(f, functools.partial) and f.func is with_flags}
        alive = set(results)
        for _, operands, made_here, dead in reversed(body):
            dead += {*operands, *([made_here] if isinstance(made_here, int) else made_here)} - alive
            alive.update(operands)

    def run(self, tensors: list[Tensor], compiler: Any = None) -> list[Any]:
        """Empties the list, so that each tensor is freed after its last use. `compiler` is TorchDynamo's callback."""
        with torch._C._DisableAutocast():
            if compiler and not self._uses_streams and self._flags <= {current_flags()}:  # A graph can hold neither.
                return self._compiled(tensors, compiler)
            slots: dict[int | None, Any] = dict(zip(self._inputs, tensors, strict=True))
            tensors.clear()
            for function, operands, results, dead in self._body:
                if type(results) is int:
                    slots[results] = function(*[slots[slot] for slot in operands])
                else:
                    slots.update(zip(results, function(*[slots[slot] for slot in operands])))  # type: ignore[arg-type]
                for slot in dead:
                    del slots[slot]
        return [*map(slots.get, self._results)]

    def _compiled(self, tensors: list[Tensor], compiler: Any) -> list[Any]:
        tensors[:] = [x.detach() for x in tensors]  # The compiler gives up on a tensor that is passed twice.
        if self._graph is None:
            self._graph = make_fx(lambda *given: self.run(list(given)), tracing_mode="fake")(*tensors).forward
        before = set_eval_frame(compiler)
        try:
            return self._graph(*tensors)
        finally:
            set_eval_frame(before)


class Variant(NamedTuple):
    """Of the backward pass. Only the roots that are `present` have gradients, and the rest is left out.

    No gradient passes through the outputs that are `cut`. If some are `asked` for, what arrives at those is given
    instead of the arguments' gradients. Of the averaged arguments, the `pending` ones are not sent, and those that are
    `carried` have an earlier gradient that was not. `dropped` are the results for which callbacks have given None, each
    as the callback's number and a position.
    """

    present: tuple[int, ...]
    cut: frozenset[int] = frozenset()
    asked: tuple[int, ...] = ()
    pending: frozenset[int] = frozenset()
    carried: tuple[int, ...] = ()
    dropped: frozenset[tuple[int, int]] = frozenset()
    is_uneven: bool = False
    """Whether the ranks have gradients for different parameters."""


class Executable:
    """`forward` takes the arguments, and gives the outputs and what is saved. `forms` are those of the outputs.

    Gradients are summed across ranks in `reduce_dtype` if they are computed in it, and else in their parameter's type.
    """

    def __init__(
        self, program: Program, schedule: Schedule, forms: Sequence[Form], mover: Mover, reduce_dtype: Any = None
    ) -> None:
        self.program, self.schedule, self.mover, self.reduce_dtype = program, schedule, mover, reduce_dtype
        steps, saved, _ = schedule.passes
        writer = _RoutineWriter(self, set(), [held.slot for held in schedule.arguments], Variant(()))
        writer.follow(steps)
        writer.share_buckets()
        outputs = [writer.owned(held.slot, form) for held, form in zip(schedule.outputs, forms)]
        self.forward = writer.routine([*outputs, *saved])
        self.backward = functools.lru_cache(_KEPT_VARIANTS)(self._backward)
        self.reached_from = functools.cache(self._reached_from)

    def _reached_from(self, variant: Variant) -> set[int]:
        """The arguments that get gradients."""
        absent = self._absent(variant)
        return {argument for argument, value in self.program.gradients.items() if value not in absent}

    def _backward(self, variant: Variant) -> Routine:
        """It takes what was saved, the cotangents that are present and the carried gradients. It may give None."""
        schedule, absent, (_, saved, steps) = self.schedule, self._absent(variant), self.schedule.passes
        spare = itertools.count(-1, -1)
        results: Sequence[Held | None] = list(schedule.gradients.values())
        if variant.cut:
            arrived: dict[int, Held] = {}
            steps = [new for step in steps for new in self._cut(step, variant, arrived, spare)]
            results = list(map(arrived.get, variant.asked)) if variant.asked else results
        results = [None if held is None or held.value in absent else held for held in results]
        if absent or variant.cut:
            steps, _ = needed_steps(steps, [held.slot for held in results if held], set(saved))
        given = [held.slot if held else next(spare) for held in map(schedule.cotangents.get, variant.present)]
        writer = _RoutineWriter(self, absent, [*saved, *given, *(next(spare) for _ in variant.carried)], variant)
        writer.follow(steps)
        return writer.routine([x and writer.owned(x.slot, self.program.forms[x.value].dense()) for x in results])

    def _absent(self, variant: Variant) -> set[int]:
        """The gradients that follow only from cotangents that are not there."""
        absent, live = set[int](), set[int]()
        for op in (op for op in self.program.ops if op.is_backward):
            name, sources = op.kernel.name, op.operands + op.after
            if name == COTANGENT or (name == ARRIVED and op.kernel.root in variant.cut):
                (live if op.kernel.root in variant.present else absent).update(op.used)
            elif not live.isdisjoint(sources):
                live.update(op.used)
            elif not absent.isdisjoint(sources):
                absent.update(op.used)
            if name in CALLBACKS:
                number = op.kernel.given["number"]
                dropped = {x for at, x in enumerate(op.results) if x is not None and (number, at) in variant.dropped}
                absent, live = absent | dropped, live - dropped
        return absent

    def _cut(self, step: Step, variant: Variant, arrived: dict[int, Held], spare: Any) -> list[Step]:
        """At an output that is cut, the gradient that arrives is set aside, and the caller's goes on."""
        if not isinstance(step, Compute) or (root := self.program.ops[step.op].kernel.root) not in variant.cut:
            return [step]
        cotangent, (gradient, *of_part) = self.schedule.cotangents[root], step.operands
        earlier = [arrived[root]] if root in arrived else []
        arrived[root] = taken = Held(next(spare), gradient.value, cotangent.sharding)
        moves = Moves((Move(gradient, taken), Move([cotangent, *of_part][-1], step.results[0])))
        if not of_part:
            return [moves]
        join = self.program.ops[step.op + 1]  # It is one part, which the next op joins to the rest.
        rule = rules_of(join)[0]
        arrived[root] = Held(next(spare), join.used[0], cotangent.sharding)
        axes = rule.project(rule.results[0], cotangent.sharding, operand=False)
        return [moves, Compute(step.op + 1, 0, axes, (*earlier, taken), (arrived[root],))]


class _Flight(NamedTuple):
    """A bucket that is under way. Each member has its transfer, the stages after that, and its target."""

    buffer: int
    members: list[tuple[Transfer, Sequence[Stage], int]]


class _RoutineWriter:
    """The last `inputs` are the gradients that the variant carries."""

    def __init__(self, executable: Executable, absent: set[int], inputs: Sequence[int], variant: Variant) -> None:
        self._program, self._mover, self._reduce_dtype = executable.program, executable.mover, executable.reduce_dtype
        self._absent, self._inputs, self._pending = absent, inputs, variant.pending
        self._carried = dict(zip(reversed(variant.carried), reversed(inputs)))
        self._slots, self._body = itertools.count(executable.schedule.free_slot), list[_Instruction]()
        self._flights: dict[int, _Flight] = {}
        self._copies: dict[int, int] = {}
        """For the target of each copy to or from the host that is under way, the slot of its `HostCopy`."""
        self._reductions: list[int] = []
        self._collectives: list[Hashable] = []
        self._owners: dict[int, int | None] = dict.fromkeys(inputs)
        """For a slot that may be a view: the one whose memory that is. None if the caller has that."""
        self._given_away: set[int | None] = {None}
        self._in_buckets: set[int | None] = set()

    def follow(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if isinstance(step, Compute):
                self._compute(step)
            elif isinstance(step, Wait):
                self._wait(step.slots)
            elif isinstance(step, Offload):
                self._offload(step)
            elif moves := [move for move in step.moves if move.source.value not in self._absent]:
                self._advance([self._stages(move) for move in moves])

    def share_buckets(self) -> None:
        """A write to an output must not count as one to all that came in its bucket."""
        self._wait(list(self._flights))
        self._given_away |= self._in_buckets

    def owned(self, slot: int, form: Form) -> int:
        """The user may write to a result, so it must not share memory with an argument or another result."""
        self._wait([slot])
        owner, lay_out = self._owners.get(slot, slot), laid_out_as(form)
        function = (lambda x: lay_out(x.clone())) if owner in self._given_away else lay_out
        self._given_away.add(owner)
        return self._add(function, [slot], next(self._slots))

    def routine(self, results: Sequence[int | None]) -> Routine:
        self._wait([*self._flights, *self._copies])
        return Routine(self._inputs, self._body, results, digest_of(self._collectives) if self._collectives else None)

    def _add(self, function: Function, operands: Sequence[int], results: Any) -> Any:
        if self._flights or self._copies:
            self._wait(operands)
        self._body.append(_Instruction(function, operands, results, []))
        return results

    def _view(self, function: Function, operand: int, result: int) -> int:
        self._add(function, [operand], result)
        self._owners[result] = self._owners.get(operand, operand)
        return result

    def _compute(self, step: Compute) -> None:
        op, results = self._program.ops[step.op], [held.slot for held in step.results]
        if step.results[0].value in self._absent:
            return
        if len(step.operands) < len(op.operands):  # An empty tensor is made from nothing.
            self._view(_same, self._zeros(step.results[0]), results[0])
            return
        kernel, shardings = op.kernel, tuple([held.sharding for held in step.operands + step.results])
        there = [held for held in step.operands if held.value not in self._absent]
        if len(there) < len(step.operands) and kernel.name == "add" and self._is_plain_sum(step):
            self._view(_same, there[0].slot, results[0])
            return
        operands = [self._zeros(held) if held.value in self._absent else held.slot for held in step.operands]
        function = local_function(kernel, op.kept, rules_of(op)[step.rule], step.axes, shardings, self._mover)
        function = functools.partial(with_flags, op.flags, function) if op.flags else function
        self._add(function, operands, results if results[1:] else results[0])
        if kernel.is_view or kernel.name in _VIEWS:
            self._owners[results[0]] = self._owners.get(operands[0], operands[0]) if operands else None

    def _offload(self, step: Offload) -> None:
        if step.source.value not in self._absent:
            copy = functools.partial(HostCopy, self._program.forms[step.source.value].device, step.to_host)
            self._copies[step.target.slot] = self._add(copy, [step.source.slot], next(self._slots))

    def _is_plain_sum(self, step: Compute) -> bool:
        forms = [self._program.forms[held.value] for held in step.operands + step.results]
        is_alike = len({(form.shape, form.dtype) for form in forms}) == 1
        return is_alike and len(forms) == 3 and self._program.ops[step.op].kernel.get("alpha") == 1

    def _zeros(self, held: Held) -> int:
        form = self._program.forms[held.value]
        shape, slot = self._mover.shape(form.shape, held.sharding), next(self._slots)
        self._owners[slot] = None
        return self._add(lambda: torch.zeros((), dtype=form.dtype, device=form.device).expand(shape), [], slot)

    def _stages(self, move: Move) -> tuple[int, Sequence[Stage], int]:
        (slot, value, source), target, stages = move.source, move.target.sharding, list[Stage]()
        form, dtype = self._program.forms[value], None
        if move.averages is not None:
            carried = [self._carried[move.averages]] if move.averages in self._carried else []
            slot = self._add(functools.partial(_share, source.devices), [slot, *carried], next(self._slots))
            if move.averages in self._pending:
                return slot, [], move.target.slot
            dtype = self._reduce_dtype
        elif value in self._program.narrow_gradients and form.dtype != self._reduce_dtype:
            dtype = torch.float32  # The casts that follow take either type.
        wide = form if dtype is None else Form.of(form.shape, form.strides, dtype, form.device)
        stops = [source, *filter(None, [move.via]), target]
        for before, after in itertools.pairwise(stops):
            stages += self._mover.stages(wide, before, after)
        if dtype is not None:
            stages = [lambda x: x.to(dtype), *stages] + ([] if move.averages is None else [lambda x: x.to(form.dtype)])
        if any(isinstance(stage, Transfer) for stage in stages):
            self._collectives.append((wide, source.counts, target.counts, move.parameter))
        return slot, stages, move.target.slot

    def _advance(self, moves: Iterable[tuple[int, Sequence[Stage], int]]) -> None:
        """Takes each as far as its next transfer, and starts those."""
        buckets = defaultdict(list)
        for slot, stages, target in moves:
            ahead = next((at for at, stage in enumerate(stages) if isinstance(stage, Transfer)), len(stages))
            if ahead == len(stages):
                self._view(functools.partial(self._mover.run, stages), slot, target)
                continue
            if ahead:
                slot = self._add(functools.partial(self._mover.run, stages[:ahead]), [slot], next(self._slots))
            transfer: Any = stages[ahead]
            buckets[transfer.bucket or target].append((slot, (transfer, stages[ahead + 1 :], target)))
        for bucket in buckets.values():
            slots, members = zip(*bucket)
            transfers = [transfer for transfer, _, _ in members]
            buffer = self._add(functools.partial(start, transfers, self._mover.device), slots, next(self._slots))
            self._flights.update(dict.fromkeys([target for *_, target in members], _Flight(buffer, list(members))))
            self._collectives.append(len(members))
            if transfers[0].reduction:
                self._reductions.append(members[0][-1])
        self._reductions = [slot for slot in self._reductions if slot in self._flights]
        self._wait(self._reductions[:-_REDUCTIONS_IN_FLIGHT])

    def _wait(self, slots: Iterable[int]) -> None:
        for slot in slots:
            if slot in self._copies:
                self._add(HostCopy.wait, [self._copies.pop(slot)], [slot])
            while flight := self._flights.get(slot):
                arrived = [next(self._slots) if stages else target for _, stages, target in flight.members]
                for *_, target in flight.members:
                    del self._flights[target]
                self._add(functools.partial(finish, [member[0] for member in flight.members]), [flight.buffer], arrived)
                if flight.members[1:]:
                    self._in_buckets.update(arrived)
                self._advance(
                    [(at, stages, target) for at, (_, stages, target) in zip(arrived, flight.members) if stages]
                )


def _same(x: Tensor) -> Tensor:
    return x


def _share(devices: int, gradient: Tensor, carried: Tensor | None = None) -> Tensor:
    """A rank's term of the mean."""
    return gradient / devices if carried is None else carried.add(gradient, alpha=1 / devices)
