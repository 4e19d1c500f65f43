"""Plans one function. Cheap local prices propose, and the simulator accepts.

    greedy.py ─► choices ─ schedule/ ─► Plan ─ simulate ─► the best so far
                    ▲                              │
                sweeps.py ◄── what held the peak ──┘

The same graph gives the same plan in every process, unless there is a deadline.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dtensor_dialect.sharding import Sharding

from ...machine.simulator import Outcome, Simulation
from ...machine.timeline import walk
from ...machine.topology import TimeModel
from ...planners.bucket_sizes import NEGLIGIBLE_BYTES
from ...planners.cost import BYTES, Cost, CostModel
from ..graph import Graph, Region, Value
from ..plan import BucketStep, MoveStep, Plan, RegionStep
from ..rules.rule import Choice
from ..uses import WHILE
from .choices import unsplit
from .freedom import Freedom
from .greedy import as_advised, choose_greedily
from .limits import MEMORY_GROWTH, GrowthLimit, MemoryLimit, resident_bytes
from .network.solve import Work
from .peaks import Peak, peak_of
from .prices import Prices
from .problem import ASSUMED_TRIPS, Decision, Kind, Problem
from .regular import RegularPrices
from .repeats import Repeats
from .schedule.arrange import Arrangement, Scheduled, Scheduler, can_overlap
from .schedule.rings import RingOptions, RingSite
from .schedule.write import write_plan
from .sweeps import Sweeper, Traffic, traffic_of

_SPARE_BYTES, _MORE_SPARE = 1 << 30, (2, 4)
"""Unless a limit is given. On a machine, so many times as much are tried too."""
SPARE_SHARE = 8
"""Under a budget, the spare memory may be the budget over this."""
_COLLECTIVE_SHARE = 1 / 512
"""Without a machine, the sweeps take a collective to cost as much as this share of the greedy plan's bytes."""
NEGLIGIBLE_SHARE = 0.01
"""Of a step. Less exposed communication is not worth another search, nor a windowed einsum."""
_FAR_SHARE = 0.1
"""A plan that misses its budget by this share of it is far off."""
_HOARDING = 2
"""Without spare memory no collective is held in place. If the peak then grows by this factor, XLA hoards results."""
_MACHINE_EFFORT = 3
"""Links of different speeds make estimates rougher, and a search needs more passes to correct them."""
_PEAKS, _SPARE_HALVINGS, _RING_TRIALS = 8, 3, 4
"""At most so many of each are tried."""


class Planned(NamedTuple):
    """`peak_bytes` counts the resident tensors too. `work` measures the search's time alike on every machine."""

    problem: Problem
    scheduled: Scheduled
    budget: int | None
    resident_bytes: int = 0
    gap: float | None = None
    """How much of the price a better plan might save, if the deadline came first."""
    work: int = 0

    @property
    def plan(self) -> Plan:
        return self.scheduled.plan

    @property
    def simulation(self) -> Simulation:
        return self.scheduled.simulation

    @property
    def peak_bytes(self) -> int:
        return self.simulation.peak_bytes + self.resident_bytes

    @property
    def outcome(self) -> Outcome:
        return self.simulation.outcome(None if self.budget is None else self.budget - self.resident_bytes)


@dataclass(frozen=True)
class Planner:
    """Minimises the simulated step on the clock's topology or, unless `by_time`, the bytes that its kernels receive.

    If no plan fits the `budget`, it gives the nearest. With an `effort` of 0 the choices are the greedy ones. Without
    `rings` there are no windowed einsums. `deadline` is a time on the monotonic clock. `keeps_order` is for a runtime
    that runs the steps as they stand, while XLA schedules them again.
    """

    clock: TimeModel
    by_time: bool
    effort: int = 1
    budget: int | None = None
    share_limit: int | None = None
    rings: RingOptions | None = field(default_factory=RingOptions)
    freedom: Freedom = field(default_factory=Freedom)
    deadline: float = math.inf
    keeps_order: bool = False
    rival_seconds: float = math.inf
    """Of a plan of another form or layout that fits. The search spends little on one that will lose to it."""
    most_work: float = math.inf
    """The search ends soon after it has weighed this many choices."""

    def is_beaten(self, simulation: Simulation) -> bool:
        """Whether the rival would be faster even if the device never waited for a reshard."""
        has_rival = self.rival_seconds < math.inf
        return has_rival and simulation.seconds - sum(_waiting(simulation).values()) > self.rival_seconds

    @property
    def model(self) -> CostModel:
        clock = self.clock
        return clock if self.by_time else CostModel(clock.has_permute, clock.has_reduce_scatter, clock.has_gather)

    def plan(self, graph: Graph) -> Planned:
        return _Search(self, Problem(graph, self.freedom.ties, can_overlap(self.clock))).run()

    def scheduler(self, problem: Problem, prices: Prices) -> Scheduler:
        return Scheduler(problem, prices, self.clock, self.rings, self.keeps_order)

    def follow(self, problem: Problem, chosen: Sequence[Choice], arrangement: Arrangement) -> Planned:
        """The plan of choices that were made before, one for each group."""
        scheduled = self.scheduler(problem, Prices(self.model)).schedule(chosen, arrangement)
        return Planned(problem, scheduled, self.budget, resident_bytes(scheduled.written, self.freedom.resident))


