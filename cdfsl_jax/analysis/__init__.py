"""Reads finished runs: summaries and comparisons."""
