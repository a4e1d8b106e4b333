"""Frozen descriptions of an image, from statistics of a ViT's tokens at every depth.

Early blocks see texture and colour, which often tell a new domain's classes apart better than the model's output does.
"""

from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np

from cdfsl_jax.models.backbone import Backbone

MAX_VIEWS = 4
_SKETCH_WIDTH = 2000
_COVARIANCE_WIDTH = 128
_ROOT_ITERATIONS = 12


def describe(backbone: Backbone, weights: Any, images: jax.Array, names: tuple[str, ...], views: int) -> dict[str, Any]:
    """For each of `names`, an array [b, e]: the mean over the image's first `views` views.

    `output` is the model's embedding. Of each block's standardised tokens, `mean`, `spread` and `peak` are taken over
    the patches, and `summary` is the class token. `covariance` is the square root of the patches' covariance matrix.
    `mean` is kept whole, block after block, so that single blocks can be read from it. Other long ones are sketched.
    """
    turned = [images]
    if views > 1:
        turned += [jnp.rot90(images, 1, (1, 2)), images[:, :, ::-1], jnp.rot90(images, 2, (1, 2))][: views - 1]
    if not backbone.has_tokens:
        return {"output": sum(backbone.features(weights, view) for view in turned) / views}
    vit = backbone.vit
    random = np.random.RandomState(0)  # Its stream is fixed, which saved classifiers rely on.
    projection = random.normal(0, vit.spec.width**-0.5, (vit.spec.width, min(_COVARIANCE_WIDTH, vit.spec.width)))
    covariance_blocks = np.maximum(np.arange(1, 4) * vit.spec.depth // 4 - 1, 0)

    def statistics(tokens: jax.Array) -> dict[str, jax.Array]:
        tokens = jax.nn.standardize(tokens, epsilon=1e-6)
        patches = tokens[:, vit.first_patch :]
        available = {
            "mean": patches.mean(axis=1),
            "spread": patches.std(axis=1),
            "peak": patches.max(axis=1),
            "summary": tokens[:, 0] if vit.has_class_token else patches.mean(axis=1),
            "covariance": patches @ projection.astype(np.float32),
        }
        return {name: value for name, value in available.items() if name in names}

    def of_view(view: jax.Array) -> dict[str, jax.Array]:
        bound = vit.bind(weights)
        output = bound.run_blocks(bound.embed(backbone.normalize(view)), tap=statistics)
        by_block = dict(output.taps)
        if "covariance" in names:
            by_block["covariance"] = _covariance_root(by_block["covariance"][covariance_blocks])
        joined = {name: einops.rearrange(value, "block b e -> b (block e)") for name, value in by_block.items()}
        found = {name: value if name == "mean" else _sketch(value) for name, value in joined.items()}
        return found | ({"output": bound.pool(output.tokens)} if "output" in names else {})

    return jax.tree.map(lambda by_view: by_view.mean(axis=0), jax.lax.map(of_view, jnp.stack(turned)))


def _covariance_root(patches: jax.Array) -> jax.Array:
    """[..., p, d] to the upper triangle of the root, by Newton-Schulz iterations (Li et al., CVPR 2018)."""
    centred = patches - patches.mean(axis=-2, keepdims=True)
    with jax.default_matmul_precision("highest"):
        covariance = centred.mT @ centred / patches.shape[-2]
        norm = jnp.linalg.norm(covariance, axis=(-2, -1), keepdims=True) + 1e-12
        identity = jnp.broadcast_to(jnp.eye(patches.shape[-1]), covariance.shape)

        def refine(_: Any, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            root, inverse_root = pair
            correction = (3 * identity - inverse_root @ root) / 2
            return root @ correction, correction @ inverse_root

        root, _ = jax.lax.fori_loop(0, _ROOT_ITERATIONS, refine, (covariance / norm, identity))
    return (root * jnp.sqrt(norm))[..., *np.triu_indices(patches.shape[-1])]


def _sketch(vectors: jax.Array) -> jax.Array:
    """Folds long vectors onto themselves with random signs, which nearly keeps their inner products."""
    length = vectors.shape[1]
    if length <= _SKETCH_WIDTH:
        return vectors
    signed = vectors * np.random.RandomState(length).choice(np.array([-1, 1], np.float32), length)
    filled = jnp.pad(signed, [(0, 0), (0, -length % _SKETCH_WIDTH)])
    return einops.reduce(filled, "b (fold e) -> b e", "sum", e=_SKETCH_WIDTH)
