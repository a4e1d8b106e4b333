"""Checksums of arrays."""

import hashlib
from typing import Any

import jax
import numpy as np


def digest(arrays: Any) -> str:
    """The SHA-256 of a pytree's names, shapes, types and values."""
    checksum = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(arrays):
        array = np.ascontiguousarray(leaf)
        checksum.update(
            f"{jax.tree_util.keystr(path, simple=True, separator='/')} {array.shape} {array.dtype}".encode()
        )
        checksum.update(array.view(np.uint8).data)
    return checksum.hexdigest()
