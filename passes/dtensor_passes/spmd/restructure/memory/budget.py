"""Searches for the quickest step that fits a budget.

It tries the whole batch, and then ever more parts of it, until that makes the step slower. For each number of parts
it spends the memory that is left on the values whose keeping saves the most time. The simulator judges each try.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....planners.timetable import Timetable
from ...decide.search import NEGLIGIBLE_SHARE
from .cutting import batch_parts, wide_parts
from .spending import DOUBT, Reach, Spender
from .stretches import Parts
from .trials import Fitted, Trials

_WIDE_SHARE = 1 / 32
"""The share of the budget to which a wide value, such as the logits, is cut down."""
_FAR = 1.5
"""If a long step still takes this many times its budget, neither the host nor other shardings are tried."""


def fit(trials: Trials, tables: Sequence[Timetable]) -> Fitted:
    """The quickest form that fits, or else the nearest that was tried.

    `tables` are of the step's pipelines, whose micro-batches take the place of parts of the batch.
    """
    held = max(map(_held_by_a_stage, tables), default=1)
    _Search(trials, not tables, not tables and trials.topology.host_bandwidth > 0, held).run()
    return trials.best


class _Search:
    def __init__(self, trials: Trials, cuts_batch: bool, offloads: bool, held: float) -> None:
        self._trials, self._cuts_batch, self._offloads, self._held = trials, cuts_batch, offloads, held
        self._spenders: dict[tuple[Parts, ...], Spender] = {}
        """By the way in which the batch is cut."""

    def run(self) -> None:
        trials, written = self._trials, self._trials.written
        if 0 < trials.budget < trials.fixed:
            return
        reach = self._vary(written)
        if not reach.is_settled or trials.best.recipe.parts:
            self._save_more(reach)
        best, totals = trials.best, trials.best.planned.simulation.totals
        would_use_room = best.peak < trials.roomy and totals.exposed > NEGLIGIBLE_SHARE * totals.seconds
        is_greedy = trials.is_long and not best.planned.work and best.peak <= trials.budget
        if trials.can_search and (would_use_room or is_greedy):
            trials.reshard(best, max(best.peak, trials.roomy))

    def _save_more(self, reach: Reach) -> None:
        trials, written = self._trials, self._trials.written
        if self._cuts_batch and not reach.is_settled:
            self._cut_ever_finer(reach)
        if trials.roomy < trials.aim:
            self._spender(trials.best).spend(trials.aim)
        if not trials.fits(trials.best):
            leanest = min(self._spenders.values(), key=lambda spender: spender.least)
            for spender in dict.fromkeys((self._spender(trials.best), leanest)):
                spender.spend(trials.aim, is_last_resort=True)
        best = trials.best
        if trials.is_long and 0 < _FAR * trials.budget < best.peak:
            return
        for form in (written, best) if self._offloads else ():
            is_last_resort = form is best and best.peak > trials.budget
            self._spender(form).spend(trials.roomy, offloads=True, is_last_resort=is_last_resort)
        for form in dict.fromkeys((written, trials.best)):
            is_near = form.peak < DOUBT * trials.budget and trials.can_afford(2)
            if trials.budget < form.peak and ((form is trials.best and not trials.is_long) or is_near):
                trials.reshard(form, trials.budget)

    def _cut_ever_finer(self, reach: Reach) -> None:
        trials, count, last_peak = self._trials, 1, math.inf
        options = batch_parts(trials.written.graph, trials.prices(trials.written))
        for parts in options:
            expected = trials.fixed + (reach.least - trials.fixed) * count / parts.split.parts
            if expected > DOUBT * trials.aim and parts is not options[-1]:
                continue
            if not trials.can_afford(3):
                return
            before, cut = trials.best, trials.cut(trials.written, parts)
            if cut.peak >= last_peak:
                return
            last_peak = cut.peak
            if not self._is_in_vain(cut, trials.written):
                count, reach = parts.split.parts, self._vary(cut)
                if reach.is_settled or (trials.best is before and trials.fits(before)):
                    return

    def _vary(self, start: Fitted) -> Reach:
        """Chooses what to keep, with the wide stretch whole and then in parts."""
        trials = self._trials
        reach = self._spender(start).spend(trials.roomy)
        if reach.is_settled or not self._cuts_batch or not trials.can_afford(6):
            return reach
        wide = wide_parts(start.graph, trials.prices(start), max(1, trials.budget * _WIDE_SHARE))
        if wide is None or self._is_in_vain(narrow := trials.cut(start, wide), start):
            return reach
        least, is_settled = self._spender(narrow).spend(trials.roomy)
        return Reach(min(least, reach.least), is_settled)

    def _is_in_vain(self, cut: Fitted, whole: Fitted) -> bool:
        """Whether a peak that is too high lies outside the stretch that was cut."""
        return cut.peak >= whole.peak > self._trials.aim

    def _spender(self, form: Fitted) -> Spender:
        if (parts := form.recipe.parts) not in self._spenders:
            self._spenders[parts] = Spender(self._trials, self._trials.cuts[parts], self._held)
        return self._spenders[parts]


def _held_by_a_stage(table: Timetable) -> float:
    """How many times a stage holds what one micro-batch keeps of all layers."""
    return (table.capacity / table.rounds if table.legs > 1 else table.microbatches) / table.stages
