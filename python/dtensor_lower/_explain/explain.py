"""`dtensor_lower.explain`."""

from __future__ import annotations

import dataclasses
import math
import os
from typing import Any

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import Error
from dtensor_lower._parse import copy_of
from dtensor_lower.runtime.gpu_compiler import check_can_compile
from dtensor_passes.machine.topology import Topology

from . import xla
from .describe import describe
from .gpu_verdict import compiled_by_us, compiled_by_xla
from .report import Report
from .suggest import mark_annotations, suggest


def explain(
    program: str | bytes | ir.Module,
    *,
    topology: Topology | str | os.PathLike[str] | None = None,
    suggestions: int | None = None,
    against_xla: bool = False,
    compile: bool = False,
    **partition_options: Any,
) -> Report:
    """Partitions, optimises and lowers a copy of the program, and reports each collective's cost and cause.

    A per-device program is not partitioned again. `topology` prices the collectives, and makes the partitioner
    minimise time. Up to `suggestions` annotations are proposed: by default 3, or none under a memory budget, since
    checking one plans the program once or twice more. The other options are those of `--spmd-partition`, such as
    `num_partitions=8`. `compile` puts our program and the input through XLA's compiler for the topology's GPUs.
    """
    if suggestions is None:
        suggestions = 0 if partition_options.get("memory_budget") else 3
    if suggestions < 0:
        raise Error(f"the number of suggestions is {suggestions}; expected 0 or more")
    links, module = None if topology is None else Topology.load(topology), copy_of(program)
    if compile:
        check_can_compile(Topology.load(links))
    mark_annotations(module)
    described = describe(copy_of(module), links, partition_options)
    found = suggest(module, described, lambda edited: describe(edited, links, partition_options).report, suggestions)
    report = dataclasses.replace(described.report, suggestions=found)
    if not against_xla and not compile:
        return report
    if described.wording is None:
        raise Error("the program is partitioned already, so there is nothing for XLA to partition", report.input)
    devices, by_shardy = math.prod(report.mesh.values()), described.wording.graph.by_shardy
    if against_xla:
        report = dataclasses.replace(report, xla=xla.against_xla(copy_of(program), devices, by_shardy))
    if compile and links:
        ours = compiled_by_us(described.lowered, devices, links)
        theirs = compiled_by_xla(copy_of(program), devices, by_shardy, links)
        report = dataclasses.replace(report, compiled={"ours": ours, "xla": theirs})
    return report
