import numpy as np
from safetensors.numpy import load_file
from scipy.special import softmax
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import normalize

import cdfsl_jax as cdfsl
from cdfsl_jax.data.decoding import read_image
from cdfsl_jax.data.views import resize
from tests.helpers import episodes_in, small_experiment
from tests.numpy_oracle import Oracle


def unit_features(folder, root, ids):
    backbone, oracle = cdfsl.load_backbone(cdfsl.ModelConfig(folder)), Oracle(folder)
    images = np.array([resize(read_image(root / image), 16) for image in ids])
    return normalize([oracle.image(pixels) for pixels in (images / 255 - backbone.mean) / backbone.std])


def test_zero_shot_from_files_to_recorded_probabilities(models, colours, tmp_path):
    folder = models["clip"]
    cdfsl.run(small_experiment(cdfsl.ZeroShot(prompt="some {name}"), folder, colours), tmp_path)
    text, scale = (
        cdfsl.load_backbone(cdfsl.ModelConfig(folder)).text,
        load_file(folder / "model.safetensors")["logit_scale"],
    )
    for episode in episodes_in(tmp_path):
        ids = [text.tokenize([f"some {name.replace('_', ' ')}"]).ids[0] for name in episode["classes"]]
        prompts = normalize([Oracle(folder).text(row, -1)[-1] for row in ids])
        logits = np.exp(scale) * unit_features(folder, colours, episode["query"]) @ prompts.T
        np.testing.assert_allclose(episode["probabilities"], softmax(logits, axis=1), atol=1e-5)


def test_prototypes_agree_with_scikit_learn(models, colours, tmp_path):
    cdfsl.run(small_experiment(cdfsl.ProtoNet(), models["siglip"], colours), tmp_path)
    for episode in episodes_in(tmp_path):
        support, queries = (unit_features(models["siglip"], colours, episode[part]) for part in ("support", "query"))
        centroids = NearestCentroid().fit(support, episode["support_labels"]).centroids_
        logits = -10 * np.square(queries[:, None] - centroids).sum(axis=-1)
        np.testing.assert_allclose(episode["probabilities"], softmax(logits, axis=1), atol=1e-4)
