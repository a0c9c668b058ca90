import numpy as np
import pytest
from typer.testing import CliRunner

import spikeline
from spikeline.cli.main import app
from tests.support.recordings import FRAME_SIZE, run_pipeline


def test_recording_summary_has_layout_and_rates_and_writes_no_file(clip, spikes):
    inspection = spikeline.inspect(clip, size=FRAME_SIZE, rate="20kHz")
    summary = inspection.recordings["clip"]
    assert (summary.size, summary.readout_count, summary.rate) == (FRAME_SIZE, len(spikes), 20000)
    readouts = summary.statistics.preview_readouts
    np.testing.assert_array_equal(summary.statistics.preview, spikes[readouts.start : readouts.stop].mean(0))
    assert summary.preview_path is None
    assert "333 read-outs; 0.01665 s" in repr(inspection)
    assert "give `rate`" in repr(spikeline.inspect(clip, size=FRAME_SIZE))


def test_store_summary_has_commit_records_and_prints_as_the_command(clip, out):
    run_pipeline("tfp", clip, out, set={"image.window": 21})
    inspection = spikeline.inspect(out)
    (store,) = inspection.stores
    output = store.outputs["clip/image"]
    assert store.recordings == ["clip"]
    assert (output.complete, len(output.record.series), output.record.recipe["image.window"]) == (True, 15, 21)
    assert CliRunner().invoke(app, ["inspect", str(out)]).stdout == f"{inspection!r}\n"


def test_unreadable_recording_raises_alone_and_is_listed_among_others(clip, tmp_path):
    (empty := tmp_path / "empty.dat").touch()
    with pytest.raises(spikeline.SpikelineError, match="is empty"):
        spikeline.inspect(empty)
    inspection = spikeline.inspect([empty, clip], size=FRAME_SIZE)
    assert (list(inspection.recordings), inspection.failed) == (["clip"], {"empty": f"{empty} is empty"})
    assert f"error: {empty} is empty" in repr(inspection)


def test_invalid_arguments_are_rejected(clip, spikes, tmp_path):
    with pytest.raises(spikeline.ParameterError, match=r"must end in \.png"):
        spikeline.inspect(clip, preview=tmp_path / "a.jpg")
    with pytest.raises(spikeline.ParameterError, match="`preview` takes one recording, not 2"):
        spikeline.inspect([clip, tmp_path / "other.dat"], preview=tmp_path / "a.png")
    with pytest.raises(spikeline.ParameterError, match="paths or URLs, not ndarray"):
        spikeline.inspect(spikes)
