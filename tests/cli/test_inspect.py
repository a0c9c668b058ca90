import json
import sys

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import spikeline
from spikeline.cli.main import app
from spikeline.core.range_set import RangeSet
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.arrays import reader as arrays_reader
from spikeline.storage.store.output import Output
from tests.support.recording_files import make_scene, save_dat, save_npz, simulate_spikes, to_time_last
from tests.support.recordings import run_command


def run_inspect(*arguments):
    result = CliRunner().invoke(app, ["inspect", *map(str, arguments)])
    return result.output + (str(result.exception) if result.exit_code else "")


def test_layout_light_and_faulty_pixels_are_reported(tmp_path):
    light = 0.1 + 0.1 * make_scene()
    light[:25, :40], light[100, 10:13], light[200, [50, 90]] = 1, 0, 0.9
    path, preview = save_dat(tmp_path / "a.dat", simulate_spikes(light, 120)), tmp_path / "a.png"
    text = run_inspect(path, "--rate", "20k", "--preview", preview)
    for expected in ("400x250, stored bottom-up", "120 read-outs; 0.006 s", "1.00% saturated, 3 dead, 2 hot"):
        assert expected in text
    assert float(text.split("  light ")[-1].split()[0]) == pytest.approx(np.median(light), abs=0.005)
    assert np.allclose(np.array(Image.open(preview)) / 255, light, atol=0.03)
    assert "give --overwrite" in run_inspect(path, "--preview", preview)


def test_bytes_read_are_independent_of_recording_length(tmp_path, monkeypatch):
    with save_dat(tmp_path / "a.dat", simulate_spikes(0.5 * make_scene(), 41)).open("ab") as file:
        file.truncate(10**11)
    read_range, byte_counts = Location.read_range, []

    def count_and_read(file, start, stop):
        byte_counts.append(stop - start)
        return read_range(file, start, stop)

    monkeypatch.setattr(Location, "read_range", count_and_read)
    assert "8,000,000 read-outs" in run_inspect(
        tmp_path / "a.dat", "--size", "400x250", "--preview", tmp_path / "a.png"
    )
    assert sum(byte_counts) < 30 * 10**6


def test_compressed_array_is_sampled_only_in_its_seekable_range(tmp_path, monkeypatch):
    spikes = simulate_spikes(0.5 * make_scene((40, 24)), 400)
    monkeypatch.setattr(arrays_reader, "MAX_EAGER_DECOMPRESS_BYTES", spikes[:100].size)
    assert "up to number 99" in run_inspect(save_npz(tmp_path / "a.npz", a=spikes), "--preview", tmp_path / "a.png")
    assert "not measured" in run_inspect(save_npz(tmp_path / "b.npz", a=to_time_last(spikes)))


STAGE_SOURCE = """
from pathlib import Path
from spikeline.stages.classic.tfp import TFP
Path(__file__).with_name("imported").touch()
class Custom(TFP):
    pass
"""


def test_store_is_described_without_importing_graph_code(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "custom.py").write_text(STAGE_SOURCE)
    image = {"type": "custom.py:Custom", "inputs": {"spikes": "spikes"}, "params": {"window": 21}}
    graph = {"stages": {"spikes": {"type": "decode"}, "image": image}, "save": ["image", "spikes"]}
    (tmp_path / "graph.yaml").write_text(json.dumps(graph))
    path, store = save_dat(tmp_path / "a.dat", simulate_spikes(0.5 * make_scene((24, 16)), 101)), tmp_path / "a.zarr"
    spikeline.run(tmp_path / "graph.yaml", path, store, size="24x16", executor="local")
    (tmp_path / "imported").unlink()
    output = Output.find(Location.from_path(store / "a/image"))
    output.record = type(output.record)(**vars(output.record) | {"committed_items": RangeSet.from_ranges([range(3)])})
    output.prepare_directory()
    text = run_command("inspect", f"{store}/", cwd=tmp_path).stdout
    for expected in ("a/image: unfinished, 3 of 4", "a/spikes: complete", "(custom.py:Custom): window=21", str(path)):
        assert expected in text
    assert not (tmp_path / "imported").exists()
    assert "a/spikes" not in run_inspect(store / "a/image")
    (store / "a/image/zarr.json").write_text("{")
    assert all(
        expected in run_inspect(store / "a") for expected in ("not an intact commit record", "a/spikes: complete")
    )
