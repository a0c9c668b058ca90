"""Writes MP4 and GIF files."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from PIL import Image

from spikeline.storage.exports.colormaps import apply_lut

# The default coder, CABAC, takes over twice as long on spikes, for a tenth fewer bytes.
H264_OPTIONS = {"preset": "superfast", "crf": "18", "coder": "cavlc", "bf": "0"}
BT709 = 1  # FFmpeg's code for the BT.709 matrix and primaries
SRGB = 13  # FFmpeg's code for the sRGB transfer curve
PALETTE_SAMPLE_COUNT = 50_000
LEVEL_COUNT = 64  # per channel, in the LUT from colors to a GIF's palette


def write_mp4(file: Path, images: Iterable[np.ndarray], shape: tuple[int, ...], fps: float) -> None:
    """Write H.264 in 4:2:0 with the index first, which every browser plays.

    Args:
        file: The output file.
        images: The frames, uint8.
        shape: Their shape, (height, width) or (height, width, 3). An odd side is padded with a copy of its last line.
        fps: Frames per second.
    """
    padding = [(0, shape[0] % 2), (0, shape[1] % 2), (0, 0)][: len(shape)]
    with av.open(file, "w", "mp4", container_options={"movflags": "+faststart"}) as container:
        stream = container.add_stream("libx264", _to_frame_rate(fps), H264_OPTIONS)
        codec = stream.cctx
        codec.height, codec.width = (side + side % 2 for side in shape[:2])
        codec.pix_fmt, codec.thread_type = "yuv420p", "FRAME"
        codec.colorspace, codec.color_primaries, codec.color_trc = BT709, BT709, SRGB
        codec.color_range = ColorRange.MPEG
        converter = VideoReformatter()
        for image in images:
            padded = np.pad(image, padding, "edge") if shape[0] % 2 or shape[1] % 2 else image
            frame = converter.reformat(
                av.VideoFrame.from_numpy_buffer(padded, "gray" if padded.ndim == 2 else "rgb24"),
                format="yuv420p",
                dst_colorspace=Colorspace.ITU709,
                src_color_range=ColorRange.JPEG,
                dst_color_range=ColorRange.MPEG,
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_gif(file: Path, images: Iterable[np.ndarray], samples: list[np.ndarray], fps: float) -> None:
    """Write a GIF whose frames share one palette, so that colors do not flicker.

    Args:
        file: The output file.
        images: The frames: uint8, (height, width) or (height, width, 3).
        samples: The frames from which the palette is computed.
        fps: Frames per second.
    """
    is_gray = samples[0].ndim == 2
    convert = (
        (lambda image: av.VideoFrame.from_ndarray(image, "gray")) if is_gray else _build_palette_converter(samples)
    )
    with av.open(file, "w", "gif") as container, ThreadPoolExecutor(1, "palette") as pool:
        stream = container.add_stream("gif", _to_frame_rate(fps))
        stream.cctx.height, stream.cctx.width = samples[0].shape[:2]
        stream.cctx.pix_fmt = "gray" if is_gray else "pal8"
        for frame in pool.map(convert, images, buffersize=4):
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _build_palette_converter(samples: list[np.ndarray]) -> Callable[[np.ndarray], av.VideoFrame]:
    pixels = np.concatenate(samples).reshape(-1, 3)
    sample_indices = np.random.default_rng(0).integers(len(pixels), size=(1, PALETTE_SAMPLE_COUNT))
    palette_image = Image.fromarray(pixels[sample_indices]).quantize(256 - LEVEL_COUNT, Image.Quantize.MAXCOVERAGE)
    # Reserve entries for gray levels, or an image beside the flow would show banding and a color cast.
    levels = np.linspace(0, 255, LEVEL_COUNT).round().astype(np.uint8)
    palette = np.concatenate([levels.repeat(3), palette_image.getpalette() or ()]).astype(np.uint8).reshape(-1, 3)
    palette_image.putpalette(palette.tobytes())
    color_cube = np.stack(np.meshgrid(levels, levels, levels, indexing="ij"), axis=-1).reshape(1, -1, 3)
    palette_lut = np.array(Image.fromarray(color_cube).quantize(palette=palette_image, dither=Image.Dither.NONE))[0]
    palette_lut[:: LEVEL_COUNT**2 + LEVEL_COUNT + 1] = np.arange(LEVEL_COUNT)
    argb = np.full((256, 4), 255, np.uint8)
    argb[: len(palette), 1:] = palette

    def convert(image: np.ndarray) -> av.VideoFrame:
        red, green, blue = np.moveaxis(image // (256 // LEVEL_COUNT), -1, 0).astype(np.uint32, order="C")
        return av.VideoFrame.from_ndarray(
            (apply_lut(palette_lut, (red * LEVEL_COUNT + green) * LEVEL_COUNT + blue), argb), "pal8"
        )

    return convert


def _to_frame_rate(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(1001)
