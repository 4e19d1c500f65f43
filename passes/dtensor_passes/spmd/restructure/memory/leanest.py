"""Finds the form of a step that takes the least memory, which is what a refusal names.

It goes straight to the far end of each choice: the finest parts, the fewest kept values, the most on the host. No
budget enters it, so it finds the same form again when its peak is given as the budget.
"""

from __future__ import annotations

from .cutting import wide_parts
from .spending import Spender
from .trials import Fitted, Trials

_SPARE_SHARES = (1 / 32, 1 / 8, 0)
"""Of the peak. Less spare memory need not lower it, since collectives are then no longer held in their places."""
_CLEAR_SAVING = 0.25
"""If parts take this share off the peak of a long step, its whole batch is not tried."""
_MORE_KEPT = (1.5, 3)
"""Multiples of the fewest bytes. Ops that run again need memory too, such as for the weights that they gather."""
_SQUEEZE, _MOST_SQUEEZES = 0.95, 4
"""Other shardings are asked for this share of the peak, since a search finds nothing for a limit that is far off."""


def leanest(trials: Trials) -> Fitted:
    """`trials` have a budget of 0. A long step gets only those that matter most."""
    written = trials.written
    starts = [trials.cut(written, parts) for parts in (trials.batch_parts()[-1:] if trials.cuts_batch else [])]
    if not trials.is_long or trials.best.peak > (1 - _CLEAR_SAVING) * written.peak:
        starts.append(written)
    for start in starts:
        _keep_little(trials, start)
        if trials.cuts_batch and (wide := wide_parts(start.graph, trials.crossings(start), trials.prices(start), 1)):
            _keep_little(trials, trials.cut(start, wide))
    for share in _SPARE_SHARES[: 2 if trials.is_long else None]:
        trials.rearrange(trials.best, int(share * trials.best.peak))
    for _ in range(0 if trials.is_long else _MOST_SQUEEZES):
        trials.reshard(trials.best, limit := _SQUEEZE * trials.best.peak)
        if trials.best.peak > limit:
            break
    return trials.best


def _keep_little(trials: Trials, start: Fitted) -> None:
    spender, before = Spender(trials, start), trials.best
    if trials.offloads:
        spender.keep(0, offloads=True)
    if not trials.is_long or trials.best is before:
        spender.keep(0)
    for multiple in () if trials.is_long else _MORE_KEPT:
        spender.keep(multiple)
