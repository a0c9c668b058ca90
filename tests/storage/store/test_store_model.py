"""Random sequences of commands, interruptions and corruption. Nothing irreplaceable is lost, and nothing wrong is read.

`make soak` sets MODEL_EXAMPLES to run it for longer.
"""

import contextlib
import json
import os
import shutil
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import spikeline
from spikeline import SpikelineError
from spikeline.storage.filesystem import atomic_write
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.discovery import RecordingSource
from spikeline.storage.readers.options import ReaderOptions
from spikeline.storage.readers.registry import open_recording
from tests.support.recordings import compute_reference_tfp, make_spikes, write_dat
from tests.support.toy_graphs import CHAIN_GRAPH, flip_bit, quantize_images, simulate_recording
from tests.support.toy_stages import compute_reference_chain

WIDTH, HEIGHT = 32, 16
INTERRUPTIONS = st.one_of(st.none(), st.none(), st.integers(0, 25))  # the number of writes that succeed
SEEDS = st.integers(0, 3)


@contextlib.contextmanager
def intercept_write(write_count, action):
    """Call `action` before every durable write but the first `write_count`."""
    remaining, original = iter(range(10**9 if write_count is None else write_count)), atomic_write.open_atomic

    def open_file(path):
        if next(remaining, None) is None:
            action()
        return original(path)

    with mock.patch.object(atomic_write, "open_atomic", open_file), mock.patch.object(os, "fsync"):
        yield


def fail_write():
    raise OSError("interrupted")


def compute_expected(name, spikes):
    if name == "spikes":
        return spikes
    images = quantize_images(compute_reference_tfp(spikes))
    return compute_reference_chain(images) if name == "chain" else images


class StoreModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp())
        self.source, self.store = self.directory / "clip.dat", self.directory / "out.zarr"
        self.user_array = self.directory / "other.npy"
        self.spikes_by_content = {}  # the spikes, by the content hash that records hold
        self.modification_time = 0
        self.ingested = None  # the record of the ingested spikes, once any are committed
        self.is_corrupt = self.has_attribute = False
        np.save(self.user_array, make_spikes(41, (WIDTH, HEIGHT)))
        self.user_bytes = self.user_array.read_bytes()

    def teardown(self):
        shutil.rmtree(self.directory)

    def register_source(self, *, simulated):
        self.modification_time += 1
        os.utime(self.source, (self.modification_time, self.modification_time))
        self.source_bytes, self.is_simulated = self.source.read_bytes(), simulated
        bits = np.unpackbits(np.frombuffer(self.source_bytes, np.uint8), bitorder="little")
        reader_options = ReaderOptions(size=(WIDTH, HEIGHT), insist=True)
        self.content = open_recording(
            RecordingSource("clip", Location.from_path(self.source)), reader_options
        ).identity["content"]
        self.spikes_by_content[self.content] = bits.reshape(-1, HEIGHT, WIDTH)[:, ::-1]

    def get_record(self, name):
        with contextlib.suppress(OSError, ValueError):
            return json.loads((self.store / "clip" / name / "zarr.json").read_text())["attributes"]["spikeline"]
        return None

    @initialize(seed=SEEDS)
    def write_first_source(self, seed):
        self.write_source(seed, 161)

    @rule(seed=SEEDS, length=st.sampled_from([121, 161]))
    def write_source(self, seed, length):
        write_dat(self.source, make_spikes(length, (WIDTH, HEIGHT), seed))
        self.register_source(simulated=False)

    @rule(seed=SEEDS, replace_source=st.booleans())
    def simulate_source(self, seed, replace_source):
        if replace_source:
            self.source.unlink()
        try:
            simulate_recording("--out", self.source, "--seed", seed, "--overwrite")
        except SpikelineError:
            assert not replace_source
        else:
            assert replace_source or self.is_simulated
            self.register_source(simulated=True)

    @rule(
        names=st.sampled_from(["spikes", "tfp", "chain", "tfp,chain", "spikes,chain"]),
        stop=st.sampled_from([None, None, 60]),
        from_store=st.sampled_from([False, False, False, True]),
        write_count=INTERRUPTIONS,
        event=st.sampled_from(["fail", "fail", "change the source"]),
        options=st.fixed_dictionaries(
            {
                "overwrite": st.booleans(),
                "verify": st.booleans(),
                "chunk": st.sampled_from([20, 40, 200]),
                "rate": st.sampled_from([None, 20000, 40000]),
            }
        ),
    )
    def run_graph(self, names, stop, from_store, write_count, event, options):
        changes = [(self.modification_time + 1) % 4]

        def change_source():
            if changes:
                self.write_source(changes.pop(), 161)

        content = self.content
        source = self.store if from_store else self.source
        options = options | {"size": (WIDTH, HEIGHT), "insist": True, "stop": stop, "executor": "local"}
        with intercept_write(write_count, fail_write if event == "fail" else change_source):
            try:
                if names == "spikes":
                    spikeline.ingest(source, self.store, **options)
                else:
                    spikeline.run(CHAIN_GRAPH, source, self.store, save=names, **options)
            except SpikelineError:
                return
        for name in names.split(","):
            record = self.get_record(name)
            assert record["committed"] == [[0, record["clock"]["length"]]]
            assert from_store or record["recipe"]["source.content"] == content

    @precondition(lambda self: (self.store / "clip").exists())
    @rule(names=st.sampled_from(["tfp", "spikes", "spikes,tfp", "tfp,chain"]), onto_user_array=st.booleans())
    def export_outputs(self, names, onto_user_array):
        target = self.user_array if onto_user_array else f"{self.directory}/frames/"
        with contextlib.suppress(SpikelineError), warnings.catch_warnings(action="ignore"):
            spikeline.export(self.store, names, target, overwrite=True, step=3)
            assert len({self.get_record(name)["recipe"]["source.content"] for name in names.split(",")}) == 1

    @precondition(lambda self: (self.store / "zarr.json").exists())
    @rule()
    def add_attribute(self):
        document = json.loads((self.store / "zarr.json").read_text())
        document["attributes"]["note"] = "user data"
        (self.store / "zarr.json").write_text(json.dumps(document))
        self.has_attribute = True

    @precondition(lambda self: any(self.store.glob("clip/*/*/c.*.0.0")))
    @rule(first=st.integers(0, 99), second=st.integers(0, 99), corruption=st.sampled_from(["flip", "delete", "copy"]))
    def corrupt_store(self, first, second, corruption):
        chunks = sorted(self.store.glob("clip/*/*/c.*.0.0"))
        target, other = chunks[first % len(chunks)], chunks[second % len(chunks)]
        if corruption == "copy":
            target.write_bytes(other.read_bytes())
        else:
            flip_bit(target) if corruption == "flip" else target.unlink()
        self.is_corrupt = True
        if target.parent.name == "spikes":
            self.ingested = None

    @invariant()
    def check_irreplaceable_data_is_kept(self):
        assert self.source.read_bytes() == self.source_bytes
        assert self.user_array.read_bytes() == self.user_bytes
        if self.has_attribute:
            assert json.loads((self.store / "zarr.json").read_text())["attributes"]["note"] == "user data"
        record = self.get_record("spikes")
        if self.ingested and record["output_id"] != self.ingested["output_id"]:
            # Less than one task is ingested again with a longer file layout, once the source is known to hold it.
            old, new = (self.spikes_by_content[entry["recipe"]["source.content"]] for entry in (self.ingested, record))
            length = self.ingested["clock"]["length"]
            assert length < self.ingested["chunk"]
            assert length <= record["clock"]["length"]
            np.testing.assert_array_equal(old[:length], new[:length])
            self.ingested = None
        if self.ingested:
            assert count_committed(record) >= count_committed(self.ingested)
        if record and record["committed"] and not self.is_corrupt:
            self.ingested = record

    @invariant()
    def check_committed_items_are_correct_or_raise(self):
        is_readable = True
        for name in ("spikes", "tfp", "chain"):
            if not (record := self.get_record(name)):
                continue
            recipe = record["recipe"]
            expected = compute_expected(name, self.spikes_by_content[recipe["source.content"]][: recipe["source.stop"]])
            try:
                with warnings.catch_warnings(action="ignore"):
                    array = spikeline.open_run(self.store)["clip"][name].compute(scheduler="synchronous")
            except SpikelineError:
                assert self.is_corrupt
                is_readable = False
                continue
            indices = (array.readout.values - record["clock"]["first"]) // record["clock"]["stride"]
            assert len(indices) == len(expected) or not array.attrs["complete"]
            np.testing.assert_array_equal(
                array.values if name == "spikes" else quantize_images(array.values), expected[indices]
            )
        if not is_readable:
            assert not spikeline.verify(self.store)


def count_committed(record):
    return sum(stop - start for start, stop in record["committed"])


TestStoreModel = StoreModel.TestCase
TestStoreModel.settings = settings(
    max_examples=int(os.environ.get("MODEL_EXAMPLES", 25)),
    stateful_step_count=20,
    suppress_health_check=list(HealthCheck),
)
