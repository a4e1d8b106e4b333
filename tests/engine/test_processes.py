import json
import socket
import subprocess

import jax
import numpy as np
import pytest

import cdfsl_jax as cdfsl
from cdfsl_jax.main import main
from tests.helpers import MAIN, REPOSITORY, episodes_in, small_flags

pytestmark = pytest.mark.slow


def together(arguments):
    """Runs two processes of one job, and returns what each printed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    commands = [[*MAIN, *arguments, f"--distributed={address}", f"--process={index}/2"] for index in (0, 1)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command, cwd=REPOSITORY, **pipes) for command in commands]
    try:
        outputs = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], outputs
    return [output for output, _ in outputs]


def pretraining_flags(colours, count, each):
    flags = ["--config=configs/pretrain.py", *small_flags("tests.tiny_resnets:first", colours, count)]
    training = {"episodes_per_step": each, "checkpoint_every": 2, "validation_episodes": 5, "learning_rate": 1e-4}
    return [*flags, *(f"--config.training.{key}={value}" for key, value in training.items())]


@pytest.fixture(autouse=True)
def _two_devices_each(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")


def test_two_processes_evaluate_as_one_does(models, colours, tmp_path):
    flags = ["--config=configs/tir.py:paper", *small_flags(models["clip"], colours, count=7)]
    flags += ["--config.method.steps=3", "--config.method.tir.blocks=1,3"]
    first, second = together([*flags, f"--workdir={tmp_path / 'two'}"])
    main([*flags, f"--workdir={tmp_path / 'one'}"])
    ones, twos = episodes_in(tmp_path / "one"), episodes_in(tmp_path / "two")
    assert [len(path.read_text().splitlines()) for path in sorted((tmp_path / "two").glob("*.jsonl"))] == [4, 3]
    for one, two in zip(ones, twos, strict=True):
        assert one["query"] == two["query"]
        np.testing.assert_allclose(one["probabilities"], two["probabilities"], atol=1e-4)
    assert "Episodes   7 (" in first
    assert "Episodes" not in second


def test_two_processes_pre_train_and_resume_as_one_does(colours, tmp_path):
    for count in (8, 16):
        output, _ = together([*pretraining_flags(colours, count, 4), f"--workdir={tmp_path / 'two'}"])
    main([*pretraining_flags(colours, 16, 4), f"--workdir={tmp_path / 'one'}"])
    start = cdfsl.load_backbone(cdfsl.ModelConfig("tests.tiny_resnets:first")).load_weights()
    for model in ("model_0", "model_1"):
        assert model in output
        folders = [tmp_path / side / model for side in ("one", "two")]
        one, two = (cdfsl.load_backbone(cdfsl.ModelConfig(folder)).load_weights() for folder in folders)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), one, two)
        assert np.abs(two["params"]["stem"]["norm"]["scale"] - start["params"]["stem"]["norm"]["scale"]).max() > 1e-4
        validations = [json.loads((folder / "4/validation/metadata").read_text()) for folder in folders]
        assert validations[0] == pytest.approx(validations[1])


def test_a_process_without_work_holds_nobody_up(colours, tmp_path):
    together([*pretraining_flags(colours, 2, 1), f"--workdir={tmp_path}"])
    config = tmp_path / "config.py"
    config.write_text(
        "import tests.tiny_resnets\nfrom cdfsl_jax.config import defaults\nget_config = lambda: defaults('protonet')"
    )
    flags = [f"--config={config}", *small_flags(tmp_path / "model_1", colours), f"--workdir={tmp_path / 'run'}"]
    main([*flags, "--shard=0/2"])
    together(flags)
    assert json.loads((tmp_path / "run/results.json").read_text())["complete"]
