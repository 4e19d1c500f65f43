"""Decides how each op runs and how each value moves. The outcome is a `Plan`."""
