"""Guesses which tasks a compiler fuses, and so which buffers take memory and what each launch reads and writes.

%1 = convert %0         fused into %3
%2 = exponential %1     fused into %3
%3 = add %2, %b         a launch that reads %0 and %b, since a dot needs its operands in memory
%4 = dot %3, %w         a launch that reads %3 and %w
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..planners.dtypes import Dtype
from .matmuls import MATMULS, is_vector_product, rounds_to_half
from .tasks import UPDATES, Buffer, ComputeTask, LoopTask, Routine, Shard, Task, routines_of


def _named(names: str, dialect: str = "stablehlo") -> frozenset[str]:
    return frozenset(f"{dialect}.{name}" for name in names.split())


_RENAMING = _named("reshape bitcast_convert") | {"copy"}
"""In a plan, a "copy" is a sharding constraint."""
_SLICING = _named("slice dynamic_slice gather")
_TRANSPOSING = _named("transpose")
_STRIDING = _TRANSPOSING | _named("slice dynamic_slice")
_MOVING = _SLICING | _STRIDING | _named("concatenate dynamic_update_slice pad reverse")
_CHEAP = _named("square next_after is_inf", "chlo") | _named(
    """abs add and broadcast broadcast_in_dim ceil clamp compare complex concatenate constant convert
    count_leading_zeros floor imag iota is_finite maximum minimum multiply negate not or pad partition_id popcnt real
    reduce_precision replica_id reverse round_nearest_afz round_nearest_even select shift_left shift_right_arithmetic
    shift_right_logical sign subtract xor"""
)
_COSTLY = _named("acos acosh asin asinh atan atanh cosh digamma erf erf_inv erfc lgamma sinh tan", "chlo") | _named(
    """atan2 cbrt cosine divide exponential exponential_minus_one log log_plus_one logistic power remainder rsqrt sine
    sqrt tan tanh"""
)
FUSIBLE = _RENAMING | _SLICING | _STRIDING | _CHEAP | _COSTLY
"""The ops that can become part of their users."""
_UPDATES = _named("dynamic_update_slice scatter")
"""They change their first operand in place."""
_REDUCTIONS = _named("reduce reduce_window")
FUSING = FUSIBLE | _UPDATES | _REDUCTIONS
"""The ops that can compute their operands themselves."""
_EPILOGUES = (FUSIBLE - _MOVING - _RENAMING) | _named("dynamic_update_slice")
_QUANTISED = (2, 4, 8)
"""A matmul widens numbers of so many bits as it reads them."""
_SPREADING = _named("constant broadcast_in_dim convert") | _RENAMING
_SCALAR_BYTES = 16
_MAX_FUSED_READS = 32
_HALF = Dtype("bf16", "float", 16)
_NOTHING: frozenset[Buffer] = frozenset()


class _Form(enum.IntEnum):
    """How far a value is from lying in memory."""

    STORED = 0
    STRIDED = 1
    """A transpose or on some machines a slice of something stored, which a matmul reads in place."""
    COMPUTED = 2


_STORED, _STRIDED, _COMPUTED = _Form


class _Source(NamedTuple):
    form: _Form
    reads: dict[Buffer, float]
    """The bytes of each stored buffer that it takes to produce this one."""
    moved: frozenset[Buffer] = _NOTHING
    """Those whose elements do not stay in their places."""


_CONSTANT = _Source(_STORED, {})


@dataclass(eq=False, slots=True)
class Launch:
    """A task that runs by itself, with those that are fused into it."""

    task: Task
    reads: Collection[Buffer]
    """The stored buffers that it needs, in its routines too."""
    touched: float
    """The bytes of memory that it reads and writes."""
    overwritable: Collection[Buffer] = ()
    """The stored buffers over which it could write its result."""
    operands: Sequence[Buffer | None] = ()
    """Of a task that computes nothing itself: the stored buffer behind each operand, or None for a constant."""
    inner: Sequence[FusedRoutine] = ()
    """A loop's body and then its condition, or the branches."""
    joins_kernel: bool = False
    """Whether it runs as a part of an earlier launch's kernel, and so takes no time to start."""


class FusedRoutine(NamedTuple):
    """`results` are the stored buffers behind the routine's, and `captured` those that it reads from around it."""

    routine: Routine
    launches: list[Launch]
    results: Sequence[Buffer | None]
    captured: Collection[Buffer]


def fuse(routine: Routine, copies_slices: bool) -> FusedRoutine:
    """The launches are in program order. Unless a matmul `copies_slices`, it reads them where they are."""
    return _Fuser(routine, set(), _TRANSPOSING if copies_slices else _STRIDING).fused()


