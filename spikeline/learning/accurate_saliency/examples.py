"""Rendered examples for the decoder: an image with the errors of a reconstruction, its true flow and its mask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spikeline.learning.datasets.image_mask_pairs import ImageMaskPair
from spikeline.learning.saliency.scene_conditions import SaliencySceneConditions, build_image_and_mask_scenes
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.stages.networks.accurate_saliency.backbone import compute_tokens, normalize_exposure
from spikeline.stages.networks.accurate_saliency.decoder import resize_decoder_inputs
from spikeline.stages.networks.accurate_saliency.settings import AccurateSaliencySettings
from spikeline.stages.networks.sota.saliency_net import resize_maps

LOW_RESOLUTION_PROBABILITY = 0.3  # empty scenes are enlarged crops, so blur alone must not identify them


class RenderedExample(NamedTuple):
    """Float32 planes of shape (channel, y, x)."""

    image: Tensor  # one channel: the result of `normalize_exposure`
    flow: Tensor  # x and y, to the previous image, in frame sides
    mask: Tensor  # one channel, 0 to 1


class EncodedBatch(NamedTuple):
    """The arguments of `SaliencyDecoder.forward`, and masks in the shape of `images`."""

    tokens: Tensor
    images: Tensor
    flow: Tensor
    masks: Tensor

    @staticmethod
    def concatenate(batches: Sequence[EncodedBatch]) -> EncodedBatch:
        """Concatenate `batches`, and convert them to float32."""
        return EncodedBatch(*(torch.cat(tensors).float() for tensors in zip(*batches, strict=True)))


def render_example(
    pair: ImageMaskPair,
    object_pair: ImageMaskPair,
    side: int,
    conditions: SaliencySceneConditions,
    sampler: RandomSampler,
) -> RenderedExample:
    """Render a scene with no sensor, which is several times faster than recording and reconstructing it.

    `build_image_and_mask_scenes` describes the arguments. Noise and blur replace the sensor of `conditions`.
    """
    scene, mask_scene = build_image_and_mask_scenes(pair, object_pair, side, conditions, sampler)
    truth = scene.render_ground_truth(range(1))
    assert truth.flow is not None, "a layered scene has a flow"
    image = truth.image
    if conditions.augment and not conditions.is_empty and sampler.sample_bernoulli(LOW_RESOLUTION_PROBABILITY):
        image = resize_maps(image, round(side * sampler.sample_uniform(0.28, 0.6)))
        image = F.interpolate(image, side, mode="bicubic")[0].clamp(0, 1)
    generator = torch.Generator().manual_seed(sampler.sample_index(2**62))
    noise_side = round(side * sampler.sample_uniform(0.6, 1.3))
    fixed_pattern, noise = resize_maps(torch.randn(2, noise_side, noise_side, generator=generator), side)
    image = image * (1 + sampler.sample_log_uniform(0.004, 0.1) * fixed_pattern)
    image = image + sampler.sample_log_uniform(0.002, 0.03) * noise
    return RenderedExample(normalize_exposure(image[None])[0], truth.flow[0] / side, mask_scene.render_light(range(1)))


def encode_example(
    example: RenderedExample, backbone: nn.Module, settings: AccurateSaliencySettings, device: str
) -> EncodedBatch:
    """Run `backbone`, which is on `device`, and return a float16 batch of one example."""
    image, flow, mask = (plane[None].to(device) for plane in example)
    tensors = (
        compute_tokens(backbone, image),
        *resize_decoder_inputs(image, flow, settings),
        resize_maps(mask[0], settings.output_side),
    )
    return EncodedBatch(*(tensor.half() for tensor in tensors))
