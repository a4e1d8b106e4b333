"""The paper's TIR step in eager PyTorch with transformers and PEFT: fused attention, short prompts, one batch."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import peft
import tokenizers
import torch
import transformers
from torch.nn.functional import cross_entropy, normalize

START, END = 49406, 49407
WEIGHT_BY_SUM = torch.tensor([1, 2, 1.5, 1, 0.5, 0])


def write_random_clip(folder: Path, names: Sequence[str]) -> None:
    """A ViT-B/16 CLIP whose tokenizer, like the real one, has a token for each of these common words."""
    torch.manual_seed(0)
    transformers.CLIPModel(transformers.CLIPConfig(vision_config={"patch_size": 16})).save_pretrained(folder)
    words = sorted({"a", "photo", "of", ".", *" ".join(names).split()})
    others = [f"unused{i}" for i in range(START - len(words))]
    vocabulary = {word: i for i, word in enumerate([*words, *others, "<start>", "<end>"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<end>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<start> $A <end>", special_tokens=[("<start>", START), ("<end>", END)]
    )
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>")
    wrapped.save_pretrained(folder)


def make_step(folder: Path, names: Sequence[str], images: np.ndarray, labels: np.ndarray) -> Callable[[], float]:
    model = transformers.CLIPModel.from_pretrained(folder, attn_implementation="sdpa")
    lora = peft.LoraConfig(
        r=16, lora_alpha=8, use_rslora=True, lora_dropout=0.25, target_modules=["q_proj", "k_proj", "v_proj"]
    )
    peft.get_peft_model(model, lora).train()
    text, vision = model.text_model, model.vision_model

    prompts = [f"a photo of a {name}." for name in names]
    ids = transformers.AutoTokenizer.from_pretrained(folder)(prompts, padding=True, return_tensors="pt")["input_ids"]
    ends = torch.arange(len(ids)), (ids == END).int().argmax(dim=1)
    mean, std = transformers.image_utils.OPENAI_CLIP_MEAN, transformers.image_utils.OPENAI_CLIP_STD
    pixels = torch.tensor((images / 255 - mean) / std, dtype=torch.float32).permute(0, 3, 1, 2).contiguous()
    context = torch.nn.Parameter(text.embeddings.token_embedding(ids[0, 1:5]))
    scoring = {}

    def insert_context(module, inputs, words):
        return torch.cat([words[:, :1], context.expand(len(words), -1, -1), words[:, 5:]], dim=1)

    def keep_scoring_text(module, inputs, tokens):
        scoring["text"] = normalize(model.text_projection(text.final_layer_norm(tokens[ends])).detach(), dim=-1)

    def recalibrate(module, inputs):
        tokens, *rest = inputs
        with torch.no_grad():
            cosines = (
                normalize(model.visual_projection(vision.post_layernorm(tokens[:, 1:])), dim=-1) @ scoring["text"].T
            )
            best = cosines.argsort(dim=1, descending=True, stable=True)[:, :58]
            sums = torch.zeros_like(cosines, dtype=torch.long).scatter_(1, best, 1).sum(dim=-1)
        return tokens * torch.nn.functional.pad(WEIGHT_BY_SUM[sums], (1, 0), value=1)[..., None], *rest

    text.embeddings.token_embedding.register_forward_hook(insert_context)
    text.encoder.layers[10].register_forward_hook(keep_scoring_text)
    for block in (8, 10):
        vision.encoder.layers[block].register_forward_pre_hook(recalibrate)
    optimizers = (
        torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 2e-4, weight_decay=0.01),
        torch.optim.SGD([context], 2e-3, momentum=0.9, weight_decay=5e-4),
    )

    def step() -> float:
        classes = normalize(model.get_text_features(ids).pooler_output, dim=-1)
        embeddings = normalize(model.get_image_features(pixels).pooler_output, dim=-1)
        loss = cross_entropy(4 * embeddings @ classes.T, torch.tensor(labels))
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return step
