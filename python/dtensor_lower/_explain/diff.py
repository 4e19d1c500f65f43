"""Compares a report with the JSON of an earlier one."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from typing import Any

from dtensor_dialect.errors import Error

from .fields import FORMAT, VERSION, Change, Diff, ReportFields, number

_Key = tuple[str, tuple[str, ...], str]


def difference(report: ReportFields, saved: str | bytes, filename: str) -> Diff:
    try:
        other = json.loads(saved.encode() if isinstance(saved, str) else saved)
        if (other.get("format"), other.get("version")) != (FORMAT, VERSION):
            raise ValueError(f'expected "format": "{FORMAT}" and "version": {VERSION}')
        before, after = _moved(other["collectives"]), _moved(json.loads(report.to_json())["collectives"])
        figures = [_figure(other[name]) for name in ("bytes_per_device", "seconds", "peak_bytes")]
        name = str(other["input"])
        is_comparable = "step_seconds" in other and other.get("topology") == report.topology
        step_seconds = _figure(other["step_seconds"]) if is_comparable else None
    except json.JSONDecodeError as error:
        raise Error(f"the report is not JSON: {error.msg}", f"{filename}:{error.lineno}:{error.colno}") from None
    except KeyError as error:
        raise Error(f"cannot use the report: it lacks the field {error}", filename) from None
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise Error(f"cannot use the report: {error}", filename) from None
    changes = []
    for key, (_, reason) in (before | after).items():
        old, new = (number(side.get(key, (0, ""))[0]) for side in (before, after))
        if abs(new - old) >= 1:
            changes.append(Change(key[0], list(key[1]), key[2], reason, old, new))
    changes.sort(key=lambda change: -abs(change.after - change.before))
    return Diff(name, number(figures[0]), figures[1], number(figures[2]), changes, step_seconds)


def _figure(value: Any) -> float:
    if not isinstance(value, int | float) or not 0 <= float(value) < math.inf:
        raise ValueError("one of its figures is not a number of at least 0")
    return value


def _moved(collectives: Iterable[dict[str, Any]]) -> dict[_Key, tuple[float, str]]:
    """Bytes and reasons by kind, axes and shape, which unlike lines and batches survive an edit elsewhere."""
    sizes: dict[_Key, float] = {}
    reasons: dict[_Key, dict[str, None]] = {}
    for collective in collectives:
        for part in collective["parts"]:
            key = str(collective["kind"]), tuple(map(str, collective["axes"])), str(part["shape"])
            sizes[key] = sizes.get(key, 0) + _figure(part["bytes_per_device"])
            reasons.setdefault(key, {})[str(part["reason"])] = None
    return {key: (size, "; ".join(reasons[key])) for key, size in sizes.items()}
