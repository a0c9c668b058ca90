"""Label crops of photographs with `accurate_saliency`, as training pairs for the spiking network.

python -m spikeline.learning.accurate_saliency.labeling IMAGES OUTPUT_DIRECTORY
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from spikeline.core.series import FLOW, IMAGE
from spikeline.errors import OutputExistsError, SpikelineError
from spikeline.learning.datasets.images import ImageSequence
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.stages.data.frames import Frames
from spikeline.stages.learned.accurate_saliency import AccurateSaliency
from spikeline.stages.networks.sota.saliency_net import resize_maps
from spikeline.storage.filesystem.location import Location

PAIR_SIDE = 224  # pixels
MIN_CROP_FRACTION = 0.4  # of each side
MAX_UNCERTAINTY = 0.06  # the mean distance of a map from its mask


def label_images(images: Location, output_directory: Path, teacher: AccurateSaliency, crop_count: int = 2) -> int:
    """Write model-labeled pairs to `images/` and `masks/` in `output_directory`, and return their number.

    Args:
        images: An image, a directory of images, or an `.npz` archive.
        output_directory: A directory that does not exist yet.
        teacher: The stage that labels. Crops whose maps exceed `MAX_UNCERTAINTY` are omitted.
        crop_count: The crops of each image. The first is the whole image.
    """
    sequence = ImageSequence.open(images)
    if output_directory.exists():
        raise OutputExistsError(f"{output_directory} exists; give a new directory")
    teacher.setup("cpu")
    readouts, pair_count = range(1), 0
    flow = Frames.quantise(readouts, np.zeros((1, PAIR_SIDE, PAIR_SIDE, 2)), FLOW)
    for image_index, image in enumerate(sequence):
        sampler = RandomSampler(image_index)
        for crop_index in range(crop_count):
            crop = torch.from_numpy(_sample_crop(image, sampler) if crop_index else image)
            frames = Frames.quantise(readouts, resize_maps(crop[None], PAIR_SIDE)[0], IMAGE)
            saliency = teacher.run(readouts, frames, flow).numpy()[0]
            if np.abs(saliency - saliency.round()).mean() > MAX_UNCERTAINTY:
                continue
            for name, plane in (("images", frames.numpy()[0]), ("masks", saliency.round())):
                (directory := output_directory / name).mkdir(parents=True, exist_ok=True)
                Image.fromarray(np.rint(255 * plane).astype(np.uint8)).save(directory / f"{pair_count}.png")
            pair_count += 1
    return pair_count


def _sample_crop(image: np.ndarray, sampler: RandomSampler) -> np.ndarray:
    fraction = sampler.sample_uniform(MIN_CROP_FRACTION, 0.8)
    height, width = (max(1, round(side * fraction)) for side in image.shape)
    top, left = sampler.sample_index(len(image) - height + 1), sampler.sample_index(image.shape[1] - width + 1)
    return image[top : top + height, left : left + width]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Location.from_path, help="an image, a directory of images, or an .npz archive")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--crops", type=int, default=2, help="crops of each image; the first is the whole image")
    parser.add_argument("--weights", type=Path, help="the stage's parameter of that name")
    parser.add_argument("--backbone", type=Path, help="the stage's parameter of that name")
    arguments = parser.parse_args()
    teacher = AccurateSaliency.model_validate({"weights": arguments.weights, "backbone": arguments.backbone})
    try:
        print(f"wrote {label_images(arguments.images, arguments.output_directory, teacher, arguments.crops)} pairs")
    except SpikelineError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
