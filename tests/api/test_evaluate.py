import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from typer.testing import CliRunner

import spikeline
from spikeline import SpikelineError, evaluate
from spikeline.cli.main import app
from spikeline.learning.evaluation.metrics import perceptual
from spikeline.learning.evaluation.metrics.saliency import SaliencyScores
from tests.support.stride_stages import make_constant_flow

SIZE, GAIN = (48, 32), 0.5
STAGES = """
import numpy as np
from spikeline import FLOW, SALIENCY, SPIKES, ClipStage

class ZeroFlow(ClipStage):
    inputs = {"spikes": SPIKES}
    output = FLOW

    def run(self, readouts, spikes):
        return np.zeros((len(readouts), *spikes.shape, 2))

class SpikeSaliency(ClipStage):
    inputs = {"spikes": SPIKES}
    output = SALIENCY

    def run(self, readouts, spikes):
        return np.concatenate([spikes.between(readout, readout).numpy() for readout in readouts])
"""
GRAPH = """
extends: tfp
stages:
  flow: {type: "stages.py:ZeroFlow", inputs: {spikes: spikes}}
  saliency: {type: "stages.py:SpikeSaliency", inputs: {spikes: spikes}}
save: [image, flow, saliency]
"""


def simulate_scene(out, seed=0):
    spikeline.simulate("scene", out, size=SIZE, length=121, seed=seed, speed=0.1, light=GAIN)


def compute_scores(*subjects, **options):
    rows = evaluate(subjects, executor="local", **options).rows
    return {row.output: row.overall_means.get_means() for row in rows}


@pytest.fixture(scope="module")
def scene_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("evaluate")
    (directory / "stages.py").write_text(STAGES)
    (directory / "all.yaml").write_text(GRAPH)
    simulate_scene(directory / "scene.dat")
    spikeline.run(directory / "all.yaml", directory / "scene.dat", directory / "run.zarr", size=SIZE, executor="local")
    return directory


