"""Builds the per-device form of an op that has a rule. The modules here mirror those of `rules`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from dtensor_dialect._jaxlib import ir

from ... import rules
from ..site import Site
from .blockwise import emit_blocks, emit_ring
from .convolution import emit_convolution
from .dynamic import emit_dynamic_slice, emit_dynamic_update
from .elementwise import emit_broadcast, emit_constant, emit_identity, emit_iota, emit_local
from .fft import emit_fft, emit_split_fft
from .indexing import emit_gather, emit_scatter
from .ragged import emit_hopping, emit_ragged_dot
from .random import emit_philox, emit_rng, emit_shard_stream, emit_three_fry
from .reduce import emit_reduce, emit_two_stages
from .reshape import emit_shifting
from .shift import emit_roll, emit_shifted_slice, emit_shifted_update
from .slots import emit_argsort, emit_deal, emit_slotted
from .sort import emit_cut_sort, emit_top_k
from .splice import emit_reverse, emit_splice
from .window import emit_reduce_window, emit_running, emit_select_and_scatter

Emitter = Callable[[Site, Any], Sequence[ir.Value]]

_EMITTERS: dict[type, Emitter] = {
    rules.blockwise.BlockRule: emit_blocks,
    rules.blockwise.RingRule: emit_ring,
    rules.convolution.ConvolutionRule: emit_convolution,
    rules.dynamic.DynamicSliceRule: emit_dynamic_slice,
    rules.dynamic.DynamicUpdateRule: emit_dynamic_update,
    rules.elementwise.BroadcastRule: emit_broadcast,
    rules.elementwise.ConstantRule: emit_constant,
    rules.elementwise.IdentityRule: emit_identity,
    rules.elementwise.IotaRule: emit_iota,
    rules.fft.FftRule: emit_fft,
    rules.fft.SplitFftRule: emit_split_fft,
    rules.indexing.GatherRule: emit_gather,
    rules.indexing.ScatterRule: emit_scatter,
    rules.ragged.ArgsortRule: emit_argsort,
    rules.ragged.DealRule: emit_deal,
    rules.ragged.SlottedRule: emit_slotted,
    rules.ragged.HoppingRule: emit_hopping,
    rules.ragged.RaggedDotRule: emit_ragged_dot,
    rules.random.PhiloxRule: emit_philox,
    rules.random.RngRule: emit_rng,
    rules.random.ShardStreamRule: emit_shard_stream,
    rules.random.ThreeFryRule: emit_three_fry,
    rules.reduce.ReduceRule: emit_reduce,
    rules.reduce.TwoStageRule: emit_two_stages,
    rules.reshape.ShiftingRule: emit_shifting,
    rules.shift.RollRule: emit_roll,
    rules.shift.ShiftedSliceRule: emit_shifted_slice,
    rules.shift.ShiftedUpdateRule: emit_shifted_update,
    rules.sort.CutSortRule: emit_cut_sort,
    rules.sort.TopKRule: emit_top_k,
    rules.splice.ReverseRule: emit_reverse,
    rules.splice.SpliceRule: emit_splice,
    rules.window.ReduceWindowRule: emit_reduce_window,
    rules.window.RunningRule: emit_running,
    rules.window.SelectAndScatterRule: emit_select_and_scatter,
}


def emit_op(site: Site) -> Sequence[ir.Value]:
    """The op's results on each device, in the shardings of `site.choice`."""
    rule = site.choice.rule
    emit: Emitter = _EMITTERS.get(type(rule), emit_local)
    return emit(site, rule)
