"""How far a right result may be from the reference, which depends on the ops that it is computed by."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import ml_dtypes

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.walk import all_ops, ops_named
from dtensor_lower.runtime.arrays import dtype_of

# These hand elements on as they are, or with the other sign. The ops in their regions are judged on their own.
_EXACT = frozenset(
    """broadcast broadcast_in_dim bitcast_convert call case complex concatenate constant copy dynamic_slice
    dynamic_update_slice gather get_tuple_element if imag negate optimization_barrier pad real reshape reverse scatter
    select slice sort top_k transpose tuple while""".split()  # noqa: SIM905
)
# These round, but the sign of their result follows from the signs of their operands. That of a sum does not:
# -(1 + -1) is -0.0 and -1 + 1 is 0.0. Nor does XLA say which of two zeros is the greater.
_EXACT_IN_SIGN = frozenset(("abs", "convert", "divide", "multiply", "sign", "sqrt", "tanh"))
_WIDE_ULPS, _NARROW_ULPS = 2000, 6
_MOST_RELATIVE = 1 / 8  # Six steps of an 8-bit float would allow anything.


class Tolerance(NamedTuple):
    relative: float = 0.0
    """The error allowed in a float, as a part of its array's largest value. Zero asks for equality."""
    any_zero: bool = False
    """Whether 0.0 and -0.0 count as equal."""


def result_tolerances(module: ir.Module, any_zero: bool = False) -> list[Tolerance]:
    """For each result of `@main`: the loosest tolerance of any op that it depends on."""
    return [_loosest([found, Tolerance(any_zero=any_zero)]) for found in _Functions(module).results("main")]


def loses_negative_zeros(partitioned: ir.Module) -> bool:
    """XLA's sums across CPU devices start from 0.0, so they give 0.0 even if every device has -0.0."""
    reductions = ops_named(partitioned, ("stablehlo.all_reduce", "stablehlo.reduce_scatter"))
    return any(_rounding(x.type) for op in reductions for x in op.results)


class _Functions:
    def __init__(self, module: ir.Module) -> None:
        self._symbols = ir.SymbolTable(module.operation)
        self._results: dict[str, list[Tolerance]] = {}

    def results(self, name: str) -> list[Tolerance]:
        if name not in self._results:
            *ops, terminator = (view.operation for view in self._symbols[name].regions[0].blocks[0])
            known: dict[ir.Value, Tolerance] = {}
            for op in ops:
                inside = all_ops(op)
                inherited = (known[x] for inner in inside for x in inner.operands if x in known)
                known |= dict.fromkeys(op.results, _loosest([*inherited, *map(self._own, inside)]))
            self._results[name] = [known.get(x, Tolerance()) for x in terminator.operands]
        return self._results[name]

    def _own(self, op: ir.Operation) -> Tolerance:
        """What the op itself adds."""
        dialect, _, name = op.name.partition(".")
        if op.name == "func.call":
            return _loosest(self.results(op.attributes["callee"].value))
        relative = max((_rounding(x.type) for x in op.results), default=0.0)
        if not relative or name in _EXACT or dialect == "sdy":
            return Tolerance()
        if name == "convert" and _rounding(op.operands[0].type) > relative:  # to a wider float
            return Tolerance()
        return Tolerance(relative, any_zero=name not in _EXACT_IN_SIGN)


def _loosest(tolerances: Iterable[Tolerance]) -> Tolerance:
    relatives, any_zeros = zip(Tolerance(), *tolerances)
    return Tolerance(max(relatives), any(any_zeros))


def _rounding(type_: ir.Type) -> float:
    """The error that reordered arithmetic may cause in this type; none unless it holds floats."""
    if isinstance(type_, ir.TupleType):
        return max((_rounding(type_.get_type(i)) for i in range(type_.num_types)), default=0.0)
    if not isinstance(type_, ir.ShapedType) or not isinstance(type_.element_type, ir.FloatType | ir.ComplexType):
        return 0.0
    facts = ml_dtypes.finfo(dtype_of(type_.element_type))
    return min(float(facts.eps) * (_WIDE_ULPS if facts.bits > 16 else _NARROW_ULPS), _MOST_RELATIVE)