@pytest.fixture
def reds(scene_directory, tmp_path):
    """A REDS directory with one image: read-out 60 of the scene, which is key 51 after 10 read-outs are dropped."""
    for name in ("input", "gt"):
        (tmp_path / "reds" / name).mkdir(parents=True)
    (tmp_path / "reds/input/a_key_id51.dat").write_bytes(
        (scene_directory / "scene.dat").read_bytes()[10 * 48 * 32 // 8 :]
    )
    truth = (
        spikeline.open_run(scene_directory / "scene.truth.zarr")["scene"]["true_image"].sel(readout=60).values / GAIN
    )
    Image.fromarray((truth * 255).round().astype(np.uint8)).save(tmp_path / "reds/gt/a_key_id51.png")
    return tmp_path / "reds"


def test_store_and_graph_scores_match_reference_metrics(scene_directory):
    run, truth = (spikeline.open_run(scene_directory / name)["scene"] for name in ("run.zarr", "scene.truth.zarr"))
    pairs = list(zip(truth["true_image"].values / GAIN, (run["image"].values / GAIN).clip(0, 1), strict=True))
    expected = {
        "image": {
            "psnr": np.mean([peak_signal_noise_ratio(*pair, data_range=1) for pair in pairs]),
            "ssim": np.mean([structural_similarity(*pair, data_range=1) for pair in pairs]),
        },
        "flow": {"end_point_error": np.linalg.norm(truth["true_flow"].values[1:], axis=-1).mean()},
        "saliency": SaliencyScores().add_maps(run["saliency"].values, truth["true_saliency"].values > 0.5).get_means(),
    }
    for subject, truth_name in (("run.zarr", "scene.truth.zarr"), ("all.yaml", "scene.dat")):
        actual = compute_scores(scene_directory / subject, truth=scene_directory / truth_name)
        assert actual == {name: pytest.approx(values, abs=1e-4) for name, values in expected.items()}


def test_simulated_store_provides_its_own_ground_truth(scene_directory, tmp_path):
    store = tmp_path / "both.zarr"
    simulate_scene(store)
    with pytest.raises(SpikelineError, match="run a graph into it first"):
        compute_scores(store)
    spikeline.run("tfp", store, store, executor="local")
    assert (
        compute_scores(store)
        == compute_scores("tfp", truth=store)
        == compute_scores("tfp", truth=scene_directory / "scene.dat")
    )


def test_reds_layouts_are_scored_at_the_key_readout(scene_directory, reds):
    truth = np.asarray(Image.open(reds / "gt/a_key_id51.png")) / 255
    image = spikeline.open_run(scene_directory / "run.zarr")["scene"]["image"].sel(readout=60).values
    expected = peak_signal_noise_ratio(truth, (image / GAIN).clip(0, 1), data_range=1)
    assert compute_scores("tfp", truth=reds, gain=GAIN)["image"]["psnr"] == pytest.approx(expected, abs=1e-4)
    shutil.copy(reds / "gt/a_key_id51.png", reds / "input")
    assert compute_scores("tfp", truth=reds / "input", gain=GAIN)["image"]["psnr"] == pytest.approx(expected, abs=1e-4)


def test_store_misaligned_with_key_readout_reports_required_start(reds, tmp_path):
    spikeline.run("tfp", reds / "input", tmp_path / "run.zarr", size=SIZE, executor="local")
    with pytest.raises(SpikelineError, match="`start=10`"):
        compute_scores(tmp_path / "run.zarr", truth=reds)


def test_svs_sequences_are_scored_at_the_middle_readout(scene_directory, tmp_path):
    """Each mask equals the middle read-out, and both sequences use the same file name."""
    frames = np.unpackbits(np.fromfile(scene_directory / "scene.dat", np.uint8), bitorder="little").reshape(-1, 32, 48)
    for sequence, spikes in (("a", frames[:96]), ("b", frames[24:120])):
        for name in ("spike_numpy", "label"):
            (tmp_path / sequence / name).mkdir(parents=True)
        np.save(tmp_path / sequence / "spike_numpy/0.npy", np.packbits(spikes, axis=0, bitorder="little"))
        Image.fromarray(spikes[48] * 255).save(tmp_path / sequence / "label/0.png")
    (row,) = evaluate([scene_directory / "all.yaml"], tmp_path, executor="local").rows
    assert len(row.scores_by_recording) == row.overall_means.item_count == 2
    assert row.overall_means.get_means() == pytest.approx({"mae": 0, "max_f": 1, "mean_f": 1, "s_measure": 1})


def test_command_prints_protocol_and_keeps_existing_json_file(scene_directory, tmp_path):
    file = tmp_path / "scores.json"
    arguments = [
        "evaluate",
        "tfp",
        str(scene_directory / "run.zarr"),
        "--truth",
        str(scene_directory / "scene.dat"),
        "--json",
        str(file),
    ]
    printed = CliRunner().invoke(app, [*arguments, "--executor", "local", "--out", str(tmp_path)]).stdout
    written = json.loads(file.read_text())
    first = written["results"][0]
    assert f"{first['scores']['psnr']:.2f}" in printed
    assert "divided by the gain (0.5)" in printed
    assert all(line in printed for line in written["protocol"])
    assert first["recordings"]["scene"]["recipe"]["image.window"] == 41
    assert len(spikeline.open_run(tmp_path / "tfp")["scene"]["image"]) == first["items"] == 5
    assert "--overwrite" in str(CliRunner().invoke(app, arguments).exception)
    assert json.loads(file.read_text()) == written


def test_ground_truth_of_other_spikes_is_rejected(scene_directory, tmp_path):
    simulate_scene(tmp_path / "scene.dat", seed=1)
    with pytest.raises(SpikelineError, match="whose spikes are not"):
        compute_scores(scene_directory / "run.zarr", truth=tmp_path / "scene.dat")


@pytest.mark.parametrize(
    ("subject", "options", "message"),
    [
        ("tfp", {}, "give `truth`"),
        ("tpf", {"truth": "reds"}, "unknown graph 'tpf'"),
        ("flow", {"truth": "reds"}, "the truth has only image"),
        ("tfp", {"truth": "nowhere"}, "does not exist"),
        ("tfp", {"truth": "reds/gt"}, "holds no truth"),
        ("tfp", {"truth": "reds", "gain": 0}, "must be above 0"),
        ("tfp", {"truth": "reds", "perceptual": ["lpip"]}, "did you mean 'lpips'"),
        ("nothing.zarr", {"truth": "reds"}, "does not exist"),
    ],
)
def test_invalid_arguments_are_rejected(reds, monkeypatch, subject, options, message):
    monkeypatch.chdir(reds.parent)
    with pytest.raises(SpikelineError, match=message):
        compute_scores(subject, **options)


def test_perceptual_metrics_receive_the_normalized_images(scene_directory, monkeypatch):
    """The models are downloads, so fakes replace them and expose their inputs."""
    monkeypatch.setitem(sys.modules, "piq", None)
    with pytest.raises(SpikelineError, match=r"spikeline\[perceptual\]"):
        compute_scores(scene_directory / "run.zarr", perceptual=["brisque"])
    monkeypatch.setattr(perceptual, "_load_niqe", lambda: lambda image: image.mean())
    monkeypatch.setattr(perceptual, "_load_lpips", lambda: lambda a, b: -10 * (a - b).square().mean().log10())
    actual = compute_scores(
        scene_directory / "run.zarr", truth=scene_directory / "scene.dat", perceptual=["lpips", "niqe"]
    )["image"]
    assert actual["lpips"] == pytest.approx(actual["psnr"], abs=1e-3)
    assert compute_scores(scene_directory / "run.zarr", gain=GAIN, perceptual=["niqe"]) == {
        "image": {"niqe": actual["niqe"]}
    }
    with pytest.raises(SpikelineError, match="holds no truth"):
        compute_scores(scene_directory / "run.zarr", perceptual=["lpips"])
    assert compute_scores(np.full((2, 8, 8), 51, np.uint8), perceptual="niqe")["image"]["niqe"] == pytest.approx(0.2)


def test_color_graph_is_scored_over_all_components(tmp_path):
    spikeline.simulate("scene", tmp_path / "scene.zarr", size=SIZE, length=81, light=GAIN, bayer="GRBG")
    actual = compute_scores("tfp", truth=tmp_path / "scene.zarr", out=tmp_path)["image"]
    images, targets = (
        (spikeline.open_run(tmp_path / store)["scene"][name].values.astype(float) / GAIN).clip(0, 1)
        for store, name in (("tfp", "image"), ("scene.zarr", "true_image"))
    )
    assert images.shape == (3, 32, 48, 3)
    pairs = list(zip(images, targets, strict=True))
    expected = {
        "psnr": np.mean([peak_signal_noise_ratio(*pair, data_range=1) for pair in pairs]),
        "ssim": np.mean([structural_similarity(*pair, data_range=1, channel_axis=2) for pair in pairs]),
    }
    assert actual == pytest.approx(expected, rel=1e-5)
    for array in (images, images.transpose(0, 3, 1, 2)):
        assert compute_scores(array, truth=tmp_path / "scene.zarr")["image"] == pytest.approx(expected, rel=1e-5)
    spikeline.export(tmp_path / "tfp", "image", tmp_path / "png", gain=1 / GAIN, white_balance="none")
    assert compute_scores(tmp_path / "png", truth=tmp_path / "scene.zarr")["image"] == pytest.approx(expected, rel=5e-3)
    with pytest.raises(SpikelineError, match="not both gray or both RGB; run with `bayer='GRBG'`"):
        compute_scores("tfp", truth=tmp_path / "scene.zarr", bayer="none")


def test_exported_images_and_arrays_get_the_scores_of_their_store(scene_directory, tmp_path):
    store, truth = scene_directory / "run.zarr", scene_directory / "scene.dat"
    expected = pytest.approx(compute_scores(store, truth=truth)["image"], rel=1e-4)
    spikeline.export(store, "image", tmp_path / "method/scene", gain=1 / GAIN, bits=16)
    spikeline.export(store, "image", tmp_path / "rates.npy")
    for subject in (tmp_path / "method", tmp_path / "method/scene", np.load(tmp_path / "rates.npy") / GAIN):
        assert compute_scores(subject, truth=truth)["image"] == expected
    assert compute_scores(tmp_path / "rates.npy", truth=truth, white=GAIN)["image"] == expected
    assert "is 0.50 times as bright as the truth" in str(evaluate(tmp_path / "rates.npy", truth))

    files = sorted((tmp_path / "method/scene").iterdir())
    files[0].rename(tmp_path / "first.png")
    assert "lacks 1 of the truth's 5 images" in str(evaluate(tmp_path / "method", truth))
    for index, file in enumerate(files[1:], 9):  # 10.png follows 9.png
        file.rename(file.with_name(f"{index}.png"))
    with pytest.raises(SpikelineError, match="holds 4 images, and the truth of scene has 5, at read-outs 20 to 100"):
        evaluate(tmp_path / "method", truth)
    (tmp_path / "first.png").rename(tmp_path / "method/scene/8.png")
    assert compute_scores(tmp_path / "method", truth=truth)["image"] == expected


def test_images_are_matched_to_recordings_by_name_and_arrays_by_order(reds, tmp_path):
    shutil.copy(reds / "input/a_key_id51.dat", reds / "input/b_key_id51.dat")
    first = np.asarray(Image.open(reds / "gt/a_key_id51.png"))
    Image.fromarray(255 - first).save(reds / "gt/b_key_id51.png")
    assert compute_scores(np.stack([first, 255 - first]), truth=reds)["image"]["psnr"] == 100
    (tmp_path / "method").mkdir()
    Image.fromarray(255 - first).convert("RGB").save(tmp_path / "method/0.png")
    with pytest.raises(SpikelineError, match=r"nothing named after a recording.*a_key_id51\.png"):
        evaluate(tmp_path / "method", reds)
    (tmp_path / "method/0.png").rename(tmp_path / "method/b_key_id51.png")
    result = CliRunner().invoke(app, ["evaluate", str(tmp_path / "method"), "--truth", str(reds)])
    assert "| 100.00 |" in result.stdout
    assert "lacks 1 of the truth's 2 images" in result.stdout
    np.save(tmp_path / "method/b_key_id51.npy", first)
    with pytest.raises(SpikelineError, match="both named after"):
        evaluate(tmp_path / "method", reds)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((32, 40)), "is 40x32, but its ground truth is 48x32"),
        (np.zeros((2, 32, 48)), "holds 2 images"),
        (np.zeros((1, 32, 48, 2)), "has the shape"),
        (np.zeros((0, 32, 48)), "has the shape"),
        (np.zeros((32, 48), np.int64), "has the dtype int64"),
        (np.full((32, 48), np.nan), "contains NaN"),
        (np.array([{}]), "as an array of numbers"),
    ],
)
def test_invalid_array_is_rejected(reds, tmp_path, array, message):
    np.save(tmp_path / "result.npy", array)
    with pytest.raises(SpikelineError, match=message):
        evaluate(tmp_path / "result.npy", reds)


