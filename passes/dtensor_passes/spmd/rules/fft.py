"""Fourier transforms."""

from __future__ import annotations

from ..graph import Node
from .book import rules_for
from .contraction import batched
from .rule import Rule


class FftRule(Rule):
    pass


@rules_for("fft", "fft_length")
def fft(node: Node) -> list[Rule]:
    """Batch dimensions. A sharded transformed dimension moves onto a batch dimension, or is gathered."""
    return [FftRule.of(batched(node, len(node.results[0].shape) - len(node.attributes["fft_length"]))[0])]
