"""Two-dimensional rotary position embeddings (Su et al., 2021), as PE-Core has them."""

from dataclasses import dataclass

import einops
import jax
import jax.numpy as jnp
import numpy as np

_BASE = 10_000


@dataclass(frozen=True)
class Rotary:
    """Turns adjacent pairs of a head's channels: those of its first half by the column, the others by the row."""

    side: int
    """Of the grid of patches."""
    trained_side: int
    """Coordinates run up to this one at any image size."""
    first_patch: int

    def __call__(self, vectors: jax.Array, heads: int) -> jax.Array:
        """Queries or keys [b, t, d]. Tokens that are not patches stay as they are."""
        pairs = einops.rearrange(vectors, "b t (h c two) -> two b t h c", h=heads, two=2)
        angles = self._angles(vectors.shape[1], pairs.shape[-1] // 2)[:, None]
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        turned = jnp.stack([pairs[0] * cos - pairs[1] * sin, pairs[1] * cos + pairs[0] * sin])
        return einops.rearrange(turned, "two b t h c -> b t (h c two)").astype(vectors.dtype)

    def _angles(self, tokens: int, frequencies: int) -> np.ndarray:
        row, column = np.divmod(np.arange(self.side**2), self.side)
        coordinates = (np.stack([column, row], axis=1) + 1) * self.trained_side / self.side
        angles = (coordinates[..., None] / _BASE ** (np.arange(frequencies) / frequencies)).reshape(len(row), -1)
        return np.pad(angles, [(self.first_patch, tokens - self.first_patch - len(row)), (0, 0)])
