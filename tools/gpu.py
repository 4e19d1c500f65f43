"""Steps at real sizes through XLA's GPU compiler, ours beside stock XLA's: `tools/dev tools/bench gpu`.

It needs the extra `gpu-compiler`, and no GPU. The models are those of large_models.py. Our program is compiled with
the latency-hiding scheduler and no other flag. XLA also gets the flags that are used to train large models, and its
faster program counts, if that fits. Peaks are XLA's own. Times are forecasts, of XLA's kernels in XLA's order.
"""

from __future__ import annotations

import argparse
import math
import os
import statistics
import sys
from collections.abc import Sequence
from typing import NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"

import large_models

import dtensor_lower
from dtensor_lower._explain.gpu_verdict import compiled_by_xla
from dtensor_passes.machine.topology import Topology

_KINDS = ("all_gather", "all_reduce", "reduce_scatter")
TRAINING_FLAGS = {
    **{f"xla_gpu_enable_pipelined_{kind}": True for kind in _KINDS},
    **{f"xla_gpu_{kind}_combine_threshold_bytes": 1 << 30 for kind in _KINDS},
    "xla_gpu_enable_all_gather_combine_by_dim": False,
    "xla_gpu_enable_reduce_scatter_combine_by_dim": False,
}
UNROLLING = {"xla_gpu_enable_while_loop_double_buffering": True}


class Row(NamedTuple):
    devices: int
    xla_seconds: float
    xla_bytes: int
    time: float
    memory: float
    forecast_error: float
    estimate_error: float


def compare(name: str, topology: Topology) -> Row:
    text = large_models.text_of(name)
    report = dtensor_lower.explain(text, topology=topology, suggestions=0, compile=True)
    devices, ours, rivals = math.prod(report.mesh.values()), report.compiled["ours"], [report.compiled["xla"]]
    for flags in (TRAINING_FLAGS | UNROLLING, TRAINING_FLAGS):
        tuned = compiled_by_xla(dtensor_lower.parse(text), devices, True, topology, flags)
        if tuned.all_priced or not rivals[0].all_priced:  # Unrolling can hide the trips of an outer loop.
            rivals.append(tuned)
            break
    xla = min(rivals, key=lambda rival: (rival.peak_bytes > topology.memory_bytes, rival.step_seconds))
    ratios = ours.step_seconds / xla.step_seconds, ours.peak_bytes / xla.peak_bytes
    errors = report.step_seconds / ours.step_seconds - 1, report.peak_bytes / ours.peak_bytes - 1
    return Row(devices, xla.step_seconds, xla.peak_bytes, *ratios, *errors)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_table(names: Sequence[str], topology: Topology) -> None:
    heading = "step", "GPUs", "XLA's time, ms", "XLA's peak, GB", "time", "peak", "forecast", "estimate"
    print_row(*heading)
    print_row(*["---"] * len(heading))
    rows = []
    for name in names:
        rows.append(row := compare(name, topology))
        figures = f"{row.xla_seconds * 1e3:,.0f}", f"{row.xla_bytes / 1e9:.1f}", f"{row.time:.2f}", f"{row.memory:.2f}"
        errors = f"{row.forecast_error:+.0%}", f"{row.estimate_error:+.0%}"
        print_row(f"`{name}`: {large_models.MODELS[name].__doc__}", row.devices, *figures, *errors)
    *_, times, peaks, forecasts, estimates = zip(*rows)
    for label, of_ratios, of_errors in (("mean", statistics.geometric_mean, statistics.mean), ("worst", max, max)):
        errors = (f"{of_errors(map(abs, column)):.0%}" for column in (forecasts, estimates))
        print_row(label, "", "", "", f"{of_ratios(times):.2f}", f"{of_ratios(peaks):.2f}", *errors)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/bench gpu", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(large_models.MODELS), default=list(large_models.MODELS))
    parser.add_argument("--topology", default="dgx-h100")
    flags = parser.parse_args()
    try:
        print_table(flags.models, Topology.load(flags.topology))
    except dtensor_lower.Error as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
