"""Runs a per-device program on virtual CPU devices, and prints or saves each device's results.

In an .npz file, `arg0`, `arg1`, ... and `result0`, `result1`, ... have the devices along their first dimension, in the
order of their ids. TensorFlow's device id is not among the arguments.
"""

from __future__ import annotations

import argparse
import dataclasses
import io
import math
import os
import sys
import time
import zipfile
from pathlib import Path

import numpy as np

from dtensor_dialect.errors import Error
from dtensor_lower._parse import parse
from dtensor_lower._run import Arrays, LoweredProgram
from dtensor_lower.cli.command import Flags, read_input, run_command, write_output
from dtensor_lower.runtime.isolation import call_isolated
from dtensor_passes.options import parse_byte_size, with_options

_QUIET_SECONDS = 1
_MEASURED_CPUS, _MAX_MEASURED_CPUS = 8, 64


def _load(path: str) -> list[np.ndarray]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            names = [f"arg{index}" for index in range(len(archive))]
            if sorted(archive) != sorted(names):
                raise Error(f"has the arrays {', '.join(archive)}; expected {', '.join(names)}", path)
            return [archive[name] for name in names]
    except (zipfile.BadZipFile, ValueError) as error:
        raise Error(f"cannot read an .npz file: {error}", path) from None


def _by_device(arguments: list[np.ndarray], ids: tuple[int, ...], path: str) -> Arrays:
    for index, array in enumerate(arguments):
        if len(array) != len(ids):
            raise Error(
                f"arg{index} has shape {list(array.shape)}; expected {len(ids)} devices along dimension 0", path
            )
    return {device: [array[row] for array in arguments] for row, device in enumerate(ids)}


def _verify(parser: Flags, flags: argparse.Namespace) -> int:
    from dtensor_lower._verify.verify import verify
    from dtensor_passes.spmd.spmd_partition import SpmdPartition

    if flags.output or flags.engine == "tf":
        parser.error("--verify runs on XLA and saves no results")
    try:
        options, limit = dataclasses.asdict(with_options(SpmdPartition, flags.verify)), parse_byte_size(flags.max_bytes)
    except ValueError as error:
        parser.error(str(error))
    options["num_partitions"] = flags.devices or options["num_partitions"]
    start = time.monotonic()

    def progress(message: str) -> None:
        if (seconds := time.monotonic() - start) > _QUIET_SECONDS:
            print(f"[{seconds:.0f} s] {message}", file=sys.stderr)

    module, inputs = parse(*read_input(flags.input)), _load(flags.inputs) if flags.inputs else None
    result = verify(
        module, inputs=inputs, seed=flags.seed, max_bytes=limit, timeout=flags.timeout, progress=progress, **options
    )
    print(result, file=sys.stdout if result.ok else sys.stderr)
    return 0 if result.ok else 1


def _measure(parser: Flags, flags: argparse.Namespace) -> int:
    """Unlike a program's run, this uses JAX's own devices, which may be accelerators and may span processes."""
    if flags.input != "-" or flags.output or flags.inputs or flags.engine or flags.verify is not None:
        parser.error("--measure-topology runs no program; it takes only --devices and the flags for several processes")
    cluster = flags.coordinator, flags.processes, flags.process_id
    if any(flag is not None for flag in cluster) and (None in cluster or not 0 <= flags.process_id < flags.processes):
        parser.error("several processes need --coordinator HOST:PORT, --processes N and a --process-id from 0 to N-1")
    if (flags.devices or 0) > _MAX_MEASURED_CPUS or not 0 < flags.timeout < 1e9:
        parser.error(f"expected at most {_MAX_MEASURED_CPUS} --devices, and a positive --timeout")
    if flags.measure_topology != "-" and not Path(flags.measure_topology).resolve().parent.is_dir():
        raise Error("cannot write the output: its folder does not exist", flags.measure_topology)
    import jax

    from dtensor_lower.runtime.measure import measure_topology, topology_text

    is_count_given = jax.config.jax_num_cpu_devices > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if flags.devices or not (is_count_given or flags.coordinator):
        jax.config.update("jax_num_cpu_devices", flags.devices or _MEASURED_CPUS)
    if flags.coordinator:
        jax.distributed.initialize(
            *cluster,
            cluster_detection_method="deactivate",
            coordinator_bind_address=flags.coordinator,
            initialization_timeout=math.ceil(flags.timeout),
        )
    write_output(flags.measure_topology, topology_text(measure_topology()).encode())
    if flags.coordinator:
        jax.distributed.shutdown()
    return 0


def _main(arguments: list[str]) -> int:
    parser = Flags("dtensor-run", __doc__)
    parser.add_argument("--engine", type=str.lower, choices=["xla", "tf"], help="by default tf if there are tf.* ops")
    parser.add_argument("--devices", type=int, metavar="N", help="for a program that does not say how many")
    parser.add_argument("--inputs", metavar="IN.npz", help="by default small whole numbers, drawn from the seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS")
    parser.add_argument("-o", dest="output", metavar="OUT.npz", help="save the results instead of printing them")
    parser.add_argument(
        "--verify",
        nargs="?",
        const="",
        metavar="OPTIONS",
        help="partition a program with global shapes, and compare it with the unsharded run;\n"
        "--verify='…' takes the options of --spmd-partition, and --inputs has global arrays",
    )
    parser.add_argument("--max-bytes", default="4GiB", help="--verify checks a larger program one op at a time")
    parser.add_argument("--measure-topology", metavar="OUT.json", help="time the devices at hand instead of running")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="to measure several processes: where the first is")
    parser.add_argument("--processes", type=int, metavar="N", help="how many they are")
    parser.add_argument("--process-id", type=int, metavar="I", help="which of them this is")
    flags = parser.read(["--verify=" if word == "--verify" else word for word in arguments])
    if flags.seed < 0 or (flags.devices or 0) < 0:
        parser.error("--seed and --devices must not be negative")
    if flags.measure_topology is not None:
        return _measure(parser, flags)
    if (flags.coordinator, flags.processes, flags.process_id) != (None, None, None):
        parser.error("--coordinator, --processes and --process-id are for --measure-topology")
    if flags.verify is not None:
        return _verify(parser, flags)

    stacked = [np.atleast_1d(array) for array in _load(flags.inputs)] if flags.inputs else None
    devices = range(flags.devices or (len(stacked[0]) if stacked else 0))
    program = LoweredProgram.of(parse(*read_input(flags.input)), flags.engine, devices, exactly=bool(flags.devices))
    inputs = program.inputs(None if stacked is None else _by_device(stacked, program.ids, flags.inputs), flags.seed)
    results: Arrays = call_isolated(LoweredProgram.execute, program, inputs, timeout=flags.timeout)

    if flags.output:
        file = io.BytesIO()
        columns = {f"result{index}": np.stack(shards) for index, shards in enumerate(zip(*results.values()))}
        np.savez(file, allow_pickle=False, **columns)
        write_output(flags.output, file.getvalue())
    else:
        lines = [
            f"device {device}, result {index}: {array.dtype}{list(array.shape)}\n{array}\n"
            for device, arrays in results.items()
            for index, array in enumerate(arrays)
        ]
        write_output("-", "".join(lines).encode())
    return 0


def main(arguments: list[str] | None = None) -> int:
    return run_command("dtensor-run", _main, arguments)
