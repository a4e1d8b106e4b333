"""The classifier that users see, in scikit-learn's manner."""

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
from cdfsl_jax.classifier.images import Images, PathLike, as_sequence, labelled_images
from cdfsl_jax.classifier.model import Sizes, TaskModel
from cdfsl_jax.classifier.storage import open_classifier
from cdfsl_jax.core.errors import InputError, abridge, counted, require
from cdfsl_jax.data.reading import ImageLike, Reading
from cdfsl_jax.data.sources import DataConfig
from cdfsl_jax.engine.experiment import ExecutionConfig, Experiment, PartnerConfig, default_experiment, with_dtype
from cdfsl_jax.methods.fast import Fast
from cdfsl_jax.models.loading import ModelConfig, load_backbone

MAX_IMAGES = 10_000
_STORED_KEYS = ("method", "model", "partner", "seed", "execution")


class Classifier(ClassifierMixin, BaseEstimator):
    """Learns classes from a few images each.

    Images are paths, PIL images or arrays [height, width] or [height, width, bands]. Where several are
    expected, a folder stands for those under it, in the order of `find_images`.

    Args:
        method: a recipe. By default `Fast()`, which is transductive if `fit` gets unlabelled images.
        model, partner: by default those of the recipe's config. `PartnerConfig()` is no partner.
        descriptions: for some or all classes, what a text tower should read in place of the label.
        view, bands, range: as the config keys `data.view`, `data.bands` and `data.range`.

    Attributes:
        classes_: the sorted labels, in the order of `predict_proba`'s columns.
        range_: the values of black and white in images of more than 8 bits, or None if no example is such.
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
        bands: str | Sequence[int] = "",
        range: str | Sequence[float] = "auto",
    ) -> None:
        self.method, self.model, self.partner, self.descriptions = method, model, partner, descriptions
        self.view, self.seed, self.execution, self.progress = view, seed, execution, progress
        self.bands, self.range = bands, range

    def fit(self, X: Images, y: Iterable[Any] | None = None, *, unlabelled: Images | None = None) -> Self:
        """`X` is images and `y` their labels, or `X` alone is a folder of class folders, or a table."""
        images, given = labelled_images(X) if y is None else (as_sequence(X), list(y))
        pool = [] if unlabelled is None else as_sequence(unlabelled)
        classes, labels = _number_labels(given, len(images))
        require(
            len(images) + len(pool) <= MAX_IMAGES,
            f"A classifier is fitted on at most {MAX_IMAGES:,} images, not {len(images) + len(pool):,}. Use a sample.",
        )
        experiment = with_dtype(self._experiment(self.method or Fast(transductive=unlabelled is not None)))
        backbones = [load_backbone(model) for model in experiment.models()]
        reading = Reading.of(experiment.data.bands, experiment.data.range).settled(images)
        sizes = Sizes(len(images), len(pool))
        task_model = TaskModel(experiment, backbones, self._names(classes.tolist()), sizes, reading)
        self._arrays, left_out = task_model.fit(images, labels, pool, self.progress)
        self._task_model, self.classes_, self.range_ = task_model, classes, reading.span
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
            "reading": model.reading.to_dict(),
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
        experiment, reading = task_model.experiment, task_model.reading
        loaded = cls(
            experiment.method,
            experiment.model,
            experiment.partner,
            descriptions=dict(zip(classes.tolist(), task_model.class_names, strict=True)),
            view=experiment.data.view,
            seed=experiment.seed,
            execution=experiment.execution,
            bands=reading.bands,
            range="auto" if reading.windows or not reading.span else reading.span,
        )
        loaded._task_model, loaded._arrays = task_model, arrays
        loaded._checksums = [backbone.fingerprint() for backbone in task_model.backbones]
        loaded.classes_, loaded.range_, loaded.leave_one_out_ = classes, reading.span, None
        return loaded

    def _experiment(self, method: Recipe) -> Experiment:
        given: dict[str, Any] = {"model": self.model, "partner": self.partner, "execution": self.execution}
        usual = replace(default_experiment(method), **{key: value for key, value in given.items() if value})
        keys: dict[str, Any] = {"view": self.view, "bands": self.bands, "range": self.range}
        return replace(usual, data=DataConfig(**keys), seed=self.seed)

    def _names(self, classes: list[Any]) -> tuple[str, ...]:
        descriptions = self.descriptions or {}
        unknown = [repr(label) for label in descriptions if label not in classes]
        require(not unknown, f"There are descriptions for {abridge(unknown)}, but the classes are {abridge(classes)}.")
        return tuple(str(descriptions.get(label, label)) for label in classes)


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
