"""What every method and every intervention must keep, so that the engine can map and repeat it."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

import cdfsl_jax as cdfsl
from cdfsl_jax.methods.finetune import ADAPTERS
from cdfsl_jax.methods.interventions import SINKS
from cdfsl_jax.methods.registry import RECIPES, recipe_name

SINK_OPTIONS = {
    "tir": cdfsl.TirConfig(blocks="1,2"),
    "sparc": cdfsl.SparcConfig(threshold=0.2),
    "test_time_registers": cdfsl.TestTimeRegistersConfig(blocks="0-1", norm_threshold=5.0),
}
TUNING = cdfsl.Finetune(lora=cdfsl.LoraConfig(rank=2), maple=cdfsl.MapleConfig(depth=2), **SINK_OPTIONS)
LAST_BLOCK = cdfsl.LearnerConfig(last_blocks=1)
# Every adapter, intervention and backbone occurs. A model, or a model and its partner, comes first.
CASES = {
    "none": ("pe_core", replace(TUNING, adapters="coop", sink="none")),
    "tir": ("pe_core", replace(TUNING, adapters="maple,lora_vision", sink="tir")),
    "tir_attention": ("siglip", replace(TUNING, adapters="lora_vision", tir=cdfsl.TirConfig("3", target="attention"))),
    "sparc": ("clip", replace(TUNING, adapters="lora_vision", sink="sparc")),
    "paint": ("siglip", replace(TUNING, adapters="maple", sink="paint")),
    "registers": ("clip", replace(TUNING, adapters="lora_text", sink="registers")),
    "test_time_registers": ("clip", replace(TUNING, adapters="lora_vision", sink="test_time_registers")),
    "awcol": (
        "tests.tiny_resnets:first dinov2",
        cdfsl.Awcol(alternate=False, first=LAST_BLOCK, second=replace(LAST_BLOCK, sink="registers")),
    ),
    "fast": ("clip dinov2", cdfsl.Fast(transductive=True, partner_views=1, rounds=2)),
    "protonet": ("pe_core", cdfsl.ProtoNet()),
    "zero_shot": ("pe_core", cdfsl.ZeroShot()),
}


def build(models, names, recipe):
    backbone, *partner = (cdfsl.load_backbone(cdfsl.ModelConfig(models.get(name, name))) for name in names.split())
    return recipe.build(cdfsl.Setting(backbone, ("red", "green", "deep blue"), 3, 2, 4, *partner))


def episode_of(method):
    """From ten images and a key to the states before and after a step, its loss, and the logits."""

    def episode(frozen, images, key):
        encoded = method.encode(frozen, (images,) * len(method.image_sizes) or images)
        support, queries = (jax.tree.map(lambda x, part=part: x[part], encoded) for part in (slice(6), slice(6, None)))
        task = cdfsl.Task(support, np.arange(6) // 2, method.class_inputs, queries if method.transductive else None)
        first = method.init(frozen, task, key)
        state, loss = method.step_cycle[0](frozen, first, task, key) if method.steps else (first, 0.0)
        return first, state, loss, method.predict(frozen, state, task, queries)

    return episode


def structure(state):
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype, leaf.weak_type), state)


def test_the_cases_cover_everything():
    recipes = [recipe for _, recipe in CASES.values()]
    tunings = [recipe for recipe in recipes if isinstance(recipe, cdfsl.Finetune)]
    assert set(map(recipe_name, recipes)) == set(RECIPES)
    assert {recipe.sink for recipe in tunings} == set(SINKS)
    assert {name for recipe in tunings for name in recipe.adapters.split(",")} == set(ADAPTERS)


@pytest.mark.parametrize("case", CASES)
def test_states_keep_their_shapes_gradients_are_finite_and_vmap_equals_a_loop(models, case):
    method = build(models, *CASES[case])
    images = np.random.default_rng(0).integers(0, 256, (2, 10, 16, 16, 3), np.uint8)
    images[:, 0] = 0  # Equal patches give ties and zero variances.
    keys, episode = jax.random.split(jax.random.key(0)), jax.jit(episode_of(method))
    first, state, losses, logits = jax.jit(jax.vmap(episode, (None, 0, 0)))(method.frozen, images, keys)
    assert structure(first) == structure(state)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((state, losses, logits)))
    for place in range(2):
        _, _, loss, alone = episode(method.frozen, images[place], keys[place])
        np.testing.assert_allclose(losses[place], loss, atol=1e-4)
        np.testing.assert_allclose(logits[place], alone, atol=2e-3)
    for name, before in getattr(first, "adapters", {}).items():
        is_trained = name != "sink" or case == "registers"
        assert (optax.tree.norm(optax.tree.sub(state.adapters[name], before)) > 1e-5) == is_trained


@pytest.mark.slow
@pytest.mark.parametrize("family", ["clip", "siglip", "pe_core"])
def test_any_adapter_traces_with_any_intervention(models, family):
    for adapter, sink in itertools.product(ADAPTERS, SINKS):
        method = build(models, family, replace(TUNING, adapters=adapter, sink=sink))
        images = np.zeros((10, 16, 16, 3), np.uint8)
        first, state, _, logits = jax.eval_shape(episode_of(method), method.frozen, images, jax.random.key(0))
        assert (structure(first), logits.shape) == (structure(state), (4, 3))
