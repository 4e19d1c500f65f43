"""Rewrites a chain of collectives, each feeding the next, into one that moves fewer bytes.

A slice travels towards the start of the chain, a part of it at a time, until it meets a collective on its own groups:

    all_reduce(x, y), all_scatter(z, x)   ->   all_scatter(z), reduce_scatter(x), all_reduce(y)
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dtensor_dialect.collective import Collective
from dtensor_dialect.groups import Groups

Chain = tuple[Collective, ...]


@functools.lru_cache(4096)
def simplify(chain: Chain, integers: bool) -> Chain:
    """The collectives must share their mesh's devices, in one order. A mean of `integers` rounds, so stays whole."""
    done: Chain = ()
    for collective in chain:
        if collective.groups.size > 1 or collective.kind == "collective_permute":
            shorter = _append(done, collective, integers)
            done = (*done, collective) if shorter is None else shorter
    return done


def _append(chain: Chain, then: Collective, integers: bool) -> Chain | None:
    """A better chain than `chain` followed by `then`, if there is one."""
    if not chain:
        return None
    before, last = chain[:-1], chain[-1]
    if last.groups == then.groups and last.split == then.concat and last.concat == then.split:
        if (last.kind, then.kind) == ("reduce_scatter", "all_gather"):
            return (*before, replace(last, kind="all_reduce", split=()))
        if last.kind in ("all_gather", "all_to_all") and then.kind != "reduce_scatter":
            return before
    if then.kind != "all_scatter":
        return None
    for part, rest in _halves(then):
        if last.kind != "all_scatter":
            if (fused := _fuse(last, part, integers)) is not None:
                return simplify((*before, *fused, rest), integers)
        elif _apart(last, part) and (earlier := _append(before, part, integers)) is not None:
            return simplify((*earlier, last, rest), integers)
    return None


def _fuse(first: Collective, scatter: Collective, integers: bool) -> Chain | None:
    """What replaces `first` followed by a slice along one dimension."""
    table, size = first.groups.table, scatter.groups.size
    ranks = scatter.groups.ranks[table]
    if _apart(first, scatter) and (ranks == ranks[:, :1]).all():
        return scatter, first
    if first.kind == "all_reduce" and first.groups.size % size == 0:
        left = first.groups.size // size
        even = (np.sort(ranks) == np.arange(first.groups.size) // left).all()
        if even and not (left > 1 and integers and first.reduce_op == "Mean"):
            grid = np.take_along_axis(table, np.argsort(ranks, kind="stable"), 1).reshape(-1, size, left)
            scattered = _on(first, grid.swapaxes(1, 2), kind="reduce_scatter", split=scatter.split)
            return scattered, _on(first, grid)
    if first.kind == "all_gather":
        for part, rest in _halves(first):
            if part.groups.size == size and (fused := _gather_then_slice(part, scatter)) is not None:
                return rest, *fused
        for part, rest in _halves(first):
            # The slice is along a minor part of the gather: it passes the major part, and meets that one next.
            passed = scatter.groups.ranks[part.groups.table]
            if rest.groups.size > 1 and _apart(part, scatter) and (passed == passed[:, :1]).all():
                return rest, scatter, part
    return None


def _gather_then_slice(gather: Collective, scatter: Collective) -> Chain | None:
    ranks, own = scatter.groups.ranks[gather.groups.table], np.arange(gather.groups.size)
    if (ranks == own).all():
        return (replace(gather, kind="all_to_all", split=scatter.split),) if _apart(gather, scatter) else ()
    if not _apart(gather, scatter) and (ranks == ranks[0]).all() and (np.sort(ranks[0]) == own).all():
        pairs = tuple(zip(ranks[0].tolist(), own.tolist()))
        return (replace(gather, kind="collective_permute", concat=(), pairs=pairs),)
    return None


def _apart(first: Collective, scatter: Collective) -> bool:
    return all(dim != scatter.split[0][0] for dim, _ in first.split + first.concat)


def _halves(whole: Collective) -> Iterator[tuple[Collective, Collective]]:
    """Each way to take the major part of one dimension's tiling out of a slice or gather, largest first."""
    field = "split" if whole.split else "concat"
    tiling = whole.split or whole.concat
    for index, (dim, count) in enumerate(tiling):
        outer = math.prod(other for _, other in tiling[:index])
        for major in (d for d in range(count, 1, -1) if count % d == 0):
            grid = whole.groups.table.reshape(len(whole.groups.table), outer, major, -1)
            minor = ((dim, count // major),) * (major < count)
            rest = grid.swapaxes(1, 2).reshape(-1, whole.groups.size // major)
            yield (
                _on(whole, grid.swapaxes(2, 3), **{field: ((dim, major),)}),
                _on(whole, rest, **{field: tiling[:index] + minor + tiling[index + 1 :]}),
            )


def _on(collective: Collective, grid: np.ndarray, **changes: Any) -> Collective:
    """The collective, with a group for each run along the last dimension of `grid`."""
    return replace(collective, groups=Groups(grid.reshape(-1, grid.shape[-1])), axes=None, **changes)
