"""The fast recipe, its ablations and a simpler baseline, on the same episodes of the four BSCD-FSL sets.

    python benchmarks/fast_accuracy.py DATA  # holds EuroSAT, CropDiseases, ISIC and ChestX

Every image is encoded once, into the feature cache: about half a second each on two cores. The variants then go through
the recipe's own functions in minutes, without loading the models again for each as separate runs would.
"""

import argparse
from functools import cache, partial
from pathlib import Path

import jax
import numpy as np
from scipy.special import softmax
from sklearn.preprocessing import normalize

import cdfsl_jax as cdfsl
from cdfsl_jax.data.episodes import sample_episode, usable_classes
from cdfsl_jax.engine.encoder import BuiltMethod, Encoder
from cdfsl_jax.engine.feature_cache import FeatureCache
from cdfsl_jax.engine.layout import plan_layout
from cdfsl_jax.engine.results import mean_and_interval, paired_interval

DATA_SETS = ("EuroSAT", "CropDiseases", "ISIC", "ChestX")
ABLATIONS = {
    "the class names": {"text_weight": 0.0},
    "the partner": {"descriptors": "output,mean,spread,peak,covariance"},
    "spread and peak": {"descriptors": "output,mean,covariance,partner_summary,partner_peak"},
    "the covariance": {"descriptors": "output,mean,spread,peak,partner_summary,partner_peak"},
}


def cached_features(method, dataset, sides):
    encoder = Encoder(BuiltMethod(method, plan_layout(cdfsl.ExecutionConfig(), 1, 224), sides))
    (rows,) = FeatureCache(encoder, dataset, "resize", sides).features([range(len(dataset.ids))])
    return jax.tree.map(np.concatenate, rows)


def encode(dataset, model, partner, large_partner):
    """The recipe's descriptors and class embeddings, and the baseline's five groups of features."""
    method = cdfsl.Fast().build(cdfsl.Setting(model, dataset.class_names, 5, 5, 6, partner))
    features = cached_features(method, dataset, method.image_sizes)
    plain = cdfsl.ProtoNet().build(cdfsl.Setting(large_partner, dataset.class_names, 5, 5, 6))
    by_block = np.split(features["mean"], model.module.spec.depth, axis=1)
    groups = [features["output"], by_block[2], by_block[5], by_block[8], cached_features(plain, dataset, 224)]
    return features, method.class_inputs, groups


@cache
def compiled(recipe):
    regression = recipe.regression(way=5, has_partner=True)

    def probabilities(features, texts, episode):
        support, queries = (jax.tree.map(lambda rows, i=i: rows[i], features) for i in (episode.support, episode.query))
        task = cdfsl.Task(
            support, episode.support_labels, texts[episode.classes], queries if recipe.transductive else None
        )
        predict = regression.predict_fitted if recipe.transductive else regression.predict
        return jax.nn.softmax(predict(None, regression.fit(None, task, None), task, queries))

    return jax.jit(probabilities)


def baseline(groups, episode, rounds):
    """Ridge regression on centred unit vectors; then rounds of leave-one-out self-training, centred on all images."""
    count, known = len(episode.support), np.eye(5)[episode.support_labels]

    def kernel(centre_on):
        parts = [group[np.concatenate([episode.support, episode.query])] for group in groups]
        features = np.hstack([normalize(part - part[:centre_on].mean(axis=0)) for part in parts])
        return features @ features.T / len(groups)

    gram = kernel(count)
    scores = gram[count:, :count] @ np.linalg.solve(gram[:count, :count] + 0.1 * np.eye(count), known - 0.2)
    inverse = np.linalg.inv(kernel(None) + 0.5 * np.eye(len(gram))) if rounds else None
    for _ in range(rounds):
        targets = np.vstack([known, softmax(10 * scores, axis=1)]) - 0.2
        scores = (targets - inverse @ targets / np.diag(inverse)[:, None])[count:]
    return softmax(10 * scores, axis=1)


