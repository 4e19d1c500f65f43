"""Reads a program that XLA has compiled for GPUs into the simulator's tasks, to forecast its time.

Its kernels and their order are settled, so nothing is guessed. Only a collective's start and its end are tied
together; every other task gets buffers of its own, as large as what it reads and writes.
Memory cannot be told from these.
"""

from __future__ import annotations

import json
import math
import re
import urllib.parse
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.hlo_import.respelling import Respelling
from dtensor_dialect.walk import all_ops

from ..machine.links import Span, together_in
from ..machine.simulator import Simulation
from ..machine.tasks import (
    BarrierTask,
    BranchTask,
    Buffer,
    CollectiveTask,
    ComputeTask,
    LoopTask,
    Routine,
    Shard,
    Task,
)
from ..machine.topology import Topology
from ..planners.cost import PRICED_AS, ragged_bytes
from ..planners.dtypes import Dtype
from ..planners.timetable import marks_among
from .attributes import plain

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{")
_LINE = re.compile(r" +(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([a-z-]+)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)[a-z0-9]*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")
_KERNELS = ("fusion", "custom-call", "copy", "sort", "dot", "fft")
_SLICES, _UPDATES = ("slice", "dynamic-slice", "gather"), {"dynamic-update-slice": 1, "scatter": -1}
"""The updates come with the position of the operand that they write."""
_HINTS, _MARKS = "mhlo.frontend_attributes", "dtensor_marks"
_BYTE = Dtype("i8", "signed", 8)


class _Instruction(NamedTuple):
    name: str
    arrays: list[Shard]
    opcode: str
    operands: list[_Instruction]
    attributes: str

    @property
    def size(self) -> int:
        return sum(array.size for array in self.arrays)


def show_pipelines_to_xla(module: ir.Module) -> None:
    """Repeats the marks of pipelines in a form that XLA hands on, since a stage runs only some jobs in a tick."""
    for op in all_ops(module):
        if marks := {name: plain(mark) for name, mark in marks_among(op.attributes).items()}:
            hints = {one.name: one.attr for one in op.attributes.get(_HINTS) or ()}
            hints[_MARKS] = ir.StringAttr.get(urllib.parse.quote(json.dumps(marks, default=dict)))
            op.attributes[_HINTS] = ir.DictAttr.get(hints)


def _marks(op: _Instruction) -> dict[str, Any]:
    found = re.search(rf'{_MARKS}="(.*?)"', op.attributes)
    return dict(json.loads(urllib.parse.unquote(found[1]))) if found else {}


def simulate_scheduled(hlo: str, topology: Topology, devices: int) -> Simulation:
    """Of the text of an executable's module. The tags are the names of its instructions."""
    return Simulation(_HloReader(hlo, topology, devices).routine("ENTRY"), topology, keeps_order=True)


class _HloReader:
    def __init__(self, hlo: str, topology: Topology, devices: int) -> None:
        self._topology, self._devices = topology, devices
        self._computations: dict[str, dict[str, _Instruction]] = {}
        self._spans: dict[str, Span] = {}
        current: dict[str, _Instruction] = {}
        for line in hlo.splitlines():
            if found := _LINE.fullmatch(line):
                name, type_, opcode, operands, attributes = found.groups()
                inputs = [current[operand] for operand in _NAME.findall(operands)]
                current[name] = _Instruction(name, [*map(_shard, _ARRAY.findall(type_))], opcode, inputs, attributes)
            elif header := _HEADER.fullmatch(line):
                current = self._computations["ENTRY" if header[1] else header[2]] = {}

    def routine(self, name: str) -> Routine:
        tasks, arrivals = list[Task](), dict[str, Buffer]()
        for op in self._computations[name].values():
            opcode = op.opcode.removesuffix("-start")
            if kind := PRICED_AS.get(opcode.replace("-", "_")):
                arrivals[op.name] = _bytes(0)
                sizes = [x.size for x in op.operands]
                sent = ragged_bytes(sizes) if opcode.startswith("ragged") else sum(sizes)
                tasks.append(CollectiveTask(kind, [], [arrivals[op.name]], op.name, self._span(op), sent))
                if opcode == op.opcode or '"is_sync":true' in op.attributes:
                    tasks.append(BarrierTask([arrivals[op.name]], [], op.name))
            elif opcode.endswith("-done") and op.operands[0].name in arrivals:
                tasks.append(BarrierTask([arrivals[op.operands[0].name]], [], op.name))
            elif opcode == "while":
                trips = re.search(r'known_trip_count":\{"n":"(\d+)', op.attributes)
                body = self.routine(_called(op, "body")[0])
                tasks.append(LoopTask([], [], op.name, body, int(trips[1]) if trips else None, None, _marks(op)))
            elif opcode in ("conditional", "call", "async"):
                called = _called(op, r"\w+_computations?|to_apply|calls")
                tasks.append(BranchTask([], [], op.name, [*map(self.routine, called)], _marks(op)))
            elif opcode in _KERNELS and '"AllocateBuffer"' not in op.attributes:
                tasks.append(self._kernel(op))
        return Routine([], tasks, [])

    def _kernel(self, op: _Instruction) -> ComputeTask:
        if summed := re.search(r'lhs_contracting_dim\w+(?:":\[|=\{)([^\]}]*)', op.attributes):
            lhs, rhs, result = op.operands[0].arrays[0], op.operands[1].arrays[0], op.arrays[0]
            flops = 2 * math.prod(result.shape) * math.prod(lhs.shape[d] for d in _numbers(summed[1]))
            exact = {"precision_config": ["HIGHEST"] if "HIGHEST" in op.attributes else []}
            reads = [Buffer(lhs), Buffer(rhs)]
            return ComputeTask("stablehlo.dot_general", reads, [Buffer(result)], op.name, exact, flops)
        if op.opcode == "fusion":
            touched = op.size + _read_beyond_results(list(self._computations[_called(op, "calls")[0]].values()))
            return ComputeTask("xla.fusion", [], [_bytes(max(0, touched))], op.name)
        reads, writes = [Buffer(array) for x in op.operands for array in x.arrays], [*map(Buffer, op.arrays)]
        if target := re.search(r'custom_call_target="([^"]*)".*?(?:backend_config=(.*))?$', op.attributes):
            attributes = {"call_target_name": target[1], "backend_config": target[2]}
            return ComputeTask("stablehlo.custom_call", reads, writes, op.name, attributes)
        return ComputeTask(f"xla.{op.opcode}", reads, writes, op.name)

    def _span(self, op: _Instruction) -> Span:
        found = re.search(r"(?:replica_groups|source_target_pairs)=.*?(?=, (?!device_ids)[a-z_]+=|$)", op.attributes)
        if (text := found[0] if found else "") not in self._spans:
            rows, levels = _groups(text, self._devices), self._topology.levels
            self._spans[text] = Span(rows.shape[1], self._devices, together_in(rows, rows.shape[1], levels))
        return self._spans[text]


def _read_beyond_results(fused: Sequence[_Instruction]) -> int:
    """The bytes that a fusion reads, less those of its results that an update in place leaves alone."""
    sources, uses, total = dict[str, str](), defaultdict[str, int](int), 0
    for op in fused:
        if op.opcode == "parameter":
            sources[op.name] = op.name
        elif op.opcode == "bitcast" and op.operands[0].name in sources:
            sources[op.name] = sources[op.operands[0].name]
        else:
            for index, operand in enumerate(op.operands):
                if operand.name in sources and index == 0 and op.opcode in _UPDATES:
                    total -= op.size - op.operands[_UPDATES[op.opcode]].size
                elif operand.name in sources:
                    uses[sources[operand.name]] += op.size if index == 0 and op.opcode in _SLICES else operand.size
    return total + sum(min(op.size, uses[op.name]) for op in fused if op.opcode == "parameter")


def _groups(text: str, devices: int) -> np.ndarray:
    """Rows of device ids, from a list, from a mesh's axes, or from an iota such as `[4,8]<=[8,4]T(1,0)`."""
    if iota := re.search(r"=\[([\d,]+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?", text):
        ids = np.arange(devices).reshape(_numbers(iota[2]))
        return ids.transpose(_numbers(iota[3]) if iota[3] else range(ids.ndim)).reshape(_numbers(iota[1]))
    listed = Respelling(text, "<XLA's program>").text.partition("=")[2].replace("{", "[").replace("}", "]")
    return np.array(json.loads(listed or "[]") or [range(devices)])


def _called(op: _Instruction, keys: str) -> list[str]:
    return _NAME.findall(" ".join(re.findall(rf"\b(?:{keys})=(\{{.*?\}}|\S+)", op.attributes)))


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _shard(array: tuple[str, str, str]) -> Shard:
    name, bits, dimensions = array
    return Shard.of(_numbers(dimensions), Dtype(name, "float" if "f" in name else "signed", int(bits or 8)))


def _bytes(count: int) -> Buffer:
    return Buffer(Shard.of([count], _BYTE))
