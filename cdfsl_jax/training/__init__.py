"""Episodic training of a backbone on a source data set."""
