"""Ops as einsums over factors, and the ways to give those factors axes.

    ([i, k], [k, j])->([i, j]) reduction={k}      a matrix product
    ([ij])->([i, j]) {i=4}                        a reshape

Splitting a factor splits every dimension that it is part of. Splitting a reduction factor leaves
the results partial. A dimension with no factor is never split.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes
from dtensor_dialect.sharding import Shape, Sharding

Dims = tuple[tuple[int, ...], ...]
"""For each dimension of a tensor, its factors from major to minor."""

Assignment = tuple[Axes, ...]
"""The axes of each factor."""


def has_factor(dims: Dims, factor: int) -> bool:
    return any(factor in dim for dim in dims)


def dim_of(dims: Dims, factor: int) -> int | None:
    """The dimension that has this factor and no other."""
    return dims.index((factor,)) if (factor,) in dims else None


class Blocks(NamedTuple):
    """How a kernel can be split further, by someone who does more than run it on shards. See `rules/blockwise.py`."""

    reduced: frozenset[int]
    """The factors over which the results that lack them are sums, or are merged."""
    whole: frozenset[int]
    softmax: int | None
    causal: tuple[int, ...]
    """Two factors, if a position along the first meets only those along the second that are no later."""


@dataclass(frozen=True, eq=False)
class Factors:
    sizes: Shape
    operands: tuple[Dims, ...]
    results: tuple[Dims, ...]
    reduced: frozenset[int] = frozenset()
    reduction: str = "Add"
    whole: frozenset[int] = frozenset()
    """Factors that are never split."""
    even: frozenset[int] = frozenset()
    """Factors that are split only where that needs no padding."""
    mirrored: frozenset[int] = frozenset()
    """Factors whose tiles run the other way in the operands."""
    pinned: Mapping[int, Axes] = field(default_factory=dict)
    """Factors that always have these axes."""
    blocks: Blocks | None = None

    def in_blocks(self) -> Factors:
        return replace(self, reduced=self.blocks.reduced, whole=self.blocks.whole) if self.blocks else self

    @functools.cached_property
    def _compound(self) -> list[tuple[int, ...]]:
        return list({dim for dims in self.operands + self.results for dim in dims if len(dim) > 1})

    @functools.cached_property
    def splittable(self) -> list[int]:
        return [f for f in range(len(self.sizes)) if f not in self.whole and f not in self.pinned]

    def places(self, factor: int) -> dict[int, int]:
        """The dimension that has the factor, in the tensors that have it. They are numbered operands first."""
        return {
            t: d for t, dims in enumerate(self.operands + self.results) for d, own in enumerate(dims) if factor in own
        }

    def project(self, dims: Dims, sharding: Sharding, *, operand: bool) -> Assignment:
        """The axes that the factors would need for one tensor to keep its sharding."""
        found: list[Axes] = [()] * len(self.sizes)
        for factors, axes in zip(dims, sharding.dims):
            for f in factors if axes else ():
                tiles = math.gcd(ax.count(axes), self.sizes[f]) if len(factors) > 1 else ax.count(axes)
                found[f], axes = ax.split(axes, tiles)
                if operand and f in self.mirrored:
                    found[f] = ax.mirrored(found[f])
                if tiles < self.sizes[f]:
                    break
        return tuple(found)

    def tiling(self, dims: Dims, assignment: Assignment, *, operand: bool) -> tuple[Axes, ...]:
        if operand and self.mirrored:
            assignment = self.mirror(assignment)
        return tuple(sum((assignment[f] for f in factors), ()) for factors in dims)

    def mirror(self, assignment: Assignment) -> Assignment:
        """The assignment as the operands have it."""
        return tuple(ax.mirrored(axes) if f in self.mirrored else axes for f, axes in enumerate(assignment))

    def legal(self, assignment: Sequence[Axes]) -> Assignment:
        """Drops axes until tiles are contiguous: a minor factor may only be split once the major ones are used up."""
        axes = [self.pinned.get(f, () if f in self.whole else a) for f, a in enumerate(assignment)]
        for f in self.even:
            while self.sizes[f] % ax.count(axes[f]):
                axes[f] = axes[f][:-1]
        before = None
        while self._compound and axes != before:
            before = list(axes)
            for factors in self._compound:
                used_up = True
                for f in factors:
                    while axes[f] and (not used_up or self.sizes[f] % ax.count(axes[f])):
                        axes[f] = axes[f][:-1]
                    used_up = used_up and ax.count(axes[f]) == self.sizes[f]
        return tuple(axes)

    def merged(self, wishes: Iterable[Assignment], reserved: Axes) -> Assignment:
        """Grants each wish in turn, as far as the earlier ones and the `reserved` axes allow."""
        axes: list[Axes] = [()] * len(self.sizes)
        used = reserved
        for wish in wishes:
            for f in self.splittable:
                if wish[f][: len(axes[f])] == axes[f]:
                    for axis in wish[f][len(axes[f]) :]:
                        if not ax.independent((*used, axis)):
                            break
                        axes[f] += (axis,)
                        used += (axis,)
        return self.legal(axes)

    def candidates(self, wishes: Sequence[Assignment], idle: Axes, reserved: Axes) -> Iterator[Assignment]:
        """Assignments worth pricing, the one that grants the wishes in order first.

        They grant some wishes before others, give up one factor, and move the `idle` axes that are
        then unused onto some factor.
        """
        wishes = list(dict.fromkeys(wishes))
        seen = {(first := self.merged(wishes, reserved)): None}
        yield first
        few = wishes[:3] + wishes[3:][-1:]
        orders = (order for length in range(min(len(few), 3) + 1) for order in itertools.permutations(few, length))
        bases = dict.fromkeys(self.merged(order, reserved) for order in orders)
        for base in list(bases):
            bases |= {self.legal((*base[:f], (), *base[f + 1 :])): None for f in self.splittable if base[f]}
        for base in bases:
            for assignment in (base, *self._relocated(base, idle, reserved)):
                if assignment not in seen:
                    seen[assignment] = None
                    yield assignment

    def _relocated(self, base: Assignment, idle: Axes, reserved: Axes) -> Iterator[Assignment]:
        """`base` with the idle axes that it leaves unused, on each factor in turn as far as they pad it little."""
        used = sum((base[f] for f in self.splittable), reserved)
        left: Axes = ()
        for axis in idle:
            if ax.independent((*used, *left, axis)):
                left += (axis,)
        for first in self.splittable if left else ():
            axes = list(base)
            for axis in left:
                for f in (first, *self.splittable):
                    tiles = ax.count(axes[f]) * axis.size
                    if self.sizes[f] % tiles == 0 or self.sizes[f] > 4 * tiles:
                        axes[f] += (axis,)
                        break
            yield self.legal(axes)


class FactorTable:
    """Numbers the factors of a rule as they are declared."""

    def __init__(self, *shapes: Shape) -> None:
        self.sizes: list[int] = []
        self._shapes = shapes
        self._dims: list[list[tuple[int, ...]]] = [[()] * len(shape) for shape in shapes]

    def add(self, size: int, *places: tuple[int, int]) -> int:
        """A new factor, minor to those that are already at each (tensor, dimension)."""
        for tensor, dim in places:
            self._dims[tensor][dim] += (len(self.sizes),)
        self.sizes.append(size)
        return len(self.sizes) - 1

    def add_batch(self, rank: int) -> None:
        """A factor for each of the leading dimensions that all tensors share."""
        for d in range(rank):
            self.add(self._shapes[0][d], *((t, d) for t in range(len(self._shapes))))

    def split(self, operands: int) -> tuple[Shape, tuple[Dims, ...], tuple[Dims, ...]]:
        """The first three fields of `Factors`, given how many of the tensors are operands."""
        dims = tuple(map(tuple, self._dims))
        return tuple(self.sizes), dims[:operands], dims[operands:]


_NAME = r"[a-z](?:_\d+)?"
_SETS = ("reduction", "need_replication", "permutation", "blocked_propagation", "softmax", "causal")
_RULE = re.compile(r"\(([^()]*)\)->\(([^()]*)\)((?:(?:[a-z_]+=)?\{[^{}]*\})*)(?:,?custom)?")


def check_rule(text: str) -> re.Match[str]:
    """Raises ValueError for the faults that do not depend on shapes."""
    match, tensor = _RULE.fullmatch("".join(str(text).split())), rf"\[(?:(?:{_NAME})+(?:,(?:{_NAME})+)*)?\]"
    if not match or not all(re.fullmatch(rf"(?:{tensor}(?:,{tensor})*)?", match[side]) for side in (1, 2)):
        raise ValueError(
            f"cannot read the rule {text!r}; expected a form such as ([i,k],[k,j])->([i,j]) reduction={{k}}"
        )
    for names in (re.findall(_NAME, dims) for dims in re.findall(tensor, match[1] + match[2])):
        if len(set(names)) < len(names):
            raise ValueError(f"the rule {text!r} has a factor twice in one tensor; each letter is a factor")
    for kind, listed in re.findall(r"([a-z_]+)=\{([^{}]*)\}", match[3]):
        if kind not in _SETS:
            raise ValueError(f"the rule {text!r} has the set {kind}; expected one of {', '.join(_SETS)}")
        if unknown := set(filter(None, listed.split(","))) - set(re.findall(_NAME, match[1] + match[2])):
            raise ValueError(f"the rule {text!r} lists {min(unknown)} under {kind}, but no tensor has that factor")
        if (count := {"softmax": 1, "causal": 2}.get(kind)) and len(set(re.findall(_NAME, listed))) != count:
            raise ValueError(f"the rule {text!r} has {kind}={{{listed}}}; expected {count} of its factors")
    return match


def factors_text(factors: Factors, shapes: Sequence[Shape]) -> str:
    """A rule for Shardy's propagation. `shapes` are the operands' and then the results'."""
    sizes: dict[int, int] = {}
    factors = factors.in_blocks()
    reduced = {f for f in factors.reduced if not any(has_factor(dims, f) for dims in factors.results)}

    def spell(dim: tuple[int, ...], size: int) -> str:
        own = {f: factors.sizes[f] for f in dim if factors.sizes[f] > 1}
        if not own or set(dim) <= factors.whole or math.prod(own.values()) != size:
            own = {-1 - len(sizes): size}  # a factor of its own, along which nothing spreads
        sizes.update(own)
        return "".join(map(name, own))

    def name(factor: int) -> str:
        index = list(sizes).index(factor)
        return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"

    tensors = [f"[{', '.join(map(spell, *pair))}]" for pair in zip(factors.operands + factors.results, shapes)]
    count, listed = len(factors.operands), ", ".join(f"{name(f)}={size}" for f, size in sizes.items())
    text = f"({', '.join(tensors[:count])})->({', '.join(tensors[count:])})"
    if sizes:
        text += f" {{{listed}}}"
    for kind, chosen in (("reduction", reduced), ("blocked_propagation", factors.whole)):
        if names := [name(f) for f in sizes if f in chosen]:
            text += f" {kind}={{{', '.join(names)}}}"
    return text