def test_reds_psnr_of_tfp_matches_reference_and_maf_gains_4_db(shared):
    rows = evaluate(["tfp", "maf"], shared / "data/reds", executor="local").rows
    tfp, maf = ({name[:9]: entry["scores"]["psnr"] for name, entry in row.scores_by_recording.items()} for row in rows)
    assert (tfp["200_part1"], tfp["203_part1"]) == pytest.approx((31.60, 23.49), abs=0.01)
    assert len(maf) == 3
    assert all(maf[clip] >= tfp[clip] + 4 for clip in tfp)


def test_single_subject_is_accepted_and_json_file_is_written(scene_directory, tmp_path):
    file, truth = tmp_path / "scores.json", scene_directory / "scene.dat"
    evaluation = evaluate(scene_directory / "all.yaml", truth, json=file, save="image,flow", executor="local")
    assert [row.output for row in evaluation.rows] == ["image", "flow"]
    assert file.read_text() == evaluation.to_json()
    with pytest.raises(spikeline.OutputExistsError, match="`overwrite=True`"):
        evaluate("tfp", truth, json=file)


def test_each_dict_graph_gets_its_own_row(scene_directory):
    graphs = [{"extends": "tfp"}, {"extends": "tfi"}]
    rows = evaluate(graphs, scene_directory / "scene.dat", executor="local").rows
    assert [row.subject for row in rows] == ["graph0", "graph1"]
    assert rows[0].overall_means.get_means() != rows[1].overall_means.get_means()


