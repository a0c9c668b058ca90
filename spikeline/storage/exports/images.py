"""Writes PNG files and TIFF stacks."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from isal import isal_zlib

ENCODER_THREAD_COUNT = 4
PNG_SIGNATURE, GRAY, RGB, FILTER_UP = b"\x89PNG\r\n\x1a\n", 0, 2, 2
MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**25
TIFF_PAGE_BYTES = 256  # of tags, at most


def encode_png(image: np.ndarray) -> bytes:
    """Encode `image`, which is uint8 or uint16 with shape (height, width) or (height, width, 3), as PNG.

    Pillow's and FFmpeg's encoders take four times as long, because they do not use ISA-L for deflate.
    """
    height, width = image.shape[:2]
    rows = image.astype(image.dtype.newbyteorder(">"), order="C").view(np.uint8).reshape(height, -1)
    scanlines = np.full((height, 1 + rows.shape[1]), FILTER_UP, np.uint8)
    scanlines[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=scanlines[1:, 1:])
    header = struct.pack(">IIBB3x", width, height, 8 * image.itemsize, GRAY if image.ndim == 2 else RGB)
    chunks = b"IHDR" + header, b"IDAT" + isal_zlib.compress(scanlines.data, 1), b"IEND"
    encoded_chunks = (
        struct.pack(f">I{len(chunk)}sI", len(chunk) - 4, chunk, isal_zlib.crc32(chunk)) for chunk in chunks
    )
    return b"".join([PNG_SIGNATURE, *encoded_chunks])


def write_pngs(files: Iterable[Path], images: Iterable[np.ndarray]) -> None:
    """Write each of `images` to the corresponding one of `files`, encoding them in parallel."""
    with ThreadPoolExecutor(ENCODER_THREAD_COUNT, "png") as pool:
        for file, data in zip(files, pool.map(encode_png, images, buffersize=2 * ENCODER_THREAD_COUNT), strict=True):
            file.write_bytes(data)


def write_tiff(file: Path, images: Iterator[np.ndarray], shape: tuple[int, ...], bits: int) -> None:
    """Stream `images` with `bits` bits per sample to `file`. `shape` is (page, height, width), plus 3 for RGB."""
    import tifffile

    is_gray = len(shape) == 3
    tifffile.imwrite(
        file,
        images,
        shape=shape,
        dtype=f"uint{bits}",
        photometric="minisblack" if is_gray else "rgb",
        bigtiff=math.prod(shape) * bits // 8 + shape[0] * TIFF_PAGE_BYTES > MAX_CLASSIC_TIFF_BYTES,
        metadata={"axes": "TYX" if is_gray else "TYXS"},
    )