class _Search:
    def __init__(self, planner: Planner, problem: Problem) -> None:
        self._planner, self._problem, self._freedom = planner, problem, planner.freedom
        self._groups, self._prices = Repeats(problem, max(1, planner.effort)), Prices(planner.model)
        self._scheduler = planner.scheduler(problem, self._prices)
        self._limit = MemoryLimit(self._freedom.resident, planner.budget)
        self._traffics: dict[Scheduled, Traffic] = {}
        self._gap: float | None = None
        self._peaks: list[Peak] = []
        nested = Region([], [node for node in problem.graph.body.nodes if node.regions], [])
        self._has_regions = bool(nested.nodes)
        self._has_open_loops = any(node.name == WHILE and node.trips is None for node in nested.walk())

    def run(self) -> Planned:
        planner, resident, work = self._planner, self._freedom.resident, 0
        best = self._start()
        is_settled = not self._freedom.opens_boundary
        if planner.effort and (not is_settled or self._communicates(best) or self._limit.excess(best)):
            if is_settled and planner.budget is None:
                self._limit = GrowthLimit(resident, best, self._groups, self._prices, self._scheduler)
            sweeper = self._sweeper(best)
            best, work = self._swept(best, sweeper), sweeper.labels
        best = self._polished(best)
        return Planned(self._problem, best, planner.budget, resident_bytes(best.written, resident), self._gap, work)

    def _communicates(self, scheduled: Scheduled) -> bool:
        return self._traffic(scheduled).least > 0 or scheduled.written_cost.collectives > 0

    def _traffic(self, scheduled: Scheduled) -> Traffic:
        """It often spares writing the plan. Prices count loops and branches in another way than a plan does."""
        if self._planner.by_time or self._has_regions:
            return Traffic(expected=scheduled.written_cost.received, least=0)
        if scheduled not in self._traffics:
            self._traffics[scheduled] = traffic_of(self._groups, scheduled.chosen, self._scheduler.prices)
        return self._traffics[scheduled]

    def _swept(self, best: Scheduled, sweeper: Sweeper) -> Scheduled:
        if self._freedom.is_restricted:  # The start knows nothing of that, and so must not win.
            best = self._fitted(sweeper.propose(list(best.chosen), self._prices).chosen)
        for exposure in self._exposures():
            best = self._improved(best, sweeper, self._prices.exposing(exposure))
            if not self._waits(best) or self._limit.excess(best) or self._must_stop(best, sweeper):
                break
        return best

    def _must_stop(self, last: Scheduled, sweeper: Sweeper) -> bool:
        """Whether the time or the work is used up, or a rival will win anyway."""
        planner = self._planner
        return self._gap is not None or planner.is_beaten(last.simulation) or sweeper.labels > planner.most_work

    def _start(self) -> Scheduled:
        """Auto-sharding starts from what the partitioner makes of the annotations, so that it is no worse than that."""
        if not self._freedom.opens_boundary:
            return self._fitted(choose_greedily(self._groups, self._prices))
        greedy = choose_greedily(self._groups, prices := Prices(BYTES))
        if not any(sharding.tiled for choice in greedy for sharding in choice.results):
            return self._fitted(greedy)
        swept = self._fitted(Sweeper(self._groups, prices, Freedom(), Work()).propose(greedy, prices).chosen)
        return min(swept, self._fitted(greedy), key=self._outcome) if self._limit.excess(swept) else swept

    def _sweeper(self, start: Scheduled) -> Sweeper:
        planner, is_open = self._planner, self._freedom.opens_boundary
        if is_open and self._prices.is_for_machine:
            self._prices = RegularPrices(planner.clock, self._problem)
        elif not planner.by_time:
            self._prices = Prices(planner.model, _COLLECTIVE_SHARE * self._traffic(start).expected)
        effort = planner.effort * (_MACHINE_EFFORT if self._prices.is_for_machine and not is_open else 1)
        escapes = not is_open and planner.rival_seconds == math.inf
        work = Work(effort, is_open, escapes=escapes, deadline=planner.deadline, most_labels=planner.most_work)
        largest = math.inf if is_open or planner.budget else self._largest_shard(start.chosen)
        return Sweeper(self._groups, self._prices, self._freedom, work, largest)

    def _largest_shard(self, chosen: Sequence[Choice]) -> int:
        """XLA reorders ops, so that a few very large tensors may be alive together whatever the simulated peak is."""
        sizes = (
            value.tensor.shard_bytes(sharding)
            for decision, choice in zip(self._groups.firsts, chosen)
            for value, sharding in zip(decision.operands + decision.results, choice.operands + choice.results)
        )
        return max(sizes, default=0) + NEGLIGIBLE_BYTES

    def _exposures(self) -> list[float]:
        """The shares of a hideable reshard to pay for: all of it, what even a hidden one takes, and between the two."""
        if not can_overlap(self._planner.clock):
            return [1]
        least = max(NEGLIGIBLE_SHARE, 1 - self._planner.clock.topology.achieved.overlap)
        return [1, least, math.sqrt(least)]

    def _waits(self, scheduled: Scheduled) -> bool:
        """Whether the device waits for collectives, beyond the share of them that it spends even on hidden ones."""
        if not can_overlap(self._planner.clock):
            return False
        return sum(_waiting(scheduled.simulation).values()) > NEGLIGIBLE_SHARE * scheduled.simulation.seconds

    def _improved(self, best: Scheduled, sweeper: Sweeper, prices: Prices) -> Scheduled:
        """Each proposal that takes too much memory adds its peak to those that the next ones must keep low."""
        last, seen = best, [list(best.chosen)]
        for _ in range(_PEAKS):
            limit = self._limit.bytes if self._peaks else math.inf
            chosen, self._gap = sweeper.propose(list(last.chosen), prices, self._peaks, limit)
            if chosen not in seen:
                seen.append(chosen)
                last, before = self._fitted(chosen), best
                if self._moves_more(last, best):
                    break
                is_clear_gain = last.written_cost.received < self._traffic(best).least and not self._limit.excess(last)
                best = last if is_clear_gain else min(best, last, key=self._outcome)
                if self._peaks and self._is_hopeless(before, best):
                    break
            elif self._peaks:
                break
            if not self._limit.excess(last) or self._must_stop(last, sweeper):
                break
            memory = self._limit.counted(last).simulation.memory
            self._peaks.append(peak_of(memory, self._problem, last.chosen, self._prices, self._freedom.resident))
        return best

    def _moves_more(self, proposal: Scheduled, best: Scheduled) -> bool:
        """Whether it loses by its bytes alone to a plan that fits, so that its memory need not be simulated."""
        if self._planner.by_time or self._limit.excess(best) or self._has_open_loops:
            return False
        received = proposal.written_cost.received
        return received > self._traffic(best).least and received > best.written_cost.received

    def _is_hopeless(self, before: Scheduled, after: Scheduled) -> bool:
        """Whether a proposal came no nearer to a budget that is far off, so that only another form can meet it."""
        budget, excess = self._planner.budget, self._limit.excess(after)
        return bool(budget and excess > max(_FAR_SHARE * budget, (1 - NEGLIGIBLE_SHARE) * self._limit.excess(before)))

    def _fitted(self, chosen: Sequence[Choice]) -> Scheduled:
        """With as much spare memory as the limit leaves, or with none if it leaves none."""
        planner, schedule = self._planner, self._scheduler.schedule
        spare = planner.share_limit
        if spare is None:
            spare = max(_SPARE_BYTES, (planner.budget or 0) // SPARE_SHARE)
        roomy = schedule(chosen, Arrangement(spare))
        if planner.budget is None or not roomy.arrangement.spare_bytes or not self._limit.excess(roomy):
            return roomy
        if self._limit.excess(lean := schedule(chosen, Arrangement(0))):
            return roomy if self._limit.peak(lean) > _HOARDING * self._limit.peak(roomy) else lean
        spare = min(spare // 2, planner.budget - self._limit.peak(lean))
        for halvings in range(_SPARE_HALVINGS + 1):
            if not self._limit.excess(tried := schedule(chosen, Arrangement(spare >> halvings))):
                return min(lean, tried, key=self._outcome)
        return lean

    def _polished(self, best: Scheduled) -> Scheduled:
        """Tries the other arrangements of the best choices."""
        planner, schedule = self._planner, self._scheduler.schedule
        if planner.share_limit is None and planner.budget is None and self._waits(best):
            most = min(MEMORY_GROWTH * self._limit.peak(best), planner.clock.topology.memory_bytes)
            for times in _MORE_SPARE:
                if self._limit.peak(roomier := schedule(best.chosen, Arrangement(times * _SPARE_BYTES))) > most:
                    break
                best = min(best, roomier, key=self._outcome)
        if can_overlap(self._planner.clock) and _has_rotated_loops(best.plan):
            # A loop that is left as it is compiles sooner, so it wins a tie.
            best = min(schedule(best.chosen, best.arrangement._replace(rotates=False)), best, key=self._outcome)
        for sites in self._promising_rings(best)[:_RING_TRIALS]:
            with_more = best.arrangement._replace(rings=best.arrangement.rings | sites)
            best = min(best, schedule(best.chosen, with_more), key=self._outcome)
        return best

    def _promising_rings(self, scheduled: Scheduled) -> list[frozenset[RingSite]]:
        """Like windowed einsums are tried together, those first whose collectives are exposed longest."""
        if not scheduled.ring_offers:
            return []
        exposed, seconds = _waiting(scheduled.simulation), defaultdict[Hashable, float](float)
        sites = defaultdict[Hashable, set[RingSite]](set)
        for offer in scheduled.ring_offers:
            seconds[offer.kind] += exposed[offer.value]
            sites[offer.kind].add(offer.site)
        least = NEGLIGIBLE_SHARE * scheduled.simulation.seconds
        kinds = sorted((kind for kind in seconds if seconds[kind] > least), key=lambda kind: -seconds[kind])
        return [frozenset(sites[kind]) for kind in kinds]

    def _outcome(self, scheduled: Scheduled) -> Outcome:
        """Unless time is priced, the price of the bytes that are received stands for the seconds."""
        excess, later = self._limit.excess(scheduled), self._later_trips(scheduled)
        if self._planner.by_time:
            outcome = scheduled.simulation.outcome()
            return outcome._replace(bytes_over_budget=excess, seconds=outcome.seconds + later.seconds)
        cost = scheduled.written_cost.plus(later, 1)
        return Outcome(excess, self._planner.model.price(cost), cost.collectives)

    def _later_trips(self, scheduled: Scheduled) -> Cost:
        """A plan counts only one trip of a loop of unknown length. Without the others, no gather would leave it."""
        total = Cost()
        for step, runs in scheduled.written.body.walk() if self._has_open_loops else ():
            if isinstance(step, RegionStep) and step.is_loop and step.trips is None:
                total = total.plus(step.cost, runs * (ASSUMED_TRIPS - 1))
        return total


def _has_rotated_loops(plan: Plan) -> bool:
    return any(isinstance(step, RegionStep) and step.counted_trips is not None for step, _ in plan.body.walk())


def _waiting(simulation: Simulation) -> defaultdict[Value, float]:
    """The seconds for which the device waits for each value's reshards."""
    seconds = defaultdict[Value, float](float)
    for event, runs in walk(simulation.timeline):
        if event.activity == "wait" and isinstance(step := event.tag, MoveStep | BucketStep):
            for move in (moves := step.moves if isinstance(step, BucketStep) else [step]):
                seconds[move.source.value] += runs * event.seconds / len(moves)
    return seconds


def plan_unsharded(graph: Graph) -> Plan:
    """The plan in which every device computes everything, whatever the annotations say."""
    problem = Problem(graph)
    return write_plan(problem, [*map(_unsharded, Repeats(problem, 1).firsts)], Prices(BYTES), 0)


def _unsharded(decision: Decision) -> Choice:
    if decision.kind is Kind.OP:
        return unsplit(decision.node, decision.node.rules[0])
    operands, results = (
        tuple(Sharding.replicated(value.sharding.devices, len(value.shape)) for value in side)
        for side in (decision.operands, decision.results)
    )
    return as_advised(decision)._replace(operands=operands, results=results)
