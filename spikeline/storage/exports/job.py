"""The export of one recording. Constructing an `ExportJob` checks everything that can be checked without frames."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import av

from spikeline.core.series import FLOW, IMAGE, INTERVALS
from spikeline.core.tracks import is_track_table
from spikeline.core.units import MAX_FRAME_SIDE, parse_names, parse_rate, parse_readouts
from spikeline.errors import ParameterError, StoreError
from spikeline.parameters import format_parameter
from spikeline.storage.exports import arrays, exposure, images, selection, video
from spikeline.storage.exports.alignment import crop_reader, find_common_readouts, find_common_region, is_on_grid
from spikeline.storage.exports.camera_file import CameraFileExport
from spikeline.storage.exports.difference import OutputDifference
from spikeline.storage.exports.exposure import Exposure, WhiteBalance
from spikeline.storage.exports.formats import MAX_FPS, VALUE_FORMATS, check_format, resolve_destination
from spikeline.storage.exports.panels import DifferencePanel, Panel, PanelRenderer, find_backgrounds
from spikeline.storage.exports.references import OutputReference, ResolvedOutput, resolve_references
from spikeline.storage.exports.selection import FrameSelection
from spikeline.storage.store.output_reader import OutputReader, UnfinishedWarning
from spikeline.storage.store.store import Store


@dataclass(frozen=True)
class ExportResult:
    """The result of `export`.

    Attributes:
        path: The file or directory that was written.
        readouts: The read-out of each exported frame, in order.
        gain: The gain that was applied, or None if it affected no output.
        max_flow: The flow at full saturation in pixels, or None if no flow was rendered.
        white_balance: The gains of red, green and blue, or None if no color image was rendered.
        max_difference: The difference at full saturation, or None if no difference was rendered.
    """

    path: Path
    readouts: FrameSelection
    gain: float | None = None
    max_flow: float | None = None
    white_balance: WhiteBalance | None = None
    max_difference: float | None = None


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The arguments of `export` that are the same for every recording."""

    outputs: str | Iterable[str]
    format: str | None = None
    start: str | int | None = None
    stop: str | int | None = None
    step: int = 1
    rate: str | float | None = None
    gain: float | None = None
    gamma: float = 1.0
    max_flow: float | None = None
    white_balance: str | Iterable[float] = "auto"
    difference: bool = False
    max_difference: float | None = None
    overlay: bool = True
    bits: int = 8
    fps: float = 25
    overwrite: bool = False


