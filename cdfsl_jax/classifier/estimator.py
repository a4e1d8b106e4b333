"""The classifier that users see, in scikit-learn's manner."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from cdfsl_jax.adaptation.recipe import Recipe
from cdfsl_jax.classifier import examples, fitting, storage, suggestion
from cdfsl_jax.classifier.assessment import Assessment, assess, assess_left_out
from cdfsl_jax.classifier.diagnosis import LeaveOneOut, diagnose
from cdfsl_jax.classifier.export import export
from cdfsl_jax.classifier.images import Images, PathLike, as_image, as_sequence, labelled_images, spelled_as
from cdfsl_jax.classifier.learned import UNKNOWN_SHARE, Details, Learned
from cdfsl_jax.classifier.model import Sizes, TaskModel
from cdfsl_jax.core.errors import InputError, abridge, require
from cdfsl_jax.data.reading import SAMPLE, ImageLike, Reading
from cdfsl_jax.data.sources import DataConfig
from cdfsl_jax.engine.experiment import ExecutionConfig, Experiment, PartnerConfig, default_experiment, with_dtype
from cdfsl_jax.methods.fast import Fast
from cdfsl_jax.models.loading import ModelConfig, load_backbone

logger = logging.getLogger(__name__)


class Classifier(ClassifierMixin, BaseEstimator):
    """Learns classes from a few images each.

    Images are paths, bytes, open files, PIL images or arrays [height, width] or [height, width, bands]. Where several
    are expected, a folder stands for those under it, in the order of `find_images`.

    Args:
        method: a recipe. By default `Fast.recommended()`, which is transductive if `fit` gets unlabelled images.
        model, partner: by default those of the recipe's config. `PartnerConfig()` is no partner.
        descriptions: for some or all classes, what a text tower should read in place of the label.
        view, bands, range: as the config keys `data.view`, `data.bands` and `data.range`.

    Attributes:
        classes_: the sorted labels, in the order of `predict_proba`'s columns.
        range_: the values of black and white in images of more than 8 bits, or None if no example is such.
        leave_one_out_: an estimate of accuracy and the examples that look mislabelled, or None if the recipe has none.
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
        images, labels = labelled_images(X, y)
        classes = fitting.classes_of(labels)[0].tolist()
        pool = [] if unlabelled is None else fitting.sampled(as_sequence(unlabelled), fitting.MAX_UNLABELLED, self.seed)
        method = self.method or Fast.recommended(transductive=unlabelled is not None)
        if pool and type(method) is Fast and len(images) > examples.MAX_KEPT:
            logger.warning("With over %s examples, the unlabelled images are not used.", f"{examples.MAX_KEPT:,}")
            method, pool = replace(method, transductive=False), []
        model = self._model(method, self._names(classes), Sizes(len(images), len(pool)), images)
        return self._become(fitting.learn(model, labels, [*images, *pool], self.progress))

    def partial_fit(self, X: Images, y: Iterable[Any] | None = None, classes: Any = None) -> Self:
        """Adds examples, also of new classes, and gives what `fit` on all would. `classes` is ignored."""
        if not hasattr(self, "classes_"):
            return self.fit(X, y)
        images, labels = labelled_images(X, y, may_be_partial=True)
        descriptions = dict(self.descriptions or {})
        return self._become(fitting.extend(self._learned, images, labels, descriptions, self.progress))

    def predict_proba(self, X: Images) -> np.ndarray:
        """[images, classes]. An image that cannot be read is an error; `predict_each` goes on past it."""
        rows = [output.probabilities for output in self._fitted().each(as_sequence(X))]
        return np.reshape(rows, (-1, len(self.classes_)))

    def predict(self, X: Images) -> np.ndarray:
        """The likeliest label of each image."""
        probabilities = self.predict_proba(X)
        return self.classes_[probabilities.argmax(axis=1)]

    def predict_each(self, images: Iterable[ImageLike]) -> Iterator[tuple[ImageLike, np.ndarray | InputError]]:
        """Streams any number of images: each with its probabilities, or with the error that reading it gave."""
        outputs = self._fitted().outputs(map(as_image, images))
        return ((image, one if isinstance(one, InputError) else one.probabilities) for image, one in outputs)

    def predict_details(self, X: Images, unknown_share: float = UNKNOWN_SHARE) -> dict[str, np.ndarray]:
        """The arrays `label`, `probabilities`, `confidence`, `margin`, `novelty` and `unknown`.

        About `unknown_share` of the classes' own images count as unknown.
        """
        details, rows = self._fitted().detailer(unknown_share), []
        for output in self._learned.each(as_sequence(X), described=True):
            rows.append((self.classes_[output.probabilities.argmax()], output.probabilities, *details(output)))
        names = "label", "probabilities", *Details._fields
        return {name: np.array([row[column] for row in rows]) for column, name in enumerate(names)}

    def transform(self, X: Images) -> np.ndarray:
        """Embeddings [images, width] from the frozen models, centred and scaled on the examples."""
        neighbours = self._fitted().neighbours
        rows = [neighbours.space(output.vectors) for output in self._learned.each(as_sequence(X), described=True)]
        return np.reshape(rows, (-1, neighbours.embeddings.shape[1]))

    def score(self, X: Images, y: Iterable[Any] | None = None, sample_weight: Any = None) -> float:
        """The share of right labels, from 0 to 1. It takes images as `fit` does."""
        self._fitted()
        images, labels = labelled_images(X, y, "test", may_be_partial=True)
        return super().score(images, spelled_as(self.classes_.tolist(), labels) if y is None else labels, sample_weight)

    def evaluate(self, X: Images | None = None, y: Iterable[Any] | None = None) -> Assessment:
        """On labelled images, given as to `fit`; or, without any, on the examples, each left out in turn."""
        if X is None:
            return assess_left_out(self._fitted())
        return assess(self._fitted(), *labelled_images(X, y, "test", may_be_partial=True), self.progress)

    def suggest(self, X: Images, count: int = 20) -> list[ImageLike]:
        """The images of `X` that are most worth labelling. Before any fit, they are typical ones to start with."""
        suggestion.check_count(count)
        images = as_sequence(X)
        if hasattr(self, "classes_"):
            picks = suggestion.informative(self._learned, images, count, self.progress)
        else:
            picks = suggestion.typical(self._model_without_classes(images), images, count, self.progress)
        return [images[pick.place] for pick in picks]

    def export(self, path: PathLike) -> None:
        """Writes one ONNX model, with the preprocessing, the backbones and the head. Needs the extra `onnx`."""
        export(self._fitted(), path)

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Stores what was learned, and the checksums of the models' weights, but not those weights."""
        storage.save(self._fitted(), Path(folder).expanduser(), overwrite)

    @classmethod
    def load(
        cls, folder: PathLike, *, model: PathLike = "", partner: PathLike = "", trust_plugins: bool = False
    ) -> Self:
        """Opens what `save` wrote.

        Args:
            model, partner: where the same weights are now, if they have moved.
            trust_plugins: allows a classifier to name `my_package.module:factory`, which runs that code.
        """
        learned = storage.open_classifier(folder, model, partner, trust_plugins)
        experiment, reading = learned.model.experiment, learned.model.reading
        loaded = cls(
            experiment.method,
            experiment.model,
            experiment.partner,
            descriptions=dict(zip(learned.classes.tolist(), learned.model.class_names, strict=True)),
            view=experiment.data.view,
            seed=experiment.seed,
            execution=experiment.execution,
            bands=reading.bands,
            range="auto" if reading.windows or not reading.span else reading.span,
        )
        return loaded._become(learned)

    def _become(self, learned: Learned) -> Self:
        self._learned, self.classes_, self.range_ = learned, learned.classes, learned.model.reading.span
        self.leave_one_out_: LeaveOneOut | None = diagnose(learned)
        return self

    def _fitted(self) -> Learned:
        check_is_fitted(self)
        return self._learned

    def _model(self, method: Recipe, names: tuple[str, ...], sizes: Sizes, images: Sequence[ImageLike]) -> TaskModel:
        experiment = with_dtype(self._experiment(method))
        backbones = [load_backbone(model) for model in experiment.models()]
        reading = Reading.of(experiment.data.bands, experiment.data.range).settled(images)
        return TaskModel(experiment, backbones, names, sizes, reading)

    def _model_without_classes(self, images: Sequence[ImageLike]) -> TaskModel:
        method = self.method or Fast.recommended()
        method = replace(method, text_weight=0.0) if isinstance(method, Fast) else method  # Spares the text tower.
        return self._model(method, ("one", "another"), Sizes(2, 0), images[:: len(images) // SAMPLE + 1])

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
