"""Makes all the rewrites, once it is known how the values are split."""

from __future__ import annotations

from ..build import refined
from ..graph import Graph
from ..rules import RuleBook
from .caches import update_caches_in_place
from .chains import spread_chains
from .editor import Editor
from .frames import compute_in_place
from .host_reads import exchange_on_the_device
from .maps import spread_trips
from .parts import cut_into_parts
from .routing import route_by_blocks
from .tile_order import flatten_by_tiles
from .transposes import transpose_small_sides


def rearrange(graph: Graph, book: RuleBook) -> None:
    """Edits a graph that was just made."""
    if graph.devices > 1 and not graph.has_unreduced:  # Then it matters which device holds which term.
        editor = Editor(graph, book)
        for rewrite in (
            exchange_on_the_device,
            update_caches_in_place,
            spread_trips,
            spread_chains,
            cut_into_parts,
            flatten_by_tiles,
            route_by_blocks,
            compute_in_place,
            transpose_small_sides,
        ):
            rewrite(editor)
            editor.apply()


def rearranged(plain: Graph, book: RuleBook) -> Graph:
    """The copy of a plain graph that is planned."""
    rearrange(graph := refined(plain, book), book)
    return graph
