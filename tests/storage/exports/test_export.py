import csv
import struct
import tracemalloc

import av
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageSequence

import spikeline
from spikeline import SpikelineError, export
from spikeline.core.series import IMAGE, Series
from spikeline.storage.exports.colormaps import colorize_flow
from spikeline.storage.store.output_reader import UnfinishedWarning
from tests.support.recordings import run_command, snapshot_store_files
from tests.support.stores import (
    HEIGHT,
    OUTPUT_VALUES,
    READOUTS,
    WIDTH,
    commit_items,
    create_output,
    write_output,
    write_store,
)

pytestmark = pytest.mark.filterwarnings("error")


def read_pngs(directory):
    return np.stack([np.asarray(Image.open(file)) for file in sorted(directory.glob("*.png"))]).astype(int)


def export_frames(store, outputs, directory, **options):
    export(store, outputs, directory, **options)
    return read_pngs(directory)


@pytest.mark.parametrize("bits", [8, 16])
def test_png_and_tiff_follow_gain_and_gamma(store, tmp_path, bits):
    images = export_frames(store, "image", tmp_path, gain=2.5, gamma=2, bits=bits)
    expected = (np.rint(OUTPUT_VALUES["image"] * 65534) / 65534 * 2.5).clip(0, 1) ** 0.5 * (2**bits - 1)
    assert np.abs(images - expected).max() <= 0.51
    export(store, "image", tmp_path / "stack.TIFF", gain=2.5, gamma=2, bits=bits)
    assert np.array_equal(tifffile.imread(tmp_path / "stack.TIFF"), images)


@pytest.mark.parametrize("frame_count", [1, 3, 4])
@pytest.mark.parametrize("name", ["image", "flow"])
def test_tiff_has_one_page_per_frame(store, tmp_path, name, frame_count):
    export(store, name, tmp_path / "a.tif", stop=20 * frame_count + 1)
    with Image.open(tmp_path / "a.tif") as stack:
        assert (stack.n_frames, stack.size, stack.mode) == (
            frame_count,
            (WIDTH, HEIGHT),
            "L" if name == "image" else "RGB",
        )


def test_exposure_is_automatic_constant_and_repeatable(store, tmp_path):
    result = export(store, "image", tmp_path / "auto")
    images = read_pngs(tmp_path / "auto")
    assert result.gain == pytest.approx(1 / np.percentile(OUTPUT_VALUES["image"], 99.5), rel=0.02)
    assert np.abs(images - (OUTPUT_VALUES["image"] * result.gain).clip(0, 1) * 255).max() < 0.52
    assert np.array_equal(export_frames(store, "image", tmp_path / "explicit", gain=result.gain), images)


def test_exposure_is_robust_to_hot_pixels_and_black_frames(tmp_path):
    dim = np.full((2, 40, 40), 0.05)
    dim[:, 3, 3:6] = 1
    for name, values in {"dim": dim, "black": dim * 0}.items():
        commit_items(create_output(tmp_path / "s", name, Series(IMAGE, range(2), 40, 40)), values, range(2))
    assert export(tmp_path / "s", "dim", tmp_path / "dim").gain == 20
    assert not export_frames(tmp_path / "s", "black", tmp_path / "black").any()


@pytest.mark.parametrize("outputs", ["image", "flow", "image,flow,saliency"])
def test_mp4_frames_match_png_frames(store, tmp_path, outputs):
    expected = export_frames(store, outputs, tmp_path)
    export(store, outputs, tmp_path / "a.mp4", fps=30)
    with av.open(tmp_path / "a.mp4") as video:
        stream = video.streams.video[0]
        assert (stream.cctx.name, stream.cctx.pix_fmt, stream.average_rate) == ("h264", "yuv420p", 30)
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode()])
    count, height, width = expected.shape[:3]
    assert frames.shape == (count, height + 1, width + 1, 3)
    assert np.abs(frames[:, :-1, :-1] - expected.reshape(count, height, width, -1)).mean() < 3.5
    data = (tmp_path / "a.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")


