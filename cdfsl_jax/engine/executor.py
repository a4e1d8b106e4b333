"""Applies `jit`, `vmap` over episodes and `pmap` over devices to a method written for one episode."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cdfsl_jax.data.episodes import EpisodeImages
from cdfsl_jax.engine.layout import Layout
from cdfsl_jax.engine.programs import UNKEPT, Traces
from cdfsl_jax.engine.stacking import stack_filled
from cdfsl_jax.methods.method import Method, Step, Task
from cdfsl_jax.methods.microbatch import map_chunks

_AXIS = "devices"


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


def _by_episode(outcomes: Outcome, count: int) -> list[Outcome]:
    flat = jax.tree.map(np.concatenate, jax.device_get(outcomes))
    return [jax.tree.map(itemgetter(i), flat) for i in range(count)]


class Executor:
    """Compiles each of the method's functions once, and runs batches of episodes through them."""

    def __init__(
        self, method: Method, layout: Layout, seed: int, is_encoded: bool = False, traces: Traces = UNKEPT
    ) -> None:
        """With `is_encoded`, episodes arrive as the output of the method's `encode`."""
        self._method, self.layout, self._seed, self._is_encoded = method, layout, seed, is_encoded
        self.trains, self._traces = method.steps > 0, traces
        self._owned: list[Any] = []
        self._mesh = Mesh(np.array(layout.devices), (_AXIS,))
        self._frozen = jax.device_put(method.frozen, NamedSharding(self._mesh, PartitionSpec()))
        self._class_inputs = jax.tree.map(np.asarray, method.class_inputs)
        self._start = self._over_episodes("start", self._start_twice, (0,))
        compiled = {
            step: self._over_episodes(f"step {place}", partial(self._step_episode, step), (0, 0, 0, None), donate=(1,))
            for place, step in enumerate(dict.fromkeys(method.step_cycle))
        }
        self._steps = [compiled[step] for step in method.step_cycle]
        self._predict = self._over_episodes("predict", self._predict_episode, (0, 0, 0))
        self._start_and_predict = self._over_episodes(
            "start and predict",
            lambda frozen, episode: self._predict_episode(frozen, *self._start_episode(frozen, episode)),
            (0,),
        )

    def run(self, episodes: Sequence[EpisodeInput], on_step: Callable[[], object] = lambda: None) -> list[Outcome]:
        """Runs up to `layout.batch_size` episodes."""
        return self.launch(episodes, on_step)()

    def launch(self, episodes: Sequence[EpisodeInput], on_step: Callable[[], object]) -> Callable[[], list[Outcome]]:
        """Like `run`, but the devices go on with the last prediction until the result is called."""
        batch = self._stack(episodes)
        if self.trains:
            first, state, task, queries = self._start(batch)
            state, history = self._train(state, task, batch.number, on_step)
            before, after = (self._predict(own, task, queries) for own in (first, state))
            losses, watched = jax.tree.map(lambda *steps: np.stack(steps, axis=2), *jax.device_get(history))
        else:
            before = after = self._start_and_predict(batch)
            losses, watched = np.zeros((*batch.number.shape, 0)), None
        (probabilities, controls), (probabilities_step0, _) = after, before
        outcomes = Outcome(probabilities, probabilities_step0, losses, controls, watched)
        return partial(_by_episode, outcomes, len(episodes))

    def first_and_last_state(self, episode: EpisodeInput) -> tuple[Any, Any]:
        """On the host."""
        batch = self._stack([episode])
        first, state, task, _ = self._start(batch)
        last, _ = self._train(state, task, batch.number, lambda: None)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[0, 0], (first, last))

    def _train(self, state: Any, task: Task, numbers: Any, on_step: Callable[[], object]) -> tuple[Any, list[Any]]:
        """Also returns each step's losses and watched classes."""
        history: list[Any] = []
        # A Python loop: it lets progress show, and some gradients are far slower inside a scan.
        for step in range(self._method.steps):
            state, *observed = self._steps[step % len(self._steps)](state, task, numbers, np.int32(step))
            history.append(observed)
            # Waiting for the step before this one keeps the devices busy.
            if step:
                if not np.isfinite(np.asarray(history[-2][0])).any():
                    break
                on_step()
        return state, history

    def _over_episodes(self, name: str, function: Any, axes: tuple[int | None, ...], donate: Sequence[int] = ()) -> Any:
        """Maps `function(frozen, *arguments)`, and supplies the frozen arrays."""
        over_episodes = self._traces.function(name, jax.vmap(function, (None, *axes)))
        # pmap's cache never lets go of its function. That must therefore not keep the method and its weights alive,
        # and the compiled program must belong to a `jit` around it.
        self._owned.append(over_episodes)
        weakly = weakref.proxy(over_episodes)
        # The list keeps jax 0.10's pmap off a shortcut that gives axes to the wrong arrays when the arguments happen
        # to hold as many arrays as there are arguments.
        over_devices = jax.pmap(
            lambda listed, *arguments: weakly(*listed, *arguments),
            _AXIS,
            in_axes=([None], *axes),
            devices=self.layout.devices,
        )
        spread = NamedSharding(self._mesh, PartitionSpec(_AXIS))
        return partial(jax.jit(over_devices, donate_argnums=donate, out_shardings=spread), [self._frozen])

    def _stack(self, episodes: Sequence[EpisodeInput]) -> Any:
        batch = stack_filled(list(episodes), self.layout.batch_size)
        batch = batch._replace(classes=jax.tree.map(itemgetter(batch.classes), self._class_inputs))
        by_device = jax.tree.map(
            lambda x: x.reshape(len(self.layout.devices), self.layout.episodes_per_device, *x.shape[1:]), batch
        )
        return jax.device_put(by_device, NamedSharding(self._mesh, PartitionSpec(_AXIS)))

    def _start_episode(self, frozen: Any, episode: EpisodeInput) -> tuple[Any, Task, Any]:
        method, images = self._method, episode.images
        support, queries = (
            part if self._is_encoded else map_chunks(partial(method.encode, frozen), part, self.layout.microbatch)
            for part in (images.support, images.query)
        )
        labels: Any = images.support_labels
        task = Task(support, labels, episode.classes, queries if method.transductive else None)
        return method.init(frozen, task, episode_key(self._seed, episode.number, 0)), task, queries

    def _start_twice(self, frozen: Any, episode: EpisodeInput) -> tuple[Any, Any, Task, Any]:
        """The first step takes over the buffers of one state. The other stays, for the accuracy at step 0."""
        state, task, queries = self._start_episode(frozen, episode)
        return jax.tree.map(jnp.copy, state), state, task, queries

    def _step_episode(self, function: Step, frozen: Any, state: Any, task: Task, number: Any, step: Any) -> Any:
        state, loss = function(frozen, state, task, episode_key(self._seed, number, step + 1))
        return state, loss, self._method.watch(state).argmax(axis=1) if self._method.watch else None

    def _predict_episode(self, frozen: Any, state: Any, task: Task, queries: Any) -> Any:
        logits, controls = (f(frozen, state, task, queries) for f in (self._method.predict, self._method.controls))
        return jax.nn.softmax(jnp.asarray(logits, np.float32)), jax.tree.map(partial(jnp.argmax, axis=1), controls)
