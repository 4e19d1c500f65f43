"""Spends the memory that one way to cut the batch leaves, on the values whose keeping saves the most time."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ...graph import Value
from .keeping import Keeping, Selection
from .offloading import Offloading
from .trials import Fitted, Trials

DOUBT = 1.15
"""A form is not tried if its peak is expected to be this many times what is aimed at."""
_TRIES = 3
"""Each corrects the bytes to keep by what the one before took."""


class Reach(NamedTuple):
    """What choosing the kept values achieves."""

    least: float
    is_settled: bool
    """Whether all that is worth keeping fits, so that saving more memory could gain nothing."""


class Spender:
    """`start` has the user's own choice of what is kept. A peak is foreseen as a rest, plus the bytes that are
    kept, as many times as the trials say that they are `held`."""

    def __init__(self, trials: Trials, start: Fitted) -> None:
        self._trials, self._start, self._held = trials, start, trials.held
        self._crossings, self._prices = trials.crossings(start), trials.prices(start)
        written = sum(x.trips * sum(map(self._prices.bytes_of, x.kept_as_written)) for x in self._crossings)
        self._rest = max(trials.fixed, start.peak - self._held * written)  # Some of those values are fused away.
        self._seen: list[tuple[Selection, dict[Value, int]]] = []

    @functools.cached_property
    def _keeping(self) -> Keeping:
        return Keeping(self._crossings, self._prices)

    @property
    def least(self) -> float:
        """The smallest peak, as far as it can be foreseen."""
        return self._rest + self._held * self._keeping.smallest.bytes if self._crossings else self._start.peak

    def keep(self, multiple: float, offloads: bool = False) -> None:
        """Tries to keep this multiple of the fewest bytes on the device, unless they alone are over the best peak."""
        if self._crossings:
            proposal, trials = self._within(multiple * self._keeping.smallest.bytes, offloads), self._trials
            if proposal not in self._seen and trials.fixed + self._kept(*proposal) < trials.best.peak:
                self._tried(*proposal)

    def spend(self, aim: float, offloads: bool = False, is_last_resort: bool = False) -> Reach:
        """Tries forms whose peak comes near the `aim`."""
        trials, start, crossings, is_settled = self._trials, self._start, self._crossings, False
        if not crossings or (start.peak <= aim and not any(x.has_choice for x in crossings)):
            return Reach(start.peak, start.peak <= aim)
        for _ in range(_TRIES):
            selection, offloaded = proposal = self._within((aim - self._rest) / self._held, offloads)
            kept = self._kept(selection, offloaded)
            is_hopeless = self._rest + kept > DOUBT * trials.aim and not is_last_resort
            if proposal in self._seen or is_hopeless or (offloads and not offloaded) or not trials.can_afford(1):
                break
            form, quickest = self._tried(selection, offloaded), self._keeping.quickest
            self._rest, is_settled = form.peak - kept, selection == quickest and form.peak <= aim and trials.fits(form)
            if offloads and trials.fits(trials.best) and form.seconds > trials.best.seconds:
                break  # The copies are not hidden, and other bytes would not change that.
            if trials.is_long and (is_last_resort or aim / DOUBT < form.peak <= aim):
                break  # Among so many values, a few more or fewer would change little.
        return Reach(self.least, is_settled)

    def _kept(self, selection: Selection, offloaded: dict[Value, int]) -> float:
        return self._held * (selection.bytes - sum(offloaded.values()))

    def _tried(self, selection: Selection, offloaded: dict[Value, int]) -> Fitted:
        self._seen.append((selection, offloaded))
        on_host = {value: self._prices.placed(value)[1] for value in offloaded}
        for_memory = selection.again - self._keeping.quickest.again
        return self._trials.recompute(self._start, self._crossings, selection.again, on_host, for_memory)

    def _within(self, room: float, offloads: bool) -> tuple[Selection, dict[Value, int]]:
        """What to keep, and which of that on the host, so that the rest takes at most `room` bytes if it can."""
        keeping = self._keeping
        if not offloads:
            return keeping.within(room), {}
        offloading = Offloading(self._crossings, self._prices, self._trials.topology)
        hidden = sum(offloading.choose(keeping.within(room + offloading.bytes).again, offloading.bytes).values())
        selection = keeping.within(room + hidden)
        return selection, offloading.choose(selection.again, selection.bytes - room)
