import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.optimize import approx_fprime
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import entropy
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


def embedded(method):
    """A task of random embeddings, eight wide, and its queries."""
    support, queries = np.split(np.random.default_rng(0).normal(0.5, 1, (15, 8)).astype(np.float32), [6])
    return cdfsl.Task(support, np.arange(6) // 2, method.class_inputs, queries), normalize(support), normalize(queries)


def setting_of(folder):
    return cdfsl.Setting(cdfsl.load_backbone(cdfsl.ModelConfig(folder)), ("red", "green", "deep blue"), 3, 2, 4)


def test_tim_is_adam_on_its_papers_objective_in_float64(models):
    method = cdfsl.Tim(learning_rate=0.01, support_weight=0.3).build(setting_of(models["dinov2"]))
    task, support, queries = embedded(method)

    def probabilities(weights, embeddings):
        return softmax(-15 / 2 * cdist(embeddings, weights.reshape(3, 8), "sqeuclidean"), axis=1)

    def objective(weights):
        p, fit = probabilities(weights, queries), -np.log(probabilities(weights, support)[range(6), task.labels]).mean()
        return 0.3 * fit - entropy(p.mean(axis=0)) + 0.1 * entropy(p, axis=1).mean()

    weights, first, second = support.reshape(3, 2, 8).mean(axis=1).ravel().astype(float), 0, 0
    state, step = method.init(None, task, None), jax.jit(method.step)
    for count in range(1, 21):
        state, loss = step(None, state, task, None)
        assert loss == pytest.approx(objective(weights), abs=1e-4)
        gradient = approx_fprime(weights, objective)
        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
        weights = weights - 0.01 * first / (1 - 0.9**count) / (np.sqrt(second / (1 - 0.999**count)) + 1e-8)
    got = softmax(method.predict(None, state, task, task.queries), axis=1)
    np.testing.assert_allclose(got, probabilities(weights, queries), atol=1e-4)


def test_tip_adapter_adds_each_examples_vote_to_the_zero_shot_logits(models):
    setting = setting_of(models["clip"])
    method = cdfsl.TipAdapter(alpha=2.0).build(setting)
    task, support, queries = embedded(method)
    wanted = np.array(cdfsl.ZeroShot().build(setting).predict(None, None, task, task.queries))
    for example, label in zip(support, task.labels, strict=True):
        wanted[:, label] += 2 * np.exp(-5.5 * cdist(queries, example[None], "cosine")[:, 0])
    np.testing.assert_allclose(method.predict(None, None, task, task.queries), wanted, atol=1e-4)