def parse_factors(text: str, operands: Sequence[Shape], results: Sequence[Shape]) -> Factors:
    """Reads a rule in Shardy's notation. Sizes that are not stated follow from the shapes."""
    match = check_rule(text)
    sides = [re.findall(r"\[([^\[\]]*)\]", match[side]) for side in (1, 2)]
    tensors = [[re.findall(_NAME, dim) for dim in dims.split(",") if dim] for dims in sides[0] + sides[1]]
    shapes = [*operands, *results]
    if len(sides[0]) != len(operands) or list(map(len, tensors)) != list(map(len, shapes)):
        raise ValueError(
            f"the rule {text!r} does not fit the shapes {[*map(list, operands)]} -> {[*map(list, results)]}"
        )
    sets = dict(re.findall(r"(?:([a-z_]+)=)?\{([^{}]*)\}", match[3]))
    sizes = {name: int(size) for name, size in re.findall(rf"({_NAME})=(\d+)", sets.get("", ""))}
    dims = [pair for tensor, shape in zip(tensors, shapes) for pair in zip(tensor, shape)]
    for names, size in sorted(dims, key=lambda pair: len(pair[0])):
        if len(unknown := [name for name in names if name not in sizes]) == 1:
            sizes[unknown[0]] = size // max(1, math.prod(sizes.get(name, 1) for name in names))
    named = {kind: set(re.findall(_NAME, listed)) for kind, listed in sets.items()}
    whole = named.get("need_replication", set()) | named.get("permutation", set())
    for names, size in dims:
        if not whole & set(names) and math.prod(sizes.get(name, -1) for name in names) != size:
            raise ValueError(f"the rule {text!r} gives a dimension of size {size} the factors {''.join(names)}")
    number = {name: f for f, name in enumerate(dict.fromkeys(name for names, _ in dims for name in names))}
    numbered = tuple(tuple(tuple(number[name] for name in dim) for dim in tensor) for tensor in tensors)
    listed = {kind: [number[name] for name in re.findall(_NAME, names)] for kind, names in sets.items() if kind}
    reduced, fixed = set(listed.get("reduction", ())), {number[name] for name in whole}
    factors = opaque_factors(
        tuple(sizes.get(name, 1) for name in number),
        numbered[: len(operands)],
        numbered[len(operands) :],
        reduced,
        fixed,
    )
    try:
        return _with_blocks(factors, reduced, fixed, listed.get("softmax", []), tuple(listed.get("causal", ())))
    except ValueError as error:
        raise ValueError(f"the rule {text!r} {error}") from None


