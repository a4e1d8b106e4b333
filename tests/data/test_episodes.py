from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from cdfsl_jax import Dataset, EpisodeConfig, InputError
from cdfsl_jax.data.episodes import load_images, sample_episode, usable_classes
from tests.helpers import load


def dataset_of(sizes):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    return Dataset(tuple(f"c{i}" for i in range(len(sizes))), labels, tuple(map(str, range(len(labels)))), lambda i: i)


@pytest.mark.parametrize("seed", range(20))
def test_any_episode_is_well_formed(seed):
    random = np.random.default_rng(seed)
    way, shot, query = random.integers(2, 7), random.integers(1, 6), random.integers(1, 8)
    config = EpisodeConfig(way=way, shot=shot, query=query, dirichlet=random.choice([0, 0.05, 2]))
    dataset = dataset_of(shot + query + random.integers(0, 9, way + random.integers(3)))
    episode = sample_episode(dataset, config, seed, number=7)
    assert len(set(episode.classes)) == way
    assert len({*episode.support, *episode.query}) == way * (shot + query)
    assert np.bincount(episode.support_labels).tolist() == [shot] * way
    assert config.dirichlet or np.bincount(episode.query_labels).tolist() == [query] * way
    np.testing.assert_array_equal(dataset.labels[episode.support], episode.classes[episode.support_labels])
    np.testing.assert_array_equal(dataset.labels[episode.query], episode.classes[episode.query_labels])


def test_classes_are_uniform_whatever_their_size_and_the_query_order_tells_nothing():
    dataset = dataset_of([20, 20, 50, 400, 20, 90, 20])
    episodes = [sample_episode(dataset, EpisodeConfig(), 0, number) for number in range(1000)]
    for counted in ([c for e in episodes for c in e.classes], [e.query_labels[0] for e in episodes]):
        assert stats.chisquare(list(Counter(counted).values())).pvalue > 0.01
    assert len({e.query_labels[0] for e in episodes}) == 5


def test_episodes_stay_the_same_across_releases():
    """Stored runs resume, and pair with new ones, only while this holds."""
    episode = sample_episode(dataset_of([6] * 4), EpisodeConfig(way=2, shot=1, query=2), seed=3, number=5)
    assert (episode.support.tolist(), episode.query.tolist()) == ([16, 11], [9, 17, 12, 10])


def test_imbalanced_shares_have_the_dirichlet_distribution_and_keep_the_support():
    dataset, config = dataset_of([100] * 8), EpisodeConfig(dirichlet=2.0)
    episodes = [sample_episode(dataset, config, 0, number) for number in range(1500)]
    shares = np.array([np.bincount(episode.query_labels, minlength=5) / 75 for episode in episodes])
    np.testing.assert_allclose(shares.mean(axis=0), 0.2, atol=0.01)
    np.testing.assert_allclose(shares.var(axis=0), stats.dirichlet([2.0] * 5).var(), rtol=0.15)
    np.testing.assert_array_equal(episodes[9].support, sample_episode(dataset, EpisodeConfig(), 0, 9).support)
    assert "limits the imbalance" in usable_classes(dataset_of([40] * 5), config).warnings[0]


def test_small_classes_are_refused_or_left_out_by_name():
    dataset, config = dataset_of([20, 19, 30, 0]), EpisodeConfig(way=2)
    with pytest.raises(InputError, match=r"needs 20 images .* 'c1' has 19, 'c3' has 0\..*skip_small_classes"):
        usable_classes(dataset, config)
    kept = usable_classes(dataset, replace(config, skip_small_classes=True))
    assert kept.class_names == ("c0", "c2")
    assert "'c1' has 19, 'c3' has 0" in kept.warnings[0]
    assert [kept.load(i) for i in kept.members[1]] == [int(kept.ids[i]) for i in kept.members[1]] == list(range(39, 69))
    with pytest.raises(InputError, match="'c1' has 19"):
        usable_classes(dataset, replace(config, way=3, skip_small_classes=True))


def test_only_an_episodes_own_images_are_decoded_and_only_the_support_is_augmented(colours):
    source, decoded = load("folder", colours), []
    dataset = replace(source, load=lambda index: decoded.append(index) or source.load(index))
    episode = sample_episode(dataset, EpisodeConfig(way=2, shot=2, query=3), 0, 0)
    plain = load_images(dataset, episode, view="resize", side=16, augment=False, seed=0)
    assert sorted(decoded) == sorted([*episode.support, *episode.query])
    first, again, other = (
        load_images(dataset, episode, view="resize", side=16, augment=True, seed=s) for s in (0, 0, 1)
    )
    assert first.support_labels.tolist() == [0] * 10 + [1] * 10
    np.testing.assert_array_equal(first.support[::5], plain.support)
    np.testing.assert_array_equal(first.query, plain.query)
    np.testing.assert_array_equal(first.support, again.support)
    assert not np.array_equal(first.support, other.support)
