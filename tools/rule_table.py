"""Rewrites the table in docs/ops.md from the docstrings of the rules: `tools/dev python tools/rule_table.py`."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

from dtensor_passes.spmd.graph import COPY
from dtensor_passes.spmd.rules.book import FAMILIES

_PAGE = Path(__file__).parents[1] / "docs/ops.md"
_START, _END = "<!-- tools/rule_table.py -->", "<!-- end -->"
_SPELT = {COPY: "sharding constraints", "@": "other custom calls and ops"}


def rule_table() -> str:
    names = defaultdict(list)
    for name, family in FAMILIES.items():
        names[family.build].append(_SPELT.get(name) or f"`{name.removeprefix('stablehlo.')}`")
    ordered = sorted(names, key=lambda build: (build.__module__, build.__code__.co_firstlineno))
    rows = (f"| {', '.join(names[build])} | {' '.join((build.__doc__ or '').split())} |" for build in ordered)
    return "\n".join(["| op | how it is split |", "| --- | --- |", *rows])


if __name__ == "__main__":
    page = _PAGE.read_text()
    _PAGE.write_text(f"{page.partition(_START)[0]}{_START}\n{rule_table()}\n{_END}{page.partition(_END)[2]}")
