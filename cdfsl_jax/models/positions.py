"""Resampling of position embeddings, for image sizes other than the checkpoint's."""

import math

import einops
import numpy as np


def resample_positions(positions: np.ndarray, first_patch: int, patches: int) -> np.ndarray:
    """Resamples the square grid in `positions[first_patch:]` to `patches` entries, as transformers does."""
    old_side, new_side = math.isqrt(len(positions) - first_patch), math.isqrt(patches)
    if old_side == new_side:
        return positions
    grid = einops.rearrange(positions[first_patch:], "(y x) d -> y x d", y=old_side)
    weights = _bicubic_weights(old_side, new_side)
    resampled = np.einsum("Yy,Xx,yxd->YXd", weights, weights, grid, optimize=True)
    return np.concatenate([positions[:first_patch], einops.rearrange(resampled, "y x d -> (y x) d")], dtype=np.float32)


def _bicubic_weights(old_side: int, new_side: int) -> np.ndarray:
    """Keys' kernel with PyTorch's a = -0.75 and repeated edges. `jax.image.resize` differs in both."""
    a = -0.75
    centres = (np.arange(new_side)[:, None] + 0.5) * old_side / new_side - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    distance = np.abs(centres - taps)
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    weights = np.zeros((new_side, old_side))
    np.add.at(weights, (np.arange(new_side)[:, None], taps.clip(0, old_side - 1)), np.where(distance <= 1, near, far))
    return weights
