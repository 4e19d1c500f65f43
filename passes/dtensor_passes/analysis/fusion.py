"""Guesses which ops a compiler fuses, and so which values take memory and what each launch reads and writes.

%1 = convert %0         fused into %3
%2 = exponential %1     fused into %3
%3 = add %2, %b         a launch that reads %0 and %b, since a dot needs its operands in memory
%4 = dot %3, %w         a launch that reads %3 and %w
"""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.attributes import is_complex_constant
from dtensor_dialect.walk import all_ops

from .flops import MATMULS
from .sizes import bytes_of


def _named(names: str, dialect: str = "stablehlo") -> frozenset[str]:
    return frozenset(f"{dialect}.{name}" for name in names.split())


_RENAMING = _named("reshape bitcast_convert")
_SLICING = _named("slice dynamic_slice gather")
_STRIDING = _named("slice dynamic_slice transpose")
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
_FUSED = _RENAMING | _SLICING | _STRIDING | _CHEAP | _COSTLY
_UPDATES = _named("dynamic_update_slice scatter")
"""They change their first operand in place."""
_REDUCTIONS = _named("reduce reduce_window")
_FUSING = _FUSED | _UPDATES | _REDUCTIONS
_EPILOGUES = (_FUSED - _MOVING - _RENAMING) | _named("dynamic_update_slice")
_MAX_FUSED_READS = 32


class _Form(enum.IntEnum):
    """How far a value is from lying in memory."""

    STORED = 0
    STRIDED = 1
    """A slice or a transpose of something stored."""
    COMPUTED = 2


class _Source(NamedTuple):
    form: _Form
    reads: dict[ir.Value, float]
    """The bytes of each stored value that it takes to produce this one."""
    moved: frozenset[ir.Value] = frozenset()
    """Those whose elements do not stay in their places."""


class Launch(NamedTuple):
    """An op that runs by itself, with those that are fused into it."""

    op: ir.Operation
    name: str
    reads: dict[ir.Value, float]
    """The bytes that it reads of each stored value, in its regions too."""
    written: float
    operands: Sequence[Collection[ir.Value]]
    """The stored values behind each operand."""
    overwritable: Collection[ir.Value] = ()
    """The stored values over which it could write its result."""

    @property
    def is_fusion(self) -> bool:
        return self.name in _FUSED


class Sizes(dict[ir.Type, int]):
    """The bytes of values, worked out once for each type. One that is no static tensor has none."""

    def of(self, value: ir.Value) -> int:
        if (size := self.get(type_ := value.type)) is None:
            size = self[type_] = 0 if (found := bytes_of(value)) == math.inf else int(found)
        return size


def launches_of(block: ir.Block, sizes: Sizes, keeps_costly: bool = False) -> list[Launch]:
    """In program order. The last is the block's terminator.

    With `keeps_costly`, a function such as `exponential` is never computed again for a second user. Back ends
    differ in that, and it is the safe guess about memory.
    """
    ops, names, operands = zip(*_distinct_ops(block))
    users = Counter(value for inputs in operands for value in set(inputs))
    accepted = _accepted_forms(names, operands)
    sources: dict[ir.Value, _Source] = {}
    launches = []
    for op, name, inputs in zip(ops, names, operands):
        found = [sources.get(value) or _Source(_Form.STORED, {value: sizes.of(value)}) for value in inputs]
        behind = [source.reads for source in found]
        if name in _FUSED or (name == "stablehlo.dynamic_update_slice" and found[0].form is not _Form.STORED):
            size = sizes.of(result := op.result)
            if name in _SLICING:
                share = min(1, size / max(1, sizes.of(inputs[0])))
                found[0] = found[0]._replace(reads={value: read * share for value, read in found[0].reads.items()})
            source = _fused(name, found)
            is_kept = keeps_costly and name in _COSTLY and users[result] > 1
            is_needed = source.form > accepted.get(result, _Form.COMPUTED)
            if is_kept or is_needed or _is_worth_storing(source, size, users[result]):
                launches.append(Launch(op, name, source.reads, size, behind, source.reads.keys() - source.moved))
            else:
                sources[result] = source
        elif name in _UPDATES:
            updated = sizes.of(inputs[-1] if name == "stablehlo.scatter" else inputs[1])
            launches.append(
                Launch(op, name, dict.fromkeys(found[0].reads, 0.0) | _merged(found[1:]), updated, behind, behind[0])
            )
        else:
            launches.append(Launch(op, name, _merged(found), sum(map(sizes.of, op.results)), behind))
    return launches


