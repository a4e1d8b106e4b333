"""Methods, data sets and models from outside the library."""

import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp

import cdfsl_jax as cdfsl
from cdfsl_jax.data.episodes import sample_episode


@dataclass(frozen=True)
class MeanColour:
    """Compares mean colours, so that it compiles at once. Its loss is NaN wherever `poisoned` is a class."""

    poisoned: str = ""

    def build(self, setting):
        def predict(frozen, state, task, queries):
            prototypes = jax.nn.one_hot(task.labels, setting.way, axis=0) @ task.support / setting.shot
            return -jnp.square(queries[:, None] - prototypes).sum(axis=-1)

        return cdfsl.Method(
            encode=lambda frozen, images: images.mean(axis=(1, 2)) / 255,
            step=lambda frozen, state, task, key: (state, jnp.where(task.classes.any(), jnp.nan, 1.0)),
            steps=3,
            predict=predict,
            class_inputs=jnp.array([name == self.poisoned for name in setting.class_names]),
        )


def slow_folder(config):
    """Leaves a test the time to kill the run."""
    dataset = cdfsl.load_dataset(replace(config, name="folder"))
    return replace(dataset, load=lambda index: time.sleep(0.003) or dataset.load(index))


def gated_folder(config):
    """Loads the images of the first two small episodes, and others only once the file $GATE is gone."""
    dataset = cdfsl.load_dataset(replace(config, name="folder"))
    episodes = [sample_episode(dataset, cdfsl.EpisodeConfig(way=3, shot=2, query=3), 0, number) for number in (0, 1)]
    free = {index for episode in episodes for index in (*episode.support, *episode.query)}

    def load(index):
        while index not in free and Path(os.environ.get("GATE", "absent")).exists():
            time.sleep(0.1)
        return dataset.load(index)

    return replace(dataset, load=load)


def model_from_environment(config):
    return cdfsl.load_backbone(replace(config, name=os.environ["TINY_MODEL"]))


class Mlp(nn.Module):
    image_size: int = 4

    @nn.compact
    def __call__(self, pixels):
        return nn.Dense(16)(nn.relu(nn.Dense(32)(pixels.reshape(len(pixels), -1))))


def mlp(config):
    """Neither our ViT nor our ResNet."""
    weights = jax.jit(Mlp().init)(jax.random.key(0), jnp.zeros((1, 4, 4, 3)))
    return cdfsl.Backbone(config.name, Mlp(), lambda: weights, (0.5,) * 3, (0.25,) * 3, None, lambda: "mlp")
