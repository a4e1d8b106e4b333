"""The contract between a method and the engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax

from cdfsl_jax.errors import InputError, require
from cdfsl_jax.models.backbone import Backbone

MAX_STEPS = 1_000_000


class Task(NamedTuple):
    """What a method may know about one episode. Images have been through the method's `encode`."""

    support: Any
    labels: jax.Array
    """The support images' classes, from 0 to `way - 1`."""
    classes: Any
    """The rows of the method's `class_inputs` for this episode's classes."""
    queries: Any = None
    """Unlabelled and shuffled. None unless the method is transductive."""


class Relations(NamedTuple):
    images: Any
    """[n, m, k], k symmetric relations between each of n images and each of m."""
    classes: Any
    """[n, classes], or None."""


class Pairwise(NamedTuple):
    """A method without steps, stated on the relations between images, which many episodes can share.

    Attributes:
        relate: `(n encoded images, m others, a sample of all, class_inputs)` to their `Relations`.
        predict: `(Relations among the support images and then the queries, labels)` to the queries' logits.
        stands_for: the method's `init` and `predict`. A method that has had them replaced is not run pairwise.
    """

    relate: Callable[[Any, Any, Any, Any], Relations]
    predict: Callable[[Relations, jax.Array], jax.Array]
    stands_for: tuple[Any, Any]


Step = Callable[[Any, Any, Task, jax.Array], tuple[Any, jax.Array]]


@dataclass(frozen=True)
class Method:
    """Pure functions for one episode. The engine alone applies `jit`, `vmap` and `pmap` to them.

    Attributes:
        predict: `(frozen, state, task, queries)` to logits [queries, way].
        init: `(frozen, task, key)` to the episode's state, a pytree of arrays.
        step: `(frozen, state, task, key)` to the next state, of the same shapes, and the loss before the update.
            Several such functions take turns: step `i` runs `step[i % len(step)]`.
        steps: how often `step` runs.
        encode: `(frozen, uint8 images [b, size, size, 3])` to whatever can be computed for each image without
            training. It runs once an image, in microbatches.
        frozen: arrays shared by all episodes. They arrive as an argument, because arrays that a function closes
            over become constants of the compiled program.
        class_inputs: arrays with one row for each class of the data set, such as prompts.
        augment: whether the support set holds five views of each image.
        transductive: whether `init` and `step` see the queries.
        image_sizes: if given, `encode` receives a tuple with the images at each of these sizes.
        cache: whether the engine may keep `encode`'s output on disk, and use it in other episodes and runs.
        controls: like `predict`, to other logits or probabilities by name, whose accuracies are reported beside it.
        watch: the state to logits for the queries, whose accuracy is recorded after every step.
        predict_unseen: a transductive method's `predict` for images that need not be the task's queries. Without
            it, the method cannot become a `Classifier`.
        leave_one_out: `(frozen, task)` to logits for each support image from all the others, if that is cheap.
        pairwise: a quicker form, which the engine may use for many episodes on cached features.
    """

    predict: Callable[[Any, Any, Task, Any], jax.Array]
    init: Callable[[Any, Task, jax.Array], Any] = lambda frozen, task, key: None
    step: Step | tuple[Step, ...] | None = None
    steps: int = 0
    encode: Callable[[Any, Any], Any] = lambda frozen, images: images
    frozen: Any = None
    class_inputs: Any = None
    augment: bool = False
    transductive: bool = False
    image_sizes: tuple[int, ...] = ()
    cache: bool = False
    controls: Callable[[Any, Any, Task, Any], dict[str, jax.Array]] = lambda frozen, state, task, queries: {}
    watch: Callable[[Any], jax.Array] | None = None
    predict_unseen: Callable[[Any, Any, Task, Any], jax.Array] | None = None
    leave_one_out: Callable[[Any, Task], jax.Array] | None = None
    pairwise: Pairwise | None = None

    def __post_init__(self) -> None:
        require(self.step or not self.steps, "A method with steps needs a step function.")

    @property
    def pairwise_form(self) -> Pairwise | None:
        is_current = self.pairwise and self.pairwise.stands_for == (self.init, self.predict)
        return self.pairwise if is_current and not self.steps and self.controls is Method.controls else None

    @property
    def step_cycle(self) -> tuple[Step, ...]:
        return (self.step,) if callable(self.step) else self.step or ()


@dataclass(frozen=True)
class Setting:
    """What a method is built for."""

    backbone: Backbone
    class_names: tuple[str, ...]
    """Of the whole data set."""
    way: int
    shot: int
    microbatch: int
    """How many images of an episode may pass through the backbone at once."""
    partner: Backbone | None = None

    def require_partner(self, user: str) -> Backbone:
        if self.partner is None:
            raise InputError(f"{user} needs a second model. Set partner.name.")
        return self.partner


class Recipe(Protocol):
    """A frozen dataclass of a method's options. Its fields are the `method.*` keys of a config."""

    def build(self, setting: Setting) -> Method: ...
