"""Which stretch of a dimension each device needs, to compute its share of a windowed op."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from .exchange import Column, Exchange, Want, plan_exchange


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Stretch:
    """Participant `t` gets a buffer of `length` elements, filled from each (low, high, origin) in `parts[t]`.

    Window 3, shards of 4:   . . . L | a b c d | R . . .   length 6, and (3, 9, 3) for participant 1.
    """

    length: int
    parts: tuple[tuple[tuple[int, int, int], ...], ...]

    @staticmethod
    def of(length: int, size: int, parts: Iterable[tuple[int, int, int]]) -> Stretch:
        """One part each, clipped to the buffer and to a dimension of `size`."""
        clipped = ((max(low, origin, 0), min(high, origin + length, size), origin) for low, high, origin in parts)
        return Stretch(length, tuple((part,) for part in clipped))

    def shifted(self, by: int) -> Stretch:
        """The same stretch, once `by` is added to every index of the dimension."""
        parts = (tuple((low + by, high + by, origin + by) for low, high, origin in own) for own in self.parts)
        return Stretch(self.length, tuple(parts))

    def is_exactly(self, plan: Exchange) -> bool:
        """Whether the plan writes nothing but what is wanted, so that the rest of each buffer is zeros."""
        receivers = ((block, len(step.pairs) or len(self.parts)) for step in plan.rounds for block in step.blocks)
        written = sum(block.size[0] * count for block, count in receivers)
        return written == sum(max(0, high - low) for parts in self.parts for low, high, _ in parts)

    @property
    def filled(self) -> tuple[Column, Column]:
        """Where in its buffer each participant's first part starts and ends."""
        spans = [(low - origin, high - origin) if low < high else (0, 0) for (low, high, origin), *_ in self.parts]
        return tuple(low for low, _ in spans), tuple(high for _, high in spans)


@functools.lru_cache(4096)
def plan_stretch(tile: int, held: Column, stretch: Stretch) -> Exchange:
    """The exchange along one dimension, in which participant `t` holds tile `held[t]` of `tile` elements."""
    wants = [[Want((low,), (high,), (origin,)) for low, high, origin in parts] for parts in stretch.parts]
    return plan_exchange((tile,), [(t,) for t in held], wants, (stretch.length,))


@dataclass(frozen=True)
class Window:
    """Output `o` reads position `o * stride + k * dilation - low` of the input spread out by `base`, for each `k`."""

    size: int
    kernel: int
    outputs: int
    stride: int = 1
    low: int = 0
    high: int = 0
    base: int = 1
    dilation: int = 1
    reverse: bool = False

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


@dataclass(frozen=True)
class LocalWindow:
    """The window that every device applies to the stretches that it fetched."""

    input: Stretch
    outputs: int
    padding: tuple[int, int] = (0, 0)
    skip: Column = ()
    """How many leading outputs each device drops."""
    kernel: Stretch | None = None


@functools.lru_cache(4096)
def split_outputs(w: Window, tiles: int) -> LocalWindow:
    """Each device computes one tile of the outputs.

    Where the input is spread out, a device starts at an earlier output so that all meet the holes alike.
    """
    tile, period = ceil_div(w.outputs, tiles), w.base // math.gcd(w.stride, w.base)
    firsts = range(0, tiles * tile, tile)
    skip = tuple(first % period for first in firsts)
    outputs, before = tile + max(skip), w.low % w.base
    span = (outputs - 1) * w.stride + w.reach
    length = max(1, ceil_div(span - before, w.base))
    parts = (
        (
            ceil_div(first * w.stride - w.low, w.base),
            ((min(first + tile, w.outputs) - 1) * w.stride + w.reach - 1 - w.low) // w.base + 1
            if first < w.outputs
            else 0,
            ceil_div((first - dropped) * w.stride - w.low, w.base),
        )
        for first, dropped in zip(firsts, skip)
    )
    after = span - before - (length - 1) * w.base - 1
    return LocalWindow(Stretch.of(length, w.size, parts), outputs, (before, after), skip)


@functools.lru_cache(4096)
def split_kernel(w: Window, tiles: int, halo_on_kernel: bool) -> LocalWindow:
    """Each device sums over part of the kernel, for all outputs. The input must not be spread out.

    One operand stays as it is tiled, and the other is fetched to match.
    """
    travel = (w.outputs - 1) * w.stride
    if halo_on_kernel:
        tile = ceil_div(w.size, tiles)
        inputs = [(t * tile, min((t + 1) * tile, w.size)) for t in range(tiles)]
        taps = [
            (max(0, ceil_div(a + w.low - travel, w.dilation)), min(w.kernel, (b - 1 + w.low) // w.dilation + 1))
            if a < b
            else (0, 0)
            for a, b in inputs
        ]
        width = max(1, *(b - a for a, b in taps))
        firsts = [a for a, _ in taps]
        kernel = [(w.kernel - b, w.kernel - a, w.kernel - a - width) if w.reverse else (a, b, a) for a, b in taps]
    else:
        width = ceil_div(w.kernel, tiles)
        kernel = [(t * width, min((t + 1) * width, w.kernel), t * width) for t in range(tiles)]
        taps = [(w.kernel - b, w.kernel - a) if w.reverse else (a, b) for a, b, _ in kernel]
        firsts = [w.kernel - a - width if w.reverse else a for a, _, _ in kernel]
        inputs = [
            (a * w.dilation - w.low, (b - 1) * w.dilation - w.low + travel + 1) if a < b else (0, 0) for a, b in taps
        ]
    parts = ((a, b, first * w.dilation - w.low) for (a, b), first in zip(inputs, firsts))
    stretch = Stretch.of(travel + (width - 1) * w.dilation + 1, w.size, parts)
    return LocalWindow(stretch, w.outputs, kernel=Stretch.of(width, w.kernel, kernel))


@functools.lru_cache(4096)
def split_inputs(w: Window, tiles: int) -> LocalWindow:
    """Each device takes every window that touches its tile of the input; `kernel` is their stretch of the outputs."""
    tile = ceil_div(w.size, tiles)
    starts = range(0, tiles * tile, tile)
    firsts = [ceil_div(start + w.low - w.reach + 1, w.stride) for start in starts]
    firsts = [min(first, (start + w.low) // w.stride) for first, start in zip(firsts, starts)]
    ends = [min(w.outputs, (min(s + tile, w.size) - 1 + w.low) // w.stride + 1) if s < w.size else 0 for s in starts]
    origins = [first * w.stride - w.low for first in firsts]
    skip = tuple(start - origin for start, origin in zip(starts, origins))
    outputs = max(ceil_div(max(skip) + tile - w.reach, w.stride) + 1, 1, *(b - a for a, b in zip(firsts, ends)))
    inputs = (
        (max(a, 0) * w.stride - w.low, (b - 1) * w.stride - w.low + w.reach if max(a, 0) < b else 0, origin)
        for a, b, origin in zip(firsts, ends, origins)
    )
    windows = Stretch.of(outputs, w.outputs, zip(firsts, ends, firsts))
    return LocalWindow(Stretch.of((outputs - 1) * w.stride + w.reach, w.size, inputs), outputs, (0, 0), skip, windows)
