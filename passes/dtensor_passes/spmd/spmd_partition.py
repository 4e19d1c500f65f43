"""The `spmd-partition` pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import Error, remark
from dtensor_dialect.mesh import Mesh

from ..machine.topology import Topology, timed
from ..options import ByteSize
from ..planners.cost import model_for
from .decide.schedule.rings import RingOptions
from .decide.search import Planned, Planner
from .graph import Graph, collector_paused
from .materialize.functions import materialize
from .plan import Plan
from .read.annotations import PLAN
from .read.entry_functions import read_graphs
from .read.originals import Originals
from .read.planned_modules import detach_plan
from .read.prepare import prepare
from .read.unruled import check_unruled
from .rules import RuleBook
from .uses import may_have_stages
from .wording import plan_text

if TYPE_CHECKING:
    from .restructure.pipelines.rewrite import Staging

_MAX_EFFORT = 100


@dataclass(frozen=True)
class SpmdPartition:
    """Turns a program with global shapes and sharding annotations into the program that each device runs.

        %0 = stablehlo.dot %a, %b : (tensor<8x16xf32>, tensor<16x4xf32>) -> tensor<8x4xf32>

    with the contracted dimension sharded on "x", of 2 devices, becomes

        %0 = stablehlo.dot %a, %b : (tensor<8x8xf32>, tensor<8x4xf32>) -> tensor<8x4xf32>
        %1 = "dtensor.all_reduce"(%0) {axes = ["x"], reduce_op = "Add", ...}

    num-partitions: the number of devices; by default what the module says.
    strict: an op that has no rule is an error, instead of being replicated with a warning.
    backend: prices plans by XLA's collectives, or by TensorFlow's kernels for this type of device.
    topology: a preset or a JSON file; plans then minimise time instead of bytes, and hide communication.
    memory-budget: the most bytes that a device may hold. The fastest step that fits is taken, with values kept or
        computed again, the batch in parts, and values on the host. Without it the program's choices stand.
    host-budget: the most bytes of those values that a device may put on its host. By default that is a quarter of its
        share of the host's memory, as the topology states it.
    share-limit: how many bytes of gathered values a device may keep for later ops. With a topology it may
        spend as many again on starting collectives early. By default that is 1GiB, or more where a machine gains by it.
    halo-side: which operand of a convolution is exchanged where both are split along a window.
    random-bits: exact draws the bits of the back end's default algorithm whole. philox takes that for Philox, as it is
        on CPUs and GPUs, and splits it. per-shard splits every draw, whose values then depend on the sharding.
    windowed-threshold: a gather into a dot, or a reduce-scatter out of one, of this many bytes or more
        becomes a loop of permutes and partial dots. By default the simulator decides, and without a topology there
        is no such loop.
    windowed-unroll: that loop takes two steps a trip.
    windowed-bidirectional: that loop sends data both ways around the ring.
    windowed-only-if-faster: that loop is used only where the simulator finds the step faster with it.
    pipeline: a loop over stacked layers that are split along a mesh axis becomes a pipeline over that axis.
    microbatches: how many go through such a pipeline. By default the topology's forecast chooses, or without a
        topology there are at least 2(stages - 1), where the batch allows.
    schedule: gpipe runs all micro-batches forward and then all backward. 1f1b alternates, so that a stage holds only a
        few. zero-bubble also puts off the weights' gradients. By default the fastest that fits the budget or the
        topology's memory is taken, or without either gpipe.
    effort: how long to search for a plan that moves less. 0 takes the greedy plan; 2 searches about twice as long as 1.
    print-plan: prints each op's choice and each reshard, with its cost and its reason, as a remark.
    """

    num_partitions: int | None = None
    strict: bool = False
    backend: Literal["stablehlo", "cpu", "gpu", "tpu"] = "stablehlo"
    topology: str | None = None
    share_limit: ByteSize | None = None
    halo_side: Literal["lhs", "rhs"] = "lhs"
    windowed_threshold: ByteSize | None = None
    windowed_unroll: bool = False
    windowed_bidirectional: bool = False
    windowed_only_if_faster: bool = False
    random_bits: Literal["exact", "philox", "per-shard"] = "exact"
    effort: int = 1
    print_plan: bool = False
    pipeline: bool = True
    microbatches: int | None = None
    schedule: Literal["gpipe", "1f1b", "zero-bubble"] | None = None
    memory_budget: ByteSize | None = None
    host_budget: ByteSize | None = None
    verifies_unregistered: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not 0 <= self.effort <= _MAX_EFFORT:
            raise Error(f"effort is {self.effort}; expected 0 to {_MAX_EFFORT}")
        if self.microbatches is not None and self.microbatches < 1:
            raise Error(f"microbatches is {self.microbatches}; expected 1 or more")

    def run(self, module: ir.Module) -> None:
        with module.operation.location, collector_paused():
            plans, originals = self.plans(module)
            materialize(module, plans, originals)
            while plans:
                plans.pop().graph.release()

    def plans(self, module: ir.Module) -> tuple[list[Plan], Originals]:
        """Reads the module, which stays as it is, and decides for each of its entry functions."""
        source, record = detach_plan(module.operation) if PLAN in module.operation.attributes else (module, None)
        plans, originals = self._search(source) if record is None else self._follow(source, record)
        for plan in plans if self.print_plan else ():
            remark(plan.graph.function.location, plan_text(plan))
        return plans, originals

    def planner(self, topology: Topology, mesh: Mesh) -> Planner:
        ways = self.windowed_unroll, self.windowed_bidirectional, self.windowed_only_if_faster
        clock, rings = timed(model_for(self.backend), topology, mesh), RingOptions(self.windowed_threshold, *ways)
        return Planner(clock, self.topology is not None, self.effort, None, self.share_limit, rings)

    def _search(self, module: ir.Module) -> tuple[list[Plan], Originals]:
        prepared, book, plans = prepare(module, self.num_partitions), RuleBook(self.halo_side, self.random_bits), []
        planner = self.planner(Topology.load(self.topology).within(self.host_budget), prepared.annotations.mesh)
        graphs = read_graphs(prepared, book)
        has_stages = self.pipeline and any(map(may_have_stages, graphs))
        is_rewritten = has_stages or self.memory_budget is not None
        for graph, plain in zip(graphs, read_graphs(prepared, book, plain=True) if is_rewritten else graphs):
            check_unruled(graph, self.strict)
            planned = self._rewritten(plain, book, planner, has_stages) if is_rewritten else None
            planned = planned or planner.plan(graph)
            planned.problem.release()
            plans.append(planned.plan)
        return plans, prepared.originals

    def _rewritten(self, plain: Graph, book: RuleBook, planner: Planner, has_stages: bool) -> Planned | None:
        """None if there is no pipeline and no budget."""
        from .restructure.forms import plan_pipelined, plan_within  # Most programs need not load these.
        from .restructure.memory.refusal import refusal
        from .restructure.pipelines.rewrite import Pipelines, Staging

        budget, found = self.memory_budget, None
        if has_stages:
            first = Pipelines(plain, Staging(self.schedule or "1f1b", self.microbatches))
            first.explain(is_asked=self.schedule is not None)
            found = plan_pipelined(first, book, lambda _: planner, self.schedule, budget) if first.found else None
        if budget is None or (found and found[1].peak_bytes <= budget):
            return found[1] if found else None
        limit, staging = (0, found[0].staging) if found else (budget, None)  # Of a pipeline only the leanest is left.
        recipe, planned = plan_within(limit, plain, book, lambda _: planner, staging, is_final=True)
        if planned.peak_bytes <= budget:
            return planned
        raise refusal(budget, recipe, planned, plain.function.location)

    def _follow(self, source: ir.Operation, data: Any) -> tuple[list[Plan], Originals]:
        """The plan that auto-sharding has recorded, for the topology that it was made for unless another is given."""
        from .record import PlanRecord

        try:
            record = PlanRecord.from_json(data)
            if self.num_partitions not in (None, devices := record.mesh.mesh.size):
                raise ValueError(f"it is for {devices} devices, and num-partitions is {self.num_partitions}")
            self._check_staging(record.form.staging)
            graph, originals = record.read(source)
            check_unruled(graph, self.strict)
            topology = record.topology if self.topology is None else Topology.load(self.topology)
            planned = record.follow(graph, self.planner(topology, record.mesh.mesh))
        except ValueError as error:
            advice = "remove that attribute to go by the annotations, or plan again"
            raise Error(f"cannot follow the module's {PLAN}: {error}; {advice}", source.location) from None
        if self.memory_budget is not None and planned.peak_bytes > self.memory_budget:
            needs = f"needs {planned.peak_bytes} bytes, which is over memory-budget={self.memory_budget}"
            raise Error(f"the module's {PLAN} {needs}; give that budget to auto-sharding", source.location)
        return [planned.plan], originals

    def _check_staging(self, staging: Staging | None) -> None:
        """Raises ValueError if an option asks for another pipeline than the recorded one."""
        if staging is None:
            return
        if not self.pipeline:
            raise ValueError("it has a pipeline, and pipeline is false")
        for name in ("schedule", "microbatches"):
            if (asked := getattr(self, name)) not in (None, recorded := getattr(staging, name)):
                raise ValueError(f"it has {name}={recorded}, and the option says {asked}")
