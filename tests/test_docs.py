import re
import runpy

import pytest
from flax import traverse_util

import cdfsl_jax as cdfsl
from cdfsl_jax.config import load_config, to_experiment
from tests.helpers import REPOSITORY, small_experiment


def first_example(page, folder):
    path = folder / "example.py"
    path.write_text(re.search(r"```python\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)[1])
    return str(path)


def test_the_example_method_runs(models, colours, tmp_path):
    recipe = runpy.run_path(first_example("docs/methods.md", tmp_path))["NearestNeighbour"]()
    assert cdfsl.run(small_experiment(recipe, models["clip"], colours, count=6), tmp_path / "run")["accuracy"] > 80


def test_the_example_config_loads(tmp_path):
    assert to_experiment(load_config(first_example("docs/running.md", tmp_path))).method.adapters == "lora_vision"


def test_every_key_is_documented():
    text = "".join((REPOSITORY / "docs" / page).read_text() for page in ("running.md", "methods.md"))
    keys = traverse_util.flatten_dict(cdfsl.Experiment().to_dict())
    assert not [key for key in keys if not re.search(rf"[`.]{key[-1]}`", text)]


@pytest.mark.slow
def test_the_readme_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert runpy.run_path(first_example("README.md", tmp_path))["results"]["accuracy"] > 40