@pytest.mark.parametrize(("outputs", "max_error"), [("image", 0), ("saliency", 4), ("image,flow", 6)])
def test_gif_frames_match_png_frames(store, tmp_path, outputs, max_error):
    expected = export_frames(store, outputs, tmp_path)
    export(store, outputs, tmp_path / "a.gif", fps=10)
    with Image.open(tmp_path / "a.gif") as gif:
        assert (gif.info["duration"], gif.info["loop"]) == (100, 0)
        frames = [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
    assert np.abs(frames - expected.reshape(*expected.shape[:3], -1)).mean() <= max_error


def test_flow_colors_match_middlebury_wheel():
    flow = np.array([[[0, 0], [2, 0], [0, 2], [-2, 0], [0, -2], [1, 0], [900, 0], [np.nan, 0], [np.inf, 0]]], "f2")
    white, red = (255, 255, 255), (255, 0, 0)
    expected = [white, red, (255, 229, 0), (0, 209, 255), (88, 0, 255), (255, 127, 127), red, white, red]
    assert np.abs(colorize_flow(flow, 2)[0] - np.array(expected)).max() <= 1


def test_saliency_is_overlay_or_gray_map(store, tmp_path):
    image = export_frames(store, "image", tmp_path / "image")
    overlay = export_frames(store, "saliency", tmp_path / "overlay")
    assert (overlay[:, :, :26] == image[:, :, :26, None]).all()
    assert (overlay[:, :, 26:, 0] - overlay[:, :, 26:, 2] > 100).all()
    assert np.array_equal(
        export_frames(store, "saliency", tmp_path / "map", overlay=False, gain=0.1), OUTPUT_VALUES["saliency"] * 255
    )


def test_unfinished_background_does_not_truncate_saliency(tmp_path):
    write_output(tmp_path / "s", "saliency")
    write_output(tmp_path / "s", "image", range(2))
    assert np.array_equal(export_frames(tmp_path / "s", "saliency", tmp_path / "map"), OUTPUT_VALUES["saliency"] * 255)


def test_panels_are_labeled_and_show_one_readout(store, tmp_path):
    frames = export_frames(store, "spikes, image,intervals", tmp_path / "panels", gain=2)
    header, (spikes, image, intervals) = frames[:, :-HEIGHT], np.split(frames[:, -HEIGHT:], [56, 112], axis=2)
    assert np.array_equal(spikes[..., :WIDTH], OUTPUT_VALUES["spikes"][READOUTS] * 255)
    assert np.array_equal(image[..., :WIDTH], export_frames(store, "image", tmp_path / "alone", gain=2))
    assert np.abs(intervals - 510 / OUTPUT_VALUES["intervals"][READOUTS]).max() <= 0.51
    assert all(label.max() > 150 for label in np.split(header[0], [56, 112], axis=1))


@pytest.mark.parametrize("name", OUTPUT_VALUES)
def test_npy_values_equal_open_run(store, tmp_path, name):
    export(store, name, tmp_path / "a.npy")
    saved = np.load(tmp_path / "a.npy")
    np.testing.assert_array_equal(saved, spikeline.open_run(store)["clip"][name].values, strict=True)
    np.testing.assert_allclose(saved, OUTPUT_VALUES[name], atol=1e-5)


def test_flo_files_have_middlebury_layout(store, tmp_path):
    export(store, "flow", tmp_path / "all", format="flo")
    export(store, "flow", tmp_path / "one.flo", start=60, stop=61)
    data = (tmp_path / "all" / "flow_0000000060.flo").read_bytes()
    assert data == b"PIEH" + struct.pack("<ii", WIDTH, HEIGHT) + OUTPUT_VALUES["flow"][2].astype("<f4").tobytes()
    assert data == (tmp_path / "one.flo").read_bytes()


def test_csv_has_a_line_for_each_row_in_use(store, tmp_path):
    export(store, "boxes", tmp_path / "a.csv", stop=41)
    assert list(csv.reader((tmp_path / "a.csv").read_text().splitlines())) == [
        ["readout", "time", "x", "score, raw"],
        ["20", "0.001", "0.0", "0.5"],
        ["40", "0.002", "1.0", "0.5"],
        ["40", "0.002", "7.0", "nan"],
    ]


def test_time_range_and_step_select_frames(store, tmp_path):
    result = export(store, "image", tmp_path / "a.npy", start="2.5ms", stop=220, step=3)
    assert list(result.readouts) == [60, 120, 180]
    np.testing.assert_allclose(np.load(tmp_path / "a.npy"), OUTPUT_VALUES["image"][[2, 5, 8]], atol=1e-5)


def test_time_range_requires_rate(tmp_path):
    store = write_store(tmp_path / "s", ["image"], rate=None)
    with pytest.raises(SpikelineError, match="rate is not known"):
        export(store, "image", tmp_path / "a.npy", start="1s")
    assert list(export(store, "image", tmp_path / "a.npy", start="1s", rate="220").readouts) == [220, 240]


def test_recording_is_required_if_store_has_several(tmp_path):
    write_output(tmp_path / "s", "image", recording="one")
    write_output(tmp_path / "s", "saliency", name="image", recording="двa 2")
    with pytest.raises(SpikelineError, match="`recording`: one, двa 2"):
        export(tmp_path / "s", "image", tmp_path / "a.npy")
    export(tmp_path / "s", "image", tmp_path / "a.npy", recording="двa 2")
    assert np.array_equal(np.load(tmp_path / "a.npy"), OUTPUT_VALUES["saliency"])


def test_warning_names_unfinished_outputs_and_gaps(tmp_path):
    store = write_store(tmp_path / "s", ["flow"])
    write_output(store, "image", range(4), range(8, 10))
    message = r"image is unfinished \(6 of 12.*6 frames .*image: read-outs 100 to 160, 220 to 240.*jumps over 1 gap"
    with pytest.warns(UnfinishedWarning, match=message):
        assert list(export(store, "flow,image", tmp_path / "a.mp4").readouts) == [20, 40, 60, 80, 180, 200]
    with pytest.raises(SpikelineError, match=r"nothing to export: .*100 to 140"):
        export(store, "image", tmp_path / "b.mp4", start=100, stop=150)
    process = run_command("export", store, "image", "--to", tmp_path / "my film é.gif")
    assert process.returncode == 0
    assert process.stderr.startswith("warning: image is unfinished")
    assert "6 frames to" in process.stdout
    assert "read-outs 20 to 80, 180 to 200, gain" in process.stdout


@pytest.mark.parametrize(
    ("outputs", "to", "options", "message"),
    [
        ("imag", "a.mp4", {}, "did you mean 'image'"),
        ("image", "a.mp4", {"recording": ".."}, "unknown recording"),
        (",".join(["image"] * 9), "a.mp4", {}, "1 to 8 outputs"),
        ("image", "a.avi", {}, "unknown format 'avi'"),
        ("image", "a.png", {"start": 50}, "holds one frame.*`start=60` `stop=61`"),
        ("image,other.zarr", "a.mp4", {}, "write other.zarr:OUTPUT"),
        ("image", "a.mp4", {"format": "gif"}, "does not match"),
        ("image", "a", {"format": "flo"}, "holds flow"),
        ("image", "a.csv", {}, "holds a table"),
        ("boxes", "a.mp4", {}, "is a table"),
        ("image,flow", "a.npy", {}, "holds one output"),
        ("flow", "a.tif", {"bits": 16}, "one gray output"),
        ("image", "a.tif", {"bits": 12}, "8 or 16"),
        ("image", "a.gif", {"fps": 100}, "`fps`"),
        ("image", "a.mp4", {"gain": 0}, "`gain`"),
        ("image", "a.mp4", {"gamma": float("nan")}, "`gamma`"),
        ("image", "a.mp4", {"step": 0}, "`step`"),
        ("image", "a.mp4", {"start": 241}, "read-outs 20 to 240"),
    ],
)
def test_invalid_arguments_raise_and_write_nothing(store, tmp_path, outputs, to, options, message):
    with pytest.raises(SpikelineError, match=message):
        export(store, outputs, tmp_path / to, **options)
    assert not list(tmp_path.iterdir())


def test_overwrite_is_required_and_replaces_only_earlier_frames(store, tmp_path):
    for name in ("a.npy", "image_1.png"):
        (tmp_path / name).write_text("user data")
    export(store, "image", tmp_path)
    before = snapshot_store_files(tmp_path)
    for to in (tmp_path, tmp_path / "a.npy"):
        with pytest.raises(SpikelineError, match="overwrite=True"):
            export(store, "image", to)
    with pytest.raises(SpikelineError, match="cannot write"):
        export(store, "image", tmp_path / "a.npy" / "b.npy", overwrite=True)
    assert snapshot_store_files(tmp_path) == before
    export(store, "image", tmp_path, stop=21, overwrite=True)
    export(store, "image", tmp_path / "a.npy", overwrite=True)
    assert sorted(snapshot_store_files(tmp_path)) == ["a.npy", "image_0000000020.png", "image_1.png"]
    assert len(np.load(tmp_path / "a.npy")) == len(READOUTS)


def test_file_created_during_export_is_not_replaced(store, tmp_path):
    with pytest.raises(SpikelineError, match="overwrite=True"):
        export(store, "image", tmp_path / "a.npy", progress=lambda *_: (tmp_path / "a.npy").write_text("user data"))
    assert (tmp_path / "a.npy").read_text() == "user data"


def test_neither_the_store_nor_the_recording_is_written(tmp_path):
    (tmp_path / "clip.npy").write_text("spikes")
    store = write_store(tmp_path / "s", ["image"], source=tmp_path / "clip.npy")
    (tmp_path / "link").symlink_to(store)
    before = snapshot_store_files(tmp_path)
    for to in (store, store / "clip" / "a.mp4", tmp_path / "link" / "frames", tmp_path / "clip.npy"):
        with pytest.raises(SpikelineError, match=r"inside the store|the recording itself"):
            export(store, "image", to, overwrite=True)
    assert snapshot_store_files(tmp_path) == before


@pytest.mark.parametrize("to", ["a.mp4", "a.gif", "a.tif", "a.npy", "new/frames"])
def test_interrupted_export_leaves_destination_unchanged(store, tmp_path, to):
    if "." in to:
        (tmp_path / to).write_text("user data")
    before = snapshot_store_files(tmp_path), list(tmp_path.iterdir())

    def interrupt(done_count, total_count):
        if done_count == total_count - 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export(store, "image", tmp_path / to, overwrite=True, progress=interrupt)
    assert (snapshot_store_files(tmp_path), list(tmp_path.iterdir())) == before


def test_error_names_corrupt_chunk(tmp_path):
    store = write_store(tmp_path / "s", ["image"])
    (store / "clip/image/image/c.4.0.0").write_bytes(b"corrupt")
    with pytest.raises(SpikelineError, match=r"c\.4\.0\.0 is truncated"):
        export(store, "image", tmp_path / "a.mp4", gain=1)
    assert list(tmp_path.iterdir()) == [store]


def test_export_memory_is_less_than_output_size(tmp_path):
    series = Series(IMAGE, range(600), 200, 200)
    output = create_output(tmp_path / "s", "image", series, items_per_chunk=10)
    commit_items(output, np.broadcast_to(np.float32(0.5), (600, 200, 200)), range(600))
    for to in ("a.mp4", "a.gif", "a.tif", "a.npy", "frames"):
        export(tmp_path / "s", "image", tmp_path / to, stop=1)  # imports and tables
        tracemalloc.start()
        export(tmp_path / "s", "image", tmp_path / to, overwrite=True)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak_bytes < 600 * 200 * 200 / 3, to
