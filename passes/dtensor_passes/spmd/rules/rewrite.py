"""Changes to a graph that give its ops better rules, once it is known how their values are split."""

from __future__ import annotations

from ..graph import Region
from .book import RuleBook
from .fft import stage_ffts
from .shift import fuse_rolls
from .splice import fuse_splices


def rewrite_after_propagation(body: Region, book: RuleBook) -> None:
    fuse_rolls(body, book)
    fuse_splices(body, book)
    stage_ffts(body, book)
