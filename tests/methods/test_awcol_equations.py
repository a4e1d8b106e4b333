"""AWCoL's equations against NumPy loops in float64, on linear encoders, with gradients by finite differences."""

import math
from functools import partial

import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from sklearn.preprocessing import normalize

import cdfsl_jax as cdfsl
from cdfsl_jax.methods.tuning.awcol import Pair, controls

WAY, QUERIES, RATES = 3, 8, (0.05, 0.02)
RANDOM = np.random.default_rng(0)
LABELS = np.array([0, 1, 2, 2, 1, 0])
INPUTS = [RANDOM.normal(size=(len(LABELS) + QUERIES, 4)) for _ in range(2)]
WEIGHTS = [RANDOM.normal(0, 0.5, (4, 3)) for _ in range(2)]
SHIFTS = RANDOM.integers(1, WAY, (9, 2, QUERIES))


class Linear:
    def init(self, weights, support, key, texts):
        return weights

    def embeddings(self, weights, learned, encoded, texts):
        return encoded @ learned

    def pretrained_embeddings(self, weights, encoded):
        return encoded @ weights


def logits(recipe, model, weights):
    features = INPUTS[model] @ weights
    if recipe.normalize:
        features = features / np.linalg.norm(features, axis=1, keepdims=True)
    prototypes = [features[:6][label == LABELS].mean(axis=0) for label in range(WAY)]
    return np.array(
        [[-recipe.logit_scale * np.sum((f - prototype) ** 2) for prototype in prototypes] for f in features]
    )


def balanced(recipe, probabilities):
    for _ in range(10 * recipe.balance):
        probabilities = normalize(normalize(probabilities, "l1", axis=0), "l1")
    return probabilities


def loss(recipe, model, teacher, shifts, share, weights):
    log_p = log_softmax(logits(recipe, model, weights), axis=1)
    positive = negative = total = 0
    rows = softmax(balanced(recipe, teacher), axis=1)
    for query, row in enumerate(rows):
        peers = sorted((other.max() for other in rows if other.argmax() == row.argmax()), reverse=True)
        w = (row.max() if recipe.adaptive_weight else 1) * (row.max() in peers[: math.ceil(share * len(peers))])
        positive -= w * log_p[6 + query, row.argmax()]
        negative -= w * log_p[6 + query, (row.argmax() + shifts[query]) % WAY]
        total += w
    penalty = recipe.negative_weight / (negative / total) if recipe.negative_term else 0
    return positive / total + penalty - recipe.support_weight * log_p[range(6), LABELS].mean()


