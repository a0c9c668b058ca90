"""Image files and archives, decoded to grayscale or to one component of RGB."""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import overload

import numpy as np
from PIL import Image, ImageOps

from spikeline.errors import InputError
from spikeline.storage.filesystem.location import Location

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".pgm")
MIN_CLIP_FRAMES = 3
MAX_DECODED_BYTES = 2**29  # of each `ImageSequence`; further images are decoded at every access


def decode_grayscale(data: bytes, source_name: object, component: int | None = None) -> np.ndarray:
    """Decode the image file `data` to float32 (y, x), 0 to 1.

    Args:
        data: The content of the file.
        source_name: How errors refer to the file.
        component: The index of R, G or B to decode, or None for the luma.
    """
    with open_image(data, source_name) as image:
        gray = convert_to_grayscale(image, component)
        if image.mode == "F" and not (gray.min() >= 0 and gray.max() <= 1):
            raise InputError(f"the image {source_name} holds floats outside 0 to 1; scale it so that 1 is white")
        return gray


@contextmanager
def open_image(data: bytes, source_name: object) -> Iterator[Image.Image]:
    """Yield the image file `data`. Decoding errors in the context become an `InputError` with `source_name`."""
    try:
        yield Image.open(io.BytesIO(data))
    except (OSError, Image.DecompressionBombError) as error:
        cause = "it has too many pixels" if isinstance(error, Image.DecompressionBombError) else "it is damaged"
        raise InputError(f"cannot read the image {source_name}: {cause}") from None


def convert_to_grayscale(image: Image.Image, component: int | None = None) -> np.ndarray:
    """Return the upright luma or RGB `component` of `image` as float32 (y, x). Integers are scaled to 0 to 1."""
    image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        return np.array(image)
    if image.mode.startswith("I"):
        return np.asarray(image, np.float32).clip(0, 65535) / 65535
    channel = image.convert("L") if component is None else image.convert("RGB").getchannel(component)
    return np.asarray(channel, np.float32) / 255


def binarize_mask(gray: np.ndarray) -> np.ndarray:
    """Return `gray` (y, x) as float32 0 or 1. The threshold is relative, because files mark objects with 1 or 255."""
    return (gray > gray.max() / 2).astype(np.float32)


def read_image_archive(source: Location, offsets_key: str, description: str) -> list[bytes]:
    """Return the encoded image files in an `.npz` archive.

    Args:
        source: The archive. Its array `data` holds the concatenated files.
        offsets_key: The name of the array that holds the end offset of each file.
        description: The expected contents, for error messages.
    """
    try:
        with source.open() as file, np.load(file) as archive:
            return [part.tobytes() for part in np.split(archive["data"], archive[offsets_key])[:-1]]
    except (KeyError, ValueError, TypeError, IndexError, EOFError, zipfile.BadZipFile):
        raise InputError(
            f"{source} is not an archive of {description}, with the arrays `data` and `{offsets_key}`"
        ) from None


def list_image_files(directory: Location) -> list[Location]:
    """Return the images in `directory` in natural order: `2.png` precedes `10.png`."""
    names = [
        entry.name
        for entry in directory.list_directory()
        if entry.name.lower().endswith(IMAGE_SUFFIXES) and entry.name[0] != "." and not entry.is_directory
    ]
    if not names:
        raise InputError(f"{directory} holds no images ({', '.join(IMAGE_SUFFIXES)})")
    names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    return [directory / name for name in names]


class ImageSequence(Sequence[np.ndarray]):
    """A sequence of grayscale images, each float32 (y, x) from 0 to 1, that are decoded on first access.

    Decoded images are shared between accesses, so callers must not modify them.
    """

    def __init__(self, files: Sequence[Location | bytes], source: Location, component: int | None = None) -> None:
        self._files, self._source, self._component = files, source, component
        self._component_sequences: dict[int, ImageSequence] = {}
        self._decoded_images: dict[int, np.ndarray] = {}
        self._decoded_bytes = 0

    @staticmethod
    def open(source: Location) -> ImageSequence:
        """Open `source`: an image, a directory of images, or an `.npz` archive."""
        if not (entry := source.stat()):
            raise InputError(f"{source} does not exist")
        if entry.is_directory:
            return ImageSequence(list_image_files(source), source)
        if not source.name.lower().endswith(".npz"):
            return ImageSequence([source], source)
        return ImageSequence(read_image_archive(source, "ends", "images"), source)

    def select_component(self, component: int) -> ImageSequence:
        """Return the same images, decoded to R, G or B for a `component` of 0, 1 or 2."""
        return self._component_sequences.setdefault(component, ImageSequence(self._files, self._source, component))

    def __len__(self) -> int:
        return len(self._files)

    @overload
    def __getitem__(self, index: int) -> np.ndarray: ...
    @overload
    def __getitem__(self, index: slice) -> ImageSequence: ...
    def __getitem__(self, index: int | slice) -> np.ndarray | ImageSequence:
        if isinstance(index, slice):
            return ImageSequence(self._files[index], self._source, self._component)
        if index in self._decoded_images:
            return self._decoded_images[index]
        image = self._decode_file(self._files[index])
        if self._decoded_bytes + image.nbytes <= MAX_DECODED_BYTES:
            self._decoded_images[index] = image
            self._decoded_bytes += image.nbytes
        return image

    def __iter__(self) -> Iterator[np.ndarray]:
        """Decode each image in turn, without keeping it."""
        return map(self._decode_file, self._files)

    def _decode_file(self, file: Location | bytes) -> np.ndarray:
        if isinstance(file, bytes):
            return decode_grayscale(file, f"in {self._source}", self._component)
        return decode_grayscale(file.read(), file, self._component)


def open_video_clips(source: Location) -> list[ImageSequence]:
    """Return the frames of each clip in `source`.

    Args:
        source: A directory with a subdirectory of frames for each clip, or an `.npz` archive of images whose array
            `lengths` holds the number of frames of each clip.

    Raises:
        InputError: `source` has neither layout, or a clip has fewer than `MIN_CLIP_FRAMES` frames.
    """
    if (entry := source.stat()) and entry.is_directory:
        names = sorted(entry.name for entry in source.list_directory() if entry.is_directory)
        clips = [ImageSequence.open(source / name) for name in names if name[0] != "."]
    else:
        frames = ImageSequence.open(source)
        try:
            with source.open() as file, np.load(file) as archive:
                clips = [frames[start:stop] for start, stop in pairwise([0, *archive["lengths"].cumsum()])]
        except (KeyError, ValueError, TypeError):
            raise InputError(f"{source} is not an archive of video frames, with the array `lengths`") from None
    if min(map(len, clips), default=0) < MIN_CLIP_FRAMES:
        raise InputError(f"{source} must hold video clips, each of at least {MIN_CLIP_FRAMES} frames")
    return clips
