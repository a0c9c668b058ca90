"""Outputs of several stores, differences, and exports of every recording."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from spikeline import SpikelineError, UnfinishedWarning, export, export_recordings
from spikeline.cli.main import app
from spikeline.core.series import FLOW, IMAGE, Series
from spikeline.storage.exports.alignment import find_common_readouts
from spikeline.storage.exports.colormaps import DIFFERENCE_COLORS, colorize_difference
from spikeline.storage.exports.panels import PANEL_SPACING
from spikeline.storage.exports.references import OutputReference, resolve_references
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.store import Store
from tests.storage.exports.test_export import export_frames, read_pngs
from tests.support.recordings import make_spikes, run_pipeline, snapshot_store_files, write_dat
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

IMAGES = OUTPUT_VALUES["image"]
IMAGE_SERIES = Series(IMAGE, READOUTS, HEIGHT, WIDTH)


def write_values(root, values, series=IMAGE_SERIES, **options):
    commit_items(create_output(root, series.kind.name, series, **options), values, range(len(series)))
    return root


@pytest.fixture
def cropped_store(tmp_path):
    """Every other image from read-out 40, brighter by 0.1, in the crop 10,5,20,15."""
    series = Series(IMAGE, READOUTS[1::2], 15, 20, (10, 5))
    return write_values(tmp_path / "crop.zarr", IMAGES[1::2, 5:20, 10:30] + 0.1, series)


@pytest.mark.parametrize(
    ("text", "expected", "label"),
    [
        ("image", (None, None), "image"),
        ("/a/b.zarr:image", ("/a/b.zarr", None), "b.zarr:image"),
        ("/a:1/b.zarr/:take 2/image", ("/a:1/b.zarr", "take 2"), "b.zarr:take 2/image"),
        ("s3://key:secret@bucket/b.zarr:image", ("s3://bucket/b.zarr", None), "b.zarr:image"),
        ("http://127.0.0.1:8000/b.zarr:car/image", ("http://127.0.0.1:8000/b.zarr", "car"), "b.zarr:car/image"),
    ],
)
def test_reference_syntax(text, expected, label):
    reference = OutputReference.parse(text)
    assert (reference.store and str(reference.store), reference.recording, reference.label) == (*expected, label)


def test_common_readouts_equal_set_intersection():
    clocks = [range(start, stop, step) for start, stop, step in product((0, 20, 30), (25, 200), (1, 20, 30, 7))]
    for pair in product(filter(None, clocks), repeat=2):
        outputs = [
            SimpleNamespace(name="", record=SimpleNamespace(rate=None), series=SimpleNamespace(readouts=clock))
            for clock in pair
        ]
        if expected := sorted({*pair[0]} & {*pair[1]}):
            assert list(find_common_readouts(outputs)) == expected
        else:
            with pytest.raises(SpikelineError, match="no read-out in common"):
                find_common_readouts(outputs)


def test_panels_of_two_stores_show_common_readouts_and_pixels(store, cropped_store, tmp_path):
    result = export(store, ["image", f"{cropped_store}:image"], tmp_path / "frames", gain=1)
    assert list(result.readouts) == list(READOUTS[1::2])
    assert (tmp_path / "frames/image+crop.zarr-image_0000000040.png").exists()
    panels, expected = read_pngs(tmp_path / "frames")[:, -15:], IMAGES[1::2, 5:20, 10:30]
    assert np.abs(panels[..., :20] - expected * 255).max() < 0.51
    assert np.abs(panels[..., 24:] - (expected + 0.1) * 255).max() < 0.51


def test_saliency_is_drawn_over_the_image_of_its_own_store(store, tmp_path):
    other = write_values(write_store(tmp_path / "other", ["saliency"]), IMAGES * 0)
    frames = export_frames(store, f"image,{other}:saliency", tmp_path / "frames")
    assert not frames[:, -HEIGHT:, 56 : 56 + 26].any()


def test_difference_is_later_output_minus_first(store, cropped_store, tmp_path):
    export(store, f"image,{cropped_store}:image", tmp_path / "a.npy", difference=True)
    np.testing.assert_allclose(np.load(tmp_path / "a.npy"), np.full((6, 15, 20), 0.1), atol=2e-5)
    result = export(store, f"{cropped_store}:image,image", tmp_path / "auto", difference=True)
    assert (result.max_difference, result.gain) == (0.1, None)
    assert (read_pngs(tmp_path / "auto") == DIFFERENCE_COLORS[0]).all()
    frames = export_frames(
        store, f"image,{cropped_store}:image", tmp_path / "half", difference=True, max_difference=0.2
    )
    assert np.abs(frames - DIFFERENCE_COLORS[3]).max() <= 1


def test_difference_of_equal_outputs_is_white(store, tmp_path):
    for name in ("image", "flow", "saliency"):
        assert (export_frames(store, [name, name], tmp_path / name, difference=True) == 255).all()


def test_difference_of_flows_is_on_the_color_wheel(store, tmp_path):
    other = write_values(tmp_path / "other", OUTPUT_VALUES["flow"] + [0.5, 0], replace(IMAGE_SERIES, kind=FLOW))
    assert export(store, f"flow,{other}:flow", tmp_path / "frames", difference=True).max_difference == 0.5
    assert (read_pngs(tmp_path / "frames") == (255, 0, 0)).all()


def test_color_difference_shows_channel_of_largest_magnitude():
    colors = colorize_difference(np.array([[[1, -0.5, -0.5], [0.2, 0.3, -9]]]), 1)
    assert colors[0].tolist() == [list(DIFFERENCE_COLORS[-1]), list(DIFFERENCE_COLORS[0])]


@pytest.mark.parametrize(
    ("changes", "options", "outputs", "message"),
    [
        ({"readouts": range(30, 260, 20)}, {}, "image,{}:image", "no read-out in common.*30 to 250, every 20"),
        ({}, {"rate": 40_000}, "image,{}:image", "read-outs per second"),
        ({}, {"recording": "take"}, "image,{}:image", "no recording 'clip'; name one as in other:take/OUTPUT"),
        ({"height": 17}, {}, "image,{}:image", "no pixels in common, being 51x35 and 51x17"),
        ({"offset": (60, 0)}, {}, "image,{}:image", "no pixels in common"),
        ({"kind": FLOW, "readouts": READOUTS[::2]}, {}, "flow,{}:flow", "strides are 20 and 40"),
        ({}, {}, "saliency,{}:image", "two gray images"),
        ({}, {}, "image,{}:imag", "did you mean 'image'.*other/clip"),
        ({}, {}, "image,{}-missing:image", "does not exist"),
        ({}, {}, "image,{}", "names no output"),
        ({}, {}, "image", "at least two"),
    ],
)
def test_invalid_comparison_raises_and_writes_nothing(store, tmp_path, changes, options, outputs, message):
    series = replace(IMAGE_SERIES, **changes)
    other = write_values(tmp_path / "other", np.zeros((len(series), *series.item_shape)), series, **options)
    with pytest.raises(SpikelineError, match=message):
        export(store, outputs.format(other), tmp_path / "a.mp4", difference=True)
    assert list(tmp_path.iterdir()) == [other]


def test_reference_may_name_another_recording(store, tmp_path):
    other = write_values(tmp_path / "other", IMAGES / 2, recording="take")
    export(store, f"{other}:take/image,image", tmp_path / "a.npy", difference=True)
    np.testing.assert_allclose(np.load(tmp_path / "a.npy"), IMAGES / 2, atol=2e-5)
    with pytest.raises(SpikelineError, match="inside the store"):
        export(store, f"image,{other}:take/image", other / "a.mp4")


def test_labels_distinguish_stores_of_one_name(store, tmp_path):
    first, second = (write_values(tmp_path / name / "out", IMAGES) for name in "ab")
    references = [*map(OutputReference.parse, ["image", f"{second}:clip/image", f"{store}:flow"])]
    outputs = resolve_references(references, Store(Location.from_path(first)), "clip")
    assert [output.reader.name for output in outputs] == ["a/out:image", "b/out:clip/image", f"{store.name}:flow"]


def test_binned_output_is_not_subtracted_from_a_crop(cropped_store, tmp_path):
    series = replace(IMAGE_SERIES, height=HEIGHT // 2, width=WIDTH // 2)
    output = create_output(tmp_path / "binned", "image", series)
    recipe = {"source.width": WIDTH, "source.height": HEIGHT, "image.(code)": "Bin", "image.pixels": 2}
    output.record = replace(output.record, recipe=recipe)
    commit_items(output, IMAGES[:, 1::2, 1::2], range(len(series)))
    with pytest.raises(SpikelineError, match="25x17 of the region 0,0,50,34 and 20x15 of the region 10,5,20,15"):
        export(tmp_path / "binned", f"image,{cropped_store}:image", tmp_path / "a.npy", difference=True)
    export(tmp_path / "binned", "image,image", tmp_path / "a.npy", difference=True)
    assert not np.load(tmp_path / "a.npy").any()


@pytest.fixture
def batch_store(tmp_path):
    write_values(tmp_path / "batch", IMAGES, recording="one")
    return write_values(tmp_path / "batch", IMAGES / 2, recording="two {x}")


def test_every_recording_is_exported_and_incomplete_ones_are_skipped(batch_store, tmp_path):
    write_output(batch_store, "flow", recording="flow only")
    write_output(batch_store, "image", range(0), recording="started")
    progress_calls = []
    with pytest.warns(UnfinishedWarning, match="skipped (flow only|started)") as warnings:
        results = export_recordings(
            batch_store,
            "image",
            tmp_path / "{recording}.npy",
            step=2,
            progress=lambda *call: progress_calls.append(call),
        )
    assert (len(warnings), list(results)) == (2, ["one", "two {x}"])
    assert progress_calls == [(index, 12) for index in range(12)]
    np.testing.assert_allclose(np.load(tmp_path / "two {x}.npy"), IMAGES[::2] / 2, atol=1e-5)


def test_every_destination_is_checked_before_the_first_is_written(batch_store, tmp_path):
    (tmp_path / "two {x}.gif").write_text("user data")
    before = snapshot_store_files(tmp_path)
    for outputs, to, message in [
        ("image", "{recording}.gif", "overwrite=True"),
        ("image", "all.gif", "must contain"),
        ("image", "{recording}/../all.npy", "the same path"),
        ("imag", "{recording}.mp4", "did you mean"),
    ]:
        with pytest.raises(SpikelineError, match=message):
            export_recordings(batch_store, outputs, tmp_path / to)
    assert snapshot_store_files(tmp_path) == before


def test_command_exports_all_recordings_or_the_named_one(batch_store, tmp_path):
    arguments = ["export", str(batch_store), f"image,{batch_store}:one/image", "--difference", "--to"]
    lines = CliRunner().invoke(app, [*arguments, f"{tmp_path}/{{recording}}.tif"]).stdout.splitlines()
    assert [line.rpartition("max-difference ")[2][:3] for line in lines] == ["0.0", "0.2"]
    CliRunner().invoke(app, [*arguments, f"{tmp_path}/{{recording}}.gif", "--recording", "one"])
    assert sorted(file.name for file in tmp_path.glob("*.?if")) == ["one.gif", "one.tif", "two {x}.tif"]


def test_dot_in_a_recording_name_does_not_select_the_format(tmp_path):
    for name in ("0.5lux", "clip.mp4"):
        write_values(tmp_path / "batch", IMAGES, recording=name)
    results = export_recordings(tmp_path / "batch", "image", tmp_path / "frames/{recording}", stop=21)
    assert [[file.name for file in result.path.iterdir()] for result in results.values()] == [
        ["image_0000000020.png"]
    ] * 2


def test_several_differences_are_cut_to_the_pixels_that_all_outputs_share(store, cropped_store, tmp_path):
    frames = export_frames(store, f"image,image,{cropped_store}:image", tmp_path / "frames", difference=True)
    assert frames.shape[2] == 20 + PANEL_SPACING + 20


def test_different_recordings_with_one_name_are_compared_only_by_name(tmp_path):
    for name, seed in (("first", 0), ("copy", 0), ("other", 1)):
        run_pipeline("tfp", write_dat(tmp_path / name / "clip.dat", make_spikes(seed=seed)), tmp_path / f"{name}.zarr")

    def export_difference(reference):
        file = tmp_path / f"{reference.partition('.')[0]}.npy"
        export(tmp_path / "first.zarr", ["image", f"{tmp_path}/{reference}"], file, difference=True)
        return np.load(file)

    assert not export_difference("copy.zarr:image").any()
    with pytest.raises(SpikelineError, match=r"different recordings under the name 'clip'.*other\.zarr:clip/OUTPUT"):
        export_difference("other.zarr:image")
    assert export_difference("other.zarr:clip/image").any()