def calibration_error(probabilities, labels):
    """In points, over 15 bins of confidence."""
    confidence, is_right = probabilities.max(axis=-1).ravel(), (probabilities.argmax(axis=-1) == labels).ravel()
    return (
        100 * np.abs(np.bincount((15 * confidence).astype(int).clip(0, 14), is_right - confidence)).sum() / labels.size
    )


def measure(dataset, encoded, config):
    """For each row of the table, every episode's accuracy and the calibration error."""
    features, texts, groups = encoded
    # Small classes are left out, and those that stay are numbered anew.
    usable = usable_classes(dataset, config)
    place = {name: index for index, name in enumerate(dataset.ids)}
    kept = np.array([place[name] for name in usable.ids])
    features, groups = jax.tree.map(lambda rows: rows[kept], (features, groups))
    features, texts = jax.device_put(
        (features, texts[[dataset.class_names.index(name) for name in usable.class_names]])
    )

    recipes = {"Fast": cdfsl.Fast(), "Fast, transductive": cdfsl.Fast(transductive=True)}
    if not config.dirichlet:
        recipes |= {f"Fast without {name}": cdfsl.Fast(**options) for name, options in ABLATIONS.items()}
    rows = {name: partial(compiled(recipe), features, texts) for name, recipe in recipes.items()}
    rows |= {
        "Baseline": partial(baseline, groups, rounds=0),
        "Baseline, transductive": partial(baseline, groups, rounds=8),
    }
    episodes = [sample_episode(usable, config, 0, number) for number in range(config.count)]
    labels, results = np.array([episode.query_labels for episode in episodes]), {}
    for name, predict in rows.items():
        probabilities = np.array([predict(episode._replace(query_labels=None)) for episode in episodes])
        results[name] = (
            100 * np.mean(probabilities.argmax(axis=-1) == labels, axis=1),
            calibration_error(probabilities, labels),
        )
    return results


def print_table(config, by_data_set):
    balance = f"queries from Dirichlet({config.dirichlet:g})" if config.dirichlet else "balanced queries"
    print(
        f"\n{config.shot}-shot, {balance}\n\n| Recipe |",
        *(f"{name} |" for name in DATA_SETS),
        "Mean | Against Fast | ECE |",
    )
    # Episode i of each data set counts as one draw of the mean.
    means = {row: np.mean([results[row][0] for results in by_data_set], axis=0) for row in by_data_set[0]}
    for row, mean in means.items():
        cells = [f"{results[row][0].mean():.1f}" for results in by_data_set]
        cells += [
            "{:.2f} ± {:.2f}".format(*mean_and_interval(mean)),
            "{:+.2f} ± {:.2f}".format(*paired_interval(mean - means["Fast"])),
        ]
        print(
            "|",
            " | ".join([row, *cells, ", ".join(f"{results[row][1]:.0f}" for results in by_data_set)]),
            "|",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--episodes", type=int, default=300)
    arguments = parser.parse_args()
    model, partner, partner_size = cdfsl.Fast.usual_settings.values()
    names = (model, 0), (partner, partner_size), (partner, 0)
    backbones = [cdfsl.load_backbone(cdfsl.ModelConfig(name, size, "float32")) for name, size in names]
    datasets = [cdfsl.load_dataset(cdfsl.DataConfig(name.lower(), arguments.data / name)) for name in DATA_SETS]
    with cdfsl.ModelConfig(dtype="float32").precision():
        encoded = [encode(dataset, *backbones) for dataset in datasets]
    for dirichlet in (0.0, 2.0):
        for shot in (5, 1):
            config = cdfsl.EpisodeConfig(arguments.episodes, shot=shot, dirichlet=dirichlet, skip_small_classes=True)
            print_table(config, [measure(*pair, config) for pair in zip(datasets, encoded, strict=True)])


if __name__ == "__main__":
    main()
