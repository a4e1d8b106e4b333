"""Flax modules, their adapters, and loading of published checkpoints.

Axis letters: b images or prompts, t tokens, p patches, d width, h heads, c channels of a head, r LoRA rank,
j the q, k and v projections, l blocks, n classes, e the embedding.
"""