class ExportJob:
    """The export of `recording` of `store` to the path `to`, with `options`."""

    def __init__(self, store: Store, recording: str, to: str | os.PathLike[str], options: ExportOptions) -> None:
        self._options = options
        references = [OutputReference.parse(name) for name in parse_names(options.outputs)]
        resolved = resolve_references(references, store, recording)
        self._readers = readers = [output.reader for output in resolved]
        # Outputs of different runs are compared only where all have an item, so that no offset passes for an error.
        is_aligned = options.difference or len({(output.store, output.recording) for output in resolved}) > 1
        self._region = find_common_region(readers) if is_aligned else None
        self._differences = _build_differences([*map(self._crop, readers)], options)
        readouts = find_common_readouts(readers) if is_aligned else selection.get_coarsest_readouts(readers)

        self._rate = readers[0].record.rate if options.rate is None else parse_rate(options.rate)
        stop = None if options.stop is None else parse_readouts(options.stop, self._rate)
        start = parse_readouts(options.start or 0, self._rate)
        self.frames = selection.select_frames(readers, readouts, start, stop, options.step)

        stem = "+".join(reference.label for reference in references).replace(":", "-").replace("/", "-")
        stem = f"difference-{stem}" if options.difference else stem
        self.destination = resolve_destination(to, options.format, stem, self.frames, overwrite=options.overwrite)
        self._format = self.destination.suffix[1:]
        check_format(self._format, self._differences or readers, options.bits, options.fps)
        self._camera_file = self._plan_camera_file() if self._format == "dat" else None
        self._white_balance = exposure.parse_white_balance(options.white_balance)
        self._panels = [] if self._format in VALUE_FORMATS else self._build_panels(resolved)
        with self._translate_errors():
            for output in resolved:
                self.destination.check_writable(output.store, output.reader.record.source)

    def write(self, progress: Callable[[int, int], object]) -> ExportResult:
        """Write the files. `progress` is called with the number of frames that are done, and their total."""

        def iterate_readouts() -> Iterator[int]:
            for done_count, readout in enumerate(self.frames):
                progress(done_count, len(self.frames))
                yield readout

        result = ExportResult(self.destination.path, self.frames)
        renderer = None
        if self._panels:
            renderer, result = self._build_renderer(result)
        if message := selection.describe_missing_frames(self.frames, self._readers):
            warnings.warn(message, UnfinishedWarning, stacklevel=3)
        if self._format in VALUE_FORMATS and not self._rate and is_track_table(self._readers[0].series.kind):
            message = f"the column speed is NaN, because the read-out rate is unknown; give {format_parameter('rate')}"
            warnings.warn(message, stacklevel=3)
        with self._translate_errors(), self.destination.open_staging_directory() as directory:
            if renderer:
                self._write_frames(directory, renderer, iterate_readouts())
            elif self._camera_file:
                self._camera_file.write(directory / self.destination.path.name, progress)
            else:
                self._write_values(directory, iterate_readouts())
        return result

    def _plan_camera_file(self) -> CameraFileExport:
        camera_file = CameraFileExport(self._readers[0].output)
        if len(self.frames) != len(self._readers[0].series):
            start, stop, step = map(format_parameter, ("start", "stop", "step"))
            raise ParameterError(f"a .dat export is the camera's whole file; leave {start}, {stop} and {step} out")
        return camera_file

    def _build_panels(self, resolved: list[ResolvedOutput]) -> list[Panel | DifferencePanel]:
        if self._differences:
            return [*map(DifferencePanel, self._differences)]
        panels: list[Panel | DifferencePanel] = []
        for output in resolved:
            background = self._select_background(output)
            panels.append(Panel(self._crop(output.reader), background and self._crop(background), self._rate))
        return panels

    def _crop(self, reader: OutputReader) -> OutputReader:
        return crop_reader(reader, self._region) if self._region else reader

    def _select_background(self, output: ResolvedOutput) -> OutputReader | None:
        """Return the first image of the recording of `output` that fits it and has all the frames committed."""
        if output.reader.series.kind.max_rows or (self._options.overlay and self._options.bits == 8):
            clocks = output.reader.series.readouts, self.frames.requested_readouts
            for image in find_backgrounds(output.reader, output.siblings):
                # With another stride or start, its item at a frame would show an earlier time than that of `output`.
                is_simultaneous = any(is_on_grid(clock, image.series.readouts) for clock in clocks)
                committed = FrameSelection.from_outputs(self.frames.requested_readouts, [image])
                if is_simultaneous and not self.frames.available_indices - committed.available_indices:
                    return image
        return None

    def _build_renderer(self, result: ExportResult) -> tuple[PanelRenderer, ExportResult]:
        """Return the renderer of the panels, and `result` with the settings that affect them."""
        options, readouts = self._options, self.frames.requested_readouts
        output_panels = [panel for panel in self._panels if isinstance(panel, Panel)]
        outputs = [output for panel in output_panels for output in (panel.output, panel.background) if output]
        white_balance = self._white_balance or exposure.estimate_white_balance(outputs, readouts)
        settings = Exposure(
            exposure.estimate_gain(outputs, readouts, white_balance) if options.gain is None else options.gain,
            options.gamma,
            exposure.estimate_max_flow(outputs, readouts) if options.max_flow is None else options.max_flow,
            white_balance,
            exposure.estimate_max_difference(self._differences, readouts)
            if options.max_difference is None
            else options.max_difference,
        )
        renderer = PanelRenderer(self._panels, settings, options.bits)
        if self._format in MAX_FPS and max(renderer.shape) > MAX_FRAME_SIDE:
            raise ParameterError(
                f"the panels are over {MAX_FRAME_SIDE} pixels wide, too wide for video; export fewer outputs"
            )
        kinds = {output.series.kind for output in outputs}
        return renderer, replace(
            result,
            gain=settings.gain if any(kind.name in (IMAGE.name, INTERVALS.name) for kind in kinds) else None,
            max_flow=settings.max_flow if FLOW in kinds else None,
            white_balance=white_balance if any(map(exposure.is_color_image, kinds)) else None,
            max_difference=settings.max_difference if self._differences else None,
        )

    def _write_values(self, directory: Path, readouts: Iterator[int]) -> None:
        file = directory / self.destination.path.name
        output = self._differences[0] if self._differences else self._readers[0]
        match self._format:
            case "npy":
                arrays.write_npy(file, output, readouts, len(self.frames), self._rate)
            case "csv":
                arrays.write_csv(file, self._readers[0], readouts, self._rate)
            case "flo":
                for readout in readouts:
                    arrays.write_flo(directory / self.destination.get_frame_name(readout), output.read_values(readout))

    def _write_frames(self, directory: Path, renderer: PanelRenderer, readouts: Iterator[int]) -> None:
        file, frames, fps = directory / self.destination.path.name, renderer.iter_frames(readouts), self._options.fps
        match self._format:
            case "png":
                files = (directory / self.destination.get_frame_name(readout) for readout in self.frames)
                images.write_pngs(files, frames)
            case "tif":
                images.write_tiff(file, frames, (len(self.frames), *renderer.shape), self._options.bits)
            case "gif":
                samples = map(renderer.render_frame, self.frames.sample_evenly(exposure.SAMPLE_FRAME_COUNT))
                video.write_gif(file, frames, list(samples), fps)
            case "mp4":
                video.write_mp4(file, frames, renderer.shape, fps)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, av.FFmpegError) as error:
            raise StoreError(f"cannot write {self.destination.path}: {error.strerror or error}") from None


def _build_differences(readers: list[OutputReader], options: ExportOptions) -> list[OutputDifference]:
    """Return each of the later `readers` minus the first, if `options` asks for that."""
    if not options.difference:
        if options.max_difference is not None:
            raise ParameterError(f"{format_parameter('max_difference')} needs {format_parameter('difference', True)}")
        return []
    if len(readers) < 2:
        raise ParameterError(
            f"{format_parameter('difference', True)} subtracts the first output from each of the others; "
            "name at least two, as in image,other.zarr:image"
        )
    return [OutputDifference(reader, readers[0]) for reader in readers[1:]]