def passed_to_epilogues(launches: Sequence[Launch], sizes: Sizes) -> set[ir.Value]:
    """The results of matmuls that only one elementwise launch reads, such as a gradient that is added to a sum.

    The matmul's kernel does that work as well, so they need not be written and read again.
    """
    readers = Counter(value for launch in launches for value in launch.reads)
    products = {launch.op.result for launch in launches if launch.name in MATMULS}
    return {
        value
        for launch in launches
        if launch.name in _EPILOGUES
        for value, read in launch.reads.items()
        if value in products and readers[value] == 1 and read == sizes.of(value)
    }


def _distinct_ops(block: ir.Block) -> Iterator[tuple[ir.Operation, str, list[ir.Value]]]:
    """Each op with its name and inputs. A fusible op or a plain reduction that repeats an earlier one is left out."""
    firsts: dict[Hashable, ir.Value] = {}
    replaced: dict[ir.Value, ir.Value] = {}
    for view in block:
        op = view.operation
        name = op.name
        inputs = [replaced.get(value, value) for value in (op.operands if name in _FUSING else _inputs(op))]
        reducer = [inner.name for inner in all_ops(op)[:-2]] if name in _REDUCTIONS else []
        if (name in _FUSED and not is_complex_constant(op)) or (len(reducer) == 1 and len(op.results) == 1):
            result, attributes = op.result, op.attributes
            key = name, *reducer, result.type, *inputs, *[attributes[attribute] for attribute in attributes]
            if (first := firsts.setdefault(key, result)) is not result:
                replaced[result] = first
                continue
        yield op, name, inputs


def _inputs(op: ir.Operation) -> list[ir.Value]:
    """Its operands, and the values around it that its regions use."""
    if not len(op.regions):
        return list(op.operands)
    inside = all_ops(op)
    own = {value for inner in inside for value in inner.results}
    own.update(value for inner in inside for region in inner.regions for block in region for value in block.arguments)
    return [*op.operands, *(value for inner in inside[:-1] for value in inner.operands if value not in own)]


def _accepted_forms(names: Sequence[str], operands: Sequence[list[ir.Value]]) -> dict[ir.Value, _Form]:
    """The values that some user cannot compute for itself, and the loosest form that all their users can read."""
    accepted: dict[ir.Value, _Form] = {}
    for name, inputs in zip(names, operands):
        if name in MATMULS:
            for value in inputs:
                accepted.setdefault(value, _Form.STRIDED)
        elif name == "stablehlo.scatter":
            accepted[inputs[0]] = _Form.STORED
        elif name not in _FUSING:
            accepted.update(dict.fromkeys(inputs, _Form.STORED))
    return accepted


def _fused(name: str, operands: Sequence[_Source]) -> _Source:
    """The result of a fusible op, as long as it is not stored."""
    if name == "stablehlo.constant":
        return _Source(_Form.STORED, {})
    if name in _RENAMING:
        return operands[0]
    reads = _merged(operands)
    form = max(operands[0].form, _Form.STRIDED) if name in _STRIDING else _Form.COMPUTED
    return _Source(form, reads, frozenset(reads if name in _MOVING else (x for one in operands for x in one.moved)))


def _merged(sources: Sequence[_Source]) -> dict[ir.Value, float]:
    if len(sources) == 1:
        return sources[0].reads
    reads: dict[ir.Value, float] = {}
    for source in sources:
        for value, read in source.reads.items():
            reads[value] = max(read, reads.get(value, 0))
    return reads


def _is_worth_storing(source: _Source, size: int, users: int) -> bool:
    """Whether that touches less memory than if each user computed the value again."""
    if source.form is not _Form.COMPUTED:
        return False
    if len(source.reads) > _MAX_FUSED_READS:
        return True
    return users > 1 and sum(source.reads.values()) * (users - 1) > size * (users + 1)
