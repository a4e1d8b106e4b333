"""Applies `jit`, `vmap` over episodes and `pmap` over devices to a method written for one episode."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cdfsl_jax.data.episodes import EpisodeImages
from cdfsl_jax.engine.experiment import ExecutionConfig
from cdfsl_jax.errors import require
from cdfsl_jax.methods.method import Method, Step, Task
from cdfsl_jax.methods.microbatch import map_chunks

_AXIS = "devices"
# A microbatch's pixels. A CPU gains nothing from a larger one, and memory grows with it.
_CPU_PIXELS = 25 * 112**2
_ACCELERATOR_PIXELS = 25 * 224**2


@dataclass(frozen=True)
class Layout:
    devices: tuple[Any, ...]
    episodes_per_device: int
    microbatch: int

    @property
    def batch_size(self) -> int:
        return len(self.devices) * self.episodes_per_device


def plan_layout(config: ExecutionConfig, episodes: int, image_size: int) -> Layout:
    """Fills in the automatic settings, and never plans a batch larger than `episodes` needs."""
    available = jax.local_devices()
    require(
        config.devices <= len(available),
        f"execution.devices is {config.devices}, but this machine has {len(available)}. Lower it, or use 0 for all.",
    )
    devices = available[: min(config.devices or len(available), episodes)]
    on_cpu = devices[0].platform == "cpu"
    per_device = min(config.episodes_per_device or (1 if on_cpu else 2), math.ceil(episodes / len(devices)))
    microbatch = config.microbatch or max(1, (_CPU_PIXELS if on_cpu else _ACCELERATOR_PIXELS) // image_size**2)
    return Layout(tuple(devices), per_device, microbatch)


def episode_key(seed: int, number: Any, draw: Any) -> jax.Array:
    # Threefry is named because other generators' draws depend on `vmap` and on the device.
    root = jax.random.key(np.uint32(seed), impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(root, number), draw)


class EpisodeInput(NamedTuple):
    number: int
    classes: np.ndarray
    images: EpisodeImages


class Outcome(NamedTuple):
    probabilities: np.ndarray
    """[queries, way]."""
    probabilities_step0: np.ndarray
    losses: np.ndarray
    """One for each step, from before its update."""
    controls: dict[str, np.ndarray]
    """The class that each control gives each query."""
    watched: np.ndarray | None
    """[steps, queries], the classes that the method's `watch` gives."""


class Executor:
    """Compiles each of the method's functions once, and runs batches of episodes through them."""

    def __init__(self, method: Method, layout: Layout, seed: int, is_encoded: bool = False) -> None:
        """With `is_encoded`, episodes arrive as the output of the method's `encode`."""
        self._method, self._layout, self._seed, self._is_encoded = method, layout, seed, is_encoded
        self._mesh = Mesh(np.array(layout.devices), (_AXIS,))
        self._frozen = jax.device_put(method.frozen, NamedSharding(self._mesh, PartitionSpec()))
        self._start = self._over_episodes(self._start_episode, (0,))
        compiled = {
            step: self._over_episodes(partial(self._step_episode, step), (0, 0, 0, None), donate=(1,))
            for step in set(method.step_cycle)
        }
        self._steps = [compiled[step] for step in method.step_cycle]
        self._predict = self._over_episodes(self._predict_episode, (0, 0, 0))

    def run(self, episodes: Sequence[EpisodeInput], on_step: Callable[[], object] = lambda: None) -> list[Outcome]:
        """Runs up to `layout.batch_size` episodes. A short batch is filled up, so that nothing compiles again."""
        batch = self._stack([*episodes, *[episodes[-1]] * (self._layout.batch_size - len(episodes))])
        state, task, queries = self._start(batch)
        before = after = self._predict(state, task, queries)
        losses, watched = [], []
        # A Python loop: it lets progress show, and some gradients are far slower inside a scan.
        for step in range(self._method.steps):
            state, loss, classes = self._steps[step % len(self._steps)](state, task, batch.number, np.int32(step))
            losses.append(loss)
            watched.append(classes)
            # Waiting for the step before this one keeps the devices busy.
            if step:
                if not np.isfinite(np.asarray(losses[-2])).any():
                    break
                on_step()
        if losses:
            after = self._predict(state, task, queries)
        (probabilities, controls), (probabilities_step0, _) = after, before
        outcomes = Outcome(
            probabilities,
            probabilities_step0,
            np.stack(jax.device_get(losses), axis=2) if losses else np.zeros((*batch.number.shape, 0)),
            controls,
            np.stack(jax.device_get(watched), axis=2) if losses and self._method.watch else None,
        )
        flat = jax.tree.map(np.concatenate, jax.device_get(outcomes))
        return [jax.tree.map(itemgetter(i), flat) for i in range(len(episodes))]

    def _over_episodes(self, function: Any, axes: tuple[int | None, ...], donate: tuple[int, ...] = ()) -> Any:
        """Maps `function(frozen, *arguments)`, and supplies the frozen arrays."""
        over_episodes = jax.vmap(function, (None, *axes))
        # The list keeps jax 0.10's pmap off a shortcut that gives axes to the wrong arrays when the arguments happen
        # to hold as many arrays as there are arguments.
        over_devices = jax.pmap(
            lambda listed, *arguments: over_episodes(*listed, *arguments),
            _AXIS,
            in_axes=([None], *axes),
            devices=self._layout.devices,
            donate_argnums=donate,
        )
        return partial(over_devices, [self._frozen])

    def _stack(self, episodes: list[EpisodeInput]) -> Any:
        def rows_of(classes: np.ndarray) -> Any:
            return jax.tree.map(lambda rows: np.asarray(rows)[classes], self._method.class_inputs)

        def stack(*leaves: Any) -> np.ndarray:
            return einops.rearrange(
                np.stack(leaves), "(device episode) ... -> device episode ...", device=len(self._layout.devices)
            )

        batch = jax.tree.map(stack, *(episode._replace(classes=rows_of(episode.classes)) for episode in episodes))
        return jax.device_put(batch, NamedSharding(self._mesh, PartitionSpec(_AXIS)))

    def _start_episode(self, frozen: Any, episode: EpisodeInput) -> tuple[Any, Task, Any]:
        method, images = self._method, episode.images
        support, queries = (
            part if self._is_encoded else map_chunks(partial(method.encode, frozen), part, self._layout.microbatch)
            for part in (images.support, images.query)
        )
        labels: Any = images.support_labels
        task = Task(support, labels, episode.classes, queries if method.transductive else None)
        return method.init(frozen, task, episode_key(self._seed, episode.number, 0)), task, queries

    def _step_episode(self, function: Step, frozen: Any, state: Any, task: Task, number: Any, step: Any) -> Any:
        state, loss = function(frozen, state, task, episode_key(self._seed, number, step + 1))
        return state, loss, self._method.watch(state).argmax(axis=1) if self._method.watch else None

    def _predict_episode(self, frozen: Any, state: Any, task: Task, queries: Any) -> Any:
        logits, controls = (f(frozen, state, task, queries) for f in (self._method.predict, self._method.controls))
        return jax.nn.softmax(jnp.asarray(logits, np.float32)), jax.tree.map(partial(jnp.argmax, axis=1), controls)
