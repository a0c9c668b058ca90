"""An invalid request raises a short error before any worker starts, and changes no file."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import spikeline
from spikeline import SpikelineError
from spikeline.cli.main import main
from spikeline.pipeline import runner
from spikeline.pipeline.executors import local_resources
from tests.support.recordings import (
    compute_reference_tfp,
    make_spikes,
    read_output,
    run_command,
    run_pipeline,
    snapshot_store_files,
    write_dat,
)
from tests.support.toy_stages import build_graph


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """A function that runs a command line in this process, and returns its exit status or error, and its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def invoke_command(command_line):
        monkeypatch.setattr(sys, "argv", ["spikeline", *command_line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, capsys.readouterr()

    return invoke_command


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tfp absent.dat", "absent.dat does not exist"),
        ("tfp empty.dat", "empty.dat is empty"),
        ("tfp short.dat", "only 40 read-outs, and a clip needs 41"),
        ("tfp clip.dat --start 300", "only 33 read-outs"),
        ("tfp clip.dat --start 400", "--start 400 is outside"),
        ("tfp clip.dat --start 1s", "give --rate"),
        ("tfp clip.dat --rate fast", "the rate 'fast'"),
        ("reconstrct clip.dat", "unknown graph 'reconstrct'; did you mean 'reconstruct'"),
        ("fast clip.dat", "unknown graph 'fast'; did you mean 'reconstruct-fast'"),
        ("absent.yaml clip.dat", "cannot read the graph absent.yaml"),
        ("~graphs/mine.yaml clip.dat", "cannot read the graph ~graphs/mine.yaml"),
        ("tfp clip.dat --set spikes.sensor=~profiles/mine", "~profiles/mine: it does not exist"),
        ("tfp clip.dat --set imag.window=3", "unknown stage 'imag'"),
        ("tfp clip.dat --set image.widow=3", "unknown parameter 'widow'; did you mean 'window'"),
        ("tfp clip.dat --set image.window=4", "must be odd"),
        ("tfp clip.dat --set image.window", "STAGE.PARAM=VALUE"),
        ("tfp clip.dat --save frames", "--save: unknown stage 'frames'"),
        ("full clip.dat --set flow.weights=clip.dat", "not a safetensors file"),
        ("full clip.dat --device cuda", "no CUDA GPU"),
        ("tfp clip.dat --device gpu", "unknown device 'gpu'"),
        ("tfp clip.dat --memory 10MB", "of memory, and the budget is 10 MB"),
        ("tfp clip.dat --out clip.MP4", "--out clip.MP4 must name a store"),
        ("tfp clip.dat --out mine", "holds other files (thesis.tex)"),
        ("tfp clip.dat --out mine --overwrite --verify", "holds other files"),
        ("tfp clip.dat --out clip.dat --overwrite", "is a file"),
        ("tfp clip.dat --out . --overwrite", "holds other files"),
    ],
)
def test_invalid_request_is_rejected_without_side_effects(cli, clip, tmp_path, monkeypatch, arguments, cause):
    (tmp_path / "empty.dat").touch()
    write_dat(tmp_path / "short.dat", make_spikes(40))
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/thesis.tex").write_text("chapter 1")
    monkeypatch.setattr(local_resources, "_get_gpu_count", lambda: 0)
    monkeypatch.setattr(runner, "_execute_plan", lambda *_: pytest.fail("workers were started"))
    before = snapshot_store_files(tmp_path), set(tmp_path.rglob("*"))
    message, _ = cli(f"run --out out.zarr --size 28x18 --executor ray {arguments}")
    assert cause in message
    assert len(message) < 300
    assert (snapshot_store_files(tmp_path), set(tmp_path.rglob("*"))) == before


def test_error_exits_with_status_1_and_no_traceback(tmp_path):
    result = run_command("run", "full", "absent.dat", "--out", "out", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (1, f"error: absent: {tmp_path / 'absent.dat'} does not exist\n")


def test_disk_space_error_reports_required_and_free_bytes(clip, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=9000))
    with pytest.raises(SpikelineError, match=r"need up to 15\.1 kB .* has 9 kB free"):
        run_pipeline("tfp", clip, out)
    assert not out.exists()


