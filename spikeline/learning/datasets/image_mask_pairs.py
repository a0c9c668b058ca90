"""Images with the masks of their salient objects."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from spikeline.errors import InputError
from spikeline.learning.datasets.benchmark_layouts import get_stem
from spikeline.learning.datasets.images import ImageSequence, binarize_mask, list_image_files, read_image_archive
from spikeline.storage.filesystem.location import Location


class ImageMaskPair(NamedTuple):
    image: Tensor  # float32 (y, x), 0 to 1
    mask: Tensor  # float32 (y, x), 0 or 1


type PairLoader = Callable[[], ImageMaskPair]


def find_image_mask_pairs(source: Location) -> list[PairLoader]:
    """Return a loader for each pair in `source`.

    Args:
        source: An `.npz` archive, or a directory whose `images/` and `masks/` hold files with equal stems.
    """
    if not (entry := source.stat()):
        raise InputError(f"{source} does not exist")
    file_pairs = _list_directory_pairs(source) if entry.is_directory else _read_archive_pairs(source)
    return [partial(_decode_pair, file_pair, source) for file_pair in file_pairs]


def _list_directory_pairs(directory: Location) -> list[tuple[Location | bytes, ...]]:
    if not all((directory / name).stat() for name in ("images", "masks")):
        raise InputError(f"{directory} has neither images/ and masks/, nor sequences with spike_numpy/ and label/")
    images = list_image_files(directory / "images")
    masks = {get_stem(file): file for file in list_image_files(directory / "masks")}
    for image in images:
        if get_stem(image) not in masks:
            raise InputError(f"{image} has no mask of the same name in {directory / 'masks'}")
    return [(image, masks[get_stem(image)]) for image in images]


def _read_archive_pairs(source: Location) -> list[tuple[Location | bytes, ...]]:
    """Read an archive in which each image precedes its mask, and `offsets` starts with the first file's offset."""
    files = read_image_archive(source, "offsets", "images and masks")[1:]
    if len(files) % 2:
        raise InputError(f"{source} holds {len(files)} files, an odd number, so an image has no mask")
    return list(zip(files[::2], files[1::2], strict=True))


def _decode_pair(file_pair: tuple[Location | bytes, ...], source: Location) -> ImageMaskPair:
    image, mask = ImageSequence(file_pair, source)
    if image.shape != mask.shape:
        name = file_pair[0] if isinstance(file_pair[0], Location) else f"an image in {source}"
        raise InputError(f"{name} is {image.shape[1]}x{len(image)}, but its mask is {mask.shape[1]}x{len(mask)}")
    return ImageMaskPair(torch.from_numpy(image), torch.from_numpy(binarize_mask(mask)))
