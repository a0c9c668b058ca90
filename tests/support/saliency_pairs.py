"""Synthetic image and mask pairs for the saliency tasks."""

import io

import numpy as np
from PIL import Image


def encode_png(image):
    file = io.BytesIO()
    Image.fromarray(image.astype(np.uint8)).save(file, "PNG")
    return file.getvalue()


def write_file(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def make_disc_mask(rng):
    y, x = np.ogrid[:40, :48]
    return np.hypot(y - rng.uniform(10, 30), x - rng.uniform(10, 38)) < rng.uniform(7, 11)


def write_disc_pairs(directory, count):
    """Write `count` pairs of bright discs on dark noise to `directory`, and return it."""
    rng = np.random.default_rng(0)
    for index in range(count):
        mask = make_disc_mask(rng)
        write_file(directory / f"images/{index}.png", encode_png(130 * mask + rng.uniform(30, 90, mask.shape)))
        write_file(directory / f"masks/{index}.png", encode_png(255 * mask))
    return directory
