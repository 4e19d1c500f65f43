"""Searches for the quickest step that fits a budget.

It tries the whole batch, and then ever more parts of it, until that makes the step slower. For each number of parts
it spends the memory that is left on the values whose keeping saves the most time. The simulator judges each try.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable

from ...decide.search import NEGLIGIBLE_SHARE
from .cutting import wide_parts
from .leanest import leanest
from .spending import DOUBT, Reach, Spender
from .stretches import Parts
from .trials import Fitted, Step, Trials

_WIDE_SHARE = 1 / 32
"""The share of the budget to which a wide value, such as the logits, is cut down."""
_FAR = 1.5
"""If a long step still takes this many times its budget, neither the host nor other shardings are tried."""


def fit(step: Step, budget: int, is_final: bool) -> Fitted:
    """The quickest form that fits, or else the nearest that was tried.

    If the answer `is_final`, since the caller has no other shardings to try, that is the leanest form.
    """
    smallest = functools.cache(lambda: leanest(Trials(step, 0)))
    if budget == 0:
        return smallest()
    trials = Trials(step, budget)
    if budget >= trials.fixed:
        with contextlib.suppress(_OutOfReach):
            _Search(trials, smallest if is_final else None).run()
    return smallest() if is_final and trials.best.peak > budget else trials.best


class _OutOfReach(Exception):
    """Even the leanest form is well over the budget."""


class _Search:
    def __init__(self, trials: Trials, smallest: Callable[[], Fitted] | None) -> None:
        self._trials, self._smallest = trials, smallest
        self._least = math.inf
        """The peak of the leanest form, once that has been looked at."""
        self._spenders: dict[tuple[Parts, ...], Spender] = {}
        """By the way in which the batch is cut."""

    def run(self) -> None:
        trials = self._trials
        reach = self._vary(trials.written)
        if not reach.is_settled or trials.best.recipe.parts:
            self._save_more(reach)
        best, totals = trials.best, trials.best.planned.simulation.totals
        would_use_room = best.peak < trials.roomy and totals.exposed > NEGLIGIBLE_SHARE * totals.seconds
        is_greedy = trials.is_long and not best.planned.work and best.peak <= trials.budget
        if trials.can_search and (would_use_room or is_greedy):
            trials.reshard(best, max(best.peak, trials.roomy))

    def _save_more(self, reach: Reach) -> None:
        trials, written = self._trials, self._trials.written
        options = trials.batch_parts() if trials.cuts_batch and not reach.is_settled else []
        self._check_reach(trials.fixed + (reach.least - trials.fixed) / (options[-1].split.parts if options else 1))
        self._cut_ever_finer(options, reach)
        if trials.roomy < trials.aim:
            self._spender(trials.best).spend(trials.aim)
        if not trials.fits(trials.best):
            sparing = min(self._spenders.values(), key=lambda spender: spender.least)
            self._check_reach(sparing.least)
            for spender in dict.fromkeys((self._spender(trials.best), sparing)):
                spender.spend(trials.aim, is_last_resort=True)
        best = trials.best
        if trials.is_long and _FAR * trials.budget < best.peak:
            return
        for form in (written, best) if trials.offloads else ():
            is_last_resort = form is best and best.peak > trials.budget
            self._spender(form).spend(trials.roomy, offloads=True, is_last_resort=is_last_resort)
        if trials.is_long and self._least <= trials.budget:
            return  # Some form fits, and a search for shardings would take as long as all the trials.
        for form in dict.fromkeys((written, trials.best)):
            is_near = form.peak < DOUBT * trials.budget and trials.can_afford(2)
            if trials.budget < form.peak and ((form is trials.best and not trials.is_long) or is_near):
                trials.reshard(form, trials.budget)

    def _check_reach(self, foreseen: float) -> None:
        """If the least peak that can be `foreseen` is well over the budget, the leanest form is looked at first."""
        limit = DOUBT * self._trials.budget
        if self._smallest and min(foreseen, self._trials.best.peak) > limit:
            self._least = self._smallest().peak
            if self._least > limit:
                raise _OutOfReach

    def _cut_ever_finer(self, options: list[Parts], reach: Reach) -> None:
        trials, count, last_peak = self._trials, 1, math.inf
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
        if reach.is_settled or not trials.cuts_batch or not trials.can_afford(6):
            return reach
        wide = wide_parts(start.graph, trials.crossings(start), trials.prices(start), trials.budget * _WIDE_SHARE)
        if wide is None or self._is_in_vain(narrow := trials.cut(start, wide), start):
            return reach
        least, is_settled = self._spender(narrow).spend(trials.roomy)
        return Reach(min(least, reach.least), is_settled)

    def _is_in_vain(self, cut: Fitted, whole: Fitted) -> bool:
        """Whether a peak that is too high lies outside the stretch that was cut."""
        return cut.peak >= whole.peak > self._trials.aim

    def _spender(self, form: Fitted) -> Spender:
        if (parts := form.recipe.parts) not in self._spenders:
            self._spenders[parts] = Spender(self._trials, self._trials.cuts[parts])
        return self._spenders[parts]
