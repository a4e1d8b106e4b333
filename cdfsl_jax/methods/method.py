"""The contract between a method and the engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax

from cdfsl_jax.models.backbone import Backbone


class Task(NamedTuple):
    """What a method may know about one episode. Images have been through the method's `encode`."""

    support: Any
    labels: jax.Array
    """The support images' classes, from 0 to `way - 1`."""
    classes: Any
    """The rows of the method's `class_inputs` for this episode's classes."""
    queries: Any = None
    """Unlabelled and shuffled. None unless the method is transductive."""


@dataclass(frozen=True)
class Method:
    """Pure functions for one episode. The engine alone applies `jit`, `vmap` and `pmap` to them.

    Attributes:
        predict: `(frozen, state, task, queries)` to logits [queries, way].
        init: `(frozen, task, key)` to the episode's state, a pytree of arrays.
        step: `(frozen, state, task, key)` to the next state, of the same shapes, and the loss before the update.
        steps: how often `step` runs.
        encode: `(frozen, uint8 images [b, size, size, 3])` to whatever can be computed for each image without
            training. It runs once an image, in microbatches.
        frozen: arrays shared by all episodes. They arrive as an argument, because arrays that a function closes
            over become constants of the compiled program.
        class_inputs: arrays with one row for each class of the data set, such as prompts.
        augment: whether the support set holds five views of each image.
        transductive: whether `init` and `step` see the queries.
    """

    predict: Callable[[Any, Any, Task, Any], jax.Array]
    init: Callable[[Any, Task, jax.Array], Any] = lambda frozen, task, key: None
    step: Callable[[Any, Any, Task, jax.Array], tuple[Any, jax.Array]] | None = None
    steps: int = 0
    encode: Callable[[Any, jax.Array], Any] = lambda frozen, images: images
    frozen: Any = None
    class_inputs: Any = None
    augment: bool = False
    transductive: bool = False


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


class Recipe(Protocol):
    """A frozen dataclass of a method's options. Its fields are the `method.*` keys of a config."""

    def build(self, setting: Setting) -> Method: ...
