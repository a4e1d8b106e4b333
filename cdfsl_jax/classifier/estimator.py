"""The classifier that users see, in scikit-learn's manner."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from cdfsl_jax.adaptation.recipe import Recipe
from cdfsl_jax.classifier import storage
from cdfsl_jax.classifier.diagnosis import LeaveOneOut, diagnose
from cdfsl_jax.classifier.images import ImageLike, Images, PathLike, as_sequence
from cdfsl_jax.classifier.model import Sizes, TaskModel
from cdfsl_jax.classifier.storage import open_classifier
from cdfsl_jax.core.errors import InputError, abridge, counted, require
from cdfsl_jax.data.sources import DataConfig, load_dataset
from cdfsl_jax.engine.experiment import ExecutionConfig, Experiment, PartnerConfig, default_experiment, with_dtype
from cdfsl_jax.methods.fast import Fast
from cdfsl_jax.models.loading import ModelConfig, load_backbone

MAX_IMAGES = 10_000
_STORED_KEYS = ("method", "model", "partner", "seed", "execution")

logger = logging.getLogger(__name__)


class Classifier(ClassifierMixin, BaseEstimator):
    """Learns classes from a few images each.

    Images are paths, PIL images or arrays [height, width, 3] of integers to 255 or floats to 1. Where several are
    expected, a folder stands for those under it, in the order of `find_images`.

    Args:
        method: a recipe. By default `Fast()`, which is transductive if `fit` gets unlabelled images.
        model, partner: by default those of the recipe's config. `PartnerConfig()` is no partner.
        descriptions: for some or all classes, what a text tower should read in place of the label.
        view: as the config key `data.view`.

    Attributes:
        classes_: the sorted labels, in the order of `predict_proba`'s columns.
        leave_one_out_: an estimate of accuracy and the examples that look mislabelled, or None if the recipe has none
            or the classifier was loaded.
    """

    def __init__(
        self,
        method: Recipe | None = None,
        model: ModelConfig | None = None,
        partner: PartnerConfig | None = None,
        *,
        descriptions: Mapping[Any, str] | None = None,
        view: str = "resize",
        seed: int = 0,
        execution: ExecutionConfig | None = None,
        progress: bool = False,
    ) -> None:
        self.method, self.model, self.partner, self.descriptions = method, model, partner, descriptions
        self.view, self.seed, self.execution, self.progress = view, seed, execution, progress

    def fit(self, X: Images, y: Iterable[Any] | None = None, *, unlabelled: Images | None = None) -> Self:
        """`X` is images and `y` their labels, or `X` alone is a folder with one subfolder for each class."""
        images, given = labelled_folder(X) if y is None else (as_sequence(X), list(y))
        pool = [] if unlabelled is None else as_sequence(unlabelled)
        classes, labels = _number_labels(given, len(images))
        require(
            len(images) + len(pool) <= MAX_IMAGES,
            f"A classifier is fitted on at most {MAX_IMAGES:,} images, not {len(images) + len(pool):,}. Use a sample.",
        )
        experiment = with_dtype(self._experiment(self.method or Fast(transductive=unlabelled is not None)))
        backbones = [load_backbone(model) for model in experiment.models()]
        task_model = TaskModel(experiment, backbones, self._names(classes.tolist()), Sizes(len(images), len(pool)))
        self._arrays, left_out = task_model.fit(images, labels, pool, self.progress)
        self._task_model, self.classes_ = task_model, classes
        self._checksums = [backbone.fingerprint() for backbone in backbones]
        self.leave_one_out_: LeaveOneOut | None = diagnose(left_out, labels, classes, images)
        return self

    def predict_proba(self, X: Images) -> np.ndarray:
        """[images, classes]. An image that cannot be read is an error; `predict_each` goes on past it."""
        rows = []
        for _, row in self.predict_each(as_sequence(X)):
            if isinstance(row, InputError):
                raise row
            rows.append(row)
        return np.reshape(rows, (-1, len(self.classes_)))

    def predict(self, X: Images) -> np.ndarray:
        """The likeliest label of each image."""
        probabilities = self.predict_proba(X)
        return self.classes_[probabilities.argmax(axis=1)]

    def predict_each(self, images: Iterable[ImageLike]) -> Iterator[tuple[ImageLike, np.ndarray | InputError]]:
        """Streams any number of images: each with its probabilities, or with the error that reading it gave."""
        check_is_fitted(self)
        return self._task_model.probabilities(self._arrays, images)

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Stores what was learned, and the checksums of the models' weights, but not those weights."""
        check_is_fitted(self)
        model, settings = self._task_model, self._task_model.experiment.to_dict()
        for role, backbone in zip(("model", "partner"), model.backbones, strict=False):
            settings[role]["name"] = backbone.pinned_name or settings[role]["name"]
        # The microbatch decides the rounding. The number of devices may not suit another machine.
        settings["execution"] = {"microbatch": settings["execution"]["microbatch"]}
        description = {
            "classes": self.classes_.tolist(),
            "descriptions": model.class_names,
            **model.sizes._asdict(),
            "settings": {key: settings[key] for key in _STORED_KEYS if key in settings},
            "view": model.experiment.data.view,
            "weights_sha256": self._checksums,
        }
        storage.write(Path(folder).expanduser(), description, self._arrays, overwrite)

    @classmethod
    def load(
        cls, folder: PathLike, *, model: PathLike = "", partner: PathLike = "", trust_plugins: bool = False
    ) -> Self:
        """Opens what `save` wrote.

        Args:
            model, partner: where the same weights are now, if they have moved.
            trust_plugins: allows a classifier to name `my_package.module:factory`, which runs that code.
        """
        task_model, arrays, classes = open_classifier(Path(folder), model, partner, trust_plugins)
        experiment = task_model.experiment
        loaded = cls(
            experiment.method,
            experiment.model,
            experiment.partner,
            descriptions=dict(zip(classes.tolist(), task_model.class_names, strict=True)),
            view=experiment.data.view,
            seed=experiment.seed,
            execution=experiment.execution,
        )
        loaded._task_model, loaded._arrays = task_model, arrays
        loaded._checksums = [backbone.fingerprint() for backbone in task_model.backbones]
        loaded.classes_, loaded.leave_one_out_ = classes, None
        return loaded

    def _experiment(self, method: Recipe) -> Experiment:
        given: dict[str, Any] = {"model": self.model, "partner": self.partner, "execution": self.execution}
        usual = replace(default_experiment(method), **{key: value for key, value in given.items() if value})
        return replace(usual, data=DataConfig(view=self.view), seed=self.seed)

    def _names(self, classes: list[Any]) -> tuple[str, ...]:
        descriptions = self.descriptions or {}
        unknown = [repr(label) for label in descriptions if label not in classes]
        require(not unknown, f"There are descriptions for {abridge(unknown)}, but the classes are {abridge(classes)}.")
        return tuple(str(descriptions.get(label, label)) for label in classes)


