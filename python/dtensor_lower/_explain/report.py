"""The report, in each of its forms."""

from __future__ import annotations

import dataclasses

from .diff import difference
from .fields import ReportFields
from .page import page
from .tables import as_text
from .trace import trace


class Report(ReportFields):
    """What one device receives, holds and computes, and why. Printing it gives the tables of `dtensor-explain`.

    Its attributes are the fields of the JSON format, which docs/explain.md describes.
    """

    def to_html(self) -> str:
        """One page that needs no network."""
        return page(self)

    def to_trace(self) -> str:
        """The forecast timeline, as JSON that Perfetto opens. Raises `Error` unless a topology was given."""
        return trace(self)

    def compared_with(self, other: Report | str | bytes, filename: str = "<report>") -> Report:
        """This report, with its differences from an earlier one or from the JSON of one."""
        saved = other.to_json() if isinstance(other, Report) else other
        return dataclasses.replace(self, diff=difference(self, saved, filename))

    def __repr__(self) -> str:
        return as_text(self)
