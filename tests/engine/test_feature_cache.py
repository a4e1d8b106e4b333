import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np
import pytest

import cdfsl_jax as cdfsl
from cdfsl_jax.data.views import views_of
from cdfsl_jax.engine.encoder import BuiltMethod, Encoder
from cdfsl_jax.engine.feature_cache import FeatureCache
from cdfsl_jax.engine.layout import Layout
from tests.helpers import episodes_in, load, small_experiment, write_image


class CountingEncoder(Encoder):
    encoded = 0

    def padded(self, views):
        self.encoded += len(views)
        return super().padded(views)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CDFSL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def encoded_count(dataset, weight=1.0, shift=0.0, table=(1.0, 2.0, 3.0), view="resize", side=8):
    """How many of six images a new process has to encode. Their features are checked."""
    table = np.array(table, np.float32)

    def encode(frozen, images):
        return {"colour": images.mean(axis=(1, 2)) * frozen * table + shift, "corner": images[:, 0, 0, 0]}

    method = cdfsl.Method(predict=None, encode=encode, frozen=np.float32(weight))
    encoder = CountingEncoder(BuiltMethod(method, Layout(tuple(jax.devices()[:2]), 1, 2), side))
    groups = [[4, 1, 2], [3, 0, 5, 4]]
    for group, features in zip(groups, FeatureCache(encoder, dataset, view, side).features(groups), strict=True):
        wanted = encode(weight, np.array(views_of(map(dataset.load, group), view, side)))
        jax.tree.map(lambda a, b: np.testing.assert_allclose(np.concatenate(a), b, rtol=1e-5), features, wanted)
    return encoder.encoded


def test_an_image_is_encoded_once_until_anything_that_decides_its_features_changes(colours):
    dataset = load("folder", colours)
    assert [encoded_count(dataset), encoded_count(dataset), encoded_count(dataset.with_classes([0]))] == [6, 0, 0]
    for change in ({"weight": 2.0}, {"shift": 1.0}, {"table": (3.0, 2.0, 1.0)}, {"view": "crop"}, {"side": 4}):
        assert encoded_count(dataset, **change) == 6


def test_a_replaced_file_and_a_changed_loader_are_encoded_again(colours, tmp_path):
    dataset = load("folder", shutil.copytree(colours, tmp_path / "images"))
    encoded_count(dataset)
    write_image(tmp_path / "images" / dataset.ids[2], (1, 2, 3))
    assert encoded_count(dataset) == 1
    darker = replace(dataset, load=lambda index: dataset.load(index).point(lambda value: value // 2))
    assert [encoded_count(darker), encoded_count(darker)] == [6, 0]


def test_damaged_entries_are_encoded_again(colours, folder):
    dataset = load("folder", colours)
    encoded_count(dataset)
    damages = (lambda b: b[:5], lambda b: b"", lambda b: bytes(len(b)), lambda b: bytes([b[0] ^ 1]) + b[1:])
    for path, damage in zip(filter(lambda path: path.is_file(), folder.rglob("*")), damages, strict=False):
        path.write_bytes(damage(path.read_bytes()))
    assert [encoded_count(dataset), encoded_count(dataset)] == [4, 0]


def test_writers_may_share_the_cache(colours):
    dataset = load("folder", colours)
    with ThreadPoolExecutor(3) as pool:
        assert max(pool.map(encoded_count, [dataset] * 3)) > 0
    assert encoded_count(dataset) == 0


def test_a_cache_that_cannot_be_written_costs_only_time(colours, folder, caplog):
    folder.touch()
    assert encoded_count(load("folder", colours)) == 6
    assert caplog.text.count("the cache cannot be written") == 1


def test_a_run_gives_the_same_with_and_without_the_cache(models, colours, folder, tmp_path):
    for name, cache in (("without", False), ("cold", True), ("warm", True)):
        cdfsl.run(small_experiment(cdfsl.ProtoNet(), models["dinov2"], colours, cache=cache), tmp_path / name)
        assert (folder / "features-v1").exists() == cache
        for ours, theirs in zip(episodes_in(tmp_path / name), episodes_in(tmp_path / "without"), strict=True):
            np.testing.assert_allclose(ours["probabilities"], theirs["probabilities"], atol=1e-5)
