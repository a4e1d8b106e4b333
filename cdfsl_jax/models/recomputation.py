"""Chooses what a block keeps for its gradient: the results of large products and random draws, and nothing else.

In a scan, whatever is kept is copied into a stack and out again, which costs more than a norm or a softmax does.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

_KEPT = "kept"


def keep(array: jax.Array) -> jax.Array:
    return checkpoint_name(array, _KEPT)


def recomputed(function: Callable[..., Any]) -> Callable[..., Any]:
    """The gradient of the result recomputes all that `function` does not `keep`."""
    return jax.checkpoint(function, prevent_cse=False, policy=jax.checkpoint_policies.save_only_these_names(_KEPT))