def test_overwrite_preserves_inputs_and_foreign_files_in_store(clip, out):
    spikeline.ingest(clip, out, size="28x18")
    (out / "clip/image").mkdir()
    (out / "clip/image/drawing.png").write_text("mine")
    before = snapshot_store_files(out)
    with pytest.raises(SpikelineError, match="is the input"):
        spikeline.ingest(out, out, start=20, overwrite=True)
    with pytest.raises(SpikelineError, match="holds files but no commit record"):
        run_pipeline("tfp", clip, out, overwrite=True, verify=True)
    assert snapshot_store_files(out) == before


def test_failure_is_isolated_and_equal_stems_get_distinct_names(cli, tmp_path):
    for seed, name in enumerate(["monday/car.dat", "friday/car.dat", "monday/bus.DAT"]):
        write_dat(tmp_path / name, make_spikes(seed=seed))
    (tmp_path / "monday/empty.dat").touch()
    status, printed = cli("run tfp monday fri*/*.dat --out out --size 28x18")
    assert status == 1
    assert printed.err.splitlines() == ["failed  reason", f"empty   {tmp_path / 'monday/empty.dat'} is empty"]
    assert printed.out.startswith(f"wrote image (45) of 3 recordings in {tmp_path / 'out'}")
    for seed, name in enumerate(["monday_car", "friday_car", "bus"]):
        np.testing.assert_allclose(
            read_output("out", "image", name), compute_reference_tfp(make_spikes(seed=seed)), atol=1e-5
        )


def test_different_recording_with_same_name_is_rejected(clip, out, tmp_path):
    run_pipeline("tfp", clip, out)
    other = write_dat(tmp_path / "other/clip.dat", make_spikes(seed=5))
    for options in ({"overwrite": True}, {"save": "spikes"}):
        with pytest.raises(SpikelineError, match="belongs to another recording of that name"):
            run_pipeline("tfp", other, out, **options)


def test_numbered_files_require_join_or_each(cli, tmp_path):
    spikes = make_spikes(600)
    for part_index in range(12):
        write_dat(tmp_path / f"take/{part_index + 1}.dat", spikes[50 * part_index :][:50])
    assert "give --join if" in cli("run tfp take --out out --size 28x18")[0]
    assert not cli("run tfp take --out out --size 28x18 --join --chunk 60")[0]
    np.testing.assert_allclose(read_output("out", "image", "take"), compute_reference_tfp(spikes), atol=1e-5)
    assert not cli("run tfp take --out each --size 28x18 --each")[0]
    assert len(spikeline.open_run("each")) == 12


def test_stage_exception_shows_only_the_stage_traceback(clip, out, monkeypatch):
    monkeypatch.setenv("TOY_FAIL_AT", "100")
    with pytest.raises(SpikelineError) as error_info:
        run_pipeline(build_graph(["chain"], chain=("Chain", "tfp")), clip, out, chunk=60)
    text = str(error_info.value)
    assert "stage 'chain' failed on clip, read-outs 80 to 120" in text
    assert 'raise RuntimeError("asked to fail")' in text
    assert text.count("File ") == 1


def test_non_finite_output_is_rejected(clip, out, tmp_path):
    @spikeline.stage(inputs={"image": spikeline.IMAGE}, output=spikeline.IMAGE)
    def return_nan(image):
        return image.numpy() * np.nan

    with pytest.raises(SpikelineError, match="NaN or infinity"):
        run_pipeline(
            {"extends": "tfp", "stages": {"b": {"type": return_nan, "inputs": {"image": "image"}}}, "save": ["b"]},
            clip,
            out,
        )


def test_dry_run_and_classic_graph_import_neither_torch_nor_ray(clip, out):
    script = f"""
import sys, spikeline, spikeline.cli.main
assert "numpy" not in sys.modules
spikeline.run("full", {str(clip)!r}, {str(out)!r}, size="28x18", device="cpu", dry_run=True)
spikeline.run("tfp", {str(clip)!r}, {str(out)!r}, size="28x18")
spikeline.open_run({str(out)!r})["clip"]["image"].values
assert not {{"torch", "ray"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
