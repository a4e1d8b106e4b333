"""A method applied to one task of any size, outside the episode loop."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from cdfsl_jax.classifier.images import ImageLike, as_image
from cdfsl_jax.data.views import AUGMENTED_VIEWS, augmented_views, view_at
from cdfsl_jax.engine.encoder import Encoder
from cdfsl_jax.engine.executor import episode_key
from cdfsl_jax.engine.experiment import Experiment
from cdfsl_jax.engine.layout import plan_layout
from cdfsl_jax.engine.prefetch import prefetch_batches
from cdfsl_jax.engine.programs import Traces
from cdfsl_jax.engine.progress import progress_bar
from cdfsl_jax.engine.stacking import stack_filled
from cdfsl_jax.errors import InputError, require
from cdfsl_jax.methods.method import Setting, Task
from cdfsl_jax.models.backbone import Backbone

Arrays = dict[str, np.ndarray]
"""What `predict` reads of a state and a task, by the paths of the leaves."""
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

    def __post_init__(self) -> None:
        backbone, *partner = self.backbones
        self._layout = plan_layout(self.experiment.execution, 1, max(b.image_size for b in self.backbones))
        way = len(self.class_names)
        setting = Setting(
            backbone, self.class_names, way, round(self.sizes.labelled / way), self._layout.microbatch, *partner
        )
        with self.experiment.model.precision():
            self.method = method = self.experiment.method.build(setting)
            self._sides = method.image_sizes or backbone.image_size
            self._traces = Traces.of(self.experiment, setting, method)
            self._encoder = Encoder(method, self._layout, self._sides, self._traces)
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
        method, frozen, key = self.method, self.method.frozen, partial(episode_key, self.experiment.seed, 0)
        with self.experiment.model.precision():
            support = self._encode_all(list(enumerate(images)), self._support_views, "Encoding examples", progress)
            queries = None
            if unlabelled:
                queries = self._encode_all(unlabelled, lambda image: [self._view(image)], "Encoding the rest", progress)
            task = jax.device_put(
                Task(support, jnp.asarray(labels.repeat(self._views_each)), method.class_inputs, queries)
            )
            state = self._jit("init", method.init)(frozen, task, key(0))
            compiled = {f: self._jit(f"step {i}", f) for i, f in enumerate(dict.fromkeys(method.step_cycle))}
            steps = itertools.cycle(compiled[function] for function in method.step_cycle)
            with progress_bar("Training", method.steps, 0, progress and method.steps > 0) as bar:
                for step in range(method.steps):
                    state, loss = next(steps)(frozen, state, task, key(step + 1))
                    require(np.isfinite(loss), f"The loss is not finite at step {step}. Try a lower learning rate.")
                    bar.update()
            left_out = None
            if method.leave_one_out:
                left_out = np.asarray(jax.nn.softmax(self._jit("leave one out", method.leave_one_out)(frozen, task)))
            leaves = _by_path({"state": state, "task": task})
            arrays = {path: np.asarray(leaves[path]) for path in self.needed}
        require(all(np.isfinite(a).all() for a in arrays.values()), "The fit is not finite. Try model.dtype=float32.")
        return arrays, left_out

    def probabilities(
        self, arrays: Arrays, images: Iterable[ImageLike]
    ) -> Iterator[tuple[ImageLike, np.ndarray | InputError]]:
        """Each image with its probabilities, or with why it cannot be read. Only a few are held at once."""

        def load(image: ImageLike) -> tuple[ImageLike, Any]:
            try:
                return image, self._view(image)
            except InputError as error:
                return image, error

        arrays = jax.device_put(arrays)
        with closing(prefetch_batches(load, images, self._encoder.batch_size)) as batches:
            for batch in batches:
                views = [view for _, view in batch if not isinstance(view, InputError)]
                rows = iter(self._rows(arrays, views))
                for image, view in batch:
                    yield image, view if isinstance(view, InputError) else next(rows)

    @cached_property
    def needed(self) -> dict[str, list[int]]:
        """The shapes of the leaves that `predict` reads: never an optimiser's state, and seldom the examples."""

        def trace() -> dict[str, list[int]]:
            shapes = _by_path(self._shapes)
            program = jax.make_jaxpr(self._logits)(shapes, self.method.frozen, self._features(1)).jaxpr
            read = {id(var) for var in [*program.outvars, *(var for step in program.eqns for var in step.invars)]}
            inputs = zip(sorted(shapes), program.invars, strict=False)
            return {path: list(shapes[path].shape) for path, var in inputs if id(var) in read}

        return self._traces.value(("needed", self.sizes), trace)

    def _rows(self, arrays: Arrays, views: list[Any]) -> list[np.ndarray]:
        """A few images go one by one, which is quicker than filling up a batch."""
        are_few = len(views) <= min(_FEW_IMAGES, 2 * self._encoder.batch_size // 3)
        with self.experiment.model.precision():
            batches = [self._encoder.padded([view], 1) for view in views] if are_few else [self._encoder.padded(views)]
            return [row for batch in batches for row in np.asarray(self._predict(self.method.frozen, arrays, batch))]

    def _jit(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(self._traces.function(f"classifier {self.sizes} {name}", function))

    @cached_property
    def _shapes(self) -> dict[str, Any]:
        method, rows = self.method, self.sizes.labelled * self._views_each
        queries = self._features(self.sizes.unlabelled) if self.sizes.unlabelled else None
        task = Task(self._features(rows), jnp.zeros(rows, int), method.class_inputs, queries)
        return jax.eval_shape(
            lambda frozen, task: {"state": method.init(frozen, task, episode_key(0, 0, 0)), "task": task},
            method.frozen,
            task,
        )

    @cached_property
    def _predict(self) -> Callable[..., jax.Array]:
        def predict(frozen: Any, arrays: Arrays, features: Any) -> jax.Array:
            unread = {path: jnp.zeros(leaf.shape, leaf.dtype) for path, leaf in _by_path(self._shapes).items()}
            return jax.nn.softmax(self._logits(unread | arrays, frozen, features).astype(jnp.float32))

        return self._jit("predict", predict)

    def _logits(self, leaves: dict[str, Any], frozen: Any, features: Any) -> jax.Array:
        whole = jax.tree.unflatten(jax.tree.structure(self._shapes), [leaves[path] for path in _by_path(self._shapes)])
        return (self.method.predict_unseen or self.method.predict)(frozen, whole["state"], whole["task"], features)

    @property
    def _views_each(self) -> int:
        return AUGMENTED_VIEWS if self.method.augment else 1

    def _features(self, rows: int) -> Any:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((rows, *leaf.shape), leaf.dtype), self._encoder.shapes)

    def _view(self, image: ImageLike) -> Any:
        return view_at(as_image(image), self.experiment.data.view, self._sides)

    def _support_views(self, numbered: tuple[int, ImageLike]) -> list[Any]:
        number, image = numbered
        if not self.method.augment:
            return [self._view(image)]

        def augment(pixels: np.ndarray) -> np.ndarray:
            random = np.random.RandomState([self.experiment.seed, number])
            return np.array(augmented_views(Image.fromarray(pixels), random))

        augmented = jax.tree.map(augment, self._view(image))
        return [jax.tree.map(lambda views, i=i: views[i], augmented) for i in range(AUGMENTED_VIEWS)]

    def _encode_all(self, items: Sequence[Any], load: Callable[[Any], list[Any]], title: str, progress: bool) -> Any:
        features, size = [], self._encoder.batch_size
        with (
            progress_bar(title, len(items), 0, progress) as bar,
            closing(prefetch_batches(load, items, size)) as batches,
        ):
            for batch in batches:
                views = [view for own in batch for view in own]
                for first in range(0, len(views), size):
                    features += self._encoder(views[first : first + size])
                bar.update(len(batch))
        return stack_filled(features, len(features))


def _by_path(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
