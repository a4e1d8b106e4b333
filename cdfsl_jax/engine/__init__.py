"""Runs a method over episodes on the available devices, and keeps the results on disk."""
