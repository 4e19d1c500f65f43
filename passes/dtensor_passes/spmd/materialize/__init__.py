"""Builds the per-device program that a plan describes. Nothing here chooses."""
