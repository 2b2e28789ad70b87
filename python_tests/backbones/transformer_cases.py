"""Tiny transformers of each form that timm has, with weights under which every layer matters."""

import json

import pytest
import timm
import torch
from torch import nn

from fsl_fast import backbones

SMALL = {"embed_dim": 48, "depth": 3, "num_heads": 2}
# A name of timm's, and what else differs from it.
FORMS = {
    "dinov2": ("vit_small_patch14_dinov2", {}),
    "registers": ("vit_small_patch14_reg4_dinov2", {}),
    "dinov2-giant's gates": ("vit_giant_patch14_dinov2", {}),
    "dino": ("vit_small_patch16_224", {"qkv_bias": False}),
    "distilled deit": ("deit_tiny_distilled_patch16_224", {}),
    "deit3": ("deit3_small_patch16_224", {}),
    "clip": ("vit_base_patch16_clip_quickgelu_224", {}),
    "mean pool": ("vit_small_patch16_224", {"global_pool": "avg", "act_layer": "gelu_tanh"}),
    "no class token": ("vit_medium_patch16_gap_240", {}),
    "siglip": ("vit_base_patch16_siglip_224", {}),
    "eva02": ("eva02_tiny_patch14_224", {}),
    "eva02 with inner norms": ("eva02_base_patch16_clip_224", {}),
    "dinov3": ("vit_small_plus_patch16_dinov3", {}),
}


def tiny(name, size=56, **changes):
    if not timm.is_model(name):
        pytest.skip(f"this timm has no {name}")
    torch.manual_seed(0)
    config = json.dumps({"model_args": SMALL | changes})
    backbone = backbones.create(f"timm/{name}", pretrained=False, size=size, config=config).eval()
    linear = {id(layer.weight) for layer in backbone.modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
    with torch.no_grad():
        for key, weight in backbone.named_parameters():
            if id(weight) in linear:
                weight.normal_(0, weight[0].numel() ** -0.5)
            else:
                weight.normal_(1 if key.endswith("weight") or "gamma" in key else 0, 0.3)
    return backbone


def form(title, size=56):
    name, changes = FORMS[title]
    return tiny(name, size, **changes)
