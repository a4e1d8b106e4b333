"""usage: cdfsl fit FOLDER_OR_TABLE --out=DIR [--descriptions=FILE.csv] [--unlabelled=FOLDER] [--overwrite]
                 [--config=FILE[:preset] --config.KEY=VALUE ...]

Makes a classifier from a folder with one subfolder of examples for each class, or from a table with the
columns path and label.

  --out           the folder to save it in
  --descriptions  a table with the columns class and name, for classes whose folder names say little
  --unlabelled    further images to learn from, without labels; this selects configs/fast.py:transductive
  --overwrite     replace the classifier that is in --out
  --config        the recipe; by default configs/fast.py
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from cdfsl_jax.classifier import storage
from cdfsl_jax.classifier.diagnosis import LeaveOneOut
from cdfsl_jax.classifier.estimator import Classifier
from cdfsl_jax.classifier.images import labelled_images
from cdfsl_jax.cli.arguments import read_arguments
from cdfsl_jax.config import load_config, to_experiment
from cdfsl_jax.core.errors import counted, require
from cdfsl_jax.data.csv_table import new_names
from cdfsl_jax.data.sources import DataConfig

_MAX_LISTED = 10


def run(argv: Sequence[str]) -> None:
    defaults = {"out": "", "descriptions": "", "unlabelled": "", "config": "", "overwrite": False}
    values, arguments, config = read_arguments(__doc__, argv, _load, **defaults)
    require(len(arguments) == 1 and values.out, "Give a folder and --out, as in: cdfsl fit examples --out=classifier")
    experiment, out = to_experiment(config), Path(values.out).expanduser()
    storage.check_destination(out, values.overwrite)

    images, labels = labelled_images(arguments[0])
    descriptions = None
    if values.descriptions:
        classes, table = sorted(set(labels)), Path(values.descriptions).expanduser()
        require(table.is_file(), f"--descriptions {table} is not a file. Check the path.")
        names, warnings = new_names(classes, table)
        descriptions = dict(zip(classes, names, strict=True))
        for warning in warnings:
            print(f"Warning: {warning}")
    classifier = Classifier(
        experiment.method,
        experiment.model,
        experiment.partner,
        descriptions=descriptions,
        view=experiment.data.view,
        seed=experiment.seed,
        execution=experiment.execution,
        progress=True,
        bands=experiment.data.bands,
        range=experiment.data.range,
    )
    classifier.fit(images, labels, unlabelled=values.unlabelled or None).save(out, overwrite=values.overwrite)
    print(f"Saved a classifier of {len(classifier.classes_)} classes, from {len(images):,} examples, in {out}.")
    for line in _describe(classifier.leave_one_out_):
        print(line)


def _load(values: Any) -> ConfigDict:
    config = load_config(values.config or "configs/fast.py" + ":transductive" * bool(values.unlabelled))
    require("method" in config, f"{values.config} describes no method. Use a config such as configs/fast.py.")
    # The folder takes the place of these keys, so no flag may seem to set them.
    del config.episodes
    config.data = {key: config.data.get(key, getattr(DataConfig, key)) for key in ("view", "bands", "range")}
    return config


def _describe(estimate: LeaveOneOut | None) -> Iterator[str]:
    if estimate is None:
        yield "There is no estimate of accuracy: that needs the fast recipe, and a class with two examples or more."
        return
    low, high = estimate.interval
    yield (
        f"Leave-one-out accuracy: {estimate.accuracy:.0f}% "
        f"({estimate.correct} of {estimate.examples}; 95% interval {low:.0f}% to {high:.0f}%)."
    )
    if estimate.suspects:
        yield f"{counted(len(estimate.suspects), 'example looks', 'examples look')} mislabelled:"
    for _, path, label, looks_like, probability in estimate.suspects[:_MAX_LISTED]:
        yield f"  {path}: labelled {label}, but looks like {looks_like} ({probability:.0%})"
    if len(estimate.suspects) > _MAX_LISTED:
        yield f"  and {len(estimate.suspects) - _MAX_LISTED:,} more"
