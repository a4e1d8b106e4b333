"""Files that a release wrote. They are never written again: a change that fails here needs a migration."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import cdfsl_jax as cdfsl
from cdfsl_jax.cli import report
from tests import tiny_resnets
from tests.helpers import REPOSITORY, episodes_in

EPISODES = cdfsl.EpisodeConfig(count=2, way=3, shot=2, query=3)
PRETRAINING = cdfsl.Pretraining(
    model=cdfsl.ModelConfig(f"{tiny_resnets.__name__}:first"),
    data=cdfsl.DataConfig("digits"),
    episodes=EPISODES,
    training=cdfsl.TrainingConfig(models=1, validation_episodes=2),
)
EXPERIMENT = cdfsl.Experiment(
    cdfsl.ProtoNet(), cdfsl.ModelConfig("pretrain/model_0"), cdfsl.DataConfig("digits"), EPISODES
)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A sweep's folder, with a pre-trained model and a run on it."""
    monkeypatch.chdir(shutil.copytree(REPOSITORY / "tests/stored/sweep_1", tmp_path / "copy"))
    config = Path("protonet/digits/config.json")  # It names the model by the place where it was written.
    config.write_text(config.read_text().replace("/tmp/sweep_1", str(Path.cwd())))
    return episodes_in("protonet/digits")


def test_the_model_gives_the_stored_episodes_again(stored):
    cdfsl.run(EXPERIMENT, "again")
    for then, now in zip(stored, episodes_in("again"), strict=True):
        assert (now["support"], now["query"]) == (then["support"], then["query"])
        np.testing.assert_allclose(now["probabilities"], then["probabilities"], atol=1e-4)


def test_the_run_extends_and_the_sweep_is_reported(stored, capsys):
    results = cdfsl.run(replace(EXPERIMENT, episodes=replace(EPISODES, count=3)), "protonet/digits")
    assert (results["episodes"], episodes_in("protonet/digits")[:2]) == (3, stored)
    report.run(["table.sweep.json"])
    assert f"ProtoNet  {results['accuracy']:.2f}" in capsys.readouterr().out


def test_the_pre_training_goes_on(stored, tmp_path):
    cdfsl.pretrain(replace(PRETRAINING, episodes=replace(EPISODES, count=3)), "pretrain")
    assert {path.name for path in (tmp_path / "copy/pretrain/model_0").glob("[0-9]*")} == {"2", "3"}