def labelled_folder(folder: Any) -> tuple[Sequence[Path], list[str]]:
    """The images of a folder of class folders, and their labels. Of `train` and `test` folders, it reads `train`."""
    require(isinstance(folder, str | os.PathLike), "fit needs labels for these images, or one folder of class folders.")
    root = Path(folder).expanduser()
    require(root.is_dir(), f"{folder} is not a folder. Give one with a subfolder of images for each class.")
    dataset = load_dataset(DataConfig("folder", str(root), split="train"))
    for warning in dataset.warnings:
        logger.warning("Warning: %s", warning)
    empty = [name for name, own in zip(dataset.class_names, dataset.members, strict=True) if not len(own)]
    require(not empty, f"The class folders {abridge(empty)} hold no images. Add some, or remove those folders.")
    return [root / name for name in dataset.ids], [dataset.class_names[label] for label in dataset.labels]


def _number_labels(given: list[Any], images: int) -> tuple[np.ndarray, np.ndarray]:
    require(len(given) == images, f"There are {counted(images, 'image', 'images')} but {len(given):,} labels.")
    are_texts = all(isinstance(label, str) for label in given)
    require(
        are_texts or all(isinstance(label, int | np.integer | np.bool_) for label in given),
        "Labels must be all strings or all integers, one for each image.",
    )
    classes, labels = np.unique(given, return_inverse=True)
    require(len(classes) >= 2, f"A classifier needs two classes or more, but there is only {classes.tolist()}.")
    return classes, labels
