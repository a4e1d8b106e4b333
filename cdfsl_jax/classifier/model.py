"""A method applied to one task of any size, and then to any number of new images."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cdfsl_jax.classifier import version_1
from cdfsl_jax.classifier.version_1 import POOL_LOGITS, POOL_SIGNATURES
from cdfsl_jax.core.cache import digest
from cdfsl_jax.core.errors import InputError, require
from cdfsl_jax.core.method import Task, as_predictor, by_path, needed_paths, with_only
from cdfsl_jax.data.episodes import EpisodeConfig, EpisodeImages
from cdfsl_jax.data.reading import ImageLike, Reading
from cdfsl_jax.data.views import AUGMENTED_VIEWS, views_of
from cdfsl_jax.engine.batches import prefetch_batches, progress_bar, stack_filled
from cdfsl_jax.engine.encoder import Encoder, build_method, rows_of
from cdfsl_jax.engine.executor import EpisodeInput, Executor
from cdfsl_jax.engine.experiment import Experiment
from cdfsl_jax.models.backbone import Backbone

Arrays = dict[str, np.ndarray]
"""What prediction needs, under the names that the method's `Predictor` gives."""
POOL_DIGESTS = "unlabelled/digests"
_FEW_IMAGES = 4


class Sizes(NamedTuple):
    """With the settings, these decide the shapes of the state and the task."""

    labelled: int
    unlabelled: int


