"""Episodic training of prototypical networks on a source data set."""
