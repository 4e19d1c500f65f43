"""Sorts and top-k."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.sharding import Shape

from ...emit.local import element_of, identity, shape_of
from ...emit.stablehlo import HloOps, array, i64
from ...planners.cost import Transfer
from ...planners.factors import Dims
from ...planners.window import ceil_div
from ..graph import COPY, Node, Region, Tensor, Value
from .book import numbers, rules_for, table_for
from .rule import Choice, Rule, Site
from .splice import slice_


def _sort_dim(node: Node) -> int:
    attr = node.op.attributes.get("dimension")
    return int(-1 if attr is None else attr.value) % len(node.operands[0].shape)


def _others(node: Node, dim: int, split_operands: bool) -> tuple[Shape, tuple[Dims, ...], tuple[Dims, ...]]:
    """A factor for each dimension. That of `dim` is only in the operands, or in nothing."""
    table, operands = table_for(node), len(node.operands)
    for d, size in enumerate(node.operands[0].shape):
        tensors = operands + len(node.results) if d != dim else operands * split_operands
        table.add(size, *((t, d) for t in range(tensors) if (node.operands + node.results)[t].shape))
    return table.split(operands)


@rules_for("sort", "dimension")
def sort(node: Node) -> list[Rule]:
    """The other dimensions. A sharded sort dimension moves onto another, or is gathered; if only the first k elements
    are used, each device sends just its own first k."""
    return [Rule(*_others(node, _sort_dim(node), False), whole=frozenset([_sort_dim(node)]))]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Tournament(Rule):
    """Each device finds its own first k along `dim`, and all devices find the first k of those."""

    dim: int
    k: int

    def traffic(self, node: Node, choice: Choice) -> list[Transfer]:
        axes = choice.axes[self.dim]
        sent = min(self.k, ceil_div(self.sizes[self.dim], ax.count(axes)))
        sizes = (v.tensor.shard_bytes(s) // self.k * sent for v, s in zip(node.results, choice.results))
        return [Transfer("all_gather", axes, size) for size in sizes if axes]

    def _first(self, b: HloOps, values: Sequence[ir.Value]) -> list[ir.Value]:
        shape = [min(n, self.k) if d == self.dim else n for d, n in enumerate(shape_of(values[0]))]
        return [b.resize(x, shape) for x in values]


class _CutSort(_Tournament):
    def emit(self, site: Site) -> Sequence[ir.Value]:
        b, dim, axes, values = site.b, self.dim, site.choice.axes[self.dim], site.operands
        tile, tiles = shape_of(values[0])[dim], ax.count(axes)
        uneven = tile * tiles > self.sizes[dim]
        values = self._sorted(
            site, values, b.within(shape_of(values[0]), {dim: site.valid(0, dim)}) if uneven else None
        )
        if not axes:
            return values
        values, real = [site.gather(x, axes, dim, "sorts") for x in values], None
        if uneven:
            sent = sum(max(0, min(tile, self.k, self.sizes[dim] - t * tile)) for t in range(tiles))
            real = b.within(shape_of(values[0]), {dim: (0, sent)})
        return self._sorted(site, values, real)

    def _sorted(self, site: Site, values: list[ir.Value], real: ir.Value | None) -> list[ir.Value]:
        """The first k. Elements that are not `real` come last."""
        b, results = site.b, site.clone(values, shape_of(values[0]))
        if real is None:
            return self._first(b, results)
        old = results[0].owner.operation
        attrs = {name: old.attributes[name] for name in old.attributes}
        types = [x.type for x in (*values, real)]
        new = ir.Operation.create(old.name, types, [*values, real], attrs, regions=1, loc=b.loc, ip=b.ip)
        block = old.regions[0].blocks[0]
        block.append_to(new.regions[0])
        old.erase()
        block = new.regions[0].blocks[0]
        left, right = (block.add_argument(ir.RankedTensorType.get([], b.i1), b.loc) for _ in range(2))
        returned = block.operations[len(block.operations) - 1]
        with b.at(ir.InsertionPoint(returned)):
            one_sided = b.like("and", left, b.like("not", right))
            returned.operands[0] = b.select(b.like("and", left, right), returned.operands[0], one_sided)
        return self._first(b, list(new.results)[:-1])


def cut_sorts(body: Region) -> None:
    """Shortens the results of each sort of which only the first elements are used."""
    if not any(node.name == "stablehlo.sort" for node in body.walk()):
        return
    users: dict[Value, list[Node | None]] = defaultdict(list)
    for region in (body, *(region for node in body.walk() for region in node.regions)):
        for value in region.results:
            users[value].append(None)
        for node in region.nodes:
            for value in node.operands:
                users[value].append(node)

    def slices(value: Value) -> list[tuple[Value, Node | None]]:
        """The users of a sorted value, looking through constraints."""
        copies = [user.results[0] for user in users[value] if user and user.name == COPY]
        direct = [(value, user) for user in users[value] if not user or user.name != COPY]
        return direct + [(value, user) for copy in copies for _, user in slices(copy)]

    for node in list(body.walk()):
        if node.name != "stablehlo.sort" or 0 in node.operands[0].shape:
            continue
        uses, dim = [use for value in node.results for use in slices(value)], _sort_dim(node)
        cuts = [(value, user) for value, user in uses if user and user.name == "stablehlo.slice"]
        k = max((numbers(user, "limit_indices")[dim] for _, user in cuts), default=0)
        if len(cuts) < len(uses) or not 0 < k < node.operands[0].shape[dim]:
            continue
        for value in node.results:
            shape = [k if d == dim else size for d, size in enumerate(value.shape)]
            value.tensor = Tensor.of(ir.RankedTensorType.get(shape, value.tensor.element))
            value.shape, value.sharding, value.bound = value.tensor.shape, value.sharding.with_dim(dim, ()), False
        node.rules = (_CutSort(*_others(node, dim, True), dim=dim, k=k),)
        for value, user in cuts:
            if 0 not in user.results[0].shape:
                user.operands = [value]
                user.rules = tuple(slice_(user))
        for copy in (user for value in node.results for user in users[value] if user and user.name == COPY):
            copy.operands = copy.results  # Nothing uses it any more, and it must not advise the shorter results.


class _TopK(_Tournament):
    def emit(self, site: Site) -> Sequence[ir.Value]:
        b, dim, axes, (x,) = site.b, self.dim, site.choice.axes[self.dim], site.operands
        if not axes:
            return self._top(b, x)
        shape = shape_of(x)
        if self.sizes[dim] % ax.count(axes):  # Padding loses even a tie, since ties go to the lower index.
            x = b.select(
                b.within(shape, {dim: site.valid(0, dim)}), x, b.broadcast(_lowest(b, element_of(x)), shape, [])
            )
        values, indices = self._top(b, x)
        indices = b.like("add", indices, b.broadcast(b.index(b.coordinate(axes, shape[dim])), shape_of(indices), []))
        values, indices = (site.gather(part, axes, dim, "selects along") for part in (values, indices))
        values, winners = self._top(b, values)
        batch = list(range(dim))
        listed = f"operand_batching_dims = {batch}, start_indices_batching_dims = {batch}, " * bool(batch)
        listed += f"start_index_map = [{dim}], index_vector_dim = {dim + 1}"
        attr = f"#stablehlo.gather<collapsed_slice_dims = [{dim}], {listed}>"
        attrs = {"dimension_numbers": ir.Attribute.parse(attr), "slice_sizes": array([1] * (dim + 1))}
        return [values, b.op("gather", shape_of(winners), b.i32, indices, winners, **attrs)]

    def _top(self, b: HloOps, x: ir.Value) -> list[ir.Value]:
        *batch, size = shape_of(x)
        k = min(size, self.k)
        types = [ir.RankedTensorType.get([*batch, k], element) for element in (element_of(x), b.i32)]
        return list(ir.Operation.create("chlo.top_k", types, [x], {"k": i64(k)}, loc=b.loc, ip=b.ip).results)


def _lowest(b: HloOps, element: ir.Type) -> ir.Value:
    """The least value in the total order that top-k uses; for floats that is a negative NaN."""
    if isinstance(element, ir.IntegerType):
        return b.scalar(element, identity("Max", element))
    return b.op("bitcast_convert", [], element, b.scalar(ir.IntegerType.get_signless(element.width), -1))


@rules_for("chlo.top_k mhlo.topk @TopK @mhlo.topk", None)
def top_k(node: Node) -> list[Rule]:
    """Any dimension. Along the last one each device sends only its own k largest; ties go to the lower index."""
    if len(node.operands) != 1 or len(node.results) != 2 or not node.results[0].shape or 0 in node.results[0].shape:
        return []
    dim, k = len(node.results[0].shape) - 1, node.results[0].shape[-1]
    if any(
        "largest = false" in str(node.op.attributes.get(name)) for name in ("mhlo.attributes", "mhlo.backend_config")
    ):
        return []
    return [] if str(node.op.attributes.get("largest")) == "false" else [_TopK(*_others(node, dim, True), dim=dim, k=k)]


@rules_for("@ApproxTopK", None)
def approximate_top_k(node: Node) -> list[Rule]:
    """The other dimensions. A sharded searched dimension moves onto another, or is gathered."""
    dim = node.op.attributes["mhlo.backend_config"]["reduction_dim"].value
    return [Rule(*_others(node, dim, False), whole=frozenset([dim]))]
