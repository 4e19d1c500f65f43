"""Runs of programs on XLA, as plain data that can be sent to another process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Job(NamedTuple):
    """`inputs` are indexed [device][argument]. If `xla_partitions` is set, XLA partitions the program for one row."""

    program: bytes
    inputs: list[list[np.ndarray]]
    xla_partitions: int = 0
    shardy: bool = False


Execute = Callable[[list[Job]], list[Any]]
"""`run_all`, here or in another process."""


def run_all(jobs: list[Job]) -> list[Any]:
    """For each job, its results by [device][result]."""
    from dtensor_lower.runtime import xla

    return [
        [xla.run_partitioned_by_xla(job.program, job.inputs[0], job.xla_partitions, job.shardy)]
        if job.xla_partitions
        else xla.run_per_device(job.program, job.inputs)
        for job in jobs
    ]
