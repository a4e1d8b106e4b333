"""Tiny random checkpoints in the Hugging Face layout, written without PyTorch and without the library's tables."""

import json
import string

import numpy as np
import tokenizers
from flax import serialization, traverse_util
from safetensors.numpy import save_file

FAMILIES = ("clip", "siglip", "dinov2", "pe_core")
WIDTH, HEADS, DEPTH, PATCH, SIZE, CONTEXT, EMBEDDING = 16, 2, 4, 4, 16, 40, 8
_CHARACTERS = string.ascii_letters + string.digits + string.punctuation
_TOWER = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": DEPTH}
_VISION = _TOWER | {"image_size": SIZE, "patch_size": PATCH}
_VOCABULARY = 2 * len(_CHARACTERS) + 2


def write(folder, family, generator=np.random.default_rng):
    if family == "pe_core":
        return _write_pe_core(folder, generator(0))
    if family == "dinov2":
        config, shapes = _VISION | {"mlp_ratio": 2}, _dinov2_shapes()
    else:
        mlp = {"intermediate_size": 2 * WIDTH}
        text = _TOWER | mlp | {"vocab_size": _VOCABULARY, "max_position_embeddings": CONTEXT}
        text |= {"bos_token_id": 0, "eos_token_id": 2}  # Wrong, as in OpenAI's own configs.
        config = {"vision_config": _VISION | mlp, "text_config": text, "projection_dim": EMBEDDING}
        shapes = _clip_shapes() if family == "clip" else _siglip_shapes()
        (_write_clip_tokenizer if family == "clip" else _write_siglip_tokenizer)(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": family, **config}))
    random = generator(0)
    save_file({name: _draw(random, name, shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    return folder


def as_flax_msgpack(tensors):
    """The bytes that transformers 4 writes as `flax_model.msgpack` for a CLIP with these PyTorch tensors."""
    flat = {}
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        if leaf == "weight" and module.endswith(("token_embedding", "position_embedding")):
            leaf = "embedding"
        elif leaf == "weight" and tensor.ndim == 1:
            leaf = "scale"
        elif leaf == "weight":
            leaf, tensor = "kernel", np.transpose(tensor, (2, 3, 1, 0) if tensor.ndim == 4 else (1, 0))
        flat[f"{module}.{leaf}".lstrip(".")] = tensor
    return serialization.to_bytes(traverse_util.unflatten_dict(flat, sep="."))


def _draw(random, name, shape):
    if (
        len(shape) > 1
        and name.endswith("weight")
        and not name.endswith(("token_embedding.weight", "n_embedding.weight"))
    ):
        return random.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
    centre = 1 if len(shape) == 1 and name.endswith(("weight", "lambda1")) else 0
    return np.array(random.normal(centre, 0.3, shape), np.float32)


def _linear(name, inputs=WIDTH, outputs=WIDTH):
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def _norm(name):
    return {f"{name}.weight": (WIDTH,), f"{name}.bias": (WIDTH,)}


def _mlp(name):
    return _linear(f"{name}.mlp.fc1", outputs=2 * WIDTH) | _linear(f"{name}.mlp.fc2", inputs=2 * WIDTH)


def _two_towers(image_tokens):
    shapes = {
        "vision_model.embeddings.patch_embedding.weight": (WIDTH, 3, PATCH, PATCH),
        "vision_model.embeddings.position_embedding.weight": (image_tokens, WIDTH),
        "text_model.embeddings.token_embedding.weight": (_VOCABULARY, WIDTH),
        "text_model.embeddings.position_embedding.weight": (CONTEXT, WIDTH),
        **_norm("vision_model.post_layernorm"),
        **_norm("text_model.final_layer_norm"),
    }
    for block in (f"{tower}_model.encoder.layers.{i}" for tower in ("vision", "text") for i in range(DEPTH)):
        shapes |= _norm(f"{block}.layer_norm1") | _norm(f"{block}.layer_norm2") | _mlp(block)
        for projection in ("q", "k", "v", "out"):
            shapes |= _linear(f"{block}.self_attn.{projection}_proj")
    return shapes


def _clip_shapes():
    return _two_towers((SIZE // PATCH) ** 2 + 1) | {
        "vision_model.embeddings.class_embedding": (WIDTH,),
        **_norm("vision_model.pre_layrnorm"),
        "visual_projection.weight": (EMBEDDING, WIDTH),
        "text_projection.weight": (EMBEDDING, WIDTH),
        "logit_scale": (),
    }


def _siglip_shapes():
    head = "vision_model.head"
    return _two_towers((SIZE // PATCH) ** 2) | {
        "vision_model.embeddings.patch_embedding.bias": (WIDTH,),
        f"{head}.probe": (1, 1, WIDTH),
        f"{head}.attention.in_proj_weight": (3 * WIDTH, WIDTH),
        f"{head}.attention.in_proj_bias": (3 * WIDTH,),
        **_linear(f"{head}.attention.out_proj"),
        **_norm(f"{head}.layernorm"),
        **_mlp(head),
        **_linear("text_model.head"),
        "logit_scale": (1,),
        "logit_bias": (1,),
    }


def _dinov2_shapes():
    shapes = {
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.mask_token": (1, WIDTH),
        "embeddings.position_embeddings": (1, (SIZE // PATCH) ** 2 + 1, WIDTH),
        "embeddings.patch_embeddings.projection.weight": (WIDTH, 3, PATCH, PATCH),
        "embeddings.patch_embeddings.projection.bias": (WIDTH,),
        **_norm("layernorm"),
    }
    for block in (f"encoder.layer.{i}" for i in range(DEPTH)):
        shapes |= _norm(f"{block}.norm1") | _norm(f"{block}.norm2") | _mlp(block)
        shapes |= {f"{block}.layer_scale{i}.lambda1": (WIDTH,) for i in (1, 2)}
        for projection in ("attention.query", "attention.key", "attention.value", "output.dense"):
            shapes |= _linear(f"{block}.attention.{projection}")
    return shapes


def _write_pe_core(folder, random):
    """In OpenCLIP's layout, where a config may change the sizes of the timm model that it names."""
    sizes = {"embed_dim": WIDTH, "depth": DEPTH, "num_heads": HEADS, "patch_size": PATCH, "img_size": SIZE}
    vision = {"timm_model_name": "vit_pe_core_base_patch16_224", "timm_pool": "map", "timm_proj": None}
    text = {"context_length": CONTEXT, "vocab_size": _VOCABULARY, "width": WIDTH, "heads": HEADS, "layers": DEPTH}
    model = {"embed_dim": EMBEDDING, "vision_cfg": vision | {"timm_model_kwargs": sizes}, "text_cfg": text}
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": model | {"custom_text": True}}))
    _write_clip_tokenizer(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "CLIPTokenizer"}))
    tensors = {name: _draw(random, name, shape) for name, shape in _pe_core_shapes().items()}
    save_file(tensors, folder / "open_clip_model.safetensors")
    return folder


def _pe_core_shapes():
    def mlp(name, up="fc1", down="fc2"):
        return _linear(f"{name}.mlp.{up}", outputs=4 * WIDTH) | _linear(f"{name}.mlp.{down}", inputs=4 * WIDTH)

    trunk = {"cls_token": (1, 1, WIDTH), "pos_embed": (1, (SIZE // PATCH) ** 2 + 1, WIDTH)}
    trunk |= {"patch_embed.proj.weight": (WIDTH, 3, PATCH, PATCH), "attn_pool.latent": (1, 1, WIDTH)}
    trunk |= _norm("norm_pre") | _norm("norm") | _norm("attn_pool.norm") | mlp("attn_pool")
    trunk |= _linear("attn_pool.q") | _linear("attn_pool.kv", outputs=2 * WIDTH) | _linear("attn_pool.proj")
    trunk |= _linear("head", outputs=EMBEDDING)
    text = {"token_embedding.weight": (_VOCABULARY, WIDTH), "positional_embedding": (CONTEXT, WIDTH)}
    text |= {"text_projection": (WIDTH, EMBEDDING)} | _norm("ln_final")
    for block in (f"blocks.{i}" for i in range(DEPTH)):
        trunk |= _norm(f"{block}.norm1") | _norm(f"{block}.norm2") | mlp(block)
        trunk |= _linear(f"{block}.attn.qkv", outputs=3 * WIDTH) | _linear(f"{block}.attn.proj")
    for block in (f"transformer.resblocks.{i}" for i in range(DEPTH)):
        text |= _norm(f"{block}.ln_1") | _norm(f"{block}.ln_2") | mlp(block, "c_fc", "c_proj")
        text |= {f"{block}.attn.in_proj_weight": (3 * WIDTH, WIDTH), f"{block}.attn.in_proj_bias": (3 * WIDTH,)}
        text |= _linear(f"{block}.attn.out_proj")
    towers = {"visual.trunk": trunk, "text": text}
    return {"logit_scale": ()} | {f"{tower}.{n}": shape for tower, own in towers.items() for n, shape in own.items()}


def _write_clip_tokenizer(folder):
    """One token for each character."""
    tokens = [*_CHARACTERS, *(f"{character}</w>" for character in _CHARACTERS), "<|startoftext|>", "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")


def _write_siglip_tokenizer(folder):
    """One token for each character. Like SigLIP2's, it keeps capitals and adds only an end token."""
    vocabulary = {token: i for i, token in enumerate(["<pad>", "<eos>", "<unk>", *_CHARACTERS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
