"""The prototypical network (Snell et al., NeurIPS 2017): a class is the mean of its support embeddings."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from cdfsl_jax.models.resnet import ResNet
from cdfsl_jax.models.similarity import unit
from cdfsl_jax.models.vit import VisionTransformer


def prototype_logits(
    support: jax.Array, labels: jax.Array, queries: jax.Array, way: int, *, normalize: bool, scale: float
) -> jax.Array:
    """`-scale * |query - class mean|^2`, with all embeddings scaled to unit length first if `normalize` is set."""
    if normalize:
        support, queries = unit(support), unit(queries)
    members = jax.nn.one_hot(labels, way, axis=0)
    prototypes = jnp.matmul(members, support, precision="highest") / members.sum(axis=1, keepdims=True)
    return -scale * jnp.sum((queries[:, None] - prototypes) ** 2, axis=-1)


class PrototypicalNetwork(nn.Module):
    """Maps an episode's normalised images to its queries' logits. Its variables are exactly the encoder's."""

    encoder: VisionTransformer | ResNet
    way: int
    normalize: bool = False
    scale: float = 1.0

    def setup(self) -> None:
        nn.share_scope(self, self.encoder)

    def __call__(self, support: jax.Array, labels: jax.Array, queries: jax.Array, train: bool = False) -> jax.Array:
        """In training, a ResNet normalises with the statistics of support and queries together."""
        options: dict[str, Any] = {"batch_statistics": train} if isinstance(self.encoder, ResNet) else {}
        support, queries = jnp.split(self.encoder(jnp.concatenate([support, queries]), **options), [len(support)])
        return prototype_logits(support, labels, queries, self.way, normalize=self.normalize, scale=self.scale)