def test_a_crop_and_a_stride_are_scored_on_their_part_of_the_truth(scene_directory, tmp_path):
    graph, scene = scene_directory / "all.yaml", scene_directory / "scene.dat"
    truth = spikeline.open_run(scene_directory / "scene.truth.zarr")["scene"]
    region = {"readout": [1, 3], "y": slice(5, 25), "x": slice(11, 41)}  # read-outs 40 and 80
    image = spikeline.open_run(scene_directory / "run.zarr")["scene"]["image"].isel(region).values
    pairs = zip(truth["true_image"].isel(region).values / GAIN, (image / GAIN).clip(0, 1), strict=True)
    spikeline.run(graph, scene, tmp_path / "run", size=SIZE, start=12, stride=8, crop=(11, 5, 30, 20))
    scores = compute_scores(tmp_path / "run", truth=scene)
    assert scores["image"]["psnr"] == pytest.approx(np.mean([peak_signal_noise_ratio(*p, data_range=1) for p in pairs]))

    stages = {"flow": {"type": make_constant_flow, "inputs": {"spikes": "spikes"}}}
    constant_flow = {"extends": "tfp", "stages": stages, "save": ["flow"]}
    default, strided = (compute_scores(constant_flow, truth=scene, stride=stride)["flow"] for stride in (20, 5))
    assert strided == default
