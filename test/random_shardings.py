"""Random sharding annotations, as Shardy's or as `mhlo.sharding`. Mesh axis number n is named "an"."""

import math

import numpy as np
from jaxlib.mlir import ir
from jaxlib.version import __version_info__ as JAXLIB

from dtensor_dialect.walk import all_ops, enclosing

_KINDS = {"Add": "", "Max": "max", "Min": "min"}
_WIDE = ("f32", "f64", "i32", "i64", "complex<f32>")


def random_dims(rng, axes, rank):
    """For each dimension, the axes that split it."""
    dims = [[] for _ in range(rank)]
    for axis in rng.sample(axes, len(axes)):
        if dims and rng.random() < 0.8:
            rng.choice(dims).append(axis)
    return dims


def sdy_text(dims, unreduced=(), reduction="Add", mesh="mesh", is_open=False):
    def braces(axes, more=()):
        return "{" + ", ".join([*(f'"a{axis}"' for axis in axes), *more]) + "}"

    listed = ", ".join(braces(axes, ["?"] if is_open else []) for axes in dims)
    pending = f", unreduced={_KINDS[reduction]}{braces(unreduced)}" if unreduced else ""
    return f"<@{mesh}, [{listed}]{pending}>"


def hlo_text(dims, mesh, unreduced=(), order=None):
    devices = math.prod(mesh)
    groups = [*dims, unreduced] if unreduced else dims
    used = [axis for axes in groups for axis in axes]
    ids = np.reshape(order or range(devices), mesh).transpose(used + [a for a in range(len(mesh)) if a not in used])
    grid = [math.prod(mesh[axis] for axis in axes) for axes in groups]
    grid = ",".join(map(str, [*grid, devices // math.prod(grid)]))
    last = "last_tile_dims={unreduced, replicated}" if unreduced else "last_tile_dim_replicate"
    return f"{{devices=[{grid}]{','.join(map(str, ids.flat))} {last}}}"


class Annotator:
    """Annotates most arguments and results of `@main`, and a few or many ops."""

    def __init__(self, rng, setting, may_be_unreduced):
        self.rng, self.setting = rng, setting
        self.other_order = rng.sample(range(setting.devices), setting.devices)
        self.chance_of_other_order = rng.choice([0, 0.15])
        self.chance_of_unreduced = rng.choice([0, 0, 0.4]) if may_be_unreduced else 0
        self.declared = {}
        """The annotation and the kind of reduction, by "arg_attrs" or "res_attrs" and position."""

    def meshes(self):
        """The ops that Shardy's annotations refer to."""
        axes = ", ".join(f'"a{axis}"={size}' for axis, size in enumerate(self.setting.mesh))
        ids = f", device_ids={self.other_order}" if self.other_order != sorted(self.other_order) else ""
        return f"sdy.mesh @mesh = <[{axes}]>\nsdy.mesh @other = <[{axes}]{ids}>\n" if self.setting.shardy else ""

    def annotate(self, module):
        rng, density = self.rng, self.rng.choice([0, 0.1, 0.4])
        for op in all_ops(module):
            if _takes_annotations(op) and rng.random() < density:
                self._annotate_op(op)
        main = ir.SymbolTable(module.operation)["main"]
        signature = main.attributes["function_type"].value
        for key, types in (("arg_attrs", signature.inputs), ("res_attrs", signature.results)):
            main.attributes[key] = ir.ArrayAttr.get([self._boundary((key, i), t) for i, t in enumerate(types)])
        module.operation.attributes["mhlo.num_partitions"] = ir.Attribute.parse(f"{self.setting.devices} : i32")

    def _annotate_op(self, op):
        other = self.rng.random() < self.chance_of_other_order
        texts = [self._sharding(x.type, other, is_open=self.rng.random() < 0.2) for x in op.results]
        if not self.setting.shardy:
            op.attributes["mhlo.sharding"] = ir.StringAttr.get(
                texts[0] if len(texts) == 1 else f"{{{', '.join(texts)}}}"
            )
        elif len(texts) > 1 or self.rng.random() < 0.6:
            op.attributes["sdy.sharding"] = ir.Attribute.parse(f"#sdy.sharding_per_value<[{', '.join(texts)}]>")
        else:
            x, attributes = op.result, {"sharding": ir.Attribute.parse(f"#sdy.sharding{texts[0]}")}
            constraint = ir.Operation.create(
                "sdy.sharding_constraint", [x.type], [x], attributes, ip=ir.InsertionPoint(op)
            )
            constraint.move_after(op)
            x.replace_all_uses_except(constraint.result, constraint)

    def _boundary(self, place, type_):
        if self.rng.random() < 0.2:
            return ir.DictAttr.get({})
        has_kinds = self.setting.shardy and JAXLIB >= (0, 12) and not isinstance(type_.element_type, ir.ComplexType)
        reduction = self.rng.choice(["Add", "Add", "Max", "Min"][: 4 if has_kinds else 2])
        text = self._sharding(type_, self.rng.random() < self.chance_of_other_order, reduction=reduction)
        self.declared[place] = text, reduction
        if self.setting.shardy:
            return ir.DictAttr.get({"sdy.sharding": ir.Attribute.parse(f"#sdy.sharding{text}")})
        return ir.DictAttr.get({"mhlo.sharding": ir.StringAttr.get(text)})

    def _sharding(self, type_, other, is_open=False, reduction="Add"):
        rng, mesh = self.rng, self.setting.mesh
        axes, unreduced = list(range(len(mesh))), []
        # The parts of a narrower value would round or wrap, each on its own.
        if rng.random() < self.chance_of_unreduced and str(type_.element_type) in _WIDE:
            unreduced = sorted(rng.sample(axes, rng.choice([1, 1, len(axes)])))
        dims = random_dims(rng, [axis for axis in axes if axis not in unreduced], type_.rank)
        if self.setting.shardy:
            return sdy_text(dims, unreduced, reduction, "other" if other else "mesh", is_open)
        if rng.random() < 0.05:
            return f"{{maximal device={rng.randrange(self.setting.devices)}}}"
        return hlo_text(dims, mesh, unreduced, self.other_order if other else None)


def _takes_annotations(op):
    """Not the scalars of a combiner, nor what a stand-in has annotated itself."""
    if not op.name.startswith("stablehlo.") or not len(op.results):
        return False
    is_stand_in = enclosing(op, "func.func").attributes["sym_name"].value.startswith("stand_in")
    return op.parent.name in ("func.func", "stablehlo.while", "stablehlo.case") and not is_stand_in