class _Fuser:
    def __init__(self, routine: Routine, splats: set[Buffer], striding: frozenset[str]) -> None:
        self._striding = striding
        """The ops whose result a matmul reads without a copy."""
        self._splats = splats
        """The buffers that one constant fills, here and in the routines around. A loop makes its own."""
        self._routine, self._tasks = routine, _with_roundings(routine.tasks)
        self._inner: dict[Task, list[FusedRoutine]] = {}
        self._sources: dict[Buffer, _Source] = {}
        self._users: dict[Buffer, int] = {}
        self._accepted: dict[Buffer, _Form] = dict.fromkeys(routine.results, _STORED)
        """For the buffers that some user cannot compute for itself, the loosest form that all their users can read."""
        self._bytes_read: dict[Launch, dict[Buffer, float]] = {}

    def fused(self) -> FusedRoutine:
        routine = self._routine
        self._survey()
        launches = [launch for task in self._tasks if (launch := self._launch(task))]
        self._pass_to_epilogues(launches)
        self._share_reads(launches)
        results = [self._stored(buffer) for buffer in routine.results]
        own = {*routine.arguments, *[buffer for launch in launches for buffer in launch.task.writes]}
        needed = [*[buffer for launch in launches for buffer in launch.reads], *filter(None, results)]
        return FusedRoutine(routine, launches, results, {buffer: None for buffer in needed if buffer not in own})

    def _survey(self) -> None:
        """Counts each buffer's users, and finds the forms that they accept."""
        users, accepted, splats = self._users, self._accepted, self._splats
        for task in self._tasks:
            reads = task.reads
            if type(task) is not ComputeTask:
                if routines := routines_of(task):
                    reads = self._fuse_inner(task, routines)
                accepted.update(dict.fromkeys(reads, _STORED))
            elif task.name in _SPREADING and (reads[0] in splats if reads else task.writes[0].size <= _SCALAR_BYTES):
                splats.add(task.writes[0])
            elif task.name in MATMULS:
                for buffer in () if is_vector_product(task) else reads:
                    accepted.setdefault(buffer, _STRIDED)
            elif task.name == "stablehlo.scatter":
                accepted[reads[0]] = _STORED
            elif task.name not in FUSING:
                accepted.update(dict.fromkeys(reads, _STORED))
            for buffer in reads if len(reads) < 2 else set(reads):
                users[buffer] = users.get(buffer, 0) + 1

    def _fuse_inner(self, task: Task, routines: Sequence[Routine]) -> list[Buffer]:
        """Gives the buffers that must be stored for the task."""
        reads = list(task.reads)
        if isinstance(task, LoopTask):
            handed_on = [old is new for old, new in zip(task.body.arguments, task.body.results)]
            for index, first in enumerate(task.reads):
                if handed_on[index] and first in self._splats:
                    self._splats.update([task.writes[index], *(routine.arguments[index] for routine in routines)])
            reads = [first for first, stays in zip(reads, handed_on) if not (stays and first in self._splats)]
        self._inner[task] = inner = [_Fuser(routine, self._splats, self._striding).fused() for routine in routines]
        return reads + [buffer for routine in inner for buffer in routine.captured]

    def _source(self, buffer: Buffer) -> _Source:
        if (source := self._sources.get(buffer)) is None:
            source = _CONSTANT if buffer in self._splats else _Source(_STORED, {buffer: buffer.size})
            self._sources[buffer] = source
        return source

    def _stored(self, buffer: Buffer) -> Buffer | None:
        return next(iter(self._source(buffer).reads), None)

    def _launch(self, task: Task) -> Launch | None:
        """None if the task becomes part of its users."""
        if type(task) is not ComputeTask:
            operands, inner = [self._stored(buffer) for buffer in task.reads], self._inner.get(task, ())
            captured = [self._stored(buffer) for routine in inner for buffer in routine.captured]
            return Launch(task, dict.fromkeys(filter(None, operands + captured)), 0, (), operands, inner)
        name, found = task.name, [*map(self._source, task.reads)]
        if name in FUSIBLE or (name == "stablehlo.dynamic_update_slice" and found[0].form is not _STORED):
            result = task.writes[0]
            source = _fused(task, found, self._striding)
            if source.form <= self._accepted.get(result, _COMPUTED) and not self._is_worth_storing(result, source):
                self._sources[result] = source
                return None
            self._sources[result] = _Source(_STORED, {result: result.size})
            return self._kernel(task, source.reads, result.size, source.reads.keys() - source.moved)
        if name in _UPDATES or (name.startswith("aten.") and UPDATES in task.attributes and found[1:]):
            updated = task.reads[-1 if name == "stablehlo.scatter" else 1].size
            updated = updated if name in _UPDATES else int(updated * task.attributes[UPDATES])
            return self._kernel(task, dict.fromkeys(found[0].reads, 0.0) | _merged(found[1:]), updated, found[0].reads)
        return self._kernel(task, _merged(found), sum([buffer.size for buffer in task.writes]), ())

    def _kernel(
        self, task: ComputeTask, reads: dict[Buffer, float], written: int, overwritable: Collection[Buffer]
    ) -> Launch:
        launch = Launch(task, reads, sum(reads.values()) + written, overwritable)
        self._bytes_read[launch] = reads
        return launch

    def _is_worth_storing(self, buffer: Buffer, source: _Source) -> bool:
        """Whether that touches less memory than if each user computed the value again."""
        if source.form is not _COMPUTED:
            return False
        if len(source.reads) > _MAX_FUSED_READS:
            return True
        users = self._users.get(buffer, 0)
        return users > 1 and sum(source.reads.values()) * (users - 1) > buffer.size * (users + 1)

    def _pass_to_epilogues(self, launches: Sequence[Launch]) -> None:
        """A product that only one elementwise launch reads, such as a gradient that is added to a sum, is not written
        and read again: the matmul's kernel does that work as well."""
        readers = Counter([buffer for launch in launches for buffer in launch.reads])
        readers.update(map(self._stored, self._routine.results))  # type: ignore[arg-type]
        products: dict[Buffer, Launch] = {}
        for launch, reads in self._bytes_read.items():
            task = launch.task
            assert isinstance(task, ComputeTask)
            if task.name in MATMULS:
                products[task.writes[0]] = launch
            elif task.name in _EPILOGUES:
                for buffer in reads.keys() & products.keys():
                    if readers[buffer] == 1 and reads[buffer] == buffer.size:
                        products[buffer].touched -= buffer.size
                        launch.touched -= buffer.size

    def _share_reads(self, launches: Sequence[Launch]) -> None:
        """Fusions that can run as one kernel with several results read each buffer once, and pass theirs on directly.

        They can if they are equally deep: behind the same number of launches that must be complete before their users
        start, such as matmuls and reductions. The three updates of Adam are an example. A reduction along rows
        need not be complete, so a softmax or a norm is one kernel too.
        """
        depths, at_hand = dict[Buffer, int](), set[tuple[Buffer, int]]()
        for launch in launches:
            task, depth = launch.task, max([depths.get(buffer, 0) for buffer in launch.reads], default=0)
            name = task.name if type(task) is ComputeTask else ""
            if name in FUSING:
                for buffer, read in self._bytes_read[launch].items():
                    if read == buffer.size:
                        if (buffer, depth) in at_hand:
                            launch.touched, launch.joins_kernel = launch.touched - read, True
                        at_hand.add((buffer, depth))
            if name in FUSIBLE:
                at_hand.add((task.writes[0], depth))
            for buffer in task.writes:
                depths[buffer] = depth if name in FUSIBLE or _reduces_rows(launch) else depth + 1


