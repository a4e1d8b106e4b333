"""PyTorch's side of benchmarks/speed.py. It also writes the random models that both sides load."""

import json
import os
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from awcol_peer import CoLearning, ResNet10
from safetensors.torch import load_file, save_file
from tir_peer import Tir, write_random_clip
from workloads import NAMES, Job, Measurement, peak_of_process, product_rate, seconds_of

_RESNETS, _RESNET_PIXELS = ("first", "second"), {"mean": [0.5] * 3, "std": [0.25] * 3}
_CLIP_PIXELS = {"mean": transformers.image_utils.OPENAI_CLIP_MEAN, "std": transformers.image_utils.OPENAI_CLIP_STD}
_CPU_CHUNK = 25  # 125 images at once would need over 30 GB.
_TURN = 5

transformers.logging.disable_progress_bar()


def has_gpu() -> bool:
    return torch.cuda.is_available()


def write_models(folder: Path) -> None:
    write_random_clip(folder / "clip", NAMES)
    for name in _RESNETS:
        (folder / name).mkdir()
        save_file(ResNet10().state_dict(), folder / name / "model.safetensors")
        settings = {"architecture": "resnet10", "pretrained_cfg": _RESNET_PIXELS}
        (folder / name / "config.json").write_text(json.dumps(settings))


def rate(job: Job) -> float:
    def make_product(size):
        matrix = torch.randn(size, size, device=_device(job), dtype=getattr(torch, job.dtype))
        return lambda: (matrix @ matrix)[0, 0].item()

    return product_rate(make_product, job.gpu)


def measure(job: Job, compiled: bool) -> Measurement:
    """Compilation is what the first step takes beyond a usual one."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = job.cache("torch")
    torch.backends.cudnn.benchmark = True
    episode = (_tir if job.workload.method == "tir" else _awcol)(job, compiled)
    # Autocast's cache would keep the adapters' first values for as long as the context lasts.
    with torch.autocast(_device(job), torch.bfloat16, enabled=job.dtype == "bfloat16", cache_enabled=False):
        started = time.perf_counter()
        losses, ends = zip(*((float(loss), time.perf_counter()) for loss in episode()), strict=True)
        # Here nothing waits for a loss, so the host may run ahead of the device.
        whole = seconds_of(lambda: list(episode())) if job.whole else None
    steps, peak = np.diff(ends), torch.cuda.max_memory_allocated() if job.gpu else peak_of_process()
    return Measurement(steps, whole, ends[0] - started - np.median(steps) if compiled else None, peak, losses[0])


def _tir(job: Job, compiled: bool):
    """Returns a function that runs an episode and yields its losses."""
    peer = Tir(job.folder / "clip", NAMES, _device(job), getattr(torch, job.dtype), compiled)
    support, labels, queries = job.workload.images(job.queries)
    labels, scale = torch.tensor(labels, device=_device(job)), 4 if job.workload.shot == 5 else 2

    def episode():
        peer.begin()
        pixels = _pixels(job, support, **_CLIP_PIXELS).contiguous()
        for _ in range(job.steps):
            yield peer.step(pixels, labels, scale, len(labels) if job.gpu else _CPU_CHUNK)
        peer.predict(_pixels(job, queries, **_CLIP_PIXELS).contiguous()).cpu()

    return episode


def _awcol(job: Job, compiled: bool):
    device, (support, labels, queries) = _device(job), job.workload.images(job.queries)
    weights = [load_file(job.folder / name / "model.safetensors", device) for name in _RESNETS]
    models = [ResNet10().to(device, memory_format=torch.channels_last) for _ in _RESNETS]
    forwards = [torch.compile(model) if compiled else model for model in models]

    def episode():
        for model, own in zip(models, weights, strict=True):
            model.load_state_dict(own)
        pixels = _pixels(job, np.concatenate([support, queries]), **_RESNET_PIXELS)
        encoders = [lambda forward=forward: forward(pixels).float() for forward in forwards]
        pair = CoLearning(encoders, [model.parameters() for model in models], torch.tensor(labels, device=device))
        for step in range(job.steps):
            yield pair.step(step // _TURN % 2, torch.randint(1, 5, (len(queries),), device=device))
        sum(pair.averages).cpu()

    return episode


def _pixels(job: Job, images: np.ndarray, mean, std) -> torch.Tensor:
    """Channels last in memory."""
    images, mean, std = (torch.tensor(x, device=_device(job)) for x in (images, mean, std))
    return ((images / 255 - mean) / std).permute(0, 3, 1, 2)


def _device(job: Job) -> str:
    return "cuda" if job.gpu else "cpu"