def _with_blocks(
    factors: Factors, reduced: set[int], whole: set[int], softmax: list[int], causal: tuple[int, ...]
) -> Factors:
    """The other arguments are the rule's sets. Raises ValueError."""
    if softmax:
        *means, logs = [{dim for dim in dims if dim} for dims in factors.results]
        if reduced or any(has_factor(dims, softmax[0]) for dims in factors.results):
            raise ValueError("has a softmax, so it can have no reduction, and no result can have the softmax's factor")
        if not all(logs <= mean for mean in means):
            raise ValueError("has a softmax, so each result must have the dimensions of the last, the log-sum-exp")
    if causal and factors.sizes[causal[0]] != factors.sizes[causal[1]]:
        raise ValueError(f"has causal factors of sizes {[factors.sizes[f] for f in causal]}; expected equal ones")
    more = {f for f in (*reduced, *softmax) if any(has_factor(dims, f) for dims in factors.operands)} - factors.reduced
    if not more and not causal:
        return factors
    blocks = Blocks(factors.reduced | more, factors.whole - (more - whole), softmax[0] if softmax else None, causal)
    return replace(factors, whole=factors.whole | set(causal), blocks=blocks)


def opaque_factors(
    sizes: Shape, operands: tuple[Dims, ...], results: tuple[Dims, ...], reduced: set[int], whole: set[int]
) -> Factors:
    """The factors of an op that is run on shards as it is, without knowing which shards they are.

    Such an op can split a factor only if some operand has it, for otherwise every device would compute the same part of
    the result. And either all results have the factor, or none does and it is reduced.
    """
    in_operands = {f for dims in operands for dim in dims for f in dim}
    in_results = [{f for dim in dims for f in dim} for dims in results]
    in_results = [own for own in in_results if all(sizes[f] for f in own)] or in_results  # A workspace may be empty.
    reduced = in_operands.intersection(reduced).difference(*in_results)
    splittable = in_operands.intersection(*in_results) | reduced
    whole = whole | (set(range(len(sizes))) - splittable)
    return Factors(sizes, operands, results, reduced=frozenset(reduced), whole=frozenset(whole))
