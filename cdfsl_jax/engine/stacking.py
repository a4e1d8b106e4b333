"""Joins images or episodes into a batch, with a single copy."""

import itertools
from typing import Any

import jax
import numpy as np

from cdfsl_jax.cache import ALIGNMENT


class Rows(list[np.ndarray]):
    """The rows [1, ...] of an array that has not been put together yet. In a pytree it is one leaf."""


def stack_filled(items: list[Any], size: int) -> Any:
    """Stacks pytrees. A short batch is filled up with its last item, so that nothing compiles again."""
    return jax.tree.map(_stack, *items, *[items[-1]] * (size - len(items)))


def _stack(*leaves: Any) -> np.ndarray:
    if isinstance(leaves[0], Rows):
        joined = _join(list(itertools.chain(*leaves)))
        return joined.reshape(len(leaves), len(leaves[0]), *joined.shape[1:])
    return _join([np.asarray(leaf)[None] for leaf in leaves])


def _join(rows: list[np.ndarray]) -> np.ndarray:
    memory = np.empty(len(rows) * rows[0].nbytes + ALIGNMENT, np.uint8)
    shape, start = (len(rows), *rows[0].shape[1:]), -memory.ctypes.data % ALIGNMENT
    return np.concatenate(rows, out=np.ndarray(shape, rows[0].dtype, memory, start))
