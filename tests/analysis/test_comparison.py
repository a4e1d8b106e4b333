from dataclasses import replace

import pytest
from scipy import stats

import cdfsl_jax as cdfsl
from tests.helpers import episodes_in, small_experiment
from tests.plugin import MeanColour


def test_paired_differences_agree_with_scipy_and_need_the_same_episodes(models, colours, tmp_path):
    experiment = small_experiment(MeanColour(), models["clip"], colours, count=8)
    cdfsl.run(experiment, tmp_path / "colour")
    cdfsl.run(small_experiment(cdfsl.ZeroShot(), models["clip"], colours, count=6), tmp_path / "zero")
    accuracies = [[e["accuracy"] for e in episodes_in(tmp_path / name)[:6]] for name in ("colour", "zero")]
    mean, ci95, episodes = cdfsl.paired_difference(tmp_path / "colour", tmp_path / "zero")
    assert episodes == 6
    assert (mean - ci95, mean + ci95) == pytest.approx(tuple(stats.ttest_rel(*accuracies).confidence_interval()))

    cdfsl.run(replace(experiment, seed=1), tmp_path / "other")
    with pytest.raises(cdfsl.InputError, match="different episodes"):
        cdfsl.paired_difference(tmp_path / "colour", tmp_path / "other")