@dataclass(eq=False)
class TaskModel:
    """Of the experiment, only the method, the models, the view, the seed and the execution count."""

    experiment: Experiment
    backbones: Sequence[Backbone]
    class_names: tuple[str, ...]
    sizes: Sizes
    reading: Reading

    def __post_init__(self) -> None:
        way = len(self.class_names)
        experiment = replace(self.experiment, episodes=EpisodeConfig(1, way, round(self.sizes.labelled / way)))
        with experiment.model.precision():
            built = build_method(experiment, self.backbones, self.class_names, 1)
            self.method, self._layout, self._sides, self._traces = built
            self._encoder = Encoder(built)
        method, self._predictor = self.method, as_predictor(self.method)
        require(
            method.transductive == bool(self.sizes.unlabelled),
            "This recipe is transductive, so it needs unlabelled images. Give some, or choose an inductive recipe."
            if method.transductive
            else "This recipe does not use unlabelled images. Leave them out, or choose configs/fast.py:transductive.",
        )
        require(
            not method.transductive or method.predict_unseen,
            "This recipe can label only the images that it was fitted on. For AWCoL, set method.batch_norm=source.",
        )

    def fit(
        self, images: Sequence[ImageLike], labels: np.ndarray, unlabelled: Sequence[ImageLike], progress: bool
    ) -> tuple[Arrays, np.ndarray | None]:
        """Also returns each example's leave-one-out probabilities, if the method has them."""
        method, seed, digests = self.method, self.experiment.seed, np.zeros((len(unlabelled), 32), np.uint8)

        def load_example(place: int) -> list[Any]:
            return self._views(images[place], [seed, place] if method.augment else ())

        def load_unlabelled(place: int) -> list[Any]:
            digests[place] = _digest(views := self._views(unlabelled[place]))
            return views

        with self.experiment.model.precision():
            support = self._encode(load_example, len(images), self._views_each, "Encoding examples", progress)
            queries = (
                self._encode(load_unlabelled, len(unlabelled), 1, "Encoding the rest", progress) if unlabelled else None
            )
            view_labels: Any = labels.repeat(self._views_each).astype(np.int32)
            task = Task(support, view_labels, method.class_inputs, queries)
            episode = EpisodeInput(0, np.arange(len(self.class_names)), EpisodeImages(support, view_labels, queries))
            with progress_bar("Training", method.steps, 0, progress and method.steps > 0) as bar:
                _, state, losses = Executor(method, self._layout, seed, self._traces, True).fit(episode, bar.update)
            step = np.isfinite(losses).sum()
            require(step == len(losses), f"The loss is not finite at step {step}. Try a lower learning rate.")
            leaves = by_path({"state": state, "task": task})
            arrays = {name: np.asarray(leaves[path], dtype) for name, (path, _, dtype) in self.stored.items()}
            if unlabelled and self._predictor.recalls_queries:
                logits = self._jit("pool", method.predict)(method.frozen, state, task, queries)
                arrays |= {POOL_LOGITS: np.asarray(logits), POOL_DIGESTS: digests}
            first = self._predict(
                method.frozen,
                {name: arrays[name] for name in self.stored},
                jax.tree.map(lambda leaf: leaf[:1], support),
            )
            require(np.isfinite(jax.nn.softmax(first)).all(), "The fit is not finite. Try model.dtype=float32.")
            if not method.leave_one_out:
                return arrays, None
            return arrays, np.asarray(jax.nn.softmax(self._jit("left out", method.leave_one_out)(method.frozen, task)))

    def probabilities(
        self, arrays: Arrays, images: Iterable[ImageLike]
    ) -> Iterator[tuple[ImageLike, np.ndarray | InputError]]:
        """Each image with its probabilities, or with why it cannot be read. Only a few are held at once."""

        def load(image: ImageLike) -> tuple[ImageLike, Any]:
            try:
                return image, self._views(image)[0]
            except InputError as error:
                return image, error

        on_device = jax.device_put({name: arrays[name] for name in self.stored})
        with closing(prefetch_batches(load, images, self._encoder.batch_size)) as batches:
            for batch in batches:
                rows = self._rows(arrays, on_device, [view for _, view in batch if not isinstance(view, InputError)])
                for image, view in batch:
                    yield image, view if isinstance(view, InputError) else next(rows)

    @cached_property
    def stored(self) -> dict[str, Any]:
        """For each array that prediction needs, by its name: its path in the state or the task, its shape and type."""

        def trace() -> dict[str, Any]:
            shapes = by_path(self._shapes)
            return {
                name: [path, list(shapes[path].shape), shapes[path].dtype.name.replace("bfloat16", "float32")]
                for name, path in needed_paths(self._predictor, self._shapes).items()
            }

        return self._traces.value(("stored", self.sizes), trace)

    def _rows(self, arrays: Arrays, on_device: Any, views: list[Any]) -> Iterator[np.ndarray]:
        """A few images go one by one, which is quicker than filling up a batch."""
        are_few = len(views) <= min(_FEW_IMAGES, 2 * self._encoder.batch_size // 3)
        for own in [[view] for view in views] if are_few else [views]:
            with self.experiment.model.precision():
                features = self._encoder.padded(own, 1 if are_few else 0)
                logits = np.array(self._predict(self.method.frozen, on_device, features))[: len(own)]
            if POOL_LOGITS in arrays:
                matches = (
                    np.array([(arrays[POOL_DIGESTS] == _digest([view])).all(axis=1) for view in own])
                    if POOL_DIGESTS in arrays
                    else version_1.recognise(features, arrays[POOL_SIGNATURES])[: len(own)]
                )
                recalled = arrays[POOL_LOGITS][matches.argmax(axis=1)]
                logits = np.where(matches.any(axis=1, keepdims=True), recalled, logits)
            odds = np.exp(logits - logits.max(axis=1, keepdims=True))
            yield from odds / odds.sum(axis=1, keepdims=True)

    def _jit(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(self._traces.function(f"classifier {self.sizes} {name}", function))

    @cached_property
    def _shapes(self) -> dict[str, Any]:
        method, features, rows = self.method, self._encoder.shapes, self.sizes.labelled * self._views_each
        queries = rows_of(features, self.sizes.unlabelled) if self.sizes.unlabelled else None
        task = Task(rows_of(features, rows), jnp.zeros(rows, int), method.class_inputs, queries)
        return jax.eval_shape(
            lambda frozen, task: {"state": method.init(frozen, task, jax.random.key(0)), "task": task},
            method.frozen,
            task,
        )

    @cached_property
    def _predict(self) -> Callable[..., jax.Array]:
        def predict(frozen: Any, arrays: Arrays, features: Any) -> jax.Array:
            whole = with_only(self._shapes, {path: arrays[name] for name, (path, *_) in self.stored.items()})
            return self._predictor(frozen, whole["state"], whole["task"], features).astype(jnp.float32)

        return self._jit("predict", predict)

    @property
    def _views_each(self) -> int:
        return AUGMENTED_VIEWS if self.method.augment else 1

    def _views(self, image: ImageLike, augment_seed: Sequence[int] = ()) -> list[Any]:
        return views_of([self.reading.read(image)], self.experiment.data.view, self._sides, augment_seed)

    def _encode(self, load: Callable[[int], list[Any]], images: int, views: int, title: str, progress: bool) -> Any:
        with progress_bar(title, images * views, 0, progress) as bar:
            bar.iterable = self._encoder.each(load, range(images))
            return stack_filled(list(bar), images * views)


def _digest(views: list[Any]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(digest(views)), np.uint8)