def _reduces_rows(launch: Launch) -> bool:
    """Whether it reduces only the last dimension, and that is the last of the largest stored buffer too."""
    task = launch.task
    if type(task) is not ComputeTask or task.name != "stablehlo.reduce" or not launch.reads:
        return False
    shape, largest = task.reads[0].shard.shape, max(launch.reads, key=lambda buffer: buffer.size)
    return task.attributes.get("dimensions") == (len(shape) - 1,) and largest.shard.shape[-1:] == shape[-1:]


def _with_roundings(tasks: Sequence[Task]) -> list[Task]:
    """Makes explicit the conversions that a dot's algorithm asks for, so that the wide operand need not be stored."""
    found, rounded = list[Task](), dict[Buffer, Buffer]()
    for task in tasks:
        if type(task) is ComputeTask and task.name == "stablehlo.dot_general" and rounds_to_half(task):
            for wide in task.reads:
                if wide.shard.dtype.bits > _HALF.bits and wide not in rounded:
                    rounded[wide] = Buffer(Shard.of(wide.shard.shape, _HALF), wide.tag)
                    found.append(ComputeTask("stablehlo.convert", [wide], [rounded[wide]], task.tag))
            found.append(replace(task, reads=[rounded.get(buffer, buffer) for buffer in task.reads]))
        else:
            found.append(task)
    return found


def _fused(task: ComputeTask, operands: list[_Source], striding: frozenset[str]) -> _Source:
    """The result of a fusible op, as long as it is not stored."""
    name = task.name
    if name == "stablehlo.constant":
        return _CONSTANT
    if name in _RENAMING and operands:
        return operands[0]
    if name == "stablehlo.convert" and task.reads[0].shard.dtype.bits in _QUANTISED and operands[0].form < _COMPUTED:
        return _Source(_STRIDED, operands[0].reads, operands[0].moved)
    if name not in _MOVING:
        moved = _NOTHING
        for operand in operands:
            if operand.moved:
                moved |= operand.moved
        return _Source(_COMPUTED, _merged(operands), moved)
    if name in _SLICING:
        share = min(1, task.writes[0].size / max(1, task.reads[0].size))
        operands[0] = _Source(operands[0].form, {buffer: read * share for buffer, read in operands[0].reads.items()})
    reads = _merged(operands)
    return _Source(max(operands[0].form, _STRIDED) if name in striding else _COMPUTED, reads, frozenset(reads))


def _merged(sources: Sequence[_Source]) -> dict[Buffer, float]:
    """The dictionaries of sources are shared, and never changed."""
    reads: dict[Buffer, float] = {}
    for source in sources:
        if not reads:
            reads = source.reads
        elif source.reads and source.reads is not reads:
            reads = dict(reads)
            for buffer, read in source.reads.items():
                if read >= reads.get(buffer, 0):
                    reads[buffer] = read
    return reads
