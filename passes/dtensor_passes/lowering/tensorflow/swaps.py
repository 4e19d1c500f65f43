"""A permute as at most two rounds of swaps between pairs of devices. Pure."""

from __future__ import annotations

from collections.abc import Sequence


def plan_swaps(pairs: Sequence[tuple[int, int]], count: int) -> list[list[int]]:
    """For each round, every device's partner (itself if it rests). Afterwards each target has its source's data.

    Chains are closed into cycles, and a rotation is two reflections: i -> -i, then i -> 1 - i.
    """
    target = dict(pairs)
    reached = set(target.values())
    rounds, seen = [list(range(count)), list(range(count))], set()
    for start in sorted(target, key=reached.__contains__):  # chains from their heads first, then cycles
        cycle, device = [], start
        while device not in seen:
            seen.add(device)
            cycle.append(device)
            device = target.get(device, start)
        for index, device in enumerate(cycle):
            for shift, partners in enumerate(rounds):
                partners[device] = cycle[(shift - index) % len(cycle)]
    return [partners for partners in rounds if partners != list(range(count))]
