"""Compares what the devices hold with a global array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from dtensor_dialect.sharding import Sharding
from dtensor_lower.runtime import shards

from .tolerance import Tolerance

Expected = np.ndarray | list[np.ndarray]
"""A global array, or each device's own array if the value is manual."""

_MASK = -1e9  # Values from here down stand for minus infinity, as in attention, and say nothing of the others' size.
_FLUSHED = float(np.finfo(np.float32).smallest_normal)


class Mismatch(NamedTuple):
    device: int
    position: tuple[int, ...]
    """In the global array."""
    got: Any
    want: Any


def why_blank(want: Expected) -> str | None:
    """Why agreeing with this value would show nothing, if that is so."""
    arrays = want if isinstance(want, list) else [want]
    if not any(array.size for array in arrays):
        return "has no elements"
    with np.errstate(all="ignore"):
        return "is NaN throughout, with these inputs" if all(np.all(x != x) for x in arrays) else None


def first_mismatch(
    by_device: Sequence[np.ndarray], sharding: Sharding, want: Expected, tolerance: Tolerance
) -> Mismatch | None:
    """Where some device, replicas included, differs. The parts of an unreduced value are reduced first."""
    if isinstance(want, list):
        for device, (got, own) in enumerate(zip(by_device, want, strict=True)):
            if found := first_mismatch([got], Sharding.replicated(1, own.ndim), own, tolerance):
                return found._replace(device=device)
        return None
    expected_type = f"{want.dtype}{list(sharding.shard_shape(want.shape))}"
    for device, shard in enumerate(by_device):
        if (found_type := f"{shard.dtype}{list(shard.shape)}") != expected_type:
            return Mismatch(device, (), found_type, expected_type)
    scale = _scale(want)
    for device, box, got in shards.tiles(by_device, sharding, want.shape):
        expected = np.asarray(want[box])
        same = _agree(got, expected, tolerance, scale)
        if not same.all():
            at = tuple(np.argwhere(~same)[0].tolist())
            return Mismatch(device, tuple(side.start + i for side, i in zip(box, at)), got[at], expected[at])
    return None


def _scale(want: np.ndarray) -> float:
    """The largest finite magnitude. Where terms cancel, their error follows this and not their sum's size."""
    if not shards.is_inexact(want.dtype):
        return 0.0
    with np.errstate(all="ignore"):
        wide = want.astype(np.complex128)
        return float(np.abs(wide).max(initial=0, where=np.isfinite(wide) & (wide.real > _MASK)))


def _agree(got: np.ndarray, want: np.ndarray, tolerance: Tolerance, scale: float) -> np.ndarray:
    """Element by element. NaN agrees with NaN only, and an infinity with itself only."""
    if not shards.is_inexact(want.dtype):
        return np.asarray(got == want)
    if want.dtype.kind == "c":
        return np.asarray(_agree(got.real, want.real, tolerance, scale) & _agree(got.imag, want.imag, tolerance, scale))
    with np.errstate(all="ignore"):
        ours, theirs = got.astype(np.float64), want.astype(np.float64)
        # XLA flushes the subnormals of f32 and f64 in some kernels and not in others.
        allowed: Any = float(np.finfo(np.float64).smallest_normal) if want.dtype == np.float64 else _FLUSHED
        if tolerance.relative:
            one_step = float(ml_dtypes.finfo(want.dtype).eps) * np.abs(theirs)
            allowed += np.maximum(tolerance.relative * np.maximum(scale, np.abs(theirs)), one_step)
        close = np.isfinite(ours) & np.isfinite(theirs) & (np.abs(ours - theirs) <= allowed)
    same = close | (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    if not tolerance.any_zero:
        same &= (ours != 0) | (theirs != 0) | (np.signbit(ours) == np.signbit(theirs))
    return np.asarray(same)
