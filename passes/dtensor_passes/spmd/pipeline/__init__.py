"""Rewrites loops over stacked layers as pipelines, in the global program. `rewrite.py` is the entry."""
