"""Writes a folder with the HTML report of each program, and an index."""

from __future__ import annotations

import dataclasses
import html
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dtensor_dialect.errors import diagnostics_to
from dtensor_lower._explain.tables import duration, size
from dtensor_lower.jax._switch import Program
from dtensor_passes.plugins import describe_failure

_INDEX = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="color-scheme" content="light dark">
<title>Programs</title>
<style>
body {{ font: 15px system-ui, sans-serif; margin: 2em }}
th, td {{ padding: .3em 1em; text-align: right; font-variant-numeric: tabular-nums }}
th:first-child, td:first-child, td[colspan] {{ text-align: left }}
</style>
<h1>Programs, costliest first</h1>
<p>The figures are for one run of a program, on one device.</p>
<table>
<tr><th>program<th>collectives<th>bytes received<th>forecast step, given a topology
{rows}
</table>
</html>
"""


class _Row(NamedTuple):
    seconds: float
    bytes_per_device: float
    cells: str


def write_reports(programs: Sequence[Program], folder: Path) -> Path:
    """Gives the path of the index. The programs that have no report come last in it, with the reason."""
    rows = [_report(program, folder, number) for number, program in enumerate(programs, 1)]
    rows.sort(key=lambda row: (-row.seconds, -row.bytes_per_device))
    index = folder / "index.html"
    index.write_text(_INDEX.format(rows="\n".join(f"<tr>{row.cells}" for row in rows)), "utf-8")
    return index


def _report(program: Program, folder: Path, number: int) -> _Row:
    name = html.escape(program.name)
    if program.reason is not None:
        return _Row(-1, 0, f"<td>{name}<td colspan=3>Left to XLA: {html.escape(program.reason)}")
    try:
        with diagnostics_to(lambda _: None):  # They were shown when the program was compiled.
            report = dataclasses.replace(program.explain(), input=program.name)
    except Exception as error:  # One program must not cost a long job all its reports.
        return _Row(-1, 0, f"<td>{name}<td colspan=3>No report: {html.escape(describe_failure(error))}")
    file = f"{number:04}-{re.sub(r'[^A-Za-z0-9_]', '_', program.name)[:80]}.html"
    (folder / file).write_text(report.to_html(), "utf-8")
    time = duration(report.step_seconds).text if report.is_timed else ""
    figures = len(report.collectives), size(report.bytes_per_device).text, time
    cells = f'<td><a href="{file}">{name}</a>' + "".join(f"<td>{figure}" for figure in figures)
    return _Row(report.step_seconds if report.is_timed else 0, report.bytes_per_device, cells)
