"""Results of other methods, as image files or arrays, and the read-outs of the ground truth that they belong to."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from itertools import pairwise

import numpy as np
from PIL import Image

from spikeline.core.units import format_count
from spikeline.errors import InputError
from spikeline.learning.datasets.benchmark_layouts import get_stem
from spikeline.learning.datasets.images import IMAGE_SUFFIXES, convert_to_grayscale, list_image_files, open_image
from spikeline.learning.evaluation.ground_truth import EvaluationCase
from spikeline.learning.evaluation.metrics.niqe import LUMA_WEIGHTS
from spikeline.storage.exports.alignment import format_readouts
from spikeline.storage.exports.destination import READOUT_DIGITS
from spikeline.storage.filesystem.location import Location

SUFFIXES = (*IMAGE_SUFFIXES, ".npy")
EXPORTED_NAME = re.compile(rf".*_(\d{{{READOUT_DIGITS}}})")
DECIMAL_NUMBER = re.compile(r"\d+(?:\.\d+)?")


@dataclass(frozen=True)
class ExternalImage:
    """One image of another method.

    Attributes:
        name: How messages refer to it.
        read: Takes whether to keep RGB, and returns float32 (y, x) or (y, x, 3). Integers are scaled to 0 to 1.
        file: The image file, or None for an item of an array.
    """

    name: str
    read: Callable[[bool], np.ndarray]
    file: Location | None = None


def open_images(source: Location | np.ndarray) -> list[ExternalImage]:
    """Return the images of an array, a `.npy` file, an image file or a directory of image files, in order."""
    if isinstance(source, np.ndarray):
        return _split_array(source, "the array")
    if not (entry := source.stat()):
        raise InputError(f"{source} does not exist")
    if entry.is_directory:
        files = list_image_files(source)
    elif source.name.lower().endswith(".npy"):
        return _split_array(_load_array(source), str(source))
    elif source.name.lower().endswith(IMAGE_SUFFIXES):
        with open_image(source.read(), source) as image:
            _check_single_frame(image, source)  # before the images are counted
        files = [source]
    else:
        raise InputError(f"{source} is not a store, a directory of images, or one of {', '.join(SUFFIXES)}")
    return [ExternalImage(str(file), partial(_decode_file, file), file) for file in files]


def match_images(source: Location | np.ndarray, cases: Sequence[EvaluationCase]) -> dict[str, dict[int, ExternalImage]]:
    """Return the images of `source` by the name of their case, and by read-out.

    A directory holds an entry with the name of each recording, or else the images of the only recording. An array
    holds the images of all `cases`, in order.
    """
    if isinstance(source, Location) and (entry := source.stat()) and entry.is_directory:
        if entries := _find_recording_entries(source, cases):
            return {
                case.name: _assign_readouts(open_images(entries[case.name]), case, entries[case.name])
                for case in cases
                if case.name in entries
            }
        if len(cases) > 1:
            raise InputError(
                f"{source} is not a store, and has nothing named after a recording of the truth, "
                f"such as {cases[0].name}.png, {cases[0].name}.npy or {cases[0].name}/"
            )
    images, name = open_images(source), "the array" if isinstance(source, np.ndarray) else source
    if len(cases) == 1:
        return {cases[0].name: _assign_readouts(images, cases[0], name)}
    if len(images) != (expected_count := sum(len(case.key_readouts) for case in cases)):
        raise InputError(
            f"{name} holds {format_count(len(images), 'image')}, and the truth has {expected_count:,}, "
            f"in {len(cases):,} recordings"
        )
    remaining = iter(images)
    return {case.name: {readout: next(remaining) for readout in case.key_readouts} for case in cases}


def _find_recording_entries(directory: Location, cases: Sequence[EvaluationCase]) -> dict[str, Location]:
    names, entries = {case.name for case in cases}, dict[str, Location]()
    for entry in directory.list_directory():
        location = directory / entry.name
        name = entry.name if entry.is_directory else get_stem(location)
        if name in names and (entry.is_directory or entry.name.lower().endswith(SUFFIXES)):
            if name in entries:
                raise InputError(f"{entries[name]} and {location} are both named after the recording {name}")
            entries[name] = location
    return entries


def _assign_readouts(
    images: list[ExternalImage], case: EvaluationCase, source_name: object
) -> dict[int, ExternalImage]:
    readouts = case.key_readouts
    files = [image.file for image in images if image.file]
    _check_file_sequence(files, source_name)
    if named_readouts := _parse_file_readouts(files, len(readouts)):
        images_by_readout: dict[int, ExternalImage] = {}
        for readout, image in zip(named_readouts, images, strict=True):
            if (other := images_by_readout.setdefault(readout, image)) is not image:
                raise InputError(f"{other.name} and {image.name} are both named after read-out {readout}")
        if matched := {readout: images_by_readout[readout] for readout in readouts if readout in images_by_readout}:
            return matched
        raise InputError(
            f"the files of {source_name} are named after read-outs from {min(named_readouts)} to "
            f"{max(named_readouts)}, and none is at those of the truth of {case.name}, {format_readouts(readouts)}; "
            "if these numbers are not read-outs, number the files from 0"
        )
    if len(images) == len(readouts):
        return dict(zip(readouts, images, strict=True))
    raise InputError(
        f"{source_name} holds {format_count(len(images), 'image')}, and the truth of {case.name} has "
        f"{len(readouts):,}, at read-outs {format_readouts(readouts)}; give one image for each, or name each file "
        f"after its read-out, as in image_{readouts[0]:0{READOUT_DIGITS}}.png"
    )


def _check_file_sequence(files: Sequence[Location], directory: object) -> None:
    """Raise `InputError` if `files`, which are in natural order, are not one sequence, or their order is ambiguous."""
    names_by_pattern = {re.sub(r"\d+", "0", file.name): file.name for file in files}
    if len(names_by_pattern) > 1 and any("0" in pattern for pattern in names_by_pattern):
        first, second, *_ = names_by_pattern.values()
        raise InputError(
            f"{directory} holds images that are not one sequence, such as {first} and {second}; "
            "keep only files whose names differ in their numbers alone"
        )
    for pair in pairwise(files):
        numbers, next_numbers = ([*map(Decimal, DECIMAL_NUMBER.findall(get_stem(file)))] for file in pair)
        if numbers > next_numbers:
            raise InputError(
                f"the order of {pair[0].name} and {pair[1].name} in {directory} is ambiguous; "
                "give every number after a decimal point the same number of digits"
            )


def _parse_file_readouts(files: Sequence[Location], true_count: int) -> list[int]:
    """Return the read-out in the name of each of `files`, or none unless they are named as `export` names frames.

    Numbers that count from 0 or 1 through all `true_count` images are indices, not read-outs.
    """
    numbers = [int(match[1]) for file in files if (match := EXPORTED_NAME.fullmatch(get_stem(file)))]
    is_indexed = any(numbers == [*range(first, first + true_count)] for first in (0, 1))
    return numbers if len(numbers) == len(files) and not is_indexed else []


def _check_single_frame(image: Image.Image, file: Location) -> None:
    if (frame_count := getattr(image, "n_frames", 1)) > 1:
        raise InputError(
            f"{file} is a stack of {frame_count:,} images; give a directory with a file for each, or a .npy array"
        )


def _decode_file(file: Location, is_color: bool) -> np.ndarray:
    with open_image(file.read(), file) as image:
        _check_single_frame(image, file)
        if image.mode == "P":
            image = image.convert("RGBA")
        if image.mode in ("LA", "RGBA") and np.asarray(image.getchannel("A")).min() < 255:
            raise InputError(f"{file} has transparent pixels, whose brightness is undefined; save it without alpha")
        if image.mode == "I" and not 0 <= (codes := np.asarray(image)).min() <= codes.max() <= 65535:
            raise InputError(f"{file} holds integers outside 0 to 65535; save it with 8 or 16 bits, or as floats")
        if is_color and Image.getmodebase(image.mode) != "L":
            return np.stack([convert_to_grayscale(image, component) for component in range(3)], axis=-1)
        return convert_to_grayscale(image)


def _load_array(file: Location) -> np.ndarray:
    try:
        if file.local_path:
            return np.lib.format.open_memmap(file.local_path, mode="r")
        return np.lib.format.read_array(io.BytesIO(file.read()))
    except (ValueError, EOFError, OSError) as error:
        raise InputError(f"cannot read {file} as an array of numbers: {error}") from None


def _split_array(array: np.ndarray, name: str) -> list[ExternalImage]:
    stack = array[None] if array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3)) else array
    if stack.ndim == 4 and stack.shape[1] in (1, 3):  # torch's order of the axes
        stack = np.moveaxis(stack, 1, -1)
    if stack.ndim == 4 and stack.shape[3] == 1:
        stack = stack[..., 0]
    if not stack.size or not (stack.ndim == 3 or stack.shape[3:] == (3,)):
        raise InputError(f"{name} has the shape {array.shape}; expected (image, y, x), or (image, y, x, 3) for RGB")
    if array.dtype.kind not in "fb" and array.dtype.name not in ("uint8", "uint16"):
        raise InputError(f"{name} has the dtype {array.dtype}; expected floats, uint8 or uint16")
    return [
        ExternalImage(f"image {index} of {name}", partial(_convert_item, stack, index)) for index in range(len(stack))
    ]


def _convert_item(stack: np.ndarray, index: int, is_color: bool) -> np.ndarray:
    values = np.array(stack[index], np.float32) / (np.iinfo(stack.dtype).max if stack.dtype.kind == "u" else 1)
    return values if is_color or values.ndim == 2 else values @ np.array(LUMA_WEIGHTS, np.float32)
