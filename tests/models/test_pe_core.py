import json
import shutil

import jax
import numpy as np
import pytest

from cdfsl_jax import InputError, ModelConfig, load_backbone
from cdfsl_jax.models.positions import Rotary
from tests.helpers import import_oracle


def test_rotation_is_a_product_with_unit_complex_numbers():
    vectors = np.random.default_rng(0).normal(size=(2, 1 + 9 + 2, 2 * 8)).astype(np.float32)
    wanted = vectors.copy().view(np.complex64).reshape(2, 12, 2, 4)
    for row, column in np.ndindex(3, 3):
        x, y = 2 * (column + 1), 2 * (row + 1)
        wanted[:, 1 + 3 * row + column] *= np.exp(1j * np.array([x, x / 100, y, y / 100]))
    turned = Rotary(side=3, trained_side=6, first_patch=1)(vectors, heads=2)
    np.testing.assert_allclose(turned, wanted.view(np.float32).reshape(vectors.shape), atol=1e-5)


@pytest.mark.parametrize(
    ("vision", "message"),
    [
        ({"layers": [3, 4, 6, 3]}, "CLIP's ResNets, which is not supported.* plugin .* data.name=features"),
        ({"pool_type": "avg"}, "sets pool_type"),
        ({"timm_model_name": "vit_pe_core_base_patch16_224", "timm_model_kwargs": {"reg_tokens": 4}}, "reg_tokens"),
        (None, "open_clip_config.json of .* is invalid"),
    ],
)
def test_other_models_in_this_layout_are_refused(models, tmp_path, vision, message):
    path = shutil.copytree(models["pe_core"], tmp_path / "model") / "open_clip_config.json"
    path.write_text(json.dumps({"model_cfg": json.loads(path.read_text())["model_cfg"] | {"vision_cfg": vision}}))
    with pytest.raises(InputError, match=message):
        load_backbone(ModelConfig(path.parent))


def test_the_pickled_original_points_to_the_safe_copy():
    with pytest.raises(InputError, match="timm/PE-Core-B-16"):
        load_backbone(ModelConfig("facebook/PE-Core-B16-224"))


@pytest.mark.slow
def test_both_towers_at_the_published_size_against_open_clip(tmp_path):
    open_clip, torch = import_oracle("open_clip"), import_oracle("torch")
    from safetensors.torch import save_file

    settings = open_clip.get_model_config("PE-Core-B-16")
    torch.manual_seed(0)
    peer = open_clip.CustomTextCLIP(**{key: value for key, value in settings.items() if key != "custom_text"}).eval()
    with torch.no_grad():
        # As initialised, equal norms would hide a swap of names, and a head near zero would hide everything.
        for weight in peer.parameters():
            if weight.ndim == 1:
                weight += 0.1 * torch.randn_like(weight)
        for layer in peer.visual.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight.normal_(std=layer.in_features**-0.5)
        pixels, ids = torch.randn(2, 3, 224, 224), open_clip.tokenize(["a forest.", "a photo of a sea or lake."], 32)
        images, texts = peer.encode_image(pixels), peer.encode_text(ids)
    save_file(peer.state_dict(), tmp_path / "open_clip_model.safetensors")
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": settings}))

    backbone = load_backbone(ModelConfig(tmp_path))
    weights, pixels = backbone.load_weights(), pixels.permute(0, 2, 3, 1).numpy()
    np.testing.assert_allclose(jax.jit(backbone.module.apply)(weights, pixels), images, atol=1e-4)
    assert np.abs(jax.jit(backbone.module.clone(rotary_side=None).apply)(weights, pixels) - images.numpy()).max() > 1e-2
    text, ids = backbone.text, ids.numpy()
    ours = jax.jit(text.module.apply)(text.load_weights(), text.look_up(ids), ids.argmax(axis=1))
    np.testing.assert_allclose(ours, texts, atol=1e-4)
    (tmp_path / "open_clip_model.safetensors").unlink()