def expected_steps(recipe):
    """Yields the loss, and each model's weights, moving average and Adam's first moment."""
    weights, alphas, counts = [w.copy() for w in WEIGHTS], [recipe.alpha] * 2, [0, 0]
    averages = [softmax(logits(recipe, m, weights[m])[6:], axis=1) for m in (0, 1)]
    if recipe.average_start == "uniform":
        averages = [np.full((QUERIES, WAY), 1 / WAY)] * 2
    first, second = [np.zeros((4, 3))] * 2, [np.zeros((4, 3))] * 2
    for step, shifts in enumerate(SHIFTS):
        active, total = [step // recipe.turn % 2] if recipe.alternate else [0, 1], 0
        for m in active:
            alphas[m] = max(recipe.alpha_min, recipe.gamma * alphas[m])
            p = softmax(logits(recipe, m, weights[m])[6:], axis=1)
            averages[m] = (1 - alphas[m]) * averages[m] + alphas[m] * p if recipe.moving_average else p
        for m in active:
            teacher = np.mean(averages, axis=0) if recipe.co_learning else averages[m]
            share = np.interp(step, [0, recipe.steps], [recipe.first_share, 1])
            f = partial(loss, recipe, m, teacher, shifts[m], share)
            total += f(weights[m])
            nudges = 1e-6 * np.eye(12).reshape(12, 4, 3)
            gradient = np.reshape([(f(weights[m] + n) - f(weights[m] - n)) / 2e-6 for n in nudges], (4, 3))
            counts[m] += 1
            first[m], second[m] = 0.9 * first[m] + 0.1 * gradient, 0.999 * second[m] + 0.001 * gradient**2
            mean, square = first[m] / (1 - 0.9 ** counts[m]), second[m] / (1 - 0.999 ** counts[m])
            weights[m] = weights[m] - RATES[m] * mean / (np.sqrt(square) + 1e-8)
        yield tuple(active), total, weights, averages, first


def start(**options):
    rates = {role: cdfsl.LearnerConfig(rate) for role, rate in zip(("first", "second"), RATES, strict=True)}
    recipe = cdfsl.Awcol(**{"turn": 2, "gamma": 0.7, "alpha_min": 0.15, "negative_weight": 0.5, **rates, **options})
    frozen = [w.astype(np.float32) for w in WEIGHTS]
    pair = Pair(recipe, cdfsl.Setting(None, (), WAY, 2, 99), (Linear(), Linear()), frozen, None)
    task = cdfsl.Task([x[:6] for x in INPUTS], LABELS, [None, None], [x[6:] for x in INPUTS])
    return pair, task, jax.jit(pair.init)(frozen, task, jax.random.key(0))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"co_learning": False, "support_weight": 0.7},
        {"balance": True, "first_share": 0.3, "steps": 9, "average_start": "uniform"},
        {"alternate": False, "adaptive_weight": False},
        {"moving_average": False, "negative_term": False, "normalize": True, "logit_scale": 3.0},
    ],
    ids=str,
)
def test_every_quantity_over_several_alternations(options):
    pair, task, state = start(**options)
    update = jax.jit(pair.update, static_argnums=0)
    initial = [softmax(logits(pair.recipe, model, WEIGHTS[model])[6:], axis=1) for model in (0, 1)]
    for shifts, (active, wanted, weights, averages, moments) in zip(SHIFTS, expected_steps(pair.recipe), strict=True):
        before, (state, got) = state, update(active, pair.weights, state, task, shifts)
        assert got == pytest.approx(wanted, abs=1e-4)
        for model, member in enumerate(state):
            np.testing.assert_allclose(member.optimizer[0].mu, moments[model], atol=1e-4)
            np.testing.assert_allclose(member.learned, weights[model], atol=1e-4)
            np.testing.assert_allclose(member.average, averages[model], atol=1e-4)
            if model not in active:
                jax.tree.map(np.testing.assert_array_equal, member, before[model])
    np.testing.assert_allclose(pair.co_prediction(state), balanced(pair.recipe, np.mean(averages, axis=0)), atol=1e-4)
    np.testing.assert_allclose(controls(state)["frozen_ensemble"], np.mean(initial, axis=0), atol=1e-5)


def test_the_order_of_the_queries_does_not_matter():
    order = np.random.default_rng(1).permutation(QUERIES)
    pair, task, state = start()
    shuffled = task._replace(queries=[x[order] for x in task.queries])
    other, update = (
        jax.jit(pair.init)(pair.weights, shuffled, jax.random.key(0)),
        jax.jit(pair.update, static_argnums=0),
    )
    for step, shifts in enumerate(SHIFTS):
        state, _ = update((step % 2,), pair.weights, state, task, shifts)
        other, _ = update((step % 2,), pair.weights, other, shuffled, shifts[:, order])
    assert np.abs(state[0].average - state[0].frozen).max() > 0.05
    np.testing.assert_allclose(pair.co_prediction(other), pair.co_prediction(state)[order], atol=1e-5)


def test_negative_labels_are_uniform_over_the_other_classes(monkeypatch):
    pair, task, state = start()
    monkeypatch.setattr(Pair, "update", lambda self, active, frozen, state, task, shifts: shifts)
    draws = jax.vmap(partial(pair.step, (0,), None, state, task))(jax.random.split(jax.random.key(0), 200))
    np.testing.assert_allclose(np.bincount(np.ravel(draws)) / draws.size, [0, 0.5, 0.5], atol=0.03)


def test_a_certain_model_keeps_a_finite_loss():
    pair, task, state = start(logit_scale=1e4)
    state, got = jax.jit(pair.update, static_argnums=0)((0,), pair.weights, state, task, SHIFTS[0])
    assert np.isfinite(got)
    assert np.isfinite(state[0].learned).all()
