"""Prints the manual's table of ops, from the docstrings of the rules: `tools/dev python tools/rule_table.py`."""

from __future__ import annotations

from collections import defaultdict

from dtensor_passes.spmd.graph import COPY
from dtensor_passes.spmd.rules.book import FAMILIES

_SPELT = {COPY: "sharding constraints", "@": "other custom calls"}


def rule_table() -> str:
    names = defaultdict(list)
    for name, family in FAMILIES.items():
        names[family.build].append(_SPELT.get(name) or f"`{name.removeprefix('stablehlo.')}`")
    ordered = sorted(names, key=lambda build: (build.__module__, build.__code__.co_firstlineno))
    rows = (f"| {', '.join(names[build])} | {' '.join((build.__doc__ or '').split())} |" for build in ordered)
    return "\n".join(["| op | how it is split |", "| --- | --- |", *rows])


if __name__ == "__main__":
    print(rule_table())
