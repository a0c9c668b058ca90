"""The frozen DINOv2 backbone (Oquab et al. 2023), and the normalization of its input."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor, nn

from spikeline.errors import InputError
from spikeline.stages.networks.accurate_saliency.backbone_files import CONFIG_FILE, WEIGHTS_FILE

LAYER_COUNT = 4  # evenly spaced layers whose tokens are returned
WHITE_QUANTILE = 0.99
TARGET_MEAN, MIN_EXPONENT = 0.42, 0.45
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Other keys are ignored, because some can name code to download, or another file to load.
CONFIG_KEYS = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "mlp_ratio",
    "image_size",
    "patch_size",
    "layer_norm_eps",
    "use_swiglu_ffn",
)


def load_backbone(directory: Path) -> nn.Module:
    """Return the frozen float32 `transformers.Dinov2Model` in `directory`, a result of `find_backbone`.

    Raises:
        InputError: The files are damaged, or hold another model.
    """
    from transformers import Dinov2Config, Dinov2Model
    from transformers.utils import logging

    logging.disable_progress_bar()
    try:
        fields = json.loads((directory / CONFIG_FILE).read_bytes())
        loaded: Any = Dinov2Model.from_pretrained(  # its annotation ignores `output_loading_info`
            directory,
            config=Dinov2Config(**{key: fields[key] for key in CONFIG_KEYS}),
            dtype=torch.float32,
            use_safetensors=True,
            output_loading_info=True,
        )
    except (KeyError, TypeError, ValueError, RuntimeError, OSError, SafetensorError) as error:
        raise InputError(f"{directory} does not hold a DINOv2 model: {type(error).__name__}: {error}") from None
    backbone, report = loaded
    if report["missing_keys"]:
        raise InputError(f"{directory / WEIGHTS_FILE} lacks the tensor {min(report['missing_keys'])}")
    return backbone.eval().requires_grad_(False)


def normalize_exposure(images: Tensor) -> Tensor:
    """Scale `images`, (batch, 1, y, x) in any unit of light, to the range 0 to 1, and brighten dark ones by a gamma.

    A sensor is linear, while the backbone was trained on photographs. The contrast is not stretched, so a uniform
    scene stays uniform.
    """
    pixels = images.flatten(1)
    white = pixels.kthvalue(math.ceil(WHITE_QUANTILE * pixels.shape[1])).values[:, None, None, None]
    images = (images / white.clamp_min(1e-4)).clamp(0, 1)
    exponent = math.log(TARGET_MEAN) / images.mean((1, 2, 3), keepdim=True).clamp(0.01, 0.99).log()
    return images ** exponent.clamp(MIN_EXPONENT, 1)


def compute_tokens(backbone: nn.Module, images: Tensor) -> Tensor:
    """Return the standardized tokens of `LAYER_COUNT` layers, float32 (batch, 1 + patch, layer * channel).

    Args:
        backbone: A `transformers.Dinov2Model`.
        images: The result of `normalize_exposure`.
    """
    mean, std = (images.new_tensor(values)[:, None, None] for values in (IMAGENET_MEAN, IMAGENET_STD))
    _, *layers = backbone((images - mean) / std, output_hidden_states=True).hidden_states
    tokens = torch.stack([layers[math.ceil(len(layers) * (i + 1) / LAYER_COUNT) - 1] for i in range(LAYER_COUNT)], 2)
    return F.layer_norm(tokens.float(), tokens.shape[-1:]).flatten(2)
