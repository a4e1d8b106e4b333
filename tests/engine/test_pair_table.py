from dataclasses import dataclass, replace

import numpy as np
import pytest

import cdfsl_jax as cdfsl
from cdfsl_jax.data.episodes import sample_episode
from cdfsl_jax.engine import feature_cache
from tests.helpers import episodes_in, load, small_experiment


@pytest.mark.parametrize("recipe", [cdfsl.Fast(), cdfsl.Fast(transductive=True, text_weight=0)])
def test_episodes_from_the_table_are_those_from_features(models, colours, tmp_path, monkeypatch, recipe):
    experiment, tables, of = (
        small_experiment(recipe, models["siglip"], colours, count=12),
        [],
        feature_cache.PairTable.of,
    )
    monkeypatch.setattr(feature_cache.PairTable, "of", lambda *arguments: tables.append(1) or of(*arguments))
    monkeypatch.setattr(feature_cache, "_BLOCK", 20)
    for name, limit in (("features", 0), ("table", 48)):
        monkeypatch.setattr(feature_cache, "_MAX_IMAGES", limit)
        cdfsl.run(experiment, tmp_path / name)
        assert bool(tables) == bool(limit)
    for ours, theirs in zip(episodes_in(tmp_path / "table"), episodes_in(tmp_path / "features"), strict=True):
        np.testing.assert_allclose(ours["probabilities"], theirs["probabilities"], atol=1e-3)


def test_a_table_is_made_only_if_it_has_fewer_pairs_than_the_episodes(colours):
    dataset, config = load("folder", colours), cdfsl.EpisodeConfig(way=3, shot=2, query=3)
    few, many = ([sample_episode(dataset, config, 0, number) for number in range(count)] for count in (3, 12))
    assert feature_cache.images_worth_a_table(few, 3, 48) is None
    used = np.unique([[*episode.support, *episode.query] for episode in many])
    np.testing.assert_array_equal(feature_cache.images_worth_a_table(many, 12, 48), used)


@dataclass(frozen=True)
class Contrary:
    def build(self, setting):
        fast = cdfsl.Fast(text_weight=0).build(setting)
        return replace(fast, predict=lambda *arguments: -fast.predict(*arguments))


def test_a_method_made_from_the_fast_one_runs_its_own_functions(models, colours, tmp_path):
    assert cdfsl.run(small_experiment(Contrary(), models["siglip"], colours, count=12), tmp_path)["accuracy"] < 10
