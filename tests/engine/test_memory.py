import gc
from types import SimpleNamespace

import jax
import pytest

import cdfsl_jax as cdfsl
from cdfsl_jax.engine.executor import Executor
from cdfsl_jax.engine.layout import episodes_that_fit, plan_layout
from tests.helpers import MAIN, command, episodes_in, small_experiment, small_flags
from tests.plugin import MeanColour

GREEDY = """
import dataclasses, jax.numpy as jnp, cdfsl_jax as cdfsl

@dataclasses.dataclass(frozen=True)
class Greedy:
    def build(self, setting):
        def predict(frozen, state, task, queries):
            wide = queries[..., 0, 0, :1, None] * jnp.arange(2.0**23)[:, None] + jnp.arange(2.0**23)
            return jnp.sort(wide, axis=1)[:, 1:4, 0]
        return cdfsl.Method(predict=predict)
"""


def gpu(free_gigabytes):
    return SimpleNamespace(
        platform="gpu", memory_stats=lambda: {"bytes_limit": free_gigabytes * 1e9, "bytes_in_use": 0}
    )


@pytest.fixture
def room_for(monkeypatch):
    """A device that seems to hold eight episodes, and takes fewer."""

    def limit(episodes):
        def launch(self, batch, on_step, launch=Executor.launch):
            if self.layout.episodes_per_device > episodes:
                jax.numpy.zeros(2**46).block_until_ready()
            return launch(self, batch, on_step)

        monkeypatch.setattr(Executor, "launch", launch)
        monkeypatch.setattr("cdfsl_jax.engine.evaluation.episodes_that_fit", lambda *arguments: 8)

    return limit


def test_the_batch_grows_with_free_memory(monkeypatch):
    sizes = []
    for device in map(gpu, (0.1, 6, 60)):
        monkeypatch.setattr(jax, "local_devices", lambda device=device: [device])
        sizes.append(
            (plan_layout(cdfsl.ExecutionConfig(), 400, 224).microbatch, episodes_that_fit(device, 25 * 224**2))
        )
    assert sizes == [(1, 1), (44, 1), (125, 16)]


def test_an_automatic_batch_is_halved_until_it_fits(room_for, models, colours, tmp_path):
    room_for(2)
    cdfsl.run(small_experiment(MeanColour(), models["clip"], colours, count=8), tmp_path)
    assert [record["episode"] for record in episodes_in(tmp_path)] == list(range(8))


def test_a_chosen_batch_that_does_not_fit_is_named(room_for, models, colours, tmp_path):
    room_for(2)
    with pytest.raises(cdfsl.InputError, match="episodes_per_device below 4"):
        cdfsl.run(small_experiment(MeanColour(), models["clip"], colours, count=8, episodes_per_device=4), tmp_path)


def test_a_run_frees_its_own_arrays_and_programs_and_not_the_callers(models, colours, tmp_path):
    def held():
        gc.collect()
        return len(jax.live_arrays()), len(jax.devices()[0].client.live_executables())

    traces = []
    mine = jax.jit(lambda x: traces.append(x.shape) or x + 1)
    mine(0)
    cdfsl.run(small_experiment(cdfsl.ProtoNet(), models["dinov2"], colours), tmp_path / "first")
    before = held()
    cdfsl.run(small_experiment(cdfsl.ProtoNet(logit_scale=2.0), models["dinov2"], colours), tmp_path / "second")
    assert all(now <= then for now, then in zip(held(), before, strict=True))
    mine(0)
    assert len(traces) == 1


def test_a_real_allocation_that_fails_names_the_microbatch(models, colours, tmp_path):
    (tmp_path / "greedy.py").write_text(GREEDY)
    (tmp_path / "config.py").write_text(
        "from cdfsl_jax.config import defaults\nget_config = lambda: defaults('greedy:Greedy')"
    )
    failed = command([*MAIN, "--config=config.py", *small_flags(models["clip"], colours)], tmp_path)
    assert failed.returncode == 1
    assert failed.stderr.splitlines()[-1].startswith("Error: Out of memory. Set --config.execution.microbatch below")
    assert "Traceback" not in failed.stderr
